"""Drafters from outside the package."""

import json

import pytest
from driving import with_costs
from tiny import outcome, pages_in_use

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation

PARAMS = SamplingParams(seed=0, temperature=0.7, max_tokens=40, ignore_eos=True, logprobs=1)
SOURCE = """
class Knowing:
    def __init__(self, setup):
        assert setup.decode(setup.encode("é")) == "é"
        self.answer = setup.encode("Hi") + {answer}

    def guess(self, text, path):
        if [*text, *path] != self.answer[: len(text) + len(path)]:
            return {{}}
        right = self.answer[len(text) + len(path) :][:1]
        return {{7: 0.05}} | dict.fromkeys(right, 0.9)

class Raising(Knowing):
    def guess(self, text, path):
        return 1 / 0

class OutOfRange(Knowing):
    def guess(self, text, path):
        return {{10**6: 0.5}}

class TakesNoSetup:
    guess = Knowing.guess
"""


@pytest.fixture
def plain(llm, tmp_path, monkeypatch):
    result = llm.generate("Hi", PARAMS, Speculation("plain"))
    (tmp_path / "mine.py").write_text(SOURCE.format(answer=result.token_ids))
    monkeypatch.chdir(tmp_path)
    return result


def test_as_a_method_and_as_the_drafter_of_auto(checkpoint, plain):
    llm = with_costs(LLM(checkpoint(), "mine:Knowing"), 8)
    for speculation in (Speculation("mine:Knowing", 6), Speculation("mine:Knowing"), Speculation()):
        result = llm.generate("Hi", PARAMS, speculation)
        assert outcome(result) == outcome(plain)
        assert result.stats.tokens_per_pass > 4
    assert llm.generate("Hi", PARAMS, Speculation(draft_model=False)).stats.tokens_per_pass < 2


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mine:Raising", "raised ZeroDivisionError in guess"),
        ("mine:OutOfRange", "guessed {1000000: 0.5}.* below 258"),
        ("mine:TakesNoSetup", r"TypeError in __init__\(setup\)"),
        ("mine:Missing", "Cannot import .*AttributeError"),
        ("absent:Drafter", "Cannot import .*ModuleNotFoundError"),
        ("json:JSONDecoder", "no method guess"),
    ],
)
def test_a_mistake_is_named_and_harms_no_other_request(llm, plain, name, words):
    bystander = llm.stream("Hi", PARAMS)
    next(bystander)
    with pytest.raises(DrafttreeError, match=words):
        llm.generate("Hi", PARAMS, Speculation(name, 4))
    assert outcome(list(bystander)[-1].result) == outcome(plain)
    assert pages_in_use(llm) == 0


def test_on_the_command_line(run, plain):
    flags = ["--raw", "--seed", "0", "--temperature", "0.7", "--max-tokens", "40", "--ignore-eos", "--json"]
    result = json.loads(run("generate", "Hi", "--method", "mine:Knowing", "--budget", "6", *flags)[0])
    assert result["token_ids"] == plain.token_ids
    assert result["stats"]["decode_passes"] < 10
    report = json.loads(run("bench", "--methods", "mine:Knowing:6,tree:3", "--max-tokens", "3", "--json")[0])
    assert "mine:Knowing:6" in json.dumps(report)
