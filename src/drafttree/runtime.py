"""A loaded model with everything that generates from it. `LLM` is its public face; front ends use it directly."""

import os
import warnings
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from drafttree.backends import choose_backend, open_backend
from drafttree.backends.ops import PAGE_TOKENS, Ops
from drafttree.drafters.base import AnyDrafter
from drafttree.drafters.choice import candidates
from drafttree.drafters.foreign import ForeignDrafter
from drafttree.drafters.loading import load_drafter
from drafttree.engine.engine import Engine
from drafttree.engine.footprint import Footprint, prefill_rows_of
from drafttree.engine.intake import Intake
from drafttree.engine.loop import EngineLoop, RequestGroup
from drafttree.engine.request import Item, Request
from drafttree.engine.scheduler import MAX_RUNNING
from drafttree.errors import DrafttreeError
from drafttree.formats.calibration import read_calibration
from drafttree.formats.checkpoint import Checkpoint
from drafttree.models import admit_model, is_adapted, load_model, open_target
from drafttree.models.base import Model
from drafttree.models.generation import read_defaults
from drafttree.params import MAX_BUDGET, check_choice, check_integer
from drafttree.speculation.proposers.conversations import Conversations
from drafttree.speculation.proposers.corpus import read_texts
from drafttree.speculation.proposers.external import ExternalDrafter, names_a_class
from drafttree.speculation.resources import Corpora, Resources, TrimmedHeads
from drafttree.speculation.speculator import Speculator
from drafttree.text.infill import Infill, find_infill
from drafttree.text.rewrites import find_rewrites
from drafttree.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]

# How much of the memory that the weights leave free the caches may take. On torch, growing a cache copies it.
CACHE_FRACTION = {"native": 0.5, "torch": 0.33, "triton": 0.5}
# Finished requests' prefixes are kept up to this, unless cache_bytes sets memory aside for more. Long texts raise it.
KEPT_TOKENS = 16384


@dataclass(frozen=True)
class Runtime:
    name: str
    draft_name: Location | None
    ops: Ops
    tokenizer: Tokenizer
    target: Model
    resources: Resources
    intake: Intake
    loop: EngineLoop
    infill: Infill | None

    @property
    def engine(self) -> Engine:
        """To look at. Steps are taken through `loop`."""
        return self.loop.engine


def run_requests(loop: EngineLoop, requests: Sequence[Request]) -> Generator[tuple[int, Item], None, None]:
    """Drives the engine until these are done, and yields their output with their indices. Leaving early cancels."""
    with closing(RequestGroup(loop)) as group:
        group.submit(requests)
        yield from group


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise DrafttreeError(f"{name} is {value!r:.80}; give the path of a file.")
    return Path(value).expanduser()


def _load_draft(
    draft: Location | None, checkpoint: Checkpoint, target: Model, tokenizer: Tokenizer
) -> tuple[Location | None, AnyDrafter | None]:
    if names_a_class(draft):  # It is no network, and joins auto's proposers.
        return draft, None
    if draft != "auto":
        return draft, None if draft is None else load_drafter(draft, target, checkpoint, tokenizer)
    chosen: tuple[str | None, AnyDrafter | None] = None, None
    problems = []
    for name in dict.fromkeys(candidates(target, checkpoint)):
        try:
            chosen = name, load_drafter(name, target, checkpoint, tokenizer)
            break
        except DrafttreeError as error:
            problems.append(str(error))
    if problems:
        outcome = f"with the drafter {chosen[0]}" if chosen[0] else "without a draft model"
        warnings.warn(f"Going on {outcome}. {' '.join(problems)}", stacklevel=4)
    return chosen


def _default_cache_bytes(ops: Ops, footprint: Footprint, max_context: int) -> int:
    size = int(CACHE_FRACTION[ops.backend] * ops.free_bytes())
    if ops.limits.buckets:  # It is allocated at once, so it takes no more than a full batch can use.
        pages = MAX_RUNNING * footprint.pages(max_context, MAX_BUDGET) + KEPT_TOKENS // PAGE_TOKENS
        size = min(size, pages * footprint.page_bytes)
    return max(footprint.pages(1) * footprint.page_bytes, size)


def load_runtime(
    model: Location,
    draft: Location | None,
    *,
    weights: str,
    kv_cache: str,
    backend: str,
    device: str,
    threads: int | None,
    revision: str | None,
    max_context: int | None,
    cache_bytes: int | None,
    calibration: Location | None,
    corpus: Location | Sequence[Location],
    prefix_cache: bool,
    parse_special: bool,
    chat_template: str | None = None,
) -> Runtime:
    """The arguments are those of `LLM`."""
    check_choice("parse_special", parse_special, (True, False))
    check_choice("prefix_cache", prefix_cache, (True, False))
    if max_context is not None:
        max_context = check_integer("max_context", max_context, 2)
    # Checks the arguments before any download. A GPU is not touched until the checkpoint is known to suit it.
    first = open_backend(choose_backend(backend, device, quantized=True), device, threads)
    check_choice(f"On {first.name}, weights", weights, ("auto", *first.formats))
    check_choice(f"On {first.name}, kv_cache", kv_cache, ("auto", *first.kv_caches))
    format = None if weights == "auto" else weights

    def ops_for(checkpoint: Checkpoint) -> Ops:
        if is_adapted(checkpoint, backend):
            check_choice("For a model that transformers runs, weights", weights, ("auto",))
            check_choice("For a model that transformers runs, kv_cache", kv_cache, ("auto",))
            return open_backend("torch", device, threads)
        chosen = choose_backend(backend, device, quantized=checkpoint.is_gguf or {weights, kv_cache} != {"auto"})
        return first if chosen == first.backend else open_backend(chosen, device, threads)

    checkpoint, tokenizer = open_target(model, revision, backend, lambda it: admit_model(it, ops_for(it), format))
    if chat_template is not None:
        tokenizer.use_template(chat_template)
    ops = ops_for(checkpoint)
    target = load_model(checkpoint, ops, format, None if kv_cache == "auto" else "int8", max_context)
    defaults = read_defaults(checkpoint, tokenizer.end_token, target)
    draft_name, drafter = _load_draft(draft, checkpoint, target, tokenizer)
    speculator = Speculator(target, drafter, str(draft_name))

    footprint = Footprint(speculator.networks, prefill_rows_of(target))
    page = footprint.page_bytes
    kept_pages = KEPT_TOKENS // PAGE_TOKENS if cache_bytes is None else None
    limit = target.max_context
    if max_context is not None:
        limit = check_integer("max_context", max_context, 2, limit)
    if cache_bytes is None:
        cache_bytes = _default_cache_bytes(ops, footprint, limit)
    pages = check_integer("cache_bytes", cache_bytes, footprint.pages(1) * page) // page
    limited_by = "max_context" if footprint.pages(limit) <= pages else "cache_bytes"
    limit = footprint.most_tokens(pages, limit)
    rewrites = cache(find_rewrites)
    target.cache.expect_rewrites(partial(rewrites, tokenizer))
    if drafter:
        its_tokenizer = drafter.tokenizer if isinstance(drafter, ForeignDrafter) else tokenizer
        drafter.network.cache.expect_rewrites(partial(rewrites, its_tokenizer))

    calibrated = None
    if calibration is not None:
        calibrated = read_calibration(as_path("calibration", calibration), tokenizer.fingerprint(), target.vocab_size)
    if not isinstance(corpus, list | tuple):
        corpus = [] if corpus is None else [corpus]  # type: ignore[list-item]
    texts = read_texts([as_path("corpus", file) for file in corpus])
    special_tokens = [*defaults.end_tokens, *tokenizer.added_tokens()]
    resources = Resources(
        tokenizer=tokenizer,
        vocab_size=target.vocab_size,
        special_tokens=special_tokens,
        drafter=drafter,
        external_drafter=ExternalDrafter(str(draft), tokenizer, target.vocab_size) if names_a_class(draft) else None,
        corpora=Corpora(tokenizer, target.vocab_size, calibrated, texts),
        heads=TrimmedHeads(drafter, special_tokens, calibrated.vocabulary.tolist() if calibrated else []),
        limits=ops.limits,
        conversations=Conversations(cache_bytes) if prefix_cache else None,
    )
    intake = Intake(target, tokenizer, defaults, resources, limit, limited_by, parse_special)
    engine = Engine(target, speculator, pages, idle_pages=(kept_pages or pages) if prefix_cache else 0)
    infill = find_infill(tokenizer, checkpoint.vocabulary.named if checkpoint.vocabulary else {}, target.vocab_size)
    return Runtime(checkpoint.name, draft_name, ops, tokenizer, target, resources, intake, EngineLoop(engine), infill)
