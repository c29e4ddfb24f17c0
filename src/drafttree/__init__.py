"""Tree speculative decoding. The names in `__all__` are the public interface; every submodule is internal."""

from typing import TYPE_CHECKING, Any

from drafttree.drafter import Drafter, DrafterSetup
from drafttree.errors import DrafttreeError
from drafttree.events import CallArguments, CallEnd, CallStart, Reasoning, Text
from drafttree.params import Chunk, Result, SamplingParams, Speculation, Stats, ToolCall

if TYPE_CHECKING:
    from drafttree.llm import LLM

__all__ = [
    "LLM",
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Chunk",
    "Drafter",
    "DrafterSetup",
    "DrafttreeError",
    "Reasoning",
    "Result",
    "SamplingParams",
    "Speculation",
    "Stats",
    "Text",
    "ToolCall",
]


def __getattr__(name: str) -> Any:
    if name == "LLM":  # Imported on first use, so that `drafttree --help` loads no engine.
        from drafttree.llm import LLM

        return LLM
    if name == "__version__":
        from importlib.metadata import version

        return version("drafttree")
    raise AttributeError(f"module 'drafttree' has no attribute {name!r}")
