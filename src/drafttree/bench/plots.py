"""Reports as pictures. Needs the `plot` extra."""

import io
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from drafttree.formats.writing import write_output, writing

PANELS = {
    "block_efficiency": "Block efficiency (tokens per pass)",
    "memory_bound_speedup": "Memory-bound speed-up",
    "measured_speedup": "Measured speed-up",
}
LOAD_PANELS = {
    "latency_mean": "Mean latency, s",
    "first_token_mean": "Mean time to first token, s",
    "tokens_per_second": "Tokens per second",
}
AXES = {"length": "Draft length", "budget": "Draft nodes per pass"}


def _save(figure: Figure, path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=90)
    with writing(path):
        write_output(path, picture.getvalue())


def plot_study(report: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    methods = list(dict.fromkeys(row["method"] for row in report["rows"]))
    xs = sorted({row["x"] for row in report["rows"]})
    for axes, (key, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for index, method in enumerate(methods):
            points = [row[key] for row in report["rows"] if row["method"] == method]
            shift = (index - (len(methods) - 1) / 2) * (xs[-1] - xs[0]) / 70  # Keeps the intervals apart.
            places = [x + shift for x in xs]
            (line,) = axes.plot(places, [point["value"] for point in points], marker="osD^"[index % 4], label=method)
            lows, highs = ([point[end] for point in points] for end in ("low", "high"))
            axes.vlines(places, lows, highs, color=line.get_color(), alpha=0.45)
        axes.set(title=title, xlabel=AXES[report["study"]], xticks=xs)
        axes.grid(alpha=0.25)
    figure.axes[0].legend()
    figure.suptitle(f"Temperature {report['params']['temperature']:g}, {report['prompts']} prompts, 95% intervals")
    _save(figure, path)


def plot_passes(reports: dict[str, dict[str, Any]], path: Path) -> None:
    """One panel for each titled report."""
    figure = Figure(figsize=(max(6, 3.2 * len(reports)), 3.4), layout="constrained")
    for index, (title, report) in enumerate(reports.items(), 1):
        axes, passes = figure.add_subplot(1, len(reports), index), report["passes"]
        rows = [row["rows"] for row in passes]
        axes.plot(rows, [1e3 * row["seconds"] for row in passes], marker="o", markersize=4, label="A whole pass")
        if report["read_bytes_per_second"]:
            axes.plot(rows, [1e3 * row["limit_seconds"] for row in passes], "--", label="The hardware's limit")
        axes.set(title=title, xlabel="Rows", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("Milliseconds")
    figure.axes[0].legend()
    _save(figure, path)


def plot_load(report: dict[str, Any], path: Path) -> None:
    """Against the rate of arrivals or, if there was none, the clients."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    x = "rate" if any(row["rate"] for row in report["rows"]) else "clients"
    rows = sorted((row for row in report["rows"] if row[x]), key=lambda row: row[x])
    ticks = sorted({row[x] for row in rows})
    for axes, (key, title) in zip(figure.subplots(1, len(LOAD_PANELS)), LOAD_PANELS.items(), strict=True):
        for index, label in enumerate(dict.fromkeys(row["contender"] for row in rows)):
            series = [row for row in rows if row["contender"] == label]
            axes.plot([row[x] for row in series], [row[key] for row in series], marker="osD^v"[index % 5], label=label)
        axes.set(title=title, xlabel="Requests per second" if x == "rate" else "Clients", xscale="log", ylim=(0, None))
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.axes[0].legend()
    _save(figure, path)
