"""`drafttree calibrate`, and the file that it writes."""

import dataclasses
import json
from pathlib import Path

import pytest
import safetensors.numpy
from tiny import VOCABULARY, outcome

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.calibrate import generate_texts
from drafttree.formats import calibration as files

SAMPLE = Path(__file__).parent / "samples" / "calibration-v1.safetensors"


def read(llm, path):
    return files.read_calibration(path, llm._runtime.tokenizer.fingerprint(), VOCABULARY)


def test_calibration_is_written_reported_and_used(run, checkpoint, tmp_path):
    path, prompts = tmp_path / "own.safetensors", tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "Hi"}\n')
    flags = ["--output", path, "--tokens", "300", "--temperature", "0", "--max-tokens", "50", "--ignore-eos", "--json"]
    report = json.loads(run("calibrate", *flags, "--input", prompts, "--vocabulary", "60")[0])
    assert (report["fitted_tokens"], report["held_out_tokens"], report["vocabulary_size"]) == (250, 50, 60)
    assert report["vocabulary_coverage"] == 1 > report["default_coverage"]
    assert "exists already" in run("calibrate", *flags, status=2)[1]

    llm = LLM(checkpoint(), checkpoint(disturb=0.015), calibration=path)
    chat, params = [{"role": "user", "content": "Hi"}], SamplingParams(temperature=0, max_tokens=50, ignore_eos=True)
    speculations = [Speculation(name) for name in ("plain", "auto", "lookup", "chain")]
    speculations += [Speculation("staged", width=1), Speculation("chain", trim=True)]
    plain, auto, lookup, chain, staged, trimmed = (llm.generate(chat, params, own) for own in speculations)
    assert all(outcome(result) == outcome(plain) for result in (auto, lookup, staged, trimmed))
    assert lookup.stats.tokens_per_pass > 4
    assert staged.stats.draft_passes < chain.stats.draft_passes


def test_calibration_needs_no_prompts(run, llm, tmp_path):
    assert "held-out" in run("calibrate", "--output", tmp_path / "own", "--tokens", "200", "--max-tokens", "20")[0]
    assert len(read(llm, tmp_path / "own").order) >= 150


def test_ctrl_c_keeps_the_texts_that_are_finished(llm):
    calls = []

    def advance(tokens):
        calls.append(tokens)
        if len(calls) == 3:
            raise KeyboardInterrupt

    assert len(generate_texts(llm, iter([[5]] * 99), 999, SamplingParams(seed=0, max_tokens=5), advance)) == 3


def test_a_version_1_file_opens_whole(checkpoint):
    llm = LLM(checkpoint(), checkpoint(), calibration=SAMPLE)
    a, b, c = llm.encode("abc")
    resources = llm._runtime.resources
    assert read(llm, SAMPLE).model == "sample"
    assert resources.heads.shortlist(True).head.members == {0, 1, a, b, c}
    assert resources.corpora.ngrams.top((a, b))[0][1] == c
    assert [guess.token for guess in resources.retrieval(1, False)[1].guess((c, a, b), ())] == [c]


def test_another_tokenizer_is_refused(checkpoint):
    with pytest.raises(DrafttreeError, match="made for 'sample', which has another tokenizer"):
        LLM(checkpoint(reverse=True), calibration=SAMPLE)


def test_damage_anywhere_is_refused_or_harmless(llm, tmp_path):
    data, path, whole = SAMPLE.read_bytes(), tmp_path / "damaged", read(llm, SAMPLE).checksum()
    refused = 0
    for place in range(len(data)):
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]):
            path.write_bytes(damaged)
            try:
                assert read(llm, path).checksum() == whole  # Only the model's name may have changed.
            except DrafttreeError as error:
                assert str(path) in str(error)
                refused += 1
    assert refused >= 2 * len(data) - len("sample")


def test_files_of_other_kinds_and_versions_are_refused(llm, checkpoint, tmp_path):
    sample = read(llm, SAMPLE)
    files.write_calibration(tmp_path / "unsound", dataclasses.replace(sample, order=sample.order + 1000))
    safetensors.numpy.save_file({}, tmp_path / "newer", {"format": files.FORMAT, "version": "99"})
    for path, pattern in {
        tmp_path / "unsound": "damaged",
        tmp_path / "newer": "version '99'; upgrade",
        tmp_path / "absent": "missing",
        checkpoint() / "model.safetensors": "not a calibration file",
    }.items():
        with pytest.raises(DrafttreeError, match=pattern):
            read(llm, path)


def test_a_records_settings_are_applied_or_named(run, tmp_path):
    record = {"prompt": "Hi", "max_tokens": 7, "ignore_eos": True, "response_format": None, "topic": "x"}
    (tmp_path / "in.jsonl").write_text(3 * (json.dumps(record) + "\n"))
    out, err = run(
        "calibrate", "--input", tmp_path / "in.jsonl", "--output", tmp_path / "own", "--tokens", "9", "--json"
    )
    assert json.loads(out)["fitted_tokens"] == 7
    assert "in.jsonl: 'topic'." in err and "Only 2 of 3 prompts" in err and "--draft has no effect" in err
