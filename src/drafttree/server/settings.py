"""What an operator chooses, and the limits that are fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from drafttree.params import SamplingParams, Speculation

MAX_CHOICES = 512  # n, times the prompts of one request.
CHOICES_AT_ONCE = 16  # The choices of one request that run together. It is also the limit of n.
MAX_ALTERNATIVES = 20  # Beside each token's logprob.
MAX_STOPS, MAX_STOP_CHARACTERS = 256, 256
MAX_WARNINGS = 32
LARGE_BODY_BYTES = 64 << 10  # Larger bodies wait for each other, and not in front of small ones.
LARGE_BODIES_HELD = 32  # The memory for all of them, in bodies of the largest size.
QUIET_SECONDS = 5.0  # A stream that has sent nothing for this long sends a keep-alive.
STORE_BYTES, STORE_RESPONSES = 64 << 20, 4096  # What `previous_response_id` can refer to.


@dataclass(frozen=True, kw_only=True)
class Settings:
    names: Sequence[str]  # That requests may give as the model. Answers carry the first.
    api_key: str | None = field(default=None, repr=False)
    host: str = "127.0.0.1"
    cors_origins: Sequence[str] = ()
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

    def template_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {**(self.template or {}), **given}
