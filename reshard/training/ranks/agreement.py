"""Checks that the ranks of a collective call mean the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from zlib_ng.zlib_ng import crc32

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError

T = TypeVar("T")


def same_or(refusal: str) -> Callable[[T, T], T]:
    """A merge for a step in which all ranks must give equal values."""

    def merge(a: T, b: T) -> T:
        if a != b:
            raise ReshardError(refusal)
        return a

    return merge


def check_same(ours: Mapping[str, object], theirs: Mapping[str, object], advice: str) -> None:
    """Refuse arguments of a collective call that differ between ranks."""
    for key in {**ours, **theirs}:
        if ours.get(key) != theirs.get(key):
            raise ReshardError(f"Some ranks have {key}={ours.get(key)}, and others {key}={theirs.get(key)}. {advice}")


def outline_of(checkpoint: Checkpoint, *options: object) -> int:
    """A checksum by which ranks find out that they mean different tensors."""
    tensors = [(name, checkpoint.origin(name), t.shape, t.dtype.name) for name, t in checkpoint.tensors.items()]
    return crc32(ascii((tensors, options)).encode())


class Identity(NamedTuple):
    """Which checkpoint a rank has opened. Copies of a zarr checkpoint share its id; others are known by their path."""

    location: str
    mark: str

    @staticmethod
    def of(checkpoint: Checkpoint) -> Identity:
        return Identity(checkpoint.location, checkpoint.id or checkpoint.place)

    def check(self, other: Identity) -> None:
        if self.mark != other.mark:
            theirs = "another checkpoint under that path" if other.location == self.location else other.location
            raise ReshardError(
                f"Some ranks load {self.location}, and others {theirs}. Give all ranks the same checkpoint or, "
                "to load several, a process_group for each."
            )
