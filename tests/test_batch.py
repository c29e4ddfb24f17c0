"""`generate --input --output` loses nothing."""

import csv
import dataclasses
import errno
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.cli.batch import Batch, run_batch
from drafttree.cli.options import Load, model_flags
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


@pytest.mark.parametrize("sample", ["results-v0.jsonl", "results-v1.jsonl", "results-v2.jsonl"])
def test_stored_results_resume(source, tmp_path, sample):
    job = Batch(SamplingParams(temperature=0, max_tokens=3), Speculation(), None, False)
    settings = job.settings(model_flags("HuggingFaceTB/SmolLM2-135M-Instruct"))
    with open_results(Path(shutil.copy(SAMPLES / sample, tmp_path)), read_prompts(source), settings) as results:
        assert (results.written, results.errors) == (2, [])


@pytest.mark.parametrize("sample", ["results-v0.jsonl", "results-v1.jsonl"])
def test_older_results_are_kept_though_records_now_carry_more(source, tmp_path, sample):
    source.write_text("id,prompt,system,topic\na,One,Be brief,x\nb,Two,,y\nc,Three,,z\n")
    job = Batch(SamplingParams(temperature=0, max_tokens=3), Speculation(), None, False)
    settings = job.settings(model_flags("HuggingFaceTB/SmolLM2-135M-Instruct"))
    target = Path(shutil.copy(SAMPLES / sample, tmp_path))
    warned = pytest.warns(UserWarning, match="keeps 2 results of an earlier release, which ignored system, topic")
    with warned, open_results(target, read_prompts(source), settings) as results:
        results.put(2, {"text": "New"})
    assert target.read_bytes().startswith((SAMPLES / sample).read_bytes())
    assert [record.get("topic") for record in records(target)] == [None, None, "z"]


def test_new_fields_and_flags_count_only_away_from_their_defaults(monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(SamplingParams):
        on: bool = True
        ids: tuple | None = None

    def settings(params, **flags):
        return Batch(params, Speculation(), None, False).settings(Load(model_flags("m").flags | flags))

    before = settings(SamplingParams(seed=1))
    monkeypatch.setattr("drafttree.cli.batch.model_flags", lambda threads=None, new=False: None)
    assert settings(Later(seed=1, ids=()), new=False, threads=2) == before
    assert before not in (settings(Later(seed=1, on=False)), settings(Later(seed=1), new=True))


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write(path, *items):
    path.write_text("".join((item if isinstance(item, str) else json.dumps(item)) + "\n" for item in items))
    return path


def test_a_records_settings_are_applied_and_its_other_columns_carried(batch, checkpoint, tmp_path):
    tools = [{"type": "function", "function": {"name": "f"}}]
    given = [{"system": "Be brief"}, {"max_tokens": 7, "ignore_eos": True}, {"tools": tools}, {"seed": 2}]
    given += [{"Topic": [1], "error": "Mine", "text": "Mine too"}]
    source, target = write(tmp_path / "in.jsonl", *({"prompt": "Hi", **own} for own in given)), tmp_path / "out"
    batch(source, target)
    llm, user, params = LLM(checkpoint()), {"role": "user", "content": "Hi"}, SamplingParams(seed=1, max_tokens=4)
    expected = [llm.generate([{"role": "system", "content": "Be brief"}, user], params)]
    expected += [llm.generate([user], dataclasses.replace(params, **own)) for own in (*given[1:4], {})]
    found = records(target)
    assert [(r["token_ids"], r["stats"]["prompt_tokens"]) for r in found] == [
        (result.token_ids, result.stats.prompt_tokens) for result in expected
    ]
    assert (found[4]["Topic"], found[4]["input_error"], found[4]["input_text"]) == ([1], "Mine", "Mine too")

    source.write_text(source.read_text().replace("[1]", "[2]"))
    batch(source, target)
    assert records(target) == [*found[:4], found[4] | {"Topic": [2]}]
    source.write_text(source.read_text().replace("brief", "kind"))
    with pytest.raises(DrafttreeError, match="line 1 already holds a result for another prompt"):
        batch(source, target)


def test_a_bad_setting_costs_only_its_line(batch, tmp_path):
    given = [{"max_tokens": "many"}, {"logit_bias": {"999999": 1}}, {"response_format": {"type": "nonsense"}}, {}]
    source = write(tmp_path / "in.jsonl", *({"prompt": "Hi", **own} for own in given))
    with pytest.raises(DrafttreeError, match=r"3 of 4 lines .* line 1: max_tokens is 'many'"):
        batch(source, tmp_path / "out")
    assert ["error" in record for record in records(tmp_path / "out")] == [True, True, True, False]


@pytest.mark.parametrize(
    ("broken", "mended"),
    [
        (['{"prompt": "Two"'], ['"Two"']),
        ([{"prompt": "x" * 600}], ['"Two"']),
        ([{"prompt": "Two", "top_p": 7}], [{"prompt": "Two", "top_p": 0.7}]),
        (['{"prompt":', '"Two"}'], ['"Two"']),
        (['"Two" "One"'], ['"Two"', '"One"']),
        (["oops"], []),
    ],
)
def test_after_mending_a_line_only_that_one_is_done_again(batch, tmp_path, broken, mended):
    source, target = write(tmp_path / "in.jsonl", '"One"', *broken, '"Three"'), tmp_path / "out.jsonl"
    with pytest.raises(DrafttreeError, match="line 2"):
        batch(source, target)
    before = records(target)
    target.chmod(0o600)
    batch(write(source, '"One"', *mended, '"Three"'), target)
    batch(source, tmp_path / "whole.jsonl")
    assert answers(target) == answers(tmp_path / "whole.jsonl")
    assert [records(target)[end]["stats"] for end in (0, -1)] == [before[end]["stats"] for end in (0, -1)]
    assert target.stat().st_mode & 0o777 == 0o600


def test_a_kill_while_mending_loses_nothing(batch, tmp_path, monkeypatch):
    source, target = write(tmp_path / "in.jsonl", "oops", '"Two"', "oops"), tmp_path / "out.jsonl"
    with pytest.raises(DrafttreeError, match="2 of 3"):
        batch(source, target)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("drafttree.formats.results.write_whole", lambda *_: 1 / 0)
        batch(write(source, '"One"', '"Two"', "oops"), target)
    done = {record["line"]: record for record in records(target)}
    with pytest.raises(DrafttreeError, match="1 of 3"):
        batch(source, target)
    assert records(target) == [done[1], done[2], done[3]] and "text" in done[1]


def test_a_csv_output_is_csv_and_resumes(batch, source, tmp_path):
    target = tmp_path / "out.csv"
    batch(source, target)
    source.write_text(source.read_text() + "d,Four\n")
    batch(source, target)
    batch(source, tmp_path / "whole.jsonl")
    with target.open(newline="", encoding="utf-8") as file:
        rows = [(row["id"], json.loads(row["token_ids"])) for row in csv.DictReader(file)]
    assert rows == [(identity, tokens) for _, identity, tokens in answers(tmp_path / "whole.jsonl")]

    for path in (target, tmp_path / "mine.csv"):
        path.write_text("My notes\n")
        with pytest.raises(DrafttreeError, match="data that this batch did not write"):
            batch(source, path)
        assert path.read_text() == "My notes\n"


def test_jsonl_under_another_name_is_said_and_resumes(batch, source, tmp_path):
    batch(source, tmp_path / "whole.jsonl")
    for name in ("old.csv", "out.json"):
        write(tmp_path / name, records(tmp_path / "whole.jsonl")[0])
        with pytest.warns(UserWarning, match="gets JSONL"):
            batch(source, tmp_path / name)
        assert answers(tmp_path / name) == answers(tmp_path / "whole.jsonl")


@pytest.fixture
def resume_with(checkpoint, source, tmp_path):
    """Runs or resumes one batch, with this speculation and drafter."""

    def run(speculation, disturb=0.015, **sampling):
        params = SamplingParams(**{"seed": 1, "temperature": 1.0, "max_tokens": 4} | sampling)
        load = model_flags(str(checkpoint()), str(checkpoint(disturb=disturb)))
        run_batch(Batch(params, speculation, None, False), load, None, source, tmp_path / "out")
        return (tmp_path / "out").read_bytes()

    return run


RELAXED = Speculation("chain", verifier="relaxed")


@pytest.mark.parametrize(
    ("first", "second", "disturb", "temperature"),
    [
        (Speculation("sd"), Speculation("rsd-s"), 0.015, 1.0),
        (Speculation("sd"), Speculation("plain"), 0.015, 1.0),
        (Speculation("plain"), Speculation("dyspec"), 0.015, 1.0),
        (Speculation("sd", 2), Speculation("sd", 3), 0.015, 1.0),
        (Speculation("sd"), Speculation("sd"), 0.0, 1.0),
        (RELAXED, RELAXED, 0.0, 0.0),
    ],
)
def test_drafting_that_decides_the_text_cannot_change_on_resuming(resume_with, first, second, disturb, temperature):
    done = resume_with(first, temperature=temperature)
    with pytest.raises(DrafttreeError, match="another prompt, model or settings"):
        resume_with(second, disturb, temperature=temperature)
    assert resume_with(first, temperature=temperature) == done


@pytest.mark.parametrize(
    ("first", "sampling"),
    [
        (Speculation("tree"), {}),
        (Speculation("sd", verifier="match"), {}),
        (Speculation("sd"), {"temperature": 0}),
        (Speculation("sd"), {"seed": None}),
    ],
)
def test_other_drafting_may_change_on_resuming(resume_with, first, sampling):
    assert resume_with(first, **sampling) == resume_with(Speculation("plain"), 0.0, **sampling)


def test_a_record_that_samples_in_a_greedy_batch_depends_on_the_drafting(resume_with, source):
    source.write_text("prompt,temperature\nOne,\nTwo,1\n")
    resume_with(Speculation("sd"), temperature=0)
    with pytest.raises(DrafttreeError, match="line 2 already holds a result"):
        resume_with(Speculation("plain"), temperature=0)


@pytest.mark.parametrize(("sample", "sampling"), [("results-v2.jsonl", {}), ("results-v3.jsonl", {"seed": 1})])
def test_stored_results_of_a_sampled_method_resume(source, tmp_path, sample, sampling):
    params = SamplingParams(temperature=1 if sampling else 0, max_tokens=3, **sampling)
    job, model = Batch(params, Speculation("sd"), None, False), "HuggingFaceTB/SmolLM2-135M-Instruct"
    load, target = model_flags(model, model), Path(shutil.copy(SAMPLES / sample, tmp_path))
    with open_results(target, read_prompts(source), job.settings(load), lambda e: job.drafting(load, e)) as results:
        results.put(2, {"text": "New"})
    assert target.read_bytes().startswith((SAMPLES / sample).read_bytes()) and len(records(target)) == 3
