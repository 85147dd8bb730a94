"""Megatron's two sets of names.

A module's ``state_dict`` numbers its layers and experts. The keys of a distributed checkpoint stack them on leading
dims instead, and call the norms as Transformer Engine's fused layers do::

    decoder.layers.3.mlp.experts.local_experts.5.linear_fc1.weight
    decoder.layers.mlp.experts.experts.linear_fc1.weight                [3, 5]

    decoder.layers.3.input_layernorm.weight
    decoder.layers.self_attention.linear_qkv.layer_norm_weight          [3]
"""

import re
from collections.abc import Iterable, Sequence

from reshard.models.names import MEGATRON_EMBEDDING

OUTPUT_LAYER = "output_layer.weight"
LAYERS = "decoder.layers."
EXPERTS = "mlp.experts.experts."

LAYER_NUMBER = re.compile(r"(?<=decoder\.layers\.)\d+(?=\.)")
_STACKED_LAYERS = re.compile(r"decoder\.(?:layers|deepstack_merger_list)\.(?!\d+\.)")
# Sequential experts are numbered modules. Transformer Engine's grouped ones are numbered parameters.
EXPERT_NUMBER = re.compile(r"(?<=\.local_experts\.)\d+(?=\.)|(?:(?<=fc[12]\.weight)|(?<=fc[12]\.bias))\d+$")
FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
SHARDED_OBJECT = re.compile(r"(?P<key>.+)/shard_[\d.]*_[\d.]*")
CHAINED = r"(?:chained_(?P<optimizer>\d+)\.)?"  # one of several optimizers
STATE = re.compile(
    rf"{CHAINED}optimizer\.state\.(?P<kind>param|fp32_param|exp_avg|exp_avg_sq|momentum_buffer)\.(?P<key>.+)"
)
PER_RANK = re.compile(rf"{CHAINED}optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)\.(?P<rest>.+)")


def sharded_object_name(key: str, position: Sequence[int] = (), grid: Sequence[int] = ()) -> str:
    """The name of one cell in a grid of objects, such as the one for layer 3 of 4."""
    return f"{key}/shard_{'.'.join(map(str, position or [0]))}_{'.'.join(map(str, grid or [1]))}"


def state_name(kind: str, key: str) -> str:
    return f"optimizer.state.{kind}.{key}"


def stacked_dims(key: str) -> int:
    """How many of a key's leading dims count layers and experts."""
    return bool(_STACKED_LAYERS.search(key)) + (EXPERTS in key)


def is_megatron_model(names: Iterable[str]) -> bool:
    inner = (name.removeprefix("language_model.") for name in names)
    return any(name == MEGATRON_EMBEDDING or (name.startswith(LAYERS) and ".linear_" in name) for name in inner)
