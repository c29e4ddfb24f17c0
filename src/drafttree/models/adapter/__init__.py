"""Any other causal model that transformers knows, on the torch back end. Loading checks what it can verify."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from drafttree.backends.torch.ops import TorchOps
from drafttree.errors import DrafttreeError, first_line
from drafttree.formats.checkpoint import Checkpoint
from drafttree.models.adapter.opaque import OpaqueAdapter
from drafttree.models.adapter.paged import PagedAdapter
from drafttree.models.adapter.wrapped import Wrapped
from drafttree.models.base import Feed, Model, chain
from drafttree.models.loader import check_fits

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


def _load(checkpoint: Checkpoint, ops: TorchOps) -> Wrapped:
    tensors = checkpoint.tensors.values()
    check_fits(checkpoint.name, sum(ops.weight_bytes(tensor, None) for tensor in tensors), ops.as_ops())
    config = checkpoint.config.get("text_config") or checkpoint.config
    transformers.logging.disable_progress_bar()
    try:
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=ops.dtype(max(tensors, key=lambda tensor: tensor.count).dtype),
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


def _fault(model: Model, wrapped: Wrapped) -> str | None:
    """Compares each answer with its text run alone."""
    tokens = np.random.default_rng(0).integers(wrapped.vocab_size // 16, wrapped.vocab_size // 4, 5 + len(PARENTS))
    for text, found in _answers(model, tokens.tolist()):
        expected = wrapped.ops.to_numpy(wrapped.run(text, [len(text) - 1], None)[0][0])
        error = float(np.abs(found - expected).mean() / expected.std())
        if not error <= TOLERANCES[wrapped.dtype]:
            return f"its logits are off by {error:.1%} of their spread"
    return None


def load_adapted(checkpoint: Checkpoint, ops: TorchOps) -> Model:
    """Tries each adapter, most capable first, and returns the first whose logits are right."""
    wrapped = _load(checkpoint, ops)
    reason = ""
    ways: dict[str, Callable[[], Model]] = {
        "under a tree mask": lambda: PagedAdapter(wrapped, "trees"),
        "when rejected tokens are taken out of its cache": lambda: PagedAdapter(wrapped, "chains"),
        "when it goes on from its own cache": lambda: OpaqueAdapter(wrapped, in_chunks=True),
        "when it goes on from its own cache, a token at a time": lambda: OpaqueAdapter(wrapped, in_chunks=False),
    }
    for way, make in ways.items():
        try:
            model = make()
            fault = _fault(model, wrapped)
        except Exception as error:  # An architecture can refuse a mask or a cache in any way.
            fault = f"it fails ({first_line(error):.120})"
        if not fault:
            if reason:
                using = "verifies chains only" if model.verifies == "chains" else "decodes without speculation"
                warnings.warn(f"{checkpoint.name} {using}: {reason}.", stacklevel=2)
            return model
        reason = reason if "own cache" in way else f"{way}, {fault}"
    raise DrafttreeError(f"Cannot run {checkpoint.name}: {way}, {fault}. Use another model.")
