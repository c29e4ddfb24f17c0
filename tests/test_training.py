"""`drafttree train` as a job: its data, its limits, and what survives when it is cut short."""

import errno
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from tiny import random_tokens, reference_model
from training import load_student, train, write_data

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.formats.drafter import HeadConfig
from drafttree.formats.features import FeatureStore
from drafttree.formats.prompts import read_prompts
from drafttree.formats.run import Run
from drafttree.train import job
from drafttree.train.data import PromptSet
from drafttree.train.gather import gather
from drafttree.train.trainer import Trainer

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
BRIEF = "from drafttree import cli; from drafttree.train import job; job.LEAST_STEPS = 60; cli.main()"


class Killed(BaseException):
    pass


def kill_at(words, count=1):
    """A `say` that ends the job at the `count`th line with these words."""
    lines = []

    def say(line):
        lines.append(line)
        if sum(words in line for line in lines) == count:
            raise Killed

    return say


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def always_checkpoint(monkeypatch):
    monkeypatch.setattr(job, "LONGEST_INTERVAL", 0.0)


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "few.jsonl", 6)


@pytest.mark.slow
def test_the_command_needs_no_data_and_resumes_after_a_real_kill(checkpoint, tmp_path):
    folder = tmp_path / "drafter"
    command = [sys.executable, "-c", BRIEF, "train", "--model", checkpoint(), "--output", folder, "--json"]
    command += ["--minutes", "5", "--disk-bytes", "150000", "--depth", "2", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("Training on" in line for line in process.stderr)
        process.kill()
    assert 50_000 < sum(map(len, contents(folder).values())) < 160_000
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Resuming" in done.stderr and "Generating" not in done.stderr and "acceptance by depth" in done.stderr
    report = json.loads(done.stdout)
    assert len(report["acceptance"]) == 2 and report["minutes"] < 5
    assert report["methods"]["redrafter"]["tokens_per_pass"] > 1 == report["methods"]["plain"]["decode_speedup"]


def test_a_resumed_run_ends_with_the_same_weights(checkpoint, tmp_path, data, always_checkpoint, monkeypatch):
    monkeypatch.setattr(Run, "seconds", 0.0)  # The learning rate follows the clock.
    train(checkpoint(), "specdec", tmp_path / "whole", steps=6, data=data, minutes=1e6)
    with pytest.raises(Killed):
        train(checkpoint(), "specdec", tmp_path / "broken", kill_at("Step", 3), steps=6, data=data, minutes=1e6)
    assert LLM(checkpoint(), tmp_path / "broken").generate("Hi", GREEDY, Speculation("specdec")).stats.draft_passes
    lines = []
    train(checkpoint(), "specdec", tmp_path / "broken", lines.append, steps=6, data=data, minutes=1e6)
    assert "Step 4." in next(line for line in lines if "Step" in line)
    broken, whole = (load_file(tmp_path / name / "model.safetensors") for name in ("broken", "whole"))
    assert all(np.array_equal(broken[name], whole[name]) for name in whole)


def test_features_written_after_the_last_checkpoint_are_dropped(checkpoint, tmp_path, always_checkpoint):
    folder, data = tmp_path / "drafter", write_data(tmp_path / "data.jsonl", 40)
    with pytest.raises(Killed):
        train(checkpoint(), "redrafter", folder, kill_at("texts", 45), steps=1, data=data)
    saved = json.loads((folder / "training/run.json").read_text())["progress"]
    assert 0 < saved["texts"] < 40
    with (folder / "training/states.f16").open("ab") as file:
        file.write(b"torn")
    with pytest.raises(Killed):
        train(checkpoint(), "redrafter", folder, kill_at("Training on"), steps=1, data=data)
    progress = json.loads((folder / "training/run.json").read_text())["progress"]
    assert progress["texts"] == 40 and (folder / "training/states.f16").stat().st_size == progress["rows"] * 48 * 2


def stored_texts(folder):
    """The tokens of each text in an unfinished run's features."""
    progress = json.loads((folder / "training/run.json").read_text())["progress"]
    features = FeatureStore(folder / "training", 48, progress["rows"], progress["texts"], []).read()
    return [features.tokens[text.start : text.end].tolist() for text in features.texts]


def test_a_resumed_run_stores_each_prompt_once(checkpoint, tmp_path, always_checkpoint):
    model, data = checkpoint(eos_token_id=list(range(20))), write_data(tmp_path / "data.jsonl", 40)

    def gather_until(name, say):
        with pytest.raises(Killed):
            train(model, "specdec", tmp_path / name, say, steps=1, data=data)
        return stored_texts(tmp_path / name)

    whole = gather_until("whole", kill_at("Training on"))
    before = gather_until("broken", kill_at("texts", 15))
    assert len(whole) == 40 and 0 < len(before) < 40
    assert len(set(map(len, before))) > 1  # Many end tokens make the texts finish out of order.
    assert sorted(gather_until("broken", kill_at("Training on"))) == sorted(whole)


@pytest.mark.parametrize("failing", range(4))
@pytest.mark.slow
@pytest.mark.thorough(every=2)
def test_a_full_disk_keeps_the_last_checkpoint(checkpoint, tmp_path, data, always_checkpoint, monkeypatch, failing):
    """A checkpoint writes four files, and each may be the one that fails."""
    folder, syncs = tmp_path / "drafter", []

    def full(descriptor):
        syncs.append(descriptor)
        if len(syncs) > failing:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill(line):
        if "Step 2" in line:
            patch.setattr(os, "fsync", full)

    with monkeypatch.context() as patch, pytest.raises(DrafttreeError, match=r"No space left on device.; free some"):
        train(checkpoint(), "redrafter", folder, fill, steps=5, data=data)
    assert not list(folder.rglob("*.partial"))
    assert LLM(checkpoint(), folder).generate("Hi", GREEDY, Speculation("redrafter")).stats.draft_passes
    assert train(checkpoint(), "redrafter", folder, steps=5, data=data)["steps"] == 5


def test_no_other_runs_folder_is_touched(checkpoint, trained, tmp_path, data):
    unfinished, other = tmp_path / "unfinished", tmp_path / "other"
    (other / "training").mkdir(parents=True)
    (other / "training/notes.txt").write_text("mine")

    def intrude(line):
        with pytest.raises(DrafttreeError, match="Another run is writing"):
            train(checkpoint(), "redrafter", unfinished, data=data)
        raise Killed

    with pytest.raises(Killed):
        train(checkpoint(), "redrafter", unfinished, intrude, data=data)
    attempts = [
        (folder, checkpoint(), "redrafter", {}, "name a new") for folder in (other, trained("redrafter")[0], data)
    ]
    attempts += [
        (unfinished, checkpoint(), "specdec", {}, "another --kind"),
        (unfinished, checkpoint(seed=1), "redrafter", {}, "another --model"),
        (unfinished, checkpoint(), "redrafter", {"data": None}, "another --data"),
    ]
    for folder, model, kind, changes, message in attempts:
        before = contents(tmp_path), contents(trained("redrafter")[0])
        with pytest.raises(DrafttreeError, match=message):
            train(model, kind, folder, **{"data": data, **changes})
        assert before == (contents(tmp_path), contents(trained("redrafter")[0]))


@pytest.mark.parametrize(
    ("family", "text", "changes", "message"),
    [
        ("llama", "", {}, "holds no prompts"),
        ("llama", '{"prompt": "a"}\n{"prompt": "a"}', {}, "fewer than two different"),
        ("llama", '{"prompt": "a"}\n{"prompt": [999]}', {}, "line 2: A token id"),
        ("t5", None, {}, "cannot write its own sources; give some with --data"),
        ("llama", None, {"minutes": 0}, "--minutes is 0"),
        ("llama", None, {"depth": 99}, "--depth is 99"),
    ],
)
def test_bad_input_leaves_no_folder(checkpoint, tmp_path, family, text, changes, message):
    data = None if text is None else tmp_path / "data.jsonl"
    if data:
        data.write_text(text)
    with pytest.raises(DrafttreeError, match=message):
        train(checkpoint(family), "redrafter", tmp_path / "drafter", data=data, **changes)
    assert not (tmp_path / "drafter").exists()


def test_a_run_with_too_little_room_resumes_with_more(checkpoint, tmp_path, data):
    with pytest.raises(DrafttreeError, match=r"too few to train on.*--disk-bytes"):
        train(checkpoint(), "redrafter", tmp_path / "drafter", data=data, disk_bytes=100)
    assert train(checkpoint(), "redrafter", tmp_path / "drafter", steps=1, data=data)["tokens"] > 100


def test_the_limit_of_time_covers_the_whole_job(checkpoint, tmp_path, monkeypatch):
    """Each reading of this clock takes half a second."""
    clock = iter(np.arange(0, 1000, 0.5))
    monkeypatch.setattr("time.monotonic", lambda: float(next(clock)))
    report = train(checkpoint(), "redrafter", tmp_path / "drafter", steps=10**6, data=None, minutes=4)
    assert 3.5 < report["minutes"] <= 4 and report["steps"] > 10


def test_data_may_be_prompts_chats_or_text(checkpoint, tmp_path):
    def prompts(family, name, text):
        (tmp_path / name).write_text(text)
        llm = LLM(checkpoint(family), None)
        examples = list(PromptSet(llm, None, 0).given(read_prompts(tmp_path / name), name))
        held_out = [example.prompt for example in examples if example.held_out]
        assert len(held_out) == 1 == [example.prompt for example in examples].count(held_out[0])
        return {llm._runtime.tokenizer.decode(example.prompt) for example in examples}

    chat = [{"role": "user", "content": "B"}, {"role": "assistant", "content": "Not the target's"}]
    lines = f'{{"prompt": "A"}}\n{json.dumps({"messages": chat})}'
    assert prompts("llama", "chats.jsonl", lines) == {"user: Aassistant:", "user: Bassistant:"}
    instructed = prompts("llama", "own.csv", "text,system\nA,S\nB,\n")
    assert instructed == {"system: Suser: Aassistant:", "user: Bassistant:"}
    assert prompts("llama", "book.txt", "a" * 128 + "b" * 127 + "\n\nc") == {"a" * 128, "b" * 127 + "\n", "c"}
    assert len(prompts("t5", "sources.txt", "One.\nTwo.\nThree.")) == 3


def test_stored_features_are_the_targets_even_for_a_prompt_that_it_wrote(checkpoint, tmp_path):
    llm = LLM(checkpoint(dtype="float32"), None)
    store = FeatureStore(tmp_path, 48, 0, 0, [])
    for _ in gather(llm, llm._runtime.target, islice(PromptSet(llm, None, 0).own(), 2), store, 10**6, True):
        pass
    features, (prompt,) = store.read(), store.prompts
    text = next(text for text in features.texts if text.held_out)
    tokens = [*prompt, *features.tokens[text.answer : text.end - 1]]
    with torch.no_grad():
        expected = reference_model(checkpoint(dtype="float32")).model(torch.tensor([tokens])).last_hidden_state[0]
    assert len(tokens) - (text.end - text.start) < 10  # Only the template's opening came from the cache.
    assert np.abs(expected[text.start - text.end :].numpy() - features.states[text.start : text.end]).max() < 0.01


def test_held_out_acceptance_is_what_a_chain_accepts(checkpoint, tmp_path):
    prompts = [random_tokens(9, seed) for seed in range(3)]
    student, features = load_student(checkpoint(), "redrafter", tmp_path, prompts, GREEDY)
    student.dataset.held_out, trainer = features.texts, Trainer(student, 0)
    for step in range(12):
        trainer.step(step / 24)
    right = []
    for text in features.texts:
        for root in range(text.answer, text.end - 2):
            guessed = student.dataset.logits(student.guess(text, np.array([root]))[0]).argmax(1)
            right.append((student.dataset.kept[guessed[:2]] == features.tokens[root + 1 : root + 3]).all())
    assert 0 < np.mean(right) < 1 and trainer.acceptance(10**6)[1] == pytest.approx(np.mean(right))


def test_fields_that_training_cannot_use_are_named(checkpoint, tmp_path):
    (tmp_path / "in.csv").write_text("prompt,system,max_tokens,topic\nOnly one,S,5,x\n")
    named = pytest.warns(UserWarning, match=r"in.csv: 'max_tokens', 'topic'\.")
    with named, pytest.raises(DrafttreeError, match="fewer than two"):
        train(checkpoint(), "redrafter", tmp_path / "out", data=tmp_path / "in.csv")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_knows_its_examples(tmp_path, version):
    folder = shutil.copytree(Path(__file__).parent / f"samples/run-v{version}", tmp_path / "run")
    state = json.loads((folder / "training/run.json").read_text())
    with closing(Run(folder, HeadConfig.from_json(state["blueprint"]), state["settings"], 0.0)) as run:
        stored = run.progress.stored_examples()
    assert len(stored) == state["progress"]["texts"] and (stored == set(range(len(stored)))) == (version == 1)
