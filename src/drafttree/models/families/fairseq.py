"""The layers that OPT and BART inherit from fairseq."""

from collections.abc import Sequence
from dataclasses import dataclass

from drafttree.backends.ops import Activation, Norm, Weight
from drafttree.models.blocks import Attention, Mlp
from drafttree.models.loader import Loader

EPSILON = 1e-5
FIRST_POSITION = 2  # In the table of learned positions.


@dataclass
class Blocks:
    loader: Loader
    hidden_size: int
    heads: int
    activation: Activation
    norm_first: bool
    bias: bool = True

    def norm(self, name: str) -> Norm:
        return self.loader.layer_norm(name, self.hidden_size, EPSILON)

    def _norms(self, name: str) -> dict[str, Norm]:
        return {"norm" if self.norm_first else "norm_after_residual": self.norm(name)}

    def positions(self, name: str, count: int) -> Weight:
        return self.loader.linear(f"{name}.embed_positions", FIRST_POSITION + count, self.hidden_size)

    def projections(self, name: str, parts: str) -> Sequence[Weight]:
        return [
            self.loader.linear(f"{name}.{part}_proj", self.hidden_size, self.hidden_size, self.bias) for part in parts
        ]

    def attention(self, kind: type[Attention], name: str, layer: int, parts: str = "qkv") -> Attention:
        return kind(
            projections=self.projections(name, parts),
            output=self.loader.linear(f"{name}.out_proj", self.hidden_size, self.hidden_size, self.bias),
            layer=layer,
            score_scale=(self.hidden_size // self.heads) ** -0.5,
            **self._norms(f"{name}_layer_norm"),
        )

    def mlp(self, name: str, intermediate_size: int) -> Mlp:
        return Mlp(
            up=self.loader.linear(f"{name}.fc1", intermediate_size, self.hidden_size, self.bias),
            output=self.loader.linear(f"{name}.fc2", self.hidden_size, intermediate_size, self.bias),
            activation=self.activation,
            **self._norms(f"{name}.final_layer_norm"),
        )
