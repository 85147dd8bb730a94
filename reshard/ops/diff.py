"""``reshard.diff``: two checkpoints of any formats and layouts, compared a band at a time."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, Unpack

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import Array, bits
from reshard.checkpoint.objects import same_value
from reshard.checkpoint.tensor import Alike, Computed, Tensor
from reshard.distributed.team import Progress, current_team
from reshard.endpoints.reading import ReadOptions, apply_reading, check_reading, open_source, patterns
from reshard.engine.budget import DEFAULT_MAX_MEMORY, Budget
from reshard.engine.lookup import look_up
from reshard.engine.plan import Plan
from reshard.engine.run import run
from reshard.engine.sink import Transfer
from reshard.errors import InvalidError
from reshard.models.place import trim_padding
from reshard.models.ties import with_tied_head
from reshard.sharding.box import Box, Shape
from reshard.sharding.globs import glob
from reshard.storage.places import PathLike
from reshard.text import brief

Kind = Literal["only_in_a", "only_in_b", "shape", "dtype", "values", "object"]


@dataclass(frozen=True)
class Difference:
    name: str
    kind: Kind
    a: str | None = None  # what each side has: a shape and dtype, a value, or the first differing element
    b: str | None = None
    count: int | None = None  # of differing elements
    first_index: Shape | None = None
    largest: float | None = None  # absolute difference; infinite where only one side is NaN


@dataclass(frozen=True)
class Diff:
    """True, like a list, if there is any difference."""

    differences: list[Difference]
    tensors_compared: int
    objects_compared: int
    bytes_compared: int

    @property
    def equal(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return not self.equal


class _Comparison(Alike, Computed):
    """Reading it compares two tensors. It has no values of its own."""

    def __init__(self, name: str, a: Tensor, b: Tensor, tolerance: tuple[float, float] | None, band_bytes: int) -> None:
        super().__init__(a)
        self.name, self.inputs, self._tolerance = name, (a, b), tolerance
        self._part_size = band_bytes // 64  # small, as measuring makes several double-precision copies
        self.difference: Difference | None = None
        self._lock = threading.Lock()

    def compute(self, box: Box, inputs: Sequence[Array], out: Array) -> None:
        a, b = inputs
        if not np.array_equal(a, b):
            for part in Box.whole(box.lengths).bands(self._part_size):
                self._measure(a[part.slices], b[part.slices], part.shifted(box.offsets))

    def _measure(self, a: Array, b: Array, box: Box) -> None:
        differs = np.asarray(a != b)
        if not self.dtype.is_packed:
            a, b = a.view(self.dtype.numpy), b.view(self.dtype.numpy)
        wide = np.complex128 if a.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            if self.dtype.is_packed:  # codes, which are no distance apart without their scales
                distance = np.where(differs, np.inf, 0.0)
            elif a.dtype.kind in "iu":  # exact, even where a double cannot tell the two apart
                distance = np.asarray(bits(np.asarray(np.maximum(a, b) - np.minimum(a, b))), np.float64)
            else:
                x, y = a.astype(wide), b.astype(wide)
                alike = (x == y) | (np.isnan(x) & np.isnan(y))
                distance = np.where(alike, 0.0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))
            if self._tolerance and not self.dtype.is_packed:
                allowed = self._tolerance[0] + self._tolerance[1] * np.nan_to_num(np.abs(b.astype(wide)), posinf=0)
                differs = np.asarray(differs & (distance > allowed))
        if not differs.any():
            return
        index = np.unravel_index(differs.argmax(), differs.shape)
        first = tuple(int(i) + offset for i, offset in zip(index, box.offsets, strict=True))
        count, largest = int(differs.sum()), float(distance[differs].max())
        with self._lock:
            found = Difference(self.name, "values", str(a[index]), str(b[index]), count, first, largest)
            self.difference = _joined(self.difference, found)


def _joined(a: Difference | None, b: Difference) -> Difference:
    """The differing values of two parts of one tensor."""
    if a is None:
        return b
    first = min(a, b, key=lambda difference: difference.first_index or ())
    return replace(first, count=(a.count or 0) + (b.count or 0), largest=max(a.largest or 0.0, b.largest or 0.0))


def diff(
    a: PathLike,
    b: PathLike,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> Diff:
    """Compare names, shapes, dtypes, object entries and bits; with a tolerance, ``|a - b| <= atol + rtol * |b|``.

    The reading options apply to ``a``, and the filters among them to ``b`` too. Raises ``ReshardError``.
    """
    check_reading(reading, diff.__kwdefaults__)
    tolerance = None if atol is None and rtol is None else (_limit("--atol", atol), _limit("--rtol", rtol))
    team = current_team.get()
    budget = Budget.within(max_memory, team.cores)
    first, second = _open_both(a, b, reading)

    differences = list(_outline_differences(first, second))
    settled = {difference.name for difference in differences}
    pairs = [
        _Comparison(name, tensor, second.tensors[name], tolerance, budget.band_bytes)
        for name, tensor in first.tensors.items()
        if name not in settled
    ]
    look_up(pairs)
    run(Plan([Transfer(pair.name, pair, None) for pair in pairs]), team, budget, progress=progress)

    by_name: dict[str, Difference] = {}
    for part in chain.from_iterable(team.gather([pair.difference for pair in pairs if pair.difference])):
        by_name[part.name] = _joined(by_name.get(part.name), part)
    differences += [by_name[name] for name in first.tensors if name in by_name]
    objects = len(first.objects.keys() & second.objects.keys())
    return Diff(differences, len(pairs), objects, sum(tensor.nbytes for tensor in pairs))


def _limit(option: str, given: float | None) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= (limit := float(given or 0)) < math.inf:
            return limit
    raise InvalidError(f"{option} must be a finite number of 0 or more, not {brief(given)}.")


def _open_both(a: PathLike, b: PathLike, reading: ReadOptions) -> tuple[Checkpoint, Checkpoint]:
    stored_a, stored_b = open_source(a, reading), open_source(b)
    # B may have the names that A has after --strip-prefix, while the filters are written for those before.
    prefix = reading.get("strip_prefix") or ""
    prefixes = {"", prefix, f"{prefix}."} if prefix else {""}
    first = apply_reading(stored_a, reading, other_names=stored_b.names)
    include, exclude = patterns(reading.get("include")) or ["*"], patterns(reading.get("exclude"))

    def matches(name: str, globs: list[str]) -> bool:
        return any(glob(pattern).fullmatch(start + name) for pattern in globs for start in prefixes)

    in_first = set(first.names)
    kept = [
        name for name in stored_b.names if name in in_first or (matches(name, include) and not matches(name, exclude))
    ]
    second = stored_b.only(set(kept))
    second = apply_reading(second, {"replicas": reading.get("replicas")})

    if any(tensor.shape != second.tensors.get(name, tensor).shape for name, tensor in first.tensors.items()):
        first, second = trim_padding(first), trim_padding(second)
    for name in first.tensors.keys() ^ second.tensors.keys():  # a tied head is there, even where it is not stored
        first, second = with_tied_head(first, name), with_tied_head(second, name)
    return first, second


def _outline_differences(a: Checkpoint, b: Checkpoint) -> Iterator[Difference]:
    """The differences that show without reading a tensor."""

    def outline(checkpoint: Checkpoint, name: str) -> str | None:
        if tensor := checkpoint.tensors.get(name):
            return f"{tensor.dtype} {list(tensor.shape)}"
        return brief(checkpoint.objects[name]()) if name in checkpoint.objects else None

    for name in dict.fromkeys([*a.names, *b.names]):
        kind: Kind | None
        if name in a.tensors and name in b.tensors:
            x, y = a.tensors[name], b.tensors[name]
            kind = "shape" if x.shape != y.shape else "dtype" if x.dtype is not y.dtype else None
        elif name in a.objects and name in b.objects:
            kind = None if same_value(a.objects[name](), b.objects[name]()) else "object"
        else:
            kind = "only_in_b" if outline(a, name) is None else "only_in_a" if outline(b, name) is None else "object"
        if kind:
            yield Difference(name, kind, outline(a, name), outline(b, name))
