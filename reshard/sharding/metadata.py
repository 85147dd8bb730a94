"""A shard is a box and its owner."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

from reshard.errors import InvalidError
from reshard.sharding.box import Box, Shape

if TYPE_CHECKING:
    import torch

_DEVICE_TYPES = "cpu|cuda|meta|xpu|mps|xla|hpu|mtia|npu|mlu|musa|hip|ipu|ve|maia|privateuseone"
_PLACEMENT = re.compile(
    rf"(?:(?:rank:(?P<rank>\d{{1,10}})|(?P<worker>[^/:\s]+))/)?(?P<device>(?:{_DEVICE_TYPES})(?::\d{{1,10}})?)"
)


@lru_cache(maxsize=1 << 16)
def _parse_placement(text: str) -> re.Match[str]:
    # Like torch, take a bare rank to mean that rank's CPU.
    match = _PLACEMENT.fullmatch(f"{text}/cpu" if re.fullmatch(r"rank:\d+", text) else text)
    if match is None:
        raise InvalidError(
            f"{text!r} is not a placement. Write it like 'rank:1/cuda:0', 'worker/cpu', 'cuda:0' or 'cpu'."
        )
    return match


@dataclass(frozen=True, init=False)
class DevicePlacementSpec:
    """A device and, optionally, the rank or worker that it belongs to: ``DevicePlacementSpec("rank:1/cuda:0")``."""

    device: str

    def __init__(self, device: PlacementLike) -> None:
        object.__setattr__(self, "device", placement_text(device))

    def __str__(self) -> str:
        return self.device


PlacementLike: TypeAlias = "str | DevicePlacementSpec | torch.device"


def placement_text(placement: PlacementLike) -> str:
    """The one spelling of a placement. torch's devices, remote devices and placement specs print as one too."""
    return _parse_placement(str(getattr(placement, "device", placement) if _is_spec(placement) else placement))[0]


def _is_spec(placement: object) -> bool:
    return type(placement).__name__ == DevicePlacementSpec.__name__


def _counts(label: str, values: Iterable[int]) -> Shape:
    try:
        counts = tuple(map(operator.index, values))
    except TypeError:
        raise InvalidError(f"{label} must be a list of whole numbers, not {values!r}.") from None
    if counts and min(counts) < 0:
        raise InvalidError(f"{label} must not be negative, but is {list(counts)}.")
    return counts


@dataclass(frozen=True, init=False, slots=True)
class ShardMetadata:
    """Where a shard lies in its tensor, and who holds it.

    ``local_offsets`` is where it lies in its rank's local tensor. It is all zeros unless the rank holds several boxes.
    ``shard_sizes`` is torch's name for ``shard_lengths``.
    """

    shard_offsets: Shape
    shard_lengths: Shape
    placement: str | None
    local_offsets: Shape = field(compare=False, repr=False)

    def __init__(
        self,
        shard_offsets: Iterable[int],
        shard_lengths: Iterable[int] | None = None,
        placement: PlacementLike | None = None,
        *,
        shard_sizes: Iterable[int] | None = None,
        local_offsets: Iterable[int] | None = None,
    ) -> None:
        given = [lengths for lengths in (shard_lengths, shard_sizes) if lengths is not None]
        if len(given) != 1:
            raise InvalidError("Give either shard_lengths or its other name, shard_sizes.")
        offsets, lengths = _counts("shard_offsets", shard_offsets), _counts("shard_lengths", given[0])
        local = (0,) * len(offsets) if local_offsets is None else _counts("local_offsets", local_offsets)
        for label, values in (("shard_lengths", lengths), ("local_offsets", local)):
            if len(values) != len(offsets):
                raise InvalidError(
                    f"shard_offsets {list(offsets)} and {label} {list(values)} must both have one number for each dim."
                )
        object.__setattr__(self, "shard_offsets", offsets)
        object.__setattr__(self, "shard_lengths", lengths)
        object.__setattr__(self, "placement", None if placement is None else placement_text(placement))
        object.__setattr__(self, "local_offsets", local)

    @property
    def shard_sizes(self) -> Shape:
        return self.shard_lengths

    @property
    def box(self) -> Box:
        return Box(self.shard_offsets, self.shard_lengths)

    @property
    def rank(self) -> int | None:
        rank = self.placement and _parse_placement(self.placement)["rank"]
        return int(rank) if rank else None

    def to_json(self) -> dict[str, Any]:
        document = {
            "shard_offsets": list(self.shard_offsets),
            "shard_lengths": list(self.shard_lengths),
            "placement": self.placement,
        }
        return document | {"local_offsets": list(self.local_offsets)} if any(self.local_offsets) else document


@dataclass(frozen=True, eq=False)
class LocalShard:
    """A tensor that is one shard of a larger one."""

    tensor: torch.Tensor
    metadata: ShardMetadata

    def __post_init__(self) -> None:
        if tuple(self.tensor.shape) != self.metadata.shard_lengths:
            raise InvalidError(
                f"The tensor has shape {list(self.tensor.shape)}, "
                f"but its metadata gives the lengths {list(self.metadata.shard_lengths)}. They must be equal."
            )
