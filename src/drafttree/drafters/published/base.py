"""What published heads share."""

from typing import NamedTuple

from drafttree.formats.checkpoint import Checkpoint
from drafttree.models.decoder import Decoder


class Target(NamedTuple):
    """The model that a head is loaded for."""

    model: Decoder
    checkpoint: Checkpoint
