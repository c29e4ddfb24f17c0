"""What users of llama.cpp and Ollama type: short flags, sizes and variables. Also the help, the bars and `bench`."""

import dataclasses
import json
import re
from importlib.metadata import version

import pytest
import typer.main

import drafttree
from drafttree import LLM, SamplingParams, cli
from drafttree.bench import gain
from drafttree.cli import waiting
from drafttree.cli.flags import parse_size
from drafttree.formats.prompts import Entry
from drafttree.models.loader import WATCHER
from drafttree.speculation.steps import Node, Step

COMMANDS = typer.main.get_command(cli.app).commands
PARAMS = SamplingParams(seed=4, max_tokens=6)


def test_version(call):
    assert call("--version")[0] == f"drafttree {version('drafttree')}\n" == f"drafttree {drafttree.__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_and_has_every_flag(call, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    text = call(name, "-h")[0]
    assert text == call("help", name)[0]
    assert max(map(len, text.splitlines())) <= 80
    flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts if flag.startswith("-")}
    assert flags <= set(re.findall(r"--?[\w-]+", text.replace("[no-]", "")))
    assert not re.search(rf"^  {name} .*\.\.\.$", call("-h")[0], re.MULTILINE)


def test_a_file_and_a_system_message(call, checkpoint, llm, tmp_path):
    def answer(text, system="Be brief"):
        return llm.generate([{"role": "system", "content": system}, {"role": "user", "content": text}], PARAMS).text

    (tmp_path / "report.txt").write_bytes("Café\r\nopen\r\n".encode("utf-16"))
    command = ["generate", "-m", checkpoint(), "-n6", "--seed", 4, "--system", "Be brief"]
    assert call(*command, "-f", tmp_path / "report.txt", "Why?")[0] == answer("Café\nopen\n\nWhy?") + "\n"
    assert call(*command, "-f", tmp_path / "report.txt")[0] == answer("Café\nopen\n") + "\n"
    assert call(*command, "-f", "-", stdin="Piped")[0] == answer("Piped") + "\n"

    (tmp_path / "in.jsonl").write_text('{"prompt": "A"}\n{"prompt": "B", "system": "Own"}')
    batch = [*command, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
    call(*batch)
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [record["text"] for record in records] == [answer("A"), answer("B", "Own")]
    assert "out.jsonl" in call(*batch, "--system", "Another", status=2)[1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run model", "use `drafttree chat`"),
        ("chat -hf owner/repo", "use -m owner/repo:TAG"),
        ("serve -md small.gguf", "use --draft"),
        ("chat ./one -m ./other", "'./one', and --model is './other'"),
        ("chat -m ./one --model ./other", "'./other' is used, not './one'"),
        ("serve ./nowhere --port 0", "./nowhere"),
        ("chat --cache-bytes 2X", "such as 4096, 32K or 2G. You gave '2X'"),
        ("serve --max-body-bytes 0", "You gave '0'"),
        ("generate -f nowhere.txt", "Cannot read nowhere.txt"),
        ("generate Hi --system Be --raw", "--system needs the chat template"),
    ],
)
def test_a_mistake_names_the_remedy(call, line, words):
    assert words in call(*line.split(), status=2)[1]


def test_sizes():
    sizes = {"4096": 4096, "32k": 32768, "2G": 2 << 30, "2GiB": 2 << 30, "1.5 M": 3 << 19, "2GB": 2 * 10**9, 7: 7}
    assert {text: parse_size(text) for text in sizes} == sizes


def test_each_server_flag_has_a_variable(monkeypatch):
    serve = COMMANDS["serve"]
    options = [option for option in serve.params if option.param_type_name == "option"]
    for option in options:
        monkeypatch.setenv("DRAFTTREE" + option.opts[0][1:].upper().replace("-", "_"), "1")
    monkeypatch.setenv("DRAFTTREE_CACHE_BYTES", "2G")
    monkeypatch.setenv("DRAFTTREE_MODEL_NAME", "one two")
    context = serve.make_context("serve", ["--port", "9"])
    from_elsewhere = [each.name for each in options if context.get_parameter_source(each.name).name != "ENVIRONMENT"]
    assert from_elsewhere == ["port"]
    values = context.params
    assert (values["port"], values["cache_bytes"], list(values["model_name"])) == (9, 2 << 30, ["one", "two"])


def test_a_bad_variable_is_named(call, monkeypatch):
    monkeypatch.setenv("DRAFTTREE_PORT", "tcp://127.0.0.1:8000")  # As Kubernetes sets it. It is no mistake.
    monkeypatch.setenv("DRAFTTREE_MAX_QUEUE", "many")
    assert "DRAFTTREE_MAX_QUEUE is 'many'" in call("serve", status=2)[1]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_loading_reports_its_progress(checkpoint, family):
    folder, reports = checkpoint(family), []
    token = WATCHER.set(lambda name, done, total: reports.append(done / total))
    LLM(folder, None)
    WATCHER.reset(token)
    assert reports == sorted(reports) and reports[0] < 0.5 and 0.9 < reports[-2] < 1 <= reports[-1]


def test_only_a_long_wait_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(waiting, "monotonic", iter([0, 0.5, 2, 3]).__next__)
    bar = waiting._Bar()
    for done in (1, 2):
        bar.update("Loading [b]", done, 4)
    assert not capsys.readouterr().err
    for done in (3, 4):
        bar.update("Loading [b]", done, 4)
    assert re.search(r"Loading \[b\].*75%", capsys.readouterr().err)


def test_bench_with_no_flags_prints_a_block(call, checkpoint, monkeypatch):
    monkeypatch.setattr(gain, "monotonic", lambda: 0)
    models = [checkpoint(max_position_embeddings=1024), "--draft", checkpoint(disturb=0.015), "-t", 1]
    text = call("bench", *models)[0]
    labels = [line[:11].strip() for line in text.splitlines()]
    assert {"drafttree", "Processor", "Kernels", "Layout", "Model", "Drafter", "Guesses"} <= set(labels)
    assert re.search(r"^Gain +\d\.\d\dx, with the same tokens in 6 of 6 answers$", text, re.MULTILINE)

    quick, full = (json.loads(call("bench", *models, "--json", *flags)[0]) for flags in ([], ["-n", 2]))
    assert quick.keys() > full.keys() and quick["methods"]["auto"].keys() == full["methods"]["auto"].keys()
    accepted = sum(depth["accepted"] for depth in quick["acceptance_by_depth"])
    assert accepted == sum(quick["accepted_by_origin"].values()) == quick["methods"]["auto"]["accepted_tokens"]


@pytest.mark.parametrize(("speed", "prompts", "longest"), [(100, 6, 96), (10, 6, 54), (3, 2, 32), (0.2, 1, 8)])
def test_bench_fits_its_work_to_the_clock(llm, monkeypatch, speed, prompts, longest):
    """A simulated model decodes at this speed, speculation doubles it, and prefill is a hundred times as fast."""
    now, lengths, result = 0.0, [], llm.generate("Hi", PARAMS)

    def answer(llm, entry, params, label):
        nonlocal now
        stats = drafttree.Stats(prompt_tokens=len(entry.prompt), decode_tokens=params.max_tokens)
        stats.prefill_seconds = stats.prompt_tokens / (100 * speed)
        stats.decode_seconds = stats.decode_tokens / (speed if label == "plain" else 2 * speed)
        now += stats.prefill_seconds + stats.decode_seconds
        lengths.append(params.max_tokens)
        return dataclasses.replace(result, stats=stats), []

    monkeypatch.setattr(gain, "_answer", answer)
    monkeypatch.setattr(gain, "monotonic", lambda: now)
    entries = [Entry(line, "x" * 30, category=str(line)) for line in range(6)]
    report = gain.measure(llm, entries, None, SamplingParams(max_tokens=96), lambda seconds: None)
    assert report["methods"]["auto"]["decode_speedup"] == pytest.approx(2)
    assert (report["methods"]["auto"]["prompts"], max(lengths)) == (prompts, longest)
    assert now <= gain.SECONDS or longest == gain.FEWEST_TOKENS


def test_acceptance_by_depth():
    nodes = [Node(0, parent, "", None) for parent in (-1, 0, 0, 1)]
    steps = [Step(nodes, path, [], 0) for path in ([0], [0, 1], [0, 2], [0, 1, 3])] + [Step(nodes[:1], [0], [], 0)]
    assert gain.acceptance_by_depth(steps) == [
        {"depth": 1, "offered": 4, "accepted": 3},
        {"depth": 2, "offered": 2, "accepted": 1},
    ]
