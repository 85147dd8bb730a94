"""``reshard.verify``: read everything, and list all the damage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, starmap
from operator import mul
from typing import Unpack

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.shards import StoredArray
from reshard.checkpoint.tensor import Tensor, crop
from reshard.distributed.team import Progress, current_team
from reshard.endpoints.reading import (
    ReadOptions,
    apply_changes,
    apply_filters,
    apply_precision,
    check_reading,
    open_source,
)
from reshard.engine.budget import DEFAULT_MAX_MEMORY, Budget
from reshard.engine.checksums import ChecksumError
from reshard.engine.lookup import look_up, stored_parts
from reshard.engine.plan import Plan
from reshard.engine.run import run
from reshard.engine.sink import Transfer
from reshard.engine.units import Band
from reshard.errors import DamagedError, InvalidError, ReshardError
from reshard.formats.unsupported import UnsupportedError, unsupported_entries
from reshard.sharding.box import Box, Shape
from reshard.storage.blob import Blob
from reshard.storage.places import PathLike
from reshard.text import count, some


@dataclass(frozen=True)
class Damage:
    name: str | None  # of the entry, if the damage lies in one
    box: Box | None
    file: str | None
    message: str


@dataclass(frozen=True)
class Verification:
    """True if no damage was found. Of ``bytes_read``, only ``bytes_checked`` have a checksum."""

    damage: list[Damage]
    format: str | None = None
    tensors: int = 0
    objects: int = 0
    bytes_read: int = 0
    bytes_checked: int = 0

    @property
    def ok(self) -> bool:
        return not self.damage

    def __bool__(self) -> bool:
        return self.ok


class _Findings:
    """One worker's. ``parts`` has the name and the box of each tensor, or part of one, that it reads."""

    def __init__(self, parts: Mapping[Tensor, tuple[str, Box]]) -> None:
        self._parts = parts
        self._damage: list[Damage] = []
        self._mismatches: dict[tuple[Blob, int], dict[int, ChecksumError]] = {}  # by extent and block
        self.not_finite: list[tuple[str, Shape, int]] = []  # the first index and the count, for each band

    def check_finite(self, tensor: Tensor, box: Box, elements: Array) -> None:
        if tensor.dtype.is_packed or tensor.dtype.numpy.kind in "biu":
            return
        if (bad := ~np.isfinite(elements.view(tensor.dtype.numpy))).any():
            name, part = self._parts[tensor]
            first = np.add(np.unravel_index(bad.argmax(), box.lengths), box.shifted(part.offsets).offsets)
            self.not_finite.append((name, tuple(map(int, first)), int(bad.sum())))

    def note(self, error: DamagedError, band: Band | None) -> None:
        if band:
            name, part = self._parts[band.transfer.tensor]
            self._damage.append(Damage(name, band.box.shifted(part.offsets), error.file, str(error)))
        elif isinstance(error, ChecksumError):
            self._mismatches.setdefault((error.extent.blob, error.extent.start), {})[error.block] = error

    def damage(self) -> Iterator[Damage]:
        """With every shard that lies in a block that failed. One may hold many, as in a flat optimizer partition."""
        yield from self._damage
        unblamed = {error for errors in self._mismatches.values() for error in errors.values()}
        for tensor, (name, part) in self._parts.items() if unblamed else ():
            for box in tensor.spec.tiling(tensor.shape):
                for error in chain.from_iterable(starmap(self._failed_under, stored_parts(tensor, box))):
                    unblamed.discard(error)
                    yield Damage(name, box.shifted(part.offsets), error.file, str(error.extent.mismatch(error.block)))
        yield from (Damage(error.tensor, None, error.file, str(error)) for error in unblamed)

    def _failed_under(self, array: Tensor, box: Box) -> Iterator[ChecksumError]:
        assert isinstance(array, StoredArray)
        extent, first = array.extent, array.offset + sum(map(mul, box.offsets, array.strides))
        if failed := self._mismatches.get((extent.blob, extent.start)):
            last = first + sum(map(mul, box.lengths, array.strides)) - sum(array.strides) + array.dtype.itemsize - 1
            yield from filter(None, map(failed.get, range(first // extent.block_size, last // extent.block_size + 1)))


def verify(
    path: PathLike,
    *,
    finite: bool = False,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> Verification:
    """Check coverage, stored shapes, replicas and checksums; with ``finite``, also that no value is NaN or infinite.

    Damage is returned, not raised. Raises ``ReshardError`` for a path that is no checkpoint, and for an
    entry that reshard cannot read, of which it can say neither that it is sound nor that it is damaged.
    """
    check_reading(reading, verify.__kwdefaults__)
    team = current_team.get()
    budget = Budget.within(max_memory, team.cores)
    try:
        with team.failing_together():  # one worker may miss a file that the others see
            checkpoint = _open(path, reading)
            team.gather(None)
    except DamagedError as error:
        return Verification([Damage(None, None, error.file, str(error))])

    parts, damage = _readable_parts(checkpoint)
    findings = _Findings(parts)
    plan = Plan(
        [Transfer(name, t, partial(findings.check_finite, t) if finite else None) for t, (name, _) in parts.items()]
    )
    run(plan, team, budget, progress=progress, on_damage=findings.note)
    damage += chain.from_iterable(team.gather(list(findings.damage())))
    damage += _sum_not_finite(list(chain.from_iterable(team.gather(findings.not_finite))))
    damage += _other_damage(checkpoint)
    order = {name: position for position, name in enumerate(checkpoint.names)}
    damage = sorted(dict.fromkeys(damage), key=lambda item: (order.get(item.name or "", -1), item.box or ()))
    counts = len(checkpoint.tensors), len(checkpoint.objects), plan.source.nbytes, plan.source.checksummed_bytes
    return Verification(damage, checkpoint.format, *counts)


def _open(path: PathLike, reading: ReadOptions) -> Checkpoint:
    """With its damaged entries still in it."""
    try:
        stored = open_source(path, reading)
    except UnsupportedError as error:
        raise ReshardError(str(error)) from None
    chosen = apply_filters(stored, reading)
    if entries := unsupported_entries(chosen):
        first = next(iter(entries.values()))
        raise ReshardError(f"Cannot check {count(len(entries), 'entry', 'entries')}: {some(entries)}. {first}")
    return apply_precision(apply_changes(chosen, reading, stored), reading)


def _readable_parts(checkpoint: Checkpoint) -> tuple[dict[Tensor, tuple[str, Box]], list[Damage]]:
    """The tensors and shards that can be looked up, and why the others cannot."""
    tensors = checkpoint.distinct_tensors
    with suppress(DamagedError):
        look_up(list(tensors.values()))
        return {tensor: (name, tensor.box) for name, tensor in tensors.items()}, []
    parts, damage = dict[Tensor, tuple[str, Box]](), []
    for name, tensor in tensors.items():
        try:
            tensor.check_coverage()
            boxes = list(tensor.spec.tiling(tensor.shape))
        except (DamagedError, InvalidError) as error:
            damage.append(Damage(name, None, None, str(error)))
            continue
        readable = []
        for box in boxes:
            try:
                list(stored_parts(tensor, box))
            except DamagedError as error:
                damage.append(Damage(name, box, error.file, str(error)))
            else:
                readable.append(box)
        parts |= {crop(tensor, box): (name, box) for box in ([tensor.box] if readable == boxes else readable)}
    return parts, damage


def _sum_not_finite(findings: list[tuple[str, Shape, int]]) -> Iterator[Damage]:
    for name, group in groupby(sorted(findings), key=lambda finding: finding[0]):
        _, indices, counts = zip(*group, strict=True)
        values = count(sum(counts), "value is", "values are")
        yield Damage(name, None, None, f"{values} NaN or infinite, the first at {list(indices[0])}.")


def _other_damage(checkpoint: Checkpoint) -> Iterator[Damage]:
    """In object entries, assets, and the files that only other tools read."""
    yield from (Damage(name, None, error.file, str(error)) for name, error in checkpoint.damage.items())
    reads = {
        **checkpoint.objects,
        **{key: lambda asset=asset: asset().read() for key, asset in checkpoint.assets.items()},
    }
    for name, read in reads.items():
        try:
            read()
        except DamagedError as error:
            yield Damage(name, None, error.file, str(error))
    yield from (Damage(None, None, error.file, str(error)) for error in checkpoint.audit())
