"""Has the target generate text, and fits the training-free drafters to it."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from drafttree.drafters.trim import default_size, kept_tokens
from drafttree.formats.calibration import Calibration
from drafttree.llm import LLM, runtime_of
from drafttree.params import Result, SamplingParams, Speculation
from drafttree.speculation.proposers.katz import ORDER, Katz
from drafttree.speculation.proposers.retrieval import CorpusIndex

HELD_OUT_EVERY = 10
TEXTS_AT_ONCE = 32

Text = tuple[list[int], list[int]]  # A prompt, and the tokens generated after it.


def generate_texts(
    llm: LLM,
    prompts: Iterator[list[int]],
    tokens: int,
    params: SamplingParams,
    advance: Callable[[int], None],
    settings: Sequence[Mapping[str, Any]] = (),
) -> list[Text]:
    """Generates at least `tokens` tokens and two texts. Ctrl-C ends it early, with the texts that are finished.

    `settings` holds each prompt's own fields of `params`, and starts again when it runs out.
    """
    asked: list[list[int]] = []
    answers: dict[int, list[int]] = {}
    assert params.max_tokens and params.seed is not None

    def keep(first: int, index: int, result: Result) -> None:
        answers[first + index] = result.token_ids
        advance(len(result.token_ids))

    def params_of(index: int) -> SamplingParams:
        overrides = settings[index % len(settings)] if settings else {}
        return dataclasses.replace(params, **{"seed": (params.seed or 0) + index, **overrides})

    try:
        while (missing := tokens - sum(map(len, answers.values()))) > 0 or len(answers) < 2:
            first = len(asked)
            asked += islice(prompts, min(TEXTS_AT_ONCE, max(2, missing // params.max_tokens)))
            seeded = [params_of(index) for index in range(first, len(asked))]
            # A full batch is bound by arithmetic, so drafting could not pay.
            llm.generate_batch(asked[first:], seeded, Speculation("plain"), on_result=partial(keep, first))
    except KeyboardInterrupt:
        if len(answers) < 2:
            raise
    return [(asked[index], answer) for index, answer in sorted(answers.items())]


def fit(llm: LLM, texts: Sequence[Text], size: int | None) -> tuple[Calibration, dict[str, Any]]:
    """Returns the calibration, which holds no prompt, and how well it covers texts that it was not fitted to."""
    vocabulary, tokenizer = runtime_of(llm).target.vocab_size, runtime_of(llm).tokenizer
    held_out = texts[1::HELD_OUT_EVERY]
    answers = [answer for index, (_, answer) in enumerate(texts) if index % HELD_OUT_EVERY != 1]
    counts = Counter(token for answer in answers for token in answer)
    special = runtime_of(llm).resources.special_tokens
    size = size or default_size(vocabulary)
    kept = kept_tokens(size, vocabulary, [*special, *(token for token, _ in counts.most_common())])
    katz, index = Katz(vocabulary), CorpusIndex.build(answers)
    for answer in answers:
        katz.add(answer)

    hits: Counter[str] = Counter()
    members, default = set(kept.tolist()), set(kept_tokens(size, vocabulary, special).tolist())
    for prompt, answer in held_out:
        text, seen = list(prompt), set(prompt)
        for token in answer:
            hits["vocabulary_coverage"] += token in members
            hits["coverage_with_own_text"] += token in members or token in seen
            hits["default_coverage"] += token in default
            hits["ngram_accuracy"] += katz.top(tuple(text[1 - ORDER :]))[0][1] == token
            text.append(token)
            seen.add(token)
    judged = sum(len(answer) for _, answer in held_out)
    report = {"fitted_tokens": counts.total(), "held_out_tokens": judged, "vocabulary_size": len(kept)}
    calibration = Calibration(
        runtime_of(llm).name, tokenizer.fingerprint(), kept, katz.to_table(), index.tokens, index.order
    )
    return calibration, {**report, **{name: count / judged for name, count in hits.items()}}
