"""The order of a GPTModel's ``named_parameters()``, which is the only thing that ties a bucket to its parameters."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from reshard.formats.megatron.names import EMBEDDING, EXPERTS, LAYER_NUMBER, LAYERS, OUTPUT_LAYER
from reshard.sharding.box import Shape


def _parameters(*modules: str) -> list[str]:
    return [f"{module}{name}" for module in modules for name in ("weight", "bias")]


_BEFORE = [EMBEDDING, "embedding.position_embeddings.weight"]
_AFTER = [*_parameters("decoder.final_layernorm."), OUTPUT_LAYER]
_INPUT_NORM = _parameters("self_attention.linear_qkv.layer_norm_")
_PROJECTION = _parameters("self_attention.linear_proj.")
_REST_OF_LAYER = [
    *_parameters("self_attention.linear_qkv.", "self_attention.q_layernorm.", "self_attention.k_layernorm."),
    *_parameters("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_", "mlp.linear_fc1.", "mlp.linear_fc2."),
    *_parameters("mlp.router."),
    EXPERTS,
    "mlp.shared_experts.gate_weight",
    *_parameters("mlp.shared_experts.linear_fc1.", "mlp.shared_experts.linear_fc2."),
]
_EXPERT = _parameters(f"{EXPERTS}linear_fc1.", f"{EXPERTS}linear_fc2.")
_BUFFERS = ["mlp.router.expert_bias", "mlp.router.local_tokens_per_expert"]


class Parameter(NamedTuple):
    """One parameter of the live model: a key, and a position in the key's stacked dims."""

    key: str
    position: Shape = ()


class Spec(NamedTuple):
    """The choices of modules that change the order."""

    fused_norms: bool  # Transformer Engine keeps the input norm inside linear_qkv
    grouped_experts: bool  # every expert's fc1 comes before any fc2


SPECS = [Spec(*choices) for choices in product((False, True), repeat=2)]


@dataclass(frozen=True)
class Model:
    shapes: Mapping[str, Shape]
    layers: list[dict[str, Parameter]]  # by their names within the layer

    @staticmethod
    def of(shapes: Mapping[str, Shape]) -> "Model":
        layers: dict[int, dict[str, Parameter]] = defaultdict(dict)
        for key, shape in shapes.items():
            if number := key.startswith(LAYERS) and LAYER_NUMBER.search(key):
                layers[int(number[0])][key[number.end() + 1 :]] = Parameter(key)
            elif key.startswith(LAYERS) and shape:
                for layer in range(shape[0]):
                    layers[layer][key.removeprefix(LAYERS)] = Parameter(key, (layer,))
        return Model(shapes, [layers[number] for number in sorted(layers)])

    def unknown_keys(self) -> list[str]:
        known = {*_INPUT_NORM, *_PROJECTION, *_REST_OF_LAYER, *_EXPERT, *_BUFFERS}
        in_layers = {parameter.key for layer in self.layers for name, parameter in layer.items() if name in known}
        return [key for key in self.shapes if key not in in_layers and key not in (*_BEFORE, *_AFTER)]

    def stage(self, spec: Spec, layers: range, experts: range, *, first: bool, last: bool) -> Iterator[Parameter]:
        """The parameters of one pipeline stage, last to first as the buckets hold them."""
        if last:
            if not first and OUTPUT_LAYER not in self.shapes:
                # A tied output layer is a copy of the embedding, which the two stages keep equal.
                yield Parameter(EMBEDDING)
            yield from (Parameter(key) for key in reversed(_AFTER) if key in self.shapes)
        for layer in reversed(layers):
            yield from reversed(list(_layer(self.layers[layer], spec, experts)))
        if first:
            yield from (Parameter(key) for key in reversed(_BEFORE) if key in self.shapes)


def _layer(layer: Mapping[str, Parameter], spec: Spec, experts: range) -> Iterator[Parameter]:
    start = _PROJECTION + _INPUT_NORM if spec.fused_norms else _INPUT_NORM + _PROJECTION
    for name in start + _REST_OF_LAYER:
        if name == EXPERTS:
            stacks = [layer[name] for name in _EXPERT if name in layer]
            for together in [[stack] for stack in stacks] if spec.grouped_experts else [stacks]:
                yield from (Parameter(key, (*index, expert)) for expert in experts for key, index in together)
        elif name in layer:
            yield layer[name]
