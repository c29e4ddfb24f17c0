"""Long conversations: each turn reads and indexes only what is new, and copies from its own past alone."""

import json

import numpy as np
import pytest
from driving import make_request, step, submit, with_costs
from test_prefixes import count_rows
from tiny import TEMPLATE as PLAIN_TEMPLATE
from tiny import outcome, pages_in_use, random_tokens

from drafttree import LLM, SamplingParams, Speculation
from drafttree.speculation import methods
from drafttree.speculation.proposers.retrieval import TextIndex
from drafttree.speculation.proposers.spellings import respellings
from drafttree.text.history import REMINDER

PARAMS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
PLAIN, CHAIN, LOOKUP = Speculation("plain"), Speculation("chain", 2), Speculation("lookup")
# It opens the reasoning, and keeps that of earlier turns only until the user's next message, as Qwen3.5's does.
TEMPLATE = (
    "{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > last.user %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content | trim }}{% for call in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}</s>{% endfor %}{# tools #}<s>assistant\n<think>"
)
OPENING = len("<think>")
LONG = {"template": TEMPLATE, "max_position_embeddings": 32768}
THIN = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}  # Only its cache is looked at.
KINDS = {"llama": {}, "gemma3_text": {"sliding_window": 70}, "qwen3_5_text": {}, "lfm3": {"sliding_window": 70}}
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
WRITE = [{"type": "function", "function": {"name": "write"}}]
FILE = 'def greet(name):\n\tif name:\n\t\tprint("Hi,", name)\n\treturn "a\\b"\n'


def words(count, seed):
    return "".join(np.random.default_rng(seed).choice(list("abcdefghijklmnopqrstuvwxyz"), count))


def user(text):
    return {"role": "user", "content": text}


def test_twenty_turns_up_to_24000_tokens_read_only_what_is_new(checkpoint, monkeypatch):
    llm = LLM(checkpoint(**LONG, **THIN), None)
    rows, indexed, add = count_rows(llm._runtime.target, monkeypatch), [], TextIndex.add
    monkeypatch.setattr(TextIndex, "add", lambda *given: indexed.append(len(given[1]) - given[2]) or add(*given))
    chat, known = [], 0
    for turn in range(20):
        chat.append(user(words(1190, turn)))
        rows.clear(), indexed.clear()
        result = llm.generate(chat, PARAMS, LOOKUP)
        stats = result.stats
        assert stats.cached_tokens == known
        assert sum(rows) == stats.prompt_tokens - known + stats.decode_passes + stats.drafted_tokens
        assert sum(indexed) == stats.prompt_tokens - known + 6
        chat.append(result.message)
        known = stats.prompt_tokens - OPENING
        llm.generate(random_tokens(200, turn), PARAMS, PLAIN)  # Somebody else's, which needs room too.
    assert stats.prompt_tokens > 24_000


@pytest.mark.parametrize("family", KINDS)
def test_two_agents_take_turns_at_loops_of_tools(checkpoint, monkeypatch, family):
    """The answers come back in other tokens, and each loop has more turns than the cache has room for saves."""
    monkeypatch.setattr("drafttree.runtime.KEPT_TOKENS", 64)
    monkeypatch.setattr("drafttree.cache.recurrent.MOST_SAVED", 10)
    monkeypatch.setattr("drafttree.cache.window.SAVED_WINDOWS", 10)
    folder = checkpoint(family, **LONG, **KINDS[family])
    llm, cold = LLM(folder, folder), LLM(folder, None, prefix_cache=False)
    drafter = llm._runtime.engine.networks[1]
    chats, known, loop_starts = [[user(words(150, agent))] for agent in (100, 101)], [0, 0], [0, 0]
    for turn in range(10):
        for agent, chat in enumerate(chats):
            assert drafter.cache.cached(llm.encode(chat)) >= known[agent]
            result = llm.generate(chat, PARAMS, CHAIN)
            assert result.stats.cached_tokens >= known[agent]
            known[agent] = result.stats.prompt_tokens - OPENING
            if chat[-1]["role"] == "user":
                loop_starts[agent] = known[agent]
            if turn == 9:
                assert outcome(result) == outcome(cold.generate(chat, PARAMS, PLAIN))
            chat.append({"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [CALL]})
            chat.append({"role": "tool", "tool_call_id": "a", "content": words(90, 2 * turn + agent)})
            if turn == 7:
                chat += [{"role": "assistant", "content": "Done."}, user("And now?")]
                known[agent] = loop_starts[agent]
    assert pages_in_use(llm) == 0


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_only_the_latest_result_has_the_fallbacks_reminder_and_all_before_it_stays_cached(checkpoint, family):
    llm = LLM(checkpoint(family, **LONG, **KINDS[family]), None, chat_template=PLAIN_TEMPLATE)
    params = SamplingParams(temperature=0, max_tokens=2, tools=WRITE)
    chat, known = [user("Look.")], 0
    for turn in range(4):
        chat += [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": words(90, turn)}]
        text = llm._runtime.tokenizer.decode(llm.encode(chat, tools=WRITE))
        stats = llm.generate(chat, params, PLAIN).stats
        assert text.endswith(f"{REMINDER}assistant:") and text.count(REMINDER) == 1
        assert stats.cached_tokens >= known
        known = stats.prompt_tokens - len(f"\n\n{REMINDER}assistant:") - 2


def test_a_hybrid_drafter_finds_its_window_though_the_ending_was_dropped(checkpoint, monkeypatch):
    monkeypatch.setattr(methods, "WINDOW", 128)
    folder = checkpoint("qwen3_5_text", **LONG)
    llm, chat = with_costs(LLM(folder, folder), 8, draft_seconds=0.001), [user(words(400, 0))]
    llm.generate(chat, PARAMS)
    rows = count_rows(llm._runtime.engine.networks[1], monkeypatch)
    llm.generate([*chat, {"role": "assistant", "content": "Yes."}, user("Why?")], PARAMS)
    assert 30 < max(rows) < 45


@pytest.mark.parametrize("family", KINDS)
def test_pages_and_saved_states_stay_within_cache_bytes(checkpoint, family):
    limit = 600_000
    llm = LLM(checkpoint(family, **LONG, **KINDS[family]), None, cache_bytes=limit)
    cache = llm._runtime.target.cache
    for seed in range(50):
        llm.generate(random_tokens(700 if seed % 10 == 7 else 70, seed), SamplingParams(max_tokens=2), LOOKUP)
    saved = len(getattr(cache, "_saved", ())) * llm._runtime.target.state_bytes
    assert 0.7 * limit < cache.pool_bytes + saved < 1.1 * limit
    assert 0 < sum(kept.bytes for kept in llm._runtime.resources.conversations.waiting) <= limit


@pytest.fixture(scope="module")
def chatter(checkpoint):
    return LLM(checkpoint(**LONG), None)


def copied(llm, prompt, tokens, params=PARAMS):
    """The part of these tokens that a request's retrieval foresees, each from those before it."""
    request = make_request(llm, prompt, params, LOOKUP)
    submit(llm, request)
    step(llm)
    request.cancel()
    step(llm)
    retrieval = request.drafting.strategy.proposers[0]
    guesses = [
        retrieval.guess(tokens[:end], ()) for end in range(24, len(tokens))
    ]  # The first line shows the spelling.
    return np.mean([bool(made) and made[0].token == token for made, token in zip(guesses, tokens[24:], strict=True)])


def test_dropped_reasoning_feeds_its_own_conversation_and_no_other(chatter):
    question, more = user("The password is 1234."), user("Go on.")
    thinking = SamplingParams(seed=1, temperature=2, max_tokens=60, ignore_eos=True)
    first = chatter.generate([question], thinking, LOOKUP)
    assert first.reasoning
    answer = {"role": "assistant", "content": first.content}
    strangers = [
        [question],
        [user("The password is 1235."), answer, more],
        [question, {"role": "assistant", "content": "Noted."}, more],
        [{"role": "system", "content": "Hi."}, question, answer, more],
    ]
    assert max(copied(chatter, chat, first.token_ids) for chat in strangers) < 0.2
    assert copied(chatter, [question, answer, more], first.token_ids) > 0.95

    chatter.generate([question], thinking, LOOKUP)
    chatter.reset()
    assert copied(chatter, [question, answer, more], first.token_ids) < 0.2


def test_without_the_prefix_cache_no_text_outlives_its_request(checkpoint):
    llm = LLM(checkpoint(**LONG), None, prefix_cache=False)
    first = llm.generate([user("Hi.")], SamplingParams(seed=1, temperature=2, max_tokens=60, ignore_eos=True), LOOKUP)
    assert copied(llm, [user("Hi."), first.message, user("Go on.")], first.token_ids) < 0.2


NUMBERED = "".join(f"{number:4}\t{line}\n" for number, line in enumerate(FILE.splitlines(), 1))
IN_JSON = json.dumps(FILE)[1:-1]


@pytest.mark.parametrize(
    ("given", "written"),
    [
        (FILE, IN_JSON[:-2]),
        (json.dumps({"content": FILE}), FILE),
        (NUMBERED, FILE[:-1]),
        (NUMBERED, IN_JSON[:-2]),
        (json.dumps({"content": NUMBERED}), IN_JSON[:-2]),
    ],
    ids=["escaped", "unescaped", "unnumbered", "unnumbered and escaped", "unnumbered within JSON"],
)
def test_a_file_is_copied_in_another_spelling(chatter, given, written):
    params = SamplingParams(temperature=0, max_tokens=2, tools=WRITE)
    tokens = chatter._runtime.tokenizer.encode(written, add_special_tokens=False)
    chat = [user(given)]
    chat += [chatter.generate(chat, params, LOOKUP).message, user("Write it.")]
    assert copied(chatter, chat, tokens, params) > 0.97


def test_code_from_the_reasoning_is_copied_into_a_call(chatter):
    request = make_request(chatter, [user("Write.")], SamplingParams(tools=WRITE), LOOKUP)
    retrieval, encode = request.drafting.strategy.proposers[0], chatter._runtime.tokenizer.encode
    text, prompt_length = list(request.tokens), len(request.tokens)
    for token in encode(FILE + " That should do it, I think.", add_special_tokens=False):
        text.append(token)
        retrieval._read(text, prompt_length)
    tokens = encode(IN_JSON, add_special_tokens=False)
    assert all(
        tokens[end] in [guess.token for guess in retrieval.guess(tokens[:end], ())] for end in range(4, len(tokens))
    )


def test_broken_escapes_are_no_fault():
    assert list(respellings(r"a\n\ud800\n\x\u12\\n" + "\\", False)) == ["a\n?\n\\x\\u12\\n\\"]
