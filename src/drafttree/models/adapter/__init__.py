"""Any other causal model that transformers knows, on the torch back end. Loading checks what it can verify."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from drafttree.backends.torch.ops import DTYPES, TorchOps
from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.checkpoint import Checkpoint
from drafttree.models.adapter.opaque import OpaqueAdapter
from drafttree.models.adapter.paged import PagedAdapter
from drafttree.models.adapter.widened import NARROW, Widened
from drafttree.models.adapter.wrapped import Wrapped
from drafttree.models.base import Feed, Model, chain

PARENTS = [-1, 0, 0, 1, 2, 2, 4]  # The tree that is checked, and the path of it that is kept.
KEPT = [0, 2, 4, 6]
TOLERANCES = {torch.float32: 0.002, torch.float16: 0.03, torch.bfloat16: 0.1}  # As fractions of the logits' spread.


def knows(config: Mapping[str, Any]) -> bool:
    """Whether transformers has a causal model for this config."""
    name = config.get("model_type")
    classes = str(config.get("architectures") or "ForCausalLM")
    causal = any(ending in classes for ending in ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    plain = not config.get("is_encoder_decoder") and not config.get("quantization_config")
    return isinstance(name, str) and name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and causal and plain


def stored_type(checkpoint: Checkpoint) -> str:
    """The float type of most of a checkpoint's weights, which the model keeps on every device."""
    tensors = checkpoint.tensors.values()
    return max(DTYPES, key=lambda dtype: sum(tensor.count for tensor in tensors if tensor.dtype == dtype))


def weight_bytes(checkpoint: Checkpoint) -> int:
    """The memory of the model that transformers builds, which may leave out tensors such as a vision tower's."""
    count = sum(tensor.count for tensor in checkpoint.tensors.values())
    with suppress(Exception):  # A config can fail in any way, and loading will say how.
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        with torch.device("meta"):
            module = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        count = sum(parameter.numel() for parameter in module.parameters())
    return count * DTYPES[stored_type(checkpoint)].itemsize


def _load(checkpoint: Checkpoint, ops: TorchOps, dtype: torch.dtype) -> Wrapped:
    config = checkpoint.config.get("text_config") or checkpoint.config
    transformers.logging.disable_progress_bar()
    try:
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
            attn_implementation="eager" if config.get("attn_logit_softcapping") else None,  # SDPA leaves it out.
        )
    except Exception as error:  # A config can fail in any way.
        raise DrafttreeError(
            f"transformers cannot load {checkpoint.name} ({first_line(error)}); upgrade it, or use another model."
        ) from error
    if missing := report["missing_keys"]:
        raise DrafttreeError(f"{checkpoint.name} lacks the tensor {min(missing)}; use a whole checkpoint.")
    return Wrapped(module.to(ops.device).eval().requires_grad_(False), ops)


def _path(node: int) -> list[int]:
    return [*_path(PARENTS[node]), node] if node >= 0 else []


def _answers(model: Model, tokens: Sequence[int]) -> Iterator[tuple[list[int], Any]]:
    """Texts with the logits that the model gives after them: at each node of a tree, and after keeping a path."""

    def feed(fed: Sequence[int], parents: Sequence[int], kept: Sequence[int]) -> Any:
        other = model.open()  # A second sequence in the same pass, which the first must not attend to.
        _, rows = model.forward([Feed(other, tokens[-2:], chain(2), 1), Feed(state, fed, parents, len(fed))]).logits
        model.free(other)
        model.commit(state, kept)
        return [model.ops.to_numpy(row.logits)[row.number] for row in rows]

    state = model.open()
    text = list(tokens[:5])
    tree = tokens[5:]
    feed(text, chain(5), range(5))
    if model.verifies != "nothing":
        yield from zip(
            ([*text, *(tree[i] for i in _path(n))] for n in range(len(PARENTS))), feed(tree, PARENTS, KEPT), strict=True
        )
        text += [tree[node] for node in KEPT]
    yield [*text, *tokens[:3]], feed(tokens[:3], chain(3), range(3))[-1]
    model.free(state)


def _disagreement(model: Model, wrapped: Wrapped, tokens: list[int], tolerance: float) -> str | None:
    """Compares each answer with its text run alone."""
    for text, found in _answers(model, tokens):
        expected = wrapped.ops.to_numpy(wrapped.run(text, [len(text) - 1], None)[0][0])
        error = float(np.abs(found - expected).mean() / expected.std())
        if not error <= tolerance:
            return f"its logits are off by {error:.1%} of their spread"
    return None


def _trial_tokens(wrapped: Wrapped) -> list[int]:
    tokens = np.random.default_rng(0).integers(wrapped.vocab_size // 16, wrapped.vocab_size // 4, 5 + len(PARENTS))
    return [int(token) for token in tokens]


def _fault(make: Callable[[], Model], wrapped: Wrapped) -> str | None:
    """What is wrong with an adapter, if anything.

    Rounding in bf16 moves a real model's logits by up to 8% of their spread, and a fault may move them by 1%. So on
    the CPU the comparison is made in fp32. A GPU may have fused kernels, which cannot be widened.
    """
    tokens = _trial_tokens(wrapped)
    if wrapped.dtype not in NARROW or wrapped.ops.remote:
        return _disagreement(make(), wrapped, tokens, TOLERANCES[wrapped.dtype])
    with Widened():
        return _disagreement(make(), wrapped, tokens, TOLERANCES[torch.float32])


def _overflows(wrapped: Wrapped) -> bool:
    with suppress(Exception):  # The adapters' checks will say how it fails.
        return not wrapped.run(_trial_tokens(wrapped), range(5 + len(PARENTS)), None)[0].isfinite().all()
    return False


def load_adapted(checkpoint: Checkpoint, ops: TorchOps) -> Model:
    """Tries each adapter, most capable first, and returns the first whose logits are right."""
    wrapped = _load(checkpoint, ops, DTYPES[stored_type(checkpoint)])
    if wrapped.dtype == torch.float16 and not ops.remote and _overflows(wrapped):
        warnings.warn(f"{checkpoint.name} overflows in fp16, and runs in fp32, in twice the memory.", stacklevel=2)
        del wrapped
        wrapped = _load(checkpoint, ops, torch.float32)
    reason = ""
    ways: dict[str, Callable[[], Model]] = {
        "under a tree mask": lambda: PagedAdapter(wrapped, "trees"),
        "when rejected tokens are taken out of its cache": lambda: PagedAdapter(wrapped, "chains"),
        "when it goes on from its own cache": lambda: OpaqueAdapter(wrapped, in_chunks=True),
        "when it goes on from its own cache, a token at a time": lambda: OpaqueAdapter(wrapped, in_chunks=False),
    }
    for way, make in ways.items():
        try:
            fault = _fault(make, wrapped)
        except Exception as error:  # An architecture can refuse a mask or a cache in any way.
            fault = f"it fails ({first_line(error):.120})"
        if not fault:
            model = make()
            if reason:
                using = "verifies chains only" if model.verifies == "chains" else "decodes without speculation"
                warnings.warn(f"{checkpoint.name} {using}: {reason}.", stacklevel=2)
            return model
        reason = reason if "own cache" in way else f"{way}, {fault}"
    raise DrafttreeError(f"Cannot run {checkpoint.name}: {way}, {fault}. Use another model.")
