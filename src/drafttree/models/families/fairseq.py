"""The layers that OPT and BART inherit from fairseq."""

from collections.abc import Sequence
from dataclasses import dataclass

from drafttree.backends.ops import Activation, AttentionOptions, KvShape, Norm, Weight
from drafttree.models.blocks import Attention, Mlp
from drafttree.models.loader import Loader

EPSILON = 1e-5
FIRST_POSITION = 2  # The row of position 0 in the table of learned positions.


@dataclass
class Blocks:
    """Loads blocks by fairseq's names."""

    loader: Loader
    hidden_size: int
    heads: int
    activation: Activation
    norm_first: bool
    bias: bool = True

    def norm(self, name: str) -> Norm:
        return self.loader.layer_norm(name, self.hidden_size, EPSILON)

    def _norms(self, name: str) -> tuple[Norm | None, Norm | None]:
        """The norms before a block and after its residual sum. A model has one or the other."""
        return (self.norm(name), None) if self.norm_first else (None, self.norm(name))

    def positions(self, name: str, count: int) -> Weight:
        return self.loader.linear(f"{name}.embed_positions", FIRST_POSITION + count, self.hidden_size)

    def projections(self, name: str, parts: str) -> Sequence[Weight]:
        return [
            self.loader.linear(f"{name}.{part}_proj", self.hidden_size, self.hidden_size, self.bias) for part in parts
        ]

    def attention(self, kind: type[Attention], name: str, layer: int, parts: str = "qkv") -> Attention:
        head_size = self.hidden_size // self.heads
        norm, norm_after_residual = self._norms(f"{name}_layer_norm")
        return kind(
            projections=self.projections(name, parts),
            output=self.loader.linear(f"{name}.out_proj", self.hidden_size, self.hidden_size, self.bias),
            layer=layer,
            kv_shape=KvShape(self.heads, head_size),
            options=AttentionOptions(head_size**-0.5),
            norm=norm,
            norm_after_residual=norm_after_residual,
        )

    def mlp(self, name: str, intermediate_size: int) -> Mlp:
        norm, norm_after_residual = self._norms(f"{name}.final_layer_norm")
        return Mlp(
            up=self.loader.linear(f"{name}.fc1", intermediate_size, self.hidden_size, self.bias),
            output=self.loader.linear(f"{name}.fc2", self.hidden_size, intermediate_size, self.bias),
            activation=self.activation,
            norm=norm,
            norm_after_residual=norm_after_residual,
        )
