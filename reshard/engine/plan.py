"""A plan says which bytes go where. It is a value: making, printing, costing or hashing it moves nothing."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from reshard.engine.lookup import fetches, look_up
from reshard.engine.sink import Sink, Transfer
from reshard.engine.source_stats import SourceStats
from reshard.engine.sweeps import sweeps_of
from reshard.engine.units import Window, WorkUnit, even_units, file_units, windows
from reshard.storage.target import Target
from reshard.text import count, format_size


class Sharing(Enum):
    """How the members of a team divide the work."""

    UNITS = auto()  # all have the same plan, and any may do any unit, now or in a resumed run
    FILES = auto()  # all have the same plan, and each file has one writer
    OWN = auto()  # each has a plan of its own, as the ranks of a job have for their own shards


@dataclass(frozen=True, eq=False)
class Plan:
    transfers: Sequence[Transfer]
    sharing: Sharing = Sharing.UNITS
    sink: Sink | None = None
    target: Target | None = None  # where the sink goes
    extras: Callable[[], object] = tuple  # plain values that tell apart what the target holds beside its elements
    serving: Callable[[], AbstractContextManager[object]] = nullcontext  # entered while members read from each other

    @property
    def in_order(self) -> bool:
        """Whether each file must be written front to back."""
        return bool(self.target and self.target.sequential)

    @cached_property
    def units(self) -> list[WorkUnit]:
        sweeps = sweeps_of(self.transfers)
        if self.sink and self.target and (self.in_order or self.sharing is Sharing.FILES):
            limit = self.target.max_open_files(self.sink.sizes)
            return file_units(sweeps, self.sink.slots, None if self.sharing is Sharing.FILES else limit)
        return even_units(sweeps)

    @cached_property
    def sizes(self) -> dict[int, int]:
        """The bytes of each unit."""
        return {number: sum([portion.nbytes for portion in unit]) for number, unit in enumerate(self.units)}

    @cached_property
    def _needs_no_bands(self) -> bool:
        """Whether all is read straight into its place. Then no buffer limits a window, and larger ones cost less."""
        return all(isinstance(transfer.into, np.ndarray) for transfer in self.transfers)

    def windows(self, unit: int, band_bytes: int) -> Iterator[Window]:
        return windows(self.units[unit], band_bytes * (4 if self._needs_no_bands else 1), in_order=self.in_order)

    @cached_property
    def fetches(self) -> bool:
        return fetches(tensor for _, tensor, _ in self.transfers)

    @cached_property
    def source(self) -> SourceStats:
        """Refuses a source with a hole, a lost file, or a shard that is not as declared."""
        if self.fetches:  # many at once
            look_up([tensor for _, tensor, _ in self.transfers])
        return SourceStats(self.units, in_order=self.in_order)

    @cached_property
    def fingerprint(self) -> str:
        """Runs with the same one can finish each other's work.

        It sees an edited layout or recipe file, and lets pass what makes no difference, such as the memory budget.
        """
        names = [transfer.name for transfer in self.transfers]
        digest = hashlib.sha256(self.source.identity() + ascii((names, self.sizes, self.extras())).encode())
        if sink := self.sink:
            digest.update(ascii(sink.sizes).encode() + sink.slots.identity())
        return digest.hexdigest()[:32]

    def __str__(self) -> str:
        lines = [f"{count(len(self.units), 'work unit')}, reading {format_size(self.source.nbytes)}"]
        for number, unit in enumerate(self.units):
            lines.append(f"{number}: {format_size(self.sizes[number])}")
            lines += (f"    {' | '.join(member.name for member in sweep.members)} {box}" for sweep, box, _, _ in unit)
        return "\n".join(lines)
