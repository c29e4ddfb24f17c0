"""`drafttree bench --study`."""

import json
import shutil
from pathlib import Path

import pytest

from drafttree import DrafttreeError, Speculation
from drafttree.bench import studies
from drafttree.formats.journal import Journal
from drafttree.speculation.shapes import count_nodes

SAMPLE = Path(__file__).parent / "samples" / "study-v1.jsonl"


@pytest.mark.slow
def test_a_study_reports_plots_and_resumes(run, tmp_path):
    flags = ["--study", "length", "--output", tmp_path, "--every", "2", "--max-tokens", "14", "--ignore-eos"]
    report = json.loads(run("bench", *flags, "--json")[0])
    assert report == json.loads((tmp_path / "length-t1.json").read_text())
    assert (tmp_path / "length-t1.png").read_bytes().startswith(b"\x89PNG")
    assert [(row["x"], row["method"]) for row in report["rows"]] == [
        (length, method) for length in (2, 3, 4, 5) for method in ("sd", "spectr", "rsd-c", "rsd-s")
    ]

    journal = tmp_path / "length-t1.jsonl"
    whole = journal.read_bytes()
    journal.write_bytes(whole[: len(whole) // 2])
    assert "rsd-s" in run("bench", *flags)[0]
    assert journal.read_bytes().startswith(whole[: len(whole) // 2].rpartition(b"\n")[0])
    assert len(journal.read_bytes().splitlines()) == len(whole.splitlines())
    resumed = json.loads((tmp_path / "length-t1.json").read_text())
    assert [row["block_efficiency"] for row in resumed["rows"]] == [row["block_efficiency"] for row in report["rows"]]
    assert "other params" in run("bench", *flags, "--seed", "9", status=2)[1]


def test_every_tree_of_the_budget_study_has_its_budget():
    for setting in studies.design("budget", Speculation())[1:]:
        own = setting.speculation
        assert (count_nodes(own.branching) if own.branching else (own.width or 1) * own.depth) == setting.x


def test_figures_are_ratios_of_totals():
    runs = [{"decode_tokens": tokens, "decode_passes": 10, "decode_seconds": 1.0} for tokens in (20, 30, 40)]
    plain = [{"decode_tokens": 30, "decode_seconds": 2.0}] * 3
    row = studies.summarize(studies.Setting(4, "1x4", 4, Speculation("sd")), runs, plain, cost_ratio=0.05)
    assert row["block_efficiency"] == {"value": 3, "low": 2, "high": 4}
    assert (row["memory_bound_speedup"]["value"], row["measured_speedup"]["value"]) == pytest.approx((2.5, 2))


def test_a_version_1_journal_opens_whole(tmp_path):
    path = Path(shutil.copy(SAMPLE, tmp_path))
    identity = json.loads(path.read_text().splitlines()[0])["identity"]
    identity["params"]["added_in_a_later_release"] = None
    records = Journal(path, identity).records
    assert [(key, record["decode_passes"]) for key, record in records.items()] == [("0 plain ", 47), ("0 sd 1x2", 19)]

    path.write_text("not a journal\n")
    with pytest.raises(DrafttreeError, match="damaged"):
        Journal(path, identity)
    assert path.read_text() == "not a journal\n"


def test_a_field_added_since_counts_only_away_from_its_default(tmp_path):
    path = Path(shutil.copy(SAMPLE, tmp_path))
    identity = json.loads(path.read_text().splitlines()[0])["identity"]
    identity["params"]["added"] = True
    assert len(Journal(path, identity, {"params": {"added": True}}).records) == 2
    identity["params"]["added"] = False
    with pytest.raises(DrafttreeError, match="other params"):
        Journal(path, identity, {"params": {"added": True}})


def test_a_refused_study_does_not_block_its_retry(run, tmp_path):
    flags = ["--study", "length", "--output", tmp_path, "--every", "6", "--max-tokens", "2"]
    assert "needs a draft model" in run("bench", *flags, "--draft", "none", status=2)[1]
    assert not list(tmp_path.iterdir())
    assert "rsd-s" in run("bench", *flags)[0]


def test_a_journal_without_measurements_goes_to_the_next_study(tmp_path):
    """Version 0.1 left such a header behind when it refused a study."""
    path = tmp_path / "journal.jsonl"
    path.write_text(SAMPLE.read_text().splitlines(keepends=True)[0])
    Journal(path, {"engine": "another"}).add("key", {"tokens": 1})
    assert Journal(path, {"engine": "another"}).records == {"key": {"tokens": 1}}
