"""The public `LLM`."""

import os
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, cast

from drafttree.backends import open_backend
from drafttree.backends.ops import PAGE_TOKENS
from drafttree.drafters.base import Drafter
from drafttree.drafters.loading import load_drafter
from drafttree.engine.engine import Engine, networks, page_bytes, state_pages
from drafttree.engine.intake import Intake
from drafttree.engine.request import Request
from drafttree.errors import DrafttreeError
from drafttree.formats.calibration import read_calibration
from drafttree.formats.checkpoint import Checkpoint
from drafttree.models import load_model, needs_adapter, open_target
from drafttree.models.base import Model
from drafttree.models.generation import read_defaults
from drafttree.models.partners import find_partner
from drafttree.params import Chunk, Prompt, Result, SamplingParams, Speculation, check_choice, check_integer
from drafttree.speculation.proposers.corpus import read_texts
from drafttree.speculation.resources import Resources
from drafttree.trace import write_trace

Location = str | os.PathLike[str]

# Of the memory that is free once the weights are loaded. On torch, growing the cache copies it.
CACHE_SHARE = {"native": 0.5, "torch": 0.33}
KEPT_TOKENS = 16384  # Of finished requests, unless the user has set memory aside with cache_bytes.


class LLM:
    """A target model with its drafter. It may be used from several threads, whose requests then share passes.

    Args:
        model: A hub name, a folder, a GGUF file, or "owner/repository:file.gguf".
        draft: The same for a draft model, or for a drafter from `drafttree train`; "auto" for the model's usual
            partner, if it has one; None for none.
        weights: "auto" keeps the checkpoint's values exactly; "int8" and "int4" quantize the target.
        backend: "native", "torch", or "auto": torch if it can use CUDA or the model needs transformers, else native.
        device: "auto", "cpu", or a torch device such as "cuda" or "mps".
        threads: None uses the physical cores that the process may use.
        revision: A branch, tag or commit of a hub model.
        max_context: Tokens per request, prompt included. None is the model's own limit.
        cache_bytes: The limit of the KV caches, which grow with use. None is up to half of the free memory.
        calibration: A file from `drafttree calibrate`.
        corpus: Text or JSONL files that retrieval may draft from, for every request.
        prefix_cache: Whether a prompt may start from what earlier requests have read.
        parse_special: Whether a control token that a message spells, such as `<|im_end|>`, becomes that token.
    """

    def __init__(
        self,
        model: Location,
        draft: Location | None = "auto",
        *,
        weights: str = "auto",
        backend: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        revision: str | None = None,
        max_context: int | None = None,
        cache_bytes: int | None = None,
        calibration: Location | None = None,
        corpus: Location | Sequence[Location] = (),
        prefix_cache: bool = True,
        parse_special: bool = False,
    ) -> None:
        check_choice("parse_special", parse_special, (True, False))
        check_choice("prefix_cache", prefix_cache, (True, False))
        ops = open_backend(backend, device, threads)
        check_choice(f"On {ops.name}, weights", weights, ("auto", *ops.formats))
        checkpoint, self._tokenizer = open_target(model, revision, backend)
        if not checkpoint.vocabulary and needs_adapter(checkpoint.config, backend):
            ops = open_backend("torch", device, threads)
            check_choice("For a model that transformers runs, weights", weights, ("auto",))
        self._ops, self._name = ops, checkpoint.name
        target = load_model(checkpoint, ops, None if weights == "auto" else weights)
        defaults = read_defaults(checkpoint, self._tokenizer.end_token, target)
        self._draft_name, drafter = self._load_draft(checkpoint, target, draft)

        models = networks(target, drafter)
        page, spare = page_bytes(models), state_pages(models)
        kept_pages = KEPT_TOKENS // PAGE_TOKENS if cache_bytes is None else None
        if cache_bytes is None:
            cache_bytes = max((spare + 1) * page, int(CACHE_SHARE[ops.backend] * ops.free_bytes()))
        pages = check_integer("cache_bytes", cache_bytes, (spare + 1) * page) // page
        limit = target.max_context
        if max_context is not None:
            limit = check_integer("max_context", max_context, 2, limit)
        limited_by = "max_context" if limit <= (pages - spare) * PAGE_TOKENS else "cache_bytes"
        limit = min(limit, (pages - spare) * PAGE_TOKENS)
        self._resources = self._load_resources(target, drafter, defaults.end_tokens, calibration, corpus)
        self._intake = Intake(target, self._tokenizer, defaults, self._resources, limit, limited_by, parse_special)
        self._engine = Engine(target, drafter, pages, (kept_pages or pages) if prefix_cache else 0)

    def _load_resources(
        self,
        target: Model,
        drafter: Drafter | None,
        end_tokens: frozenset[int],
        calibration: Location | None,
        corpus: Location | Sequence[Location],
    ) -> Resources:
        tokenizer, size = self._tokenizer, target.vocab_size
        calibrated = None
        if calibration is not None:
            calibrated = read_calibration(_path("calibration", calibration), tokenizer.fingerprint(), size)
        files = corpus if isinstance(corpus, list | tuple) else [corpus] * (corpus is not None)
        texts = read_texts([_path("corpus", file) for file in files])
        return Resources(size, drafter, tokenizer, end_tokens, calibrated, texts)

    def _load_draft(
        self, target: Checkpoint, model: Model, draft: Location | None
    ) -> tuple[Location | None, Drafter | None]:
        name = find_partner(target) if draft == "auto" else draft
        try:
            return name, None if name is None else load_drafter(name, model, target.name, self._tokenizer)
        except DrafttreeError as error:
            if draft != "auto":
                raise
            warnings.warn(f"Going on without a draft model. {error}", stacklevel=3)
            return None, None

    def __repr__(self) -> str:
        return f"<LLM {self}>"

    def __str__(self) -> str:
        return f"{self._name}, drafted by {self._draft_name or 'no model'}, on {self._ops.name}"

    @property
    def max_context(self) -> int:
        """The most tokens that a request can hold, prompt included."""
        return self._intake.max_context

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer.template is not None

    def encode(
        self,
        prompt: Prompt,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[int]:
        """The token ids of a prompt. Refuses any prompt that `generate` would."""
        return self._intake.encode(prompt, chat_template_kwargs, SamplingParams(tools=tools)._structure().tools)

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        speculation: Speculation | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        trace: Location | None = None,
    ) -> Result:
        """Continues a prompt: chat messages, raw text (no template is applied), or token ids.

        `trace` names an HTML file to write, which shows each step's tree.
        """
        *_, last = self.stream(prompt, params, speculation, chat_template_kwargs=chat_template_kwargs, trace=trace)
        return cast(Result, last.result)

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        speculation: Speculation | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        trace: Location | None = None,
    ) -> Iterator[Chunk]:
        """Like `generate`, one step at a time. The last chunk carries the result. Leaving early cancels."""
        request = self._intake.request(prompt, params, speculation, chat_template_kwargs)
        chunks = (chunk for _, chunk in self._run([request]))
        if trace is None:
            return chunks
        path = _path("trace", trace)
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise DrafttreeError(f"Cannot write the trace to {path}; name a file in a folder that exists.")
        return self._traced(request, chunks, path, (speculation or Speculation()).method)

    def _traced(self, request: Request, chunks: Iterator[Chunk], path: Path, method: str) -> Iterator[Chunk]:
        steps = request.trace = []
        for chunk in chunks:
            if chunk.result:
                write_trace(path, f"{method}: {self}", steps, chunk.result, self._tokenizer)
            yield chunk

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        speculation: Speculation | Sequence[Speculation] | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        on_result: Callable[[int, Result], object] | None = None,
    ) -> list[Result]:
        """Runs prompts together, and returns their results in the order given.

        `params` and `speculation` are one for all, or one per prompt. `on_result` gets each prompt's index and result
        as soon as it is finished.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Sequence):
            raise DrafttreeError(f"prompts is {prompts!r:.80}; give a list of prompts.")
        settings = zip(
            prompts, _each("params", params, prompts), _each("speculation", speculation, prompts), strict=True
        )
        requests = []
        for index, (prompt, own_params, own_speculation) in enumerate(settings):
            try:
                requests.append(self._intake.request(prompt, own_params, own_speculation, chat_template_kwargs))
            except DrafttreeError as error:
                raise DrafttreeError(f"Prompt {index}: {error}") from error
        results = {}
        with closing(self._run(requests)) as chunks:
            for index, chunk in chunks:
                if chunk.result:
                    results[index] = chunk.result
                    if on_result:
                        on_result(index, chunk.result)
        return [results[index] for index in range(len(requests))]

    def reset(self) -> None:
        """Forgets cached prefixes and shared text. Measured costs and acceptance rates, which hold no text, stay."""
        self._engine.forget()
        self._resources.forget()

    def _run(self, requests: Sequence[Request]) -> Generator[tuple[int, Chunk], None, None]:
        with closing(self._engine.run(requests)) as items:
            for index, item in items:
                if isinstance(item, DrafttreeError):
                    raise item
                yield index, item


def _path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise DrafttreeError(f"{name} is {value!r:.80}; give the path of a file.")
    return Path(value).expanduser()


def _each(name: str, value: Any, prompts: Sequence[Prompt]) -> Sequence[Any]:
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * len(prompts)
    if len(value) != len(prompts):
        raise DrafttreeError(
            f"{name} has {len(value)} entries for {len(prompts)} prompts; give one, or one per prompt."
        )
    return value
