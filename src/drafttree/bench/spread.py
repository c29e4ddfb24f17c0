"""How far a measured ratio can be trusted: over other prompts, and over repeats of the run."""

import dataclasses
from collections.abc import Sequence
from statistics import mean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drafttree.measuring import total
from drafttree.params import Result, Stats

RESAMPLES = 2000

Runs = Sequence[Sequence[Result]]  # One contender's results: [run][prompt]


def resamples(prompts: int) -> NDArray[np.int64]:
    """Indices of prompts, [1 + RESAMPLES, prompts]. The first row is the prompts as they are."""
    samples = np.random.default_rng(0).integers(prompts, size=(RESAMPLES + 1, prompts))
    samples[0] = range(prompts)
    return samples


def estimate(values: NDArray[Any]) -> dict[str, float]:
    """A figure with its 95% interval, from its value on each row of `resamples`."""
    low, high = np.percentile(values[1:], [2.5, 97.5]).tolist()
    return {"value": float(values[0]), "low": low, "high": high}


def mean_run(runs: Runs) -> list[Result]:
    """Each prompt's first answer, with the mean of its statistics over the runs."""

    def mean_stats(answers: Sequence[Result]) -> Stats:
        fields = dataclasses.fields(Stats)
        return Stats(**{field.name: mean(getattr(each.stats, field.name) for each in answers) for field in fields})

    return [dataclasses.replace(answers[0], stats=mean_stats(answers)) for answers in zip(*runs, strict=True)]


def lead(ours: Runs, theirs: Runs) -> dict[str, Any] | None:
    """Our decode speed over theirs: with its interval, and in each run. None if they decoded nothing."""
    their_speeds = [total(run).tokens_per_second for run in theirs]
    if not all(their_speeds):
        return None
    samples = resamples(len(ours[0]))

    def speeds(runs: Runs) -> NDArray[Any]:
        decoded = np.array([(result.stats.decode_tokens, result.stats.decode_seconds) for result in mean_run(runs)])
        tokens, seconds = np.maximum(decoded[samples].sum(1), 1e-9).T
        return np.asarray(tokens / seconds)

    in_each_run = [total(run).tokens_per_second / speed for run, speed in zip(ours, their_speeds, strict=True)]
    return {**estimate(speeds(ours) / speeds(theirs)), "runs": in_each_run}
