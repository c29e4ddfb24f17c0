"""What an operator chooses, and the limits that are fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from drafttree.params import SamplingParams, Speculation

MAX_CHOICES = 16  # n, times the prompts of one request.
MAX_ALTERNATIVES = 20  # Beside each token's logprob.
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256


@dataclass(frozen=True, kw_only=True)
class Settings:
    names: Sequence[str]  # That requests may give as the model. Answers carry the first.
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 128
    max_body_bytes: int = 2 << 20
    stall_seconds: float = 30.0
    drain_seconds: float = 60.0


@dataclass(frozen=True)
class Defaults:
    """What a replica uses where a request is silent."""

    params: SamplingParams = field(default_factory=SamplingParams)
    speculation: Speculation = field(default_factory=Speculation)
    template: Mapping[str, Any] | None = None
