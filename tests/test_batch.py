"""`generate --input --output` loses nothing."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from drafttree import DrafttreeError, SamplingParams, Speculation
from drafttree.cli.batch import Batch, run_batch
from drafttree.cli.options import model_flags
from drafttree.formats.prompts import read_prompts
from drafttree.formats.results import open_results

SAMPLES = Path(__file__).parent / "samples"


def answers(path):
    return [(r["line"], r.get("id"), r.get("token_ids")) for r in map(json.loads, path.read_text().splitlines())]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.csv").write_text("id,prompt\na,One\nb,Two\nc,Three\n")
    return tmp_path / "in.csv"


@pytest.fixture
def batch(checkpoint):
    def run(source, target, max_tokens=4, method="auto"):
        job = Batch(SamplingParams(seed=1, max_tokens=max_tokens), Speculation(method), None, False)
        run_batch(job, model_flags(str(checkpoint())), None, source, target)

    return run


def test_a_killed_batch_resumes_without_losing_or_repeating_a_line(checkpoint, batch, tmp_path):
    source, target = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("".join(f"Prompt {number}\n" for number in range(600)))
    command = [
        sys.executable,
        "-m",
        "drafttree",
        "generate",
        "--model",
        checkpoint(),
        "--seed",
        "1",
        "--max-tokens",
        "4",
    ]
    with subprocess.Popen([*command, "--input", source, "--output", target], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (target.exists() and target.stat().st_size):
            time.sleep(0.001)
        process.kill()
    before = target.read_bytes()
    batch(source, target)
    batch(source, tmp_path / "whole.jsonl")
    assert 0 < before.count(b"\n") < 600 and target.read_bytes().startswith(before[: before.rfind(b"\n")])
    assert answers(target) == answers(tmp_path / "whole.jsonl") and len(answers(target)) == 600


def test_a_file_cut_anywhere_resumes(batch, source, tmp_path):
    target = tmp_path / "out.jsonl"
    batch(source, target)
    whole, expected = target.read_bytes(), answers(target)
    first = whole.index(b"\n")
    for cut in (1, 9, 30, first, first + 1, first + 2, len(whole) - 1, len(whole)):
        target.write_bytes(whole[:cut])
        batch(source, target, method="plain")
        assert answers(target) == expected and target.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut) + 1])
    source.write_text(source.read_text() + "d,One more\n")
    batch(source, target)
    assert [identity for _, identity, _ in answers(target)] == list("abcd")


def test_a_full_disk_costs_only_the_line_under_way(batch, source, tmp_path, monkeypatch):
    target, write = tmp_path / "out.jsonl", os.write

    def filling(descriptor, data):
        if target.read_bytes().count(b"\n") and not target.read_bytes().endswith(b"\n"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:100])

    with monkeypatch.context() as patch, pytest.raises(DrafttreeError, match="No space left"):
        patch.setattr(os, "write", filling)
        batch(source, target)
    batch(source, target)
    assert [identity for _, identity, _ in answers(target)] == list("abc")


def test_a_bad_line_is_still_reported_after_a_resume(batch, source, tmp_path):
    source.write_text("id,prompt\na,\nb,Two\n")
    for _ in range(2):
        with pytest.raises(DrafttreeError, match=r"1 of 2 lines .* line 2: No prompt"):
            batch(source, tmp_path / "out.jsonl")
        assert [bool(tokens) for _, _, tokens in answers(tmp_path / "out.jsonl")] == [False, True]


def test_nothing_else_is_ever_written_over(batch, source, tmp_path):
    done, link, notes, edited, short = (tmp_path / name for name in ("done", "link", "notes", "e.csv", "s.csv"))
    batch(source, done)
    os.link(source, link)
    notes.write_text("Mine, with no newline")
    edited.write_text(source.read_text().replace("Two", "2"))
    short.write_text("id,prompt\na,One\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments, message in [
        ((source, source), "is the input itself"),
        ((source, link), "is the input itself"),
        ((source, notes), "line 1 already holds data"),
        ((edited, done), "line 2 already holds a result for another prompt"),
        ((source, done, 5), "line 1 already holds a result for another prompt, model or settings"),
        ((short, done), "more results than the input"),
    ]:
        with pytest.raises(DrafttreeError, match=message):
            batch(*arguments)
    with open_results(tmp_path / "busy", [], ""), pytest.raises(DrafttreeError, match="Another run is writing"):
        batch(source, tmp_path / "busy")
    assert all(path.read_bytes() == data for path, data in before.items())


@pytest.mark.parametrize("sample", ["results-v0.jsonl", "results-v1.jsonl"])
def test_stored_results_resume(source, tmp_path, sample):
    job = Batch(SamplingParams(temperature=0, max_tokens=3), Speculation(), None, False)
    settings = job.settings(model_flags("HuggingFaceTB/SmolLM2-135M-Instruct"))
    with open_results(Path(shutil.copy(SAMPLES / sample, tmp_path)), read_prompts(source), settings) as results:
        assert (results.written, results.errors) == (2, [])
