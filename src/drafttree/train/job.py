"""`drafttree train`, from the prompts to the measured speed-up, within one limit of time."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drafttree.backends.torch.ops import TorchOps
from drafttree.drafters.heads import HEADS
from drafttree.drafters.heads.base import describe, require_hidden_states
from drafttree.drafters.hidden import HiddenNeed
from drafttree.errors import DrafttreeError
from drafttree.formats.drafter import MOST_DEPTH, HeadConfig, write_drafter
from drafttree.formats.features import Features, FeatureStore
from drafttree.formats.prompts import Entry, read_prompts, warn_of_unused
from drafttree.formats.run import Run, check_folder
from drafttree.llm import LLM, runtime_of
from drafttree.measuring import in_turn, summarize, warm_up
from drafttree.models.decoder import Decoder
from drafttree.params import Result, SamplingParams, Speculation, check_choice, check_integer, check_number
from drafttree.train.data import PromptSet
from drafttree.train.dataset import FeatureDataset
from drafttree.train.gather import Example, gather
from drafttree.train.students import STUDENTS
from drafttree.train.trainer import Trainer

MEASURING_FRACTION = 0.04  # The part of the time limit that is kept for the final measurement.
MOST_MEASURING = 60.0  # Seconds, not counting the second load of the model.
MEASURED_PROMPTS, MEASURED_TOKENS = 64, 48
# Training a weight on a token for about two epochs takes this many times as long as the target's using one.
TRAINING_COST = 22
MOST_GUESSES = 16  # Per stored token. With little data, training ends early, or it would overfit.
LEAST_STEPS = 300
CHECKPOINTS = 12  # The fewest in a run that takes all its time.
LONGEST_INTERVAL = 120.0  # Seconds between checkpoints.
QUICK_ROOTS, FINAL_ROOTS = 500, 4000  # Held-out positions that acceptance is measured on.


@dataclass(frozen=True)
class Settings:
    kind: str
    output: Path
    data: Path | None
    minutes: float
    disk_bytes: int
    depth: int | None
    seed: int
    template: dict[str, Any] | None

    def __post_init__(self) -> None:
        check_choice("--kind", self.kind, list(STUDENTS))
        check_number("--minutes", self.minutes, 0.01, 1e6)
        check_integer("--disk-bytes", self.disk_bytes, 1)
        check_integer("--seed", self.seed, 0, 2**31 - 1)
        if self.depth is not None:
            check_integer("--depth", self.depth, 1, MOST_DEPTH)


class TrainingJob:
    def __init__(
        self, settings: Settings, load: Callable[..., LLM], say: Callable[[str], None], started: float
    ) -> None:
        """`load` takes arguments of `LLM`. `started` is the monotonic time that the limit counts from."""
        self._settings, self._load, self._say, self._started = settings, load, say, started
        self._limit = 60 * settings.minutes
        self._interval = min(LONGEST_INTERVAL, self._limit / CHECKPOINTS)

    def run(self, ops: TorchOps, weights: str) -> dict[str, Any]:
        """Trains on `ops`, from the target with these `weights`. Returns the report."""
        settings, student = self._settings, STUDENTS[self._settings.kind]
        check_folder(settings.output)
        entries = read_prompts(settings.data, strict=True) if settings.data else None
        if settings.data and entries:
            warn_of_unused(settings.data, entries, "train", ["tools"])
        start = time.monotonic()
        llm = self._load(draft=None, weights=weights)
        self._deadline = (
            self._limit - min(MOST_MEASURING, MEASURING_FRACTION * self._limit) - (time.monotonic() - start)
        )
        target = require_hidden_states(runtime_of(llm).target, runtime_of(llm).name)
        prompt_set = PromptSet(llm, settings.template, settings.seed)
        examples = prompt_set.given(entries, str(settings.data)) if entries else prompt_set.own()
        described = describe(target, runtime_of(llm).name, runtime_of(llm).tokenizer)
        head_config = HeadConfig(settings.kind, settings.depth or student.depth, student.layers, described)
        identity = {"kind": settings.kind, "depth": head_config.depth, "seed": settings.seed, "data": _digest(entries)}
        identity["chat-template-kwargs"] = settings.template
        formerly = {"data": _digest(entries and [Entry(entry.line, entry.prompt) for entry in entries])}

        with closing(Run(settings.output, head_config, identity, self._started, formerly)) as run:
            if run.resumed:
                self._note(run, f"Resuming the run in {run.folder}.")
            features = self._gather(run, llm, target, examples)
            dataset = FeatureDataset(features, target, runtime_of(llm).resources.special_tokens, ops.device)
            llm.close()
            del llm, target, prompt_set, examples  # Their memory is the trainer's now.
            report = self._train(run, Trainer(student(run.head_config, dataset, ops, settings.seed), settings.seed))
            report |= self._measure(run)
            run.finish()
            return {"output": str(run.folder), "kind": settings.kind, **report, "minutes": run.seconds / 60}

    def _note(self, run: Run, message: str) -> None:
        self._say(f"[{run.seconds / 60:.1f} of {self._settings.minutes:g} min] {message}")

    def _gather(self, run: Run, llm: LLM, target: Decoder, examples: Iterator[Example]) -> Features:
        progress, kind = run.progress, HEADS[run.head_config.kind]
        store = FeatureStore(run.work, run.head_config.target.width, progress.rows, progress.texts, progress.prompts)
        if progress.gathered_at is not None:
            return store.read()
        weights = sum(
            shape.outputs * shape.inputs for shape in kind.shapes(run.head_config).values() if not shape.fixed
        )
        gathering_fraction = min(0.75, max(0.3, target.pass_weights / (target.pass_weights + TRAINING_COST * weights)))
        end, due = run.seconds + gathering_fraction * (self._deadline - run.seconds), run.seconds + self._interval
        end = min(end, gathering_fraction * self._deadline) if progress.texts else end
        room = min(self._settings.disk_bytes, store.rows * store.row_bytes + shutil.disk_usage(run.work).free // 2)
        self._note(
            run, f"Generating with {runtime_of(llm).name}. Its features take at most {room / 1e9:.2g} GB in {run.work}."
        )

        def checkpoint() -> None:
            store.sync()
            progress.rows, progress.texts = store.rows, store.texts
            progress.set_stored_examples(store.examples)
            run.save()
            self._note(
                run, f"{store.rows:,} tokens in {store.texts:,} texts, {store.rows * store.row_bytes / 1e6:.0f} MB."
            )

        store.examples = progress.stored_examples()
        examples = (
            example._replace(number=number) for number, example in enumerate(examples) if number not in store.examples
        )
        reuses = kind.needs_hidden != HiddenNeed.ALL
        with closing(gather(llm, target, examples, store, room // store.row_bytes, reuses)) as passes:
            for _ in passes:
                if run.seconds >= (end if store.prompts else self._deadline):
                    break
                if run.seconds >= due:
                    checkpoint()
                    due = run.seconds + self._interval
        checkpoint()
        features = store.read()
        if len({text.held_out for text in features.texts if text.end - text.answer > 1}) < 2:
            raise DrafttreeError(
                f"The model wrote only {store.rows} tokens, too few to train on and to hold some out; "
                "give more --minutes, --disk-bytes or --data, or free some disk space."
            )
        progress.gathered_at = run.seconds
        run.save()
        return features

    def _train(self, run: Run, trainer: Trainer) -> dict[str, Any]:
        path, student, start = run.work / "trainer.safetensors", trainer.student, run.progress.gathered_at or 0.0
        if path.exists():
            trainer.restore(path)
        tokens = sum(text.end - text.start for text in student.dataset.texts)
        most_steps = max(LEAST_STEPS, MOST_GUESSES * tokens // trainer.batch)
        self._note(run, f"Training on {student.ops.name}, with {tokens:,} tokens.")

        def checkpoint(roots: int) -> list[float]:
            trainer.save(path)
            write_drafter(run.folder, run.head_config, student.export())
            run.save()
            rates = trainer.acceptance(roots)
            self._note(run, f"Step {trainer.steps:,}. Held-out acceptance by depth: {as_percentages(rates)}")
            return rates

        def done() -> float:
            return max((run.seconds - start) / max(self._deadline - start, 1e-3), trainer.steps / most_steps)

        due = run.seconds + self._interval
        while done() < 1:
            trainer.step(done())
            if run.seconds >= due:
                checkpoint(QUICK_ROOTS)
                due = run.seconds + self._interval
        if not trainer.steps:
            raise DrafttreeError(
                f"No time was left to train in {self._settings.minutes:g} minutes; repeat this with more --minutes."
            )
        roots = int(min(FINAL_ROOTS, max(QUICK_ROOTS, self._limit)))
        return {"tokens": tokens, "steps": trainer.steps, "acceptance": checkpoint(roots)}

    def _measure(self, run: Run) -> dict[str, Any]:
        """The contenders take turns on held-out prompts, while there is time for one more."""
        llm, kind = self._load(draft=run.folder), run.head_config.kind
        contenders = {name: Speculation(name) for name in ("plain", kind, "auto")}
        contenders["auto without it"] = Speculation(draft_model=False)
        self._note(run, f"Measuring {llm}.")
        warm_up(llm, contenders.values(), 4)
        results: dict[str, list[Result]] = {label: [] for label in contenders}
        params, longest = SamplingParams(temperature=0, max_tokens=MEASURED_TOKENS), 0.0
        prompts = sorted(run.progress.prompts[:MEASURED_PROMPTS], key=lambda prompt: len(prompt) // 256)
        for turn, prompt in enumerate(prompts):
            start = run.seconds
            for label in in_turn(list(contenders), turn):
                results[label].append(llm.generate(prompt, params, contenders[label]))
            longest = max(longest, run.seconds - start)
            if run.seconds + 1.25 * longest > self._limit:
                break
        return {"methods": {label: summarize(runs, results["plain"]) for label, runs in results.items()}}


def as_percentages(rates: list[float]) -> str:
    return " ".join(f"{rate:.0%}" for rate in rates)


def _digest(entries: list[Entry] | None) -> str | None:
    if not entries:
        return None
    prompts = [[entry.prompt, entry.overrides] if entry.overrides else entry.prompt for entry in entries]
    return hashlib.sha256(json.dumps(prompts).encode()).hexdigest()
