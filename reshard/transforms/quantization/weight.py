"""A quantised weight: its stored tensors, and which part of the plain weight each of their elements is for."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from math import prod
from typing import NamedTuple

from reshard.checkpoint.tensor import Tensor
from reshard.sharding.box import Shape
from reshard.transforms.moves import Move

CODES = "codes"  # the role of the codes themselves


class Axis(NamedTuple):
    """One index of a stored tensor is for ``span`` indices of the plain weight's ``dim``."""

    dim: int
    span: int | Fraction = 1


Axes = tuple[Axis | None, ...]  # for each dim of a stored tensor; None where it does not run along the weight


class WeightPart(NamedTuple):
    """The codes, or one side tensor."""

    name: str
    tensor: Tensor
    axes: Axes


class QuantizedWeight(NamedTuple):
    name: str  # in the plain model
    plain: Tensor  # its values, as float32
    parts: Mapping[str, WeightPart]  # by role, the codes first

    def replaced_by(self, tensor: Tensor) -> Move:
        return Move(tuple(part.name for part in self.parts.values()), (self.name,), lambda _: [tensor])


def along(*spans: int | Fraction) -> Axes:
    return tuple(Axis(dim, span) for dim, span in enumerate(spans))


def axes_of_codes(codes: Tensor, span: int | Fraction) -> Axes:
    """The axes of codes that are packed along the last dim."""
    return along(*(1,) * (len(codes.shape) - 1), span)


def axes_of_side(side: Tensor, block: Shape) -> Axes:
    """The axes of a tensor that has one element for each block, or one in all."""
    return (None,) * len(side.shape) if prod(side.shape) == 1 else along(*block[: len(side.shape)])
