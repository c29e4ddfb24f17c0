"""Drafters that are trained for one target, and read its hidden states."""

from drafttree.drafters.heads.base import TrainedHead
from drafttree.drafters.heads.redrafter import ReDrafter
from drafttree.drafters.heads.specdec import SpecDrafter

HEADS: dict[str, type[TrainedHead]] = {head.kind: head for head in (ReDrafter, SpecDrafter)}
