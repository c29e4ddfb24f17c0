"""A mixture of experts: its settings in a config, and its matrices in any of the layouts that checkpoints have.

| Layout      | A layer's tensors                                             | Found in                        |
| ----------- | ------------------------------------------------------------- | ------------------------------- |
| Modules     | experts.7.gate_proj.weight and so on, or w1, w3 and w2        | Qwen3, Mixtral, LFM2, Nemotron  |
| Stacked     | experts.gate_proj, of [experts, outputs, inputs], and so on   | GGUF                            |
| Fused       | experts.gate_up_proj, with each gate above its up projection  | Qwen3.5, Gemma 4, Granite, GGUF |
| Interleaved | The same, with their rows by turns. Floats are transposed too | gpt-oss                         |
"""

from dataclasses import dataclass, replace
from typing import Any

from drafttree.backends.ops import Activation, Experts, Floats, Routing, Weight
from drafttree.models.config import Config
from drafttree.models.loader import Loader, StoredLinear

MOST_EXPERTS = 2**14
COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")  # The first that a config has counts.
OLDER_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
GRANITE_NAMES = {"gate_up_proj": "input_linear", "down_proj": "output_linear"}  # Beside `experts`, and not within it.


@dataclass(frozen=True)
class Mixture:
    """The sizes and the routing of a model's experts, and their loading."""

    count: int
    hidden_size: int
    width: int  # Of an expert's input and output.
    size: int  # Of its activations.
    routing: Routing
    activation: Activation = "silu"
    gated: bool = True
    biased: bool = False  # Whether the router and the experts have biases.
    interleaved: bool = False

    def router(self, loader: Loader, *names: str) -> Weight:
        """Loads the router, which checkpoints may have under any of these names."""
        name = next((name for name in names if f"{name}.weight" in loader.unused), names[0])
        return loader.linear(name, self.count, self.hidden_size, self.biased)

    def experts(self, loader: Loader, name: str, **by_expert: Floats | float) -> Experts:
        """Loads the experts of the module `name`. `by_expert` are the fields of `Routing` that it has tensors for."""
        if self.gated and self._find_stack(loader, name, "gate_up_proj"):
            fused = self._stacked(loader, name, "gate_up_proj", 2 * self.size, self.width)
            projections = [[self._half(linear, half) for linear in fused] for half in (0, 1)]
        else:
            parts = ("gate_proj", "up_proj") if self.gated else ("up_proj",)
            projections = [self._projection(loader, name, part, self.size, self.width) for part in parts]
        projections.append(self._projection(loader, name, "down_proj", self.width, self.size))
        changes: dict[str, Any] = by_expert
        return loader.experts(list(zip(*projections, strict=True)), self.activation, self.routing._replace(**changes))

    def _projection(self, loader: Loader, name: str, part: str, outputs: int, inputs: int) -> list[StoredLinear]:
        """One of the projections, for each expert."""
        if f"{name}.experts.0.{OLDER_NAMES[part]}.weight" in loader.unused:
            part = OLDER_NAMES[part]
        elif self._find_stack(loader, name, part):
            return self._stacked(loader, name, part, outputs, inputs)
        modules = (f"{name}.experts.{expert}.{part}" for expert in range(self.count))
        return [loader.module(module, outputs, inputs, self.biased) for module in modules]

    def _find_stack(self, loader: Loader, name: str, part: str) -> str:
        """The name of the tensor that holds this projection for all experts. It is empty if there is none."""
        names = [f"{name}.experts.{part}", f"{name}.experts.{part}.weight"]
        if part in GRANITE_NAMES:
            names.append(f"{name}.{GRANITE_NAMES[part]}.weight")
        return next((stored for stored in names if stored in loader.unused), "")

    def _stacked(self, loader: Loader, name: str, part: str, outputs: int, inputs: int) -> list[StoredLinear]:
        """Cuts a stack into its matrices. Nothing of them is read yet."""
        stored = self._find_stack(loader, name, part)
        module = stored.removesuffix(".weight")
        is_transposed = self.interleaved and not loader.is_gguf and loader.unused[stored].dtype != "mxfp4"
        stack = loader.take(stored, self.count, *((inputs, outputs) if is_transposed else (outputs, inputs)))
        bias_name = f"{module}.bias" if loader.is_gguf else f"{module}_bias"
        biases = loader.take(bias_name, self.count, outputs) if self.biased else None
        linears = []
        for expert, factor in enumerate(loader.stack_scales(module, self.count)):
            matrix = replace(stack.item(expert), factor=factor)
            linears.append(
                StoredLinear(matrix.transposed() if is_transposed else matrix, biases and biases.item(expert))
            )
        return linears

    def _half(self, fused: StoredLinear, half: int) -> StoredLinear:
        """The gate (0) or the up projection (1) of one expert."""
        matrix, bias = fused
        if self.interleaved:
            return StoredLinear(matrix.rows_of_each(2, half, 1), bias and bias.rows_of_each(2, half, 1))
        rows = half * self.size, self.size
        return StoredLinear(matrix.rows(*rows), bias and bias.rows(*rows))


def read_mixture(
    config: Config,
    size_key: str,
    active_key: str = "num_experts_per_tok",
    sigmoid: bool = False,
    adjustable: bool = False,
) -> Mixture:
    """Gated SiLU experts, by the config. Routing that we lack, such as by groups of experts, is refused.

    If `adjustable`, the config says whether the chosen experts' scores are normalized, and gives a factor on them.
    """
    config.require({"n_group": (1,), "topk_group": (1,), "scoring_func": ("sigmoid" if sigmoid else "softmax",)})
    if not adjustable:
        config.require({"norm_topk_prob": (True,), "routed_scaling_factor": (1,)})
    count_key = next((key for key in COUNT_KEYS if config.get(key) is not None), COUNT_KEYS[-1])
    count = config.size(count_key, most=MOST_EXPERTS)
    routing = Routing(
        active=config.size(active_key, most=count),
        sigmoid=sigmoid,
        normalized=bool(config.get("norm_topk_prob", True)),
        scales=config.number("routed_scaling_factor", 1),
    )
    hidden_size = config.size("hidden_size")
    return Mixture(count, hidden_size, hidden_size, config.size(size_key), routing)
