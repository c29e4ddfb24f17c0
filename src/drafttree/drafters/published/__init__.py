"""Heads that models' publishers and others have trained, in the formats in which they are published."""

from collections.abc import Callable

from drafttree.drafters.base import AnyDrafter
from drafttree.drafters.published import assistant_formats, dflash_formats, eagle3_formats
from drafttree.drafters.published.assistant import Assistant
from drafttree.drafters.published.base import Target
from drafttree.drafters.published.dflash import DFlash
from drafttree.drafters.published.eagle3 import Eagle3
from drafttree.drafters.published.mtp import Mtp
from drafttree.formats.checkpoint import Checkpoint
from drafttree.formats.gguf_checkpoint import GgufMap

# By `head_kind`. Each refuses a head that does not suit the target.
LOADERS: dict[str, Callable[[Checkpoint, Target], AnyDrafter]] = {
    "assistant": Assistant,
    "dflash": DFlash,
    "eagle3": Eagle3,
    "mtp": Mtp,
}
GGUF_ARCHITECTURES: dict[str, GgufMap] = {
    "gemma4-assistant": assistant_formats.GGUF,
    **dflash_formats.GGUF,
    **eagle3_formats.GGUF,
}
