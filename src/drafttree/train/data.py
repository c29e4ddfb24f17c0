"""What the target is given to continue: prompts of its own, or a user's data."""

import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

from drafttree.builtin_prompts import own_openings, own_prompts
from drafttree.errors import DrafttreeError, PromptTooLong
from drafttree.formats.prompts import Entry, as_asked
from drafttree.llm import LLM, runtime_of
from drafttree.params import SamplingParams
from drafttree.train.gather import Example

PROMPT_TOKENS, ANSWER_TOKENS = 96, 160  # The most that the target writes.
PASSAGE_TOKENS = 128  # Plain text is read in pieces of this size.
HELD_OUT_EVERY, MOST_HELD_OUT = 16, 64
ROUNDS = 4  # Through a user's data, if there is time. Only the first is greedy.
MARK = "\ue000"  # Stands in for the user's words, to find where the template puts them.


class PromptSet:
    """The examples of a run. With the same seed, example i is always the same, so a run can resume by number."""

    def __init__(self, llm: LLM, template: Mapping[str, Any] | None, seed: int) -> None:
        self._llm, self._template, self._seed = llm, template, seed
        self._has_encoder = bool(runtime_of(llm).target.max_source)

    def _answer(self, prompt: list[int], number: int, greedy: bool, held_out: bool) -> Example:
        """Held-out answers are greedy, so that their tokens show what exact verification would accept."""
        temperature = 0.0 if greedy or held_out else 0.8
        params = SamplingParams(temperature=temperature, max_tokens=ANSWER_TOKENS, seed=self._seed << 32 | number)
        return Example(prompt, params, held_out)

    def _own_answer(self, number: int, opening: str, rest: str = "") -> Example:
        text = (opening + rest).strip() or "Hello!"
        try:
            prompt = self._encode(as_asked(text, self._llm.has_chat_template))
        except PromptTooLong:
            prompt = self._encode(text[:8])
        return self._answer(prompt, number, number % 2 == 0, _is_held_out(number))

    def _encode(self, prompt: Any) -> list[int]:
        return self._llm.encode(prompt, chat_template_kwargs=self._template)

    def own(self) -> Iterator[Example]:
        """A chat model writes the rest of a user's turn, and then answers it. Others continue built-in prompts."""
        tokenizer = runtime_of(self._llm).tokenizer
        if self._has_encoder:
            raise DrafttreeError("An encoder-decoder cannot write its own sources; give some with --data.")
        if not tokenizer.template:
            return map(self._own_answer, count(), own_prompts(self._seed))
        turn = tokenizer.template.render([{"role": "user", "content": MARK}], self._template or {}).partition(MARK)[0]

        def write(number: int, opening: str) -> Example:
            seed = (self._seed << 32 | number) ^ 1 << 31
            params = SamplingParams(temperature=1.0, top_p=0.95, max_tokens=PROMPT_TOKENS, min_tokens=4, seed=seed)
            prompt = tokenizer.encode(turn + opening, add_special_tokens=False) or self._encode("A")
            return Example(prompt, params, followup=partial(self._own_answer, number, opening))

        return map(write, count(), own_openings(self._seed))

    def given(self, entries: Sequence[Entry], name: str) -> Iterator[Example]:
        """Checks all entries at once. Equal prompts count as one, so that none is both held out and trained on."""
        is_document = not self._has_encoder and all(map(_is_passage, entries))
        if is_document and self._template:
            warnings.warn(f"--chat-template-kwargs has no effect on {name}, which is read as a document.", stacklevel=2)
        found = self._passages(entries) if is_document else self._prompts(entries, name)
        prompts = [list(prompt) for prompt in dict.fromkeys(map(tuple, found))]
        if len(prompts) < 2:
            raise DrafttreeError(f"{name} holds fewer than two different texts; give more, as one is held out.")
        random.Random(self._seed).shuffle(prompts)
        return (
            self._answer(prompt, round * len(prompts) + index, not round, _is_held_out(index))
            for round in range(ROUNDS)
            for index, prompt in enumerate(prompts)
            if not (round and _is_held_out(index))
        )

    def _prompts(self, entries: Sequence[Entry], name: str) -> Iterator[list[int]]:
        """A chat loses its last answer: the drafter must learn the target's own."""
        for entry in entries:
            try:
                prompt: Any = entry.asked(self._llm.has_chat_template)
                while len(prompt) > 1 and isinstance(prompt[-1], dict) and prompt[-1].get("role") == "assistant":
                    prompt = prompt[:-1]
                template = entry.template_kwargs(self._template)
                yield self._llm.encode(prompt, chat_template_kwargs=template, tools=entry.settings.get("tools"))
            except DrafttreeError as error:
                raise DrafttreeError(f"{name}, line {entry.line}: {error}") from error

    def _passages(self, entries: Sequence[Entry]) -> Iterator[list[int]]:
        tokenizer = runtime_of(self._llm).tokenizer
        tokens = tokenizer.encode("\n".join(str(entry.prompt) for entry in entries), add_special_tokens=False)
        size = max(1, min(PASSAGE_TOKENS, self._llm.max_context // 2, len(tokens) // 2))
        opening = [token for token in tokenizer.encode("a")[:1] if token in tokenizer.special_tokens]
        return (opening + tokens[start : start + size] for start in range(0, len(tokens), size))


def _is_passage(entry: Entry) -> bool:
    """Whether an entry is part of a document. Text with a system message or tools is a question."""
    return entry.is_text and not (entry.system or entry.template or entry.settings.get("tools"))


def _is_held_out(number: int) -> bool:
    return number % HELD_OUT_EVERY == 1 and number < HELD_OUT_EVERY * MOST_HELD_OUT
