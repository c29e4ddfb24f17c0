"""`prediction`: a text that the answer probably resembles."""

import dataclasses
import json
import math
import warnings

import openai
import pytest
from driving import with_costs
from serving import Served
from tiny import outcome, pages_in_use, random_tokens

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.bench.remote import Server
from drafttree.speculation.proposers.prediction import PredictedText, Prediction

PLAIN = Speculation("plain")
LETTERS = "abcdefghijklmnopqrstuvwxyz"
TEXT = random_tokens(300, 3)
# Forty lines of eight tokens, which differ only in their last.
LINES = [token for line in range(40) for token in (1, 2, 3, 4, 5, 6, 7, 100 + line)]


def follow(predicted, answer, prompt=(9, 9)):
    """The indices in the answer at which the first guess is wrong, and the counts."""
    proposer, text, misses = Prediction(PredictedText(predicted), len(prompt)), list(prompt), []
    for index, token in enumerate(answer):
        if [guess.token for guess in proposer.guess(text, ())[:1]] != [token]:
            misses.append(index)
        text.append(token)
    return misses, proposer.counts(text)


@pytest.mark.parametrize(
    ("answer", "new", "lost"),
    [
        (TEXT, 0, 0),
        ([*range(500, 520), *TEXT], 20, 0),
        ([*TEXT[:100], 500, *TEXT[101:]], 1, 1),
        ([*TEXT[:100], 500, 501, 502, *TEXT[100:]], 3, 0),
        (TEXT[:100] + TEXT[110:], 0, 10),
        (TEXT[:20] + TEXT[250:], 0, 230),
        (TEXT[150:] + TEXT[:150], 0, 0),
    ],
    ids=["same", "preamble", "replaced", "inserted", "deleted", "long deletion", "moved"],
)
def test_it_finds_its_place_after_an_edit(answer, new, lost):
    misses, counts = follow(TEXT, answer)
    assert len(misses) <= new + (0 if answer == TEXT else 3)
    assert counts == (len(TEXT) - lost, lost)


@pytest.mark.parametrize(
    "answer",
    [[*LINES[:162], 500, *LINES[163:]], [*LINES[:160], 500, 501, *LINES[160:]], LINES[:160] + LINES[168:]],
    ids=["replaced", "inserted", "deleted"],
)
def test_of_equal_lines_it_follows_the_one_that_is_due(answer):
    misses, _ = follow(LINES, answer)
    assert misses and len(misses) <= 2 and all(160 <= index < 169 for index in misses)


def test_a_path_of_guesses_is_followed_as_text_is():
    answer = [*TEXT[:10], 500, *TEXT[14:30]]
    guessing, reading = (Prediction(PredictedText(TEXT), 0) for _ in range(2))
    for length in range(len(answer)):
        assert guessing.guess([], tuple(answer[:length])) == reading.guess(answer[:length], ())
    assert guessing.counts(answer) == reading.counts(answer)


@pytest.mark.parametrize("predicted", [[], [5], [5, 5], [5] * 50])
def test_it_may_end_before_the_answer(predicted):
    assert follow(predicted, [5] * 60)[1] == (len(predicted), 0)


def in_letters(llm, **fields):
    """An answer of letters is tokenized as it was generated."""
    biases = dict.fromkeys(llm.encode(LETTERS), 40.0)
    return SamplingParams(**{"seed": 3, "max_tokens": 120, "logit_bias": biases} | fields)


@pytest.mark.parametrize(
    ("speculation", "least"),
    [(Speculation(), 10), (Speculation(draft_model=False), 10), (Speculation("lookup"), 4.5), (Speculation("rasd"), 7)],
)
def test_an_edited_answer_is_drafted_in_long_runs(checkpoint, speculation, least):
    llm = with_costs(LLM(checkpoint(), checkpoint(disturb=0.015)), 24)
    params = in_letters(llm, logprobs=1)
    plain = llm.generate("Hi", params, PLAIN)
    edited = plain.text[:40] + "12345" + plain.text[43:]
    result = llm.generate("Hi", dataclasses.replace(params, prediction=edited), speculation)
    assert outcome(result) == outcome(plain)
    assert result.stats.tokens_per_pass > least > llm.generate("Hi", params, speculation).stats.tokens_per_pass
    assert (result.stats.accepted_prediction_tokens, result.stats.rejected_prediction_tokens) == (117, 5)
    assert pages_in_use(llm) == 0


@pytest.mark.parametrize("prediction", ["", "x", "Quite another text. " * 9, "</s><s>\ud800"])
def test_a_wrong_prediction_changes_nothing(llm, prediction):
    params = in_letters(llm, max_tokens=30, prediction=prediction)
    plain = llm.generate("Hi", dataclasses.replace(params, prediction=None), PLAIN)
    assert outcome(llm.generate("Hi", params, Speculation("lookup"))) == outcome(plain)


def test_it_is_not_shared(checkpoint):
    llm, sharing = LLM(checkpoint(), None), Speculation("lookup", share=True)
    params = in_letters(llm)
    answer = llm.generate("Hi", params, PLAIN).text
    llm.generate("Hi", dataclasses.replace(params, max_tokens=3, prediction=answer), sharing)
    assert llm.generate("Hi", params, sharing).stats.tokens_per_pass < 1.5


@pytest.mark.parametrize("speculation", [PLAIN, Speculation("tree"), Speculation(budget=0)])
def test_a_method_that_does_not_retrieve_says_so(llm, speculation):
    with pytest.warns(UserWarning, match="prediction has no effect.*auto, lookup, rasd"):
        stats = llm.generate("Hi", SamplingParams(max_tokens=3, prediction="abc"), speculation).stats
    assert stats.accepted_prediction_tokens == stats.rejected_prediction_tokens == 0


def test_its_type_and_size_are_checked(llm):
    with pytest.raises(DrafttreeError, match=r"prediction is \[1\]; give text"):
        SamplingParams(prediction=[1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        llm.generate("Hi", SamplingParams(max_tokens=2, prediction="a" * 512))
    for length, message in ((513, "has 513 tokens, and max_context allows 512"), (10**7, "has at least")):
        with pytest.raises(DrafttreeError, match=f"prediction {message}"):
            llm.generate("Hi", SamplingParams(prediction="a" * length))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_server_counts_it_in_the_usage(checkpoint, llm, tmp_path):
    ask = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "temperature": 0}
    ask["logit_bias"] = {str(token): 40 for token in llm.encode(LETTERS)}

    def counts(usage):
        details = usage.completion_tokens_details
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    with Served(tmp_path, "--model", checkpoint(), "--method", "lookup") as server:
        create = server.client.chat.completions.create
        bare = create(**ask)
        text = bare.choices[0].message.content
        assert counts(bare.usage) == (0, 0)

        whole = create(**ask, n=2, prediction={"type": "content", "content": text + "123"})
        assert (whole.choices[1].message.content, counts(whole.usage)) == (text, (60, 6))
        parts = [{"type": "text", "text": part} for part in (text[:9], text[9:])]
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = create(**ask, **streamed, prediction={"type": "content", "content": parts})
        assert counts(last.usage) == (30, 0) and len(chunks) <= 2 + math.ceil(29 / 6)

        several = {"prompt": ["a", "b"], "max_tokens": 2, "prediction": {"type": "content", "content": "123"}}
        assert (
            sum(json.loads(server.call("/v1/completions", several)[1])["usage"]["completion_tokens_details"].values())
            == 6
        )
        assert Server(server.url, None, {}).connect().generate("a", SamplingParams(max_tokens=2, prediction="1"))

        for wrong in (7, {"type": "file"}, {"type": "content", "content": [{"type": "image_url"}]}, "a" * 600):
            with pytest.raises(openai.BadRequestError) as refusal:
                create(**ask, prediction=wrong)
            assert refusal.value.param == "prediction"


def test_the_flag_and_the_column_do_not_stop_a_batch_from_resuming(run, llm, tmp_path):
    source, target, file = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "answer.txt"
    params = in_letters(llm, max_tokens=20)
    answer = llm.generate("Hi", params, PLAIN).text
    file.write_text(answer + "123")
    flags = ["--input", source, "--output", target, "--raw", "--seed", "3", "--max-tokens", "20"]
    flags += ["--logit-bias", json.dumps(params.logit_bias)]

    source.write_text('{"prompt": "Hi", "prediction": 0.5}\n')
    run("generate", *flags)
    records = [{"prompt": "Hi", "prediction": 0.5}, {"prompt": "Hi"}, {"prompt": "Hi", "prediction": answer}]
    source.write_text("".join(json.dumps(record) + "\n" for record in records))
    assert "has 1 of 3 results already" in run("generate", *flags, "--prediction", file)[1]

    results = list(map(json.loads, target.read_text().splitlines()))
    assert [result.get("prediction") for result in results] == [0.5, None, answer]
    assert len({(result["text"], result["fingerprint"]) for result in results}) == 1
    counts = [[result["stats"][f"{kind}_prediction_tokens"] for kind in ("accepted", "rejected")] for result in results]
    assert counts == [[0, 0], [20, 3], [20, 0]]
