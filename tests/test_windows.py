"""Caches that cannot go on from any prefix: sliding windows, and recurrent states in a chat."""

import functools

import numpy as np
import pytest
from test_faults import BASE, PLAIN, vary
from tiny import outcome, pages_in_use, random_tokens

from drafttree import LLM, Speculation

TREE = Speculation("tree", 12)
LONG = {"max_position_embeddings": 8192, "sliding_window": 70}
# As Qwen3.5's does, it opens the reasoning, or an empty one, and drops it from earlier turns.
THINKING = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}</s>{% endfor %}"
    "<s>assistant\n<think>{{ '</think>' if enable_thinking is false }}"
)


@pytest.fixture(scope="module")
def pair_of(checkpoint):
    return functools.cache(
        lambda family, **options: LLM(checkpoint(family, **LONG), checkpoint(family, disturb=0.01, **LONG), **options)
    )


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "lfm3", "mistral"])
def test_a_layer_keeps_only_its_window(checkpoint, family):
    llm = LLM(checkpoint(family, **LONG), None, prefix_cache=False)
    llm.generate(random_tokens(3000), BASE, PLAIN)
    cache = llm._runtime.target.cache
    assert (len(cache._pages), len(cache.windows._users), pages_in_use(llm)) == (95, 9, 0)  # 70 + 192 tokens


def test_the_cache_limit_counts_only_the_window(checkpoint):
    folder = checkpoint("gemma3_text", **LONG)  # Two of its three layers slide.
    page = 32 * LLM(folder, None)._runtime.target.token_bytes
    assert [LLM(folder, None, cache_bytes=pages * page).max_context for pages in (3, 40)] == [3 * 32, 100 * 32]


def test_prefixes_are_reused_where_their_window_is_kept(checkpoint):
    llm, cold = (LLM(checkpoint("gemma3_text", **LONG), None, prefix_cache=cache) for cache in (True, False))
    text = random_tokens(7000)
    turn = [*text, *llm.generate(text, BASE, PLAIN).token_ids, 5]
    prompts = [turn, text, [*text[:100], 1], [*text[:5000], 1], [*text[:5000], 0]]
    results = [llm.generate(prompt, BASE, PLAIN) for prompt in prompts]
    cached = [result.stats.cached_tokens for result in results]
    assert (cached[:3], 3000 < cached[3] < 4200, cached[4]) == ([7029, 6999, 100], True, 5000)
    assert list(map(outcome, results)) == [outcome(cold.generate(prompt, BASE, PLAIN)) for prompt in prompts]
    assert len(llm._runtime.target.cache.windows._users) < 150  # The text has 219 pages.


@pytest.mark.parametrize("family", ["gemma4_text", "lfm3"])
def test_branching_texts_under_eviction_equal_plain_decoding(pair_of, family):
    cold = pair_of(family, prefix_cache=False)
    llm = pair_of(family, cache_bytes=40 * cold._runtime.engine.scheduler.footprint.page_bytes)
    random, texts, cached = np.random.default_rng(0), [random_tokens(400)], 0
    for round in range(12):
        stems = [texts[index] for index in random.integers(len(texts), size=3)]
        cuts = [len(stem) if random.random() < 0.5 else random.integers(1, len(stem)) for stem in stems]
        prompts = [
            stem[:cut][:600] + random_tokens(random.integers(1, 90), round)
            for stem, cut in zip(stems, cuts, strict=True)
        ]
        results = llm.generate_batch(prompts, vary(seed=round), TREE)
        assert list(map(outcome, results)) == list(map(outcome, cold.generate_batch(prompts, vary(seed=round), PLAIN)))
        texts = texts[-2:] + [prompt + result.token_ids for prompt, result in zip(prompts, results, strict=True)]
        cached += sum(result.stats.cached_tokens for result in results)
    assert (cached > 3000, pages_in_use(llm)) == (True, 0)


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}])
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm3", "granitemoehybrid"])
def test_turn_two_reads_only_the_last_answer_and_the_new_message(checkpoint, family, options):
    folders = [checkpoint(family, template=THINKING, disturb=disturb) for disturb in (0, 0.01)]
    llm, cold = LLM(*folders), LLM(folders[0], None, prefix_cache=False)
    chat = [{"role": "user", "content": "A ferry came in at noon. " * 10}]
    first = llm.generate(chat, BASE, TREE, chat_template_kwargs=options)
    chat += [{"role": "assistant", "content": "Ferries."}, {"role": "user", "content": "Shorter, please."}]
    tokens = llm.encode(chat, chat_template_kwargs=options)
    before_the_answer = first.stats.prompt_tokens - len("<think></think>" if options else "<think>")
    assert llm._runtime.resources.drafter.network.cache.cached(tokens) == before_the_answer
    second = llm.generate(chat, BASE, TREE, chat_template_kwargs=options)
    assert second.stats.cached_tokens == before_the_answer
    assert outcome(second) == outcome(cold.generate(chat, BASE, PLAIN, chat_template_kwargs=options))
