"""The ways in which a framework rearranges one weight. Each is a view, with its inverse."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError
from reshard.models.families.family import Model
from reshard.sharding.box import Shape, replaced
from reshard.transforms.recipes import geometry
from reshard.transforms.reshape import reshape
from reshard.transforms.views import concat, narrow


class Form(Protocol):
    """``shape`` is always the one before packing. Equal forms must compare equal."""

    def packed_shape(self, shape: Shape) -> Shape: ...

    def pack(self, tensor: Tensor) -> Tensor: ...

    def unpack(self, tensor: Tensor, shape: Shape) -> Tensor: ...


@dataclass(frozen=True)
class Padded:
    """With zeros after its last row."""

    rows: int

    def packed_shape(self, shape: Shape) -> Shape:
        return replaced(shape, 0, self.rows)

    def pack(self, tensor: Tensor) -> Tensor:
        return geometry.pad_to(tensor, 0, self.rows)

    def unpack(self, tensor: Tensor, shape: Shape) -> Tensor:
        return geometry.trim_to(tensor, 0, shape[0])


@dataclass(frozen=True)
class Folded:
    """With its rows dealt into ``parts`` along a new first dim."""

    parts: int

    def packed_shape(self, shape: Shape) -> Shape:
        return replaced(shape, 0, self.parts, shape[0] // self.parts)

    def pack(self, tensor: Tensor) -> Tensor:
        return reshape(tensor, self.packed_shape(tensor.shape))

    def unpack(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape != self.packed_shape(shape):
            raise InvalidError(f"The shape {list(tensor.shape)} should be {list(self.packed_shape(shape))}.")
        return reshape(tensor, shape)


@dataclass(frozen=True)
class Rotary:
    """With each head's rotary rows in pairs where Hugging Face has halves, or else the other way round."""

    head_dim: int
    rotated: range | None = None  # the rows of a head, if not all
    in_pairs: bool = True

    def packed_shape(self, shape: Shape) -> Shape:
        return shape

    def pack(self, tensor: Tensor) -> Tensor:
        return self._reordered(tensor, to_halves=not self.in_pairs)

    def unpack(self, tensor: Tensor, shape: Shape) -> Tensor:
        geometry.check_length(tensor, 0, shape[0], f"{shape[0] // self.head_dim} heads of {self.head_dim}")
        return self._reordered(tensor, to_halves=self.in_pairs)

    def _reordered(self, tensor: Tensor, *, to_halves: bool) -> Tensor:
        heads = tensor.shape[0] // self.head_dim
        if self.rotated in (None, range(self.head_dim)):
            return geometry.reorder_rotary(tensor, 0, heads, to_halves=to_halves)
        assert self.rotated is not None
        by_head = reshape(tensor, replaced(tensor.shape, 0, heads, self.head_dim))
        start, stop = self.rotated.start, self.rotated.stop
        rotated = geometry.reorder_rotary(narrow(by_head, 1, start, stop - start), 1, 1, to_halves=to_halves)
        parts = [narrow(by_head, 1, 0, start), rotated, narrow(by_head, 1, stop, self.head_dim - stop)]
        return reshape(concat([part for part in parts if part.shape[1]], 1), tensor.shape)


def latent_rotary_pairs(model: Model) -> dict[str, Rotary]:
    """For latent attention, which rotates only the last rows of each query and of the latent."""
    query, rotated = model.axes["heads"].width, model.config.size("qk_rope_head_dim")
    widths = {"q": query, "q_up": query, "kv_down": model.axes["kv_rank_and_rotary"].length}
    return {role: Rotary(width, range(width - rotated, width)) for role, width in widths.items()}
