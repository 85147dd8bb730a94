"""The order of a GPTModel's ``named_parameters()``, which is the only thing that ties a bucket to its parameters."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

from reshard.formats.megatron.names import EXPERTS, LAYER_NUMBER, LAYERS, OUTPUT_LAYER
from reshard.models.names import MEGATRON_EMBEDDING
from reshard.sharding.box import Shape


def _parameters(*modules: str) -> list[str]:
    return [f"{module}{name}" for module in modules for name in ("weight", "bias")]


_BEFORE = [MEGATRON_EMBEDDING, "embedding.position_embeddings.weight"]
_AFTER = [*_parameters("decoder.final_layernorm."), OUTPUT_LAYER]
_INPUT_NORM = _parameters("self_attention.linear_qkv.layer_norm_")
_EXPERT = _parameters(f"{EXPERTS}linear_fc1.", f"{EXPERTS}linear_fc2.")
_BUFFERS = ["mlp.router.expert_bias", "mlp.router.local_tokens_per_expert"]


class Parameter(NamedTuple):
    """One parameter of the live model: a key, and a position in the key's stacked dims."""

    key: str
    position: Shape = ()


class ModuleChoices(NamedTuple):
    """The choices of modules that change the order."""

    fused_norms: bool  # Transformer Engine keeps the input norm inside linear_qkv
    grouped_experts: bool  # every expert's fc1 comes before any fc2


MODULE_CHOICES = [ModuleChoices(*choices) for choices in product((False, True), repeat=2)]


@dataclass(frozen=True)
class ParameterOrder:
    shapes: Mapping[str, Shape]
    layers: list[dict[str, Parameter]]  # by their names within the layer

    @staticmethod
    def of(shapes: Mapping[str, Shape]) -> "ParameterOrder":
        layers: dict[int, dict[str, Parameter]] = defaultdict(dict)
        for key, shape in shapes.items():
            if number := key.startswith(LAYERS) and LAYER_NUMBER.search(key):
                layers[int(number[0])][key[number.end() + 1 :]] = Parameter(key)
            elif key.startswith(LAYERS) and shape:
                for layer in range(shape[0]):
                    layers[layer][key.removeprefix(LAYERS)] = Parameter(key, (layer,))
        return ParameterOrder(shapes, [layers[number] for number in sorted(layers)])

    def unknown_keys(self) -> list[str]:
        known = {*_order(fused_norms=False), *_EXPERT, *_BUFFERS}
        in_layers = {parameter.key for layer in self.layers for name, parameter in layer.items() if name in known}
        return [key for key in self.shapes if key not in in_layers and key not in (*_BEFORE, *_AFTER)]

    def stage(
        self, modules: ModuleChoices, layers: range, experts: range, *, first: bool, last: bool
    ) -> Iterator[Parameter]:
        """The parameters of one pipeline stage, last to first as the buckets hold them."""
        if last:
            if not first and OUTPUT_LAYER not in self.shapes:
                # A tied output layer is a copy of the embedding, which the two stages keep equal.
                yield Parameter(MEGATRON_EMBEDDING)
            yield from (Parameter(key) for key in reversed(_AFTER) if key in self.shapes)
        for layer in reversed(layers):
            yield from reversed(list(_layer(self.layers[layer], modules, experts)))
        if first:
            yield from (Parameter(key) for key in reversed(_BEFORE) if key in self.shapes)


@cache
def _order(*, fused_norms: bool) -> list[str]:
    """Of the names within a layer. Linear attention has no place here, as several keys share one parameter."""
    from reshard.models.frameworks.megatron.names import LAYER  # only buckets are worth this import

    packs = (pack for pack in LAYER if not pack.roles[0].startswith(("linear_", "conv_", "router_balance")))
    names = (EXPERTS if ".experts." in p.name else p.template(kind) for p in packs for kind in ("weight", "bias", ""))
    return list(dict.fromkeys(names if fused_norms else (*_INPUT_NORM, *names)))


def _layer(layer: Mapping[str, Parameter], modules: ModuleChoices, experts: range) -> Iterator[Parameter]:
    for name in _order(fused_norms=modules.fused_norms):
        if name == EXPERTS:
            stacks = [layer[name] for name in _EXPERT if name in layer]
            for together in [[stack] for stack in stacks] if modules.grouped_experts else [stacks]:
                yield from (Parameter(key, (*index, expert)) for expert in experts for key, index in together)
        elif name in layer:
            yield layer[name]
