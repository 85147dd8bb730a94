"""Live tensors: which boxes of a tensor this rank holds, and in which torch tensors."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parameter import is_lazy

from reshard.checkpoint.dtypes import DType, dtype_named
from reshard.errors import InvalidError, ReshardError
from reshard.interop.torch_specs import dtensor_specs
from reshard.sharding.box import Box, Shape
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.metadata import LocalShard, ShardMetadata

ORDINARY = (torch.Tensor, torch.nn.Parameter)
_TENSORS = (torch.Tensor, LocalShard)
_PLACE_FIELDS = ("global_shape", "global_offsets", "local_offsets", "local_sizes")  # of torch's CheckpointableTensor
_CHUNK_LIST = "__create_chunk_list__"  # with two more methods, it is how DCP asks anything for its shards
_dtype = cache(dtype_named)

# torch gives a strided placement two meanings. These are the specs that fit the local shapes seen so far.
Candidates = dict[Hashable, tuple[MeshShardingSpec, ...]]


class Claim(NamedTuple):
    """What a rank says it holds: its share under a spec, or some boxes, or else the whole tensor."""

    shape: Shape | None  # local shards do not know it
    spec: MeshShardingSpec | None = None
    boxes: tuple[Box, ...] | None = None

    @property
    def is_partial(self) -> bool:
        return self.spec is not None and any(placement.is_partial() for placement in self.spec.placements)


@dataclass(eq=False)
class Holding:
    """A claim of this rank. All tensors that are shaped and cut alike share one, so its arithmetic is done once."""

    claim: Claim
    rank: int

    @cached_property
    def boxes(self) -> list[tuple[Box, int, Any]]:
        """Each box with elements, the local tensor that has it, and its index there unless it is all of that."""
        shape, spec, boxes = self.claim
        if spec is None or shape is None:
            listed = [Box.whole(shape or ())] if boxes is None else boxes
            return [(box, number, None) for number, box in enumerate(listed) if box.numel]
        shards = [shard for shard in spec.local_shards(shape, self.rank) if shard.box.numel]
        return [
            (shard.box, 0, Box(shard.local_offsets, shard.shard_lengths).slices if len(shards) > 1 else None)
            for shard in shards
        ]


class LiveTensor(NamedTuple):
    holding: Holding
    dtype: DType
    locals: Sequence[torch.Tensor]
    value: Any  # as the state has it

    def parts(self) -> dict[Box, torch.Tensor]:
        return {
            box: self.locals[number] if index is None else self.locals[number].detach()[index]
            for box, number, index in self.holding.boxes
        }

    @property
    def memory(self) -> Hashable:
        """The same for tied tensors."""
        if len(self.locals) != 1:
            return id(self.value)
        local = self.locals[0]
        view = local.storage_offset(), local.stride(), local.is_conj(), local.is_neg()
        return self.holding, self.dtype, local.untyped_storage()._cdata, view

    def reduced(self) -> LiveTensor:
        """With its ``Partial`` placements resolved. This is a collective on the tensor's mesh."""
        placements = [Replicate() if placement.is_partial() else placement for placement in self.value.placements]
        return self._replace(locals=[_unwrapped(self.value.detach().redistribute(placements=placements)._local_tensor)])


def is_tensor(value: object) -> bool:
    if isinstance(value, _TENSORS) or hasattr(type(value), _CHUNK_LIST):
        return True
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, LocalShard) for item in value)


def is_placed(value: object) -> bool:
    """Whether it is a local tensor whose fields say where its shards lie in a larger one."""
    return isinstance(value, torch.Tensor) and (
        hasattr(value, "global_shape") and all(hasattr(value, field) for field in _PLACE_FIELDS)
    )


def placed_like(tensor: torch.Tensor, placed: torch.Tensor) -> torch.Tensor:
    """A view of ``tensor`` whose shards lie where those of ``placed`` do."""
    view = tensor.detach()
    for field in _PLACE_FIELDS:
        setattr(view, field, getattr(placed, field))
    return view


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The dense tensor that has the elements."""
    while type(tensor) not in ORDINARY and hasattr(tensor, "__tensor_flatten__"):
        if hasattr(tensor, "trigger_wait"):  # the result of a collective that may still be running
            tensor.trigger_wait()
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        if hasattr(tensor, "fsdp_pre_all_gather") and tensor.ndim:  # a weight may cache a scale to be gathered with
            inner = [part for part in inner if part.ndim]
        if len(inner) != 1 or (inner[0].shape, inner[0].dtype) != (tensor.shape, tensor.dtype):
            raise InvalidError(f"A {type(tensor).__name__} is not one dense tensor. Put its parts in the state.")
        tensor = inner[0]
    if tensor.is_meta:
        raise InvalidError("It is on the meta device, and has no memory. Call to_empty(device=...) on the model first.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidError("It is sparse or nested. Put a dense tensor, or its indices and values, in the state.")
    return tensor


class Describer:
    """Turns the tensors of one state into live tensors."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._holdings: dict[Hashable, Holding] = {}
        self._strided: dict[Holding, tuple[str, Hashable]] = {}
        self.candidates: Candidates = {}

    def describe(self, name: str, value: Any) -> LiveTensor:
        try:
            return self._describe(name, value)
        except InvalidError as error:
            raise ReshardError(f"Cannot use the tensor {name!r}. {error}") from None

    def _describe(self, name: str, value: Any) -> LiveTensor:
        if isinstance(value, DTensor):
            local = value._local_tensor
            if type(local) not in ORDINARY and hasattr(local, _CHUNK_LIST):
                return self._chunked(name, value)
            local = _unwrapped(local)
            return LiveTensor(self.holding_of(name, value), _dtype(local.dtype), (local,), value)
        if type(value) not in ORDINARY and isinstance(value, ShardedTensor):
            dtype = value.metadata().tensor_properties.dtype
            return self.listed(tuple(value.size()), dtype, value.local_shards(), value)
        if is_placed(value):
            return self._placed(value)
        if type(value) not in ORDINARY and hasattr(value, _CHUNK_LIST):
            return self._chunked(name, value)
        if isinstance(value, torch.Tensor):
            if type(value) not in ORDINARY and is_lazy(value):
                raise InvalidError("It is lazy, and has no shape yet. Put its module in the state, or run that once.")
            return LiveTensor(
                self._holding(Claim(tuple(value.shape))), _dtype(value.dtype), (_unwrapped(value),), value
            )
        shards = [value] if isinstance(value, LocalShard) else value
        return self.listed(None, shards[0].tensor.dtype, shards, value)

    def _chunked(self, name: str, value: Any) -> LiveTensor:
        shards = []
        for number, chunk in enumerate(value.__create_chunk_list__()):
            if all(chunk.sizes):
                tensor = value.__get_tensor_shard__(MetadataIndex(name, chunk.offsets, number))
                shards.append(LocalShard(tensor, ShardMetadata(chunk.offsets, chunk.sizes)))
        written = [item.tensor_data for item in value.__create_write_items__(name, value)]
        if not written and not isinstance(value, torch.Tensor):
            raise InvalidError("It has no shards on this rank, and so no shape. Leave it out of this rank's state.")
        shape, dtype = (written[0].size, written[0].properties.dtype) if written else (value.shape, value.dtype)
        return self.listed(tuple(shape), shards[0].tensor.dtype if shards else dtype, shards, value)

    def holding_of(self, name: str, tensor: torch.Tensor) -> Holding:
        """Also for a tensor whose memory cannot be described."""
        if not isinstance(tensor, DTensor):
            return self._holding(Claim(tuple(tensor.shape)))
        spec, local = tensor._spec, tensor._local_tensor
        key = id(spec.mesh), spec.placements, getattr(spec, "shard_order", None), tensor.shape, local.shape
        return self._holdings.get(key) or self._holdings.setdefault(key, self._on_mesh(name, tensor))

    def own_box(self, name: str, tensor: torch.Tensor) -> Box | None:
        """The one box of a tensor subclass that this rank holds, if it holds any elements."""
        holding = self.holding_of(name, tensor)
        if len(holding.boxes) > 1 or holding.claim.is_partial:
            raise ReshardError(
                f"{name!r} is a tensor subclass of several parts, and this rank's share of it is no single box. Shard "
                "it in another way, or leave it out."
            )
        return holding.boxes[0][0] if holding.boxes else None

    def _placed(self, value: Any) -> LiveTensor:
        local, fields = _unwrapped(value).detach(), f"Its CheckpointableTensor fields ({', '.join(_PLACE_FIELDS)})"
        try:
            shape = tuple(map(operator.index, value.global_shape))
            rows = zip(value.global_offsets, value.local_offsets, value.local_sizes, strict=True)
            shards = [[tuple(map(operator.index, numbers)) for numbers in row] for row in rows]
            boxes = [(Box(offsets, sizes), Box(within, sizes)) for offsets, within, sizes in shards]
        except (TypeError, ValueError):
            raise InvalidError(f"{fields} must give a shape, and three tuples of integers for each shard.") from None
        for box, own in boxes:
            if not (box.fits(shape) and own.fits(tuple(local.shape))):
                raise InvalidError(
                    f"{fields} place {own} of the shape {list(local.shape)} at {box} of the shape {list(shape)}, "
                    "which does not fit. Correct them."
                )
        holding = self._holding(Claim(shape, boxes=tuple(box for box, _ in boxes)))
        return LiveTensor(holding, _dtype(local.dtype), [local[own.slices] for _, own in boxes], value)

    def listed(self, shape: Shape | None, dtype: torch.dtype, shards: Sequence[Any], value: object) -> LiveTensor:
        """A tensor of which this rank holds some local shards, ours or torch's."""
        boxes = tuple(Box(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes)) for shard in shards)
        for box, shard in zip(boxes, shards, strict=True):
            if shard.tensor.dtype != dtype or (box.numel and tuple(shard.tensor.shape) != box.lengths):
                raise InvalidError(
                    f"Its shard {box} should be {dtype} of shape {list(box.lengths)}, and is {shard.tensor.dtype} of "
                    f"shape {list(shard.tensor.shape)}. Correct the shard or its ShardMetadata."
                )
        holding = self._holding(Claim(shape, boxes=boxes))
        return LiveTensor(holding, _dtype(dtype), [_unwrapped(shard.tensor) for shard in shards], value)

    def _holding(self, claim: Claim) -> Holding:
        return self._holdings.get(claim) or self._holdings.setdefault(claim, Holding(claim, self._rank))

    def _on_mesh(self, name: str, tensor: DTensor) -> Holding:
        shape, specs = tuple(tensor.shape), dtensor_specs(tensor)
        if not any(hasattr(placement, "split_factor") for placement in tensor.placements):
            return self._holding(Claim(shape, specs[0]))
        holding, key = Holding(Claim(shape, specs[0]), self._rank), (shape, specs[0].mesh, repr(tensor.placements))
        self._strided[holding] = name, key
        self.candidates = common_candidates(self.candidates, {key: tuple(specs)})
        return holding

    def settle(self, candidates: Candidates) -> None:
        """Give each strided tensor the one meaning of its placements that fits the local shapes of all ranks."""
        for holding, (name, key) in self._strided.items():
            if len(candidates[key]) != 1:
                raise ReshardError(
                    f"FSDP2 and distribute_tensor cut the tensor {name!r} of shape {list(holding.claim.shape or ())} "
                    "differently under the same placements, and the local shapes do not show which of them did. "
                    "Pad it so that it divides evenly among the ranks."
                )
            holding.claim = holding.claim._replace(spec=candidates[key][0])
            vars(holding).pop("boxes", None)


def common_candidates(a: Candidates, b: Candidates) -> Candidates:
    return a | {key: tuple(spec for spec in specs if spec in a.get(key, specs)) for key, specs in b.items()}
