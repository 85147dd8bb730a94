"""The tensor-parallel cuts that follow from a family's declaration."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from math import gcd
from typing import Any

from reshard.errors import ReshardError
from reshard.models.families.cut_only import cut_only_model
from reshard.models.families.family import FUSED_MLP, FUSED_QKV, Model
from reshard.models.families.registry import model_of
from reshard.models.families.weights import Axis
from reshard.models.names import enclosing, tower_of
from reshard.models.naming import Naming, Pack, PackedTensor, packed_tensors
from reshard.models.wrappers import WRAPPERS
from reshard.sharding.box import Shape
from reshard.sharding.placements import Cut, Fused, Shard, chunk

_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(WRAPPERS)})\.")
_SHARING = {"heads": "kv_heads", "linear_value_heads": "linear_key_heads"}  # several of the first use one of the second
_FUSED = (
    FUSED_QKV,
    FUSED_MLP,
    Pack(("shared_gate", "shared_up"), "mlp.shared_expert.gate_up_proj"),
    Pack(("shared_gate", "shared_up"), "mlp.shared_experts.gate_up_proj"),
)


class Indivisible(ReshardError):
    """No cut gives each rank a share that it can compute with."""


def model_to_cut(config: Mapping[str, Any]) -> Model | None:
    """The model of a config, or else the text model in it. None if neither is declared, or has its sizes."""
    for part in (config, config.get("text_config")):
        with suppress(ReshardError):
            if isinstance(part, Mapping) and (model := model_of(part) or cut_only_model(part)):
                return model
    return None


def readable_naming(model: Model) -> Naming:
    """Hugging Face's names, and those that the recipe hf-to-fused gives."""
    return replace(model.hf, packs=(*model.hf.packs, *_FUSED))


def declared_tensors(model: Model, shapes: Mapping[str, Shape]) -> dict[str, PackedTensor]:
    """Those that have a name and shape of the model, under any prefix. There may be several copies, such as an EMA."""
    bare = {name: _WRAPPER.sub("", name) for name in shapes}
    found, naming = {bare[name]: shape for name, shape in shapes.items()}, readable_naming(model)
    layers = _beyond(naming.prefixes["layer"][0], naming.prefixes["text"][0]).partition("{")[0]
    pattern = re.compile(rf"(|.*?\.){re.escape(layers)}\d+\.")
    bodies = dict.fromkeys(match[1] for match in map(pattern.match, found) if match)
    copies = [packed_tensors(model, _around(naming, body), found) for body in bodies if not tower_of(body)]
    # Other parts of a model may have layers with the same names, but they lack the embedding.
    complete = [copy for copy in copies if any(stored.weights[0].role == "embedding" for stored in copy.values())]
    known = {name: stored for copy in complete or copies for name, stored in copy.items()}
    return {name: known[own] for name, own in bare.items() if own in known and known[own].shape == shapes[name]}


def _around(naming: Naming, body: str) -> Naming:
    """With the text model under ``body``, and the other sections beside it or further out."""
    text = naming.prefixes["text"][0]
    outer = list(enclosing(body))
    prefixes = {
        section: [start + _beyond(own[0], text) for start in ([body] if section in ("text", "layer") else outer)]
        for section, own in naming.prefixes.items()
    }
    return replace(naming, prefixes=prefixes)


def _beyond(prefix: str, other: str) -> str:
    """Without the first words that it shares with another."""
    return prefix.removeprefix(next(outer for outer in enclosing(other) if prefix.startswith(outer)))


def cut_of(model: Model, stored: PackedTensor, ranks: int) -> Cut | None:
    """Each rank gets whole heads, and the KV heads of its queries. None for a tensor that it needs whole."""
    if (declared := stored.tp) is None:
        return None
    dim, axes = declared
    dealt = tuple(_dealt(model, axis, ranks, stored.packing.groups > 1) for axis in axes)
    if (cut := _cut(dim, dealt, ranks)) is None:
        raise _indivisible(axes, ranks)
    return cut


def _dealt(model: Model, axis: Axis, ranks: int, interleaved: bool) -> Axis:
    """The axis in the units that ranks get. Only KV heads may be fewer than the ranks, and are then repeated."""
    shared = model.axes.get(_SHARING.get(axis.name, ""))
    if shared and shared.units >= ranks and axis.units % shared.units == 0:
        return Axis(axis.name, shared.units, axis.length // shared.units)
    if axis.name == "kv_heads" and not interleaved:
        fits = axis.units >= ranks or ranks % axis.units == 0
    else:
        fits = axis.units % ranks == 0 if shared else axis.units >= ranks or axis.name == "vocab"
    if not fits:
        raise _indivisible([axis], ranks)
    return axis


@lru_cache(maxsize=256)
def _cut(dim: int, axes: tuple[Axis, ...], ranks: int) -> Cut | None:
    """None if no placement gives each rank its share of each axis."""

    def share(axis: Axis, start: int, rank: int) -> range:
        first, is_repeated = rank * axis.units // ranks, axis.name == "kv_heads" and axis.units < ranks
        held = range(first, first + 1) if is_repeated else chunk(range(axis.units), ranks, rank)
        return range(start + held.start * axis.width, start + held.stop * axis.width)

    lengths = [axis.length for axis in axes]
    starts = list(accumulate(lengths, initial=0))
    shares = [[share(axis, start, rank) for axis, start in zip(axes, starts, strict=False)] for rank in range(ranks)]
    for cut in (Shard(dim), Fused(dim, lengths, gcd(*(axis.width for axis in axes)))):
        if all(cut.runs(starts[-1], ranks, rank) == runs for rank, runs in enumerate(shares)):
            return cut
    return None


def _indivisible(axes: Iterable[Axis], ranks: int) -> Indivisible:
    sizes = dict.fromkeys(f"{axis.name} = {axis.units}" for axis in axes)
    return Indivisible(f"tp={ranks} does not divide {' and '.join(sizes)}")
