"""A job's live state as a checkpoint, time after time. Its tiles stay in the ranks' own memory."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.msgpack import decode, encode

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.notes import Notes
from reshard.checkpoint.tensor import Tensor
from reshard.distributed.team import Team
from reshard.endpoints.reading import ReadOptions, apply_reading
from reshard.errors import InvalidError, ReshardError
from reshard.formats import hf
from reshard.formats.base import WriteOptions
from reshard.training.live.memory import check_memory, checksum, lend
from reshard.training.live.state import State
from reshard.training.ranks.distribution import Distribution, Planned, Roster, distribution_of, merge_rosters
from reshard.training.ranks.peers import Peers
from reshard.training.saving.contents import (
    Contents,
    Values,
    complete_values,
    contents_of,
    live_checkpoint,
    merge_values,
)
from reshard.training.saving.output import Output, check_live_reading
from reshard.training.transfer import encoding
from reshard.training.transfer.messages import Parts

_Seen = tuple[encoding.EncodedCandidates, bytes]  # and the values


def check_parts(parts: Parts) -> None:
    for (name, _), part in parts.items():
        check_memory(name, part)


@dataclass
class Loan:
    """The form in which others get a state."""

    reading: ReadOptions
    to: str | None = None

    def __post_init__(self) -> None:
        check_live_reading(self.reading)
        if self.to not in (None, "hf"):
            raise InvalidError(f"to={self.to!r} is not a naming of live tensors. Pass to='hf', or leave it out.")

    @property
    def translates(self) -> bool:
        return self.to is not None or self.reading.get("recipe") is not None

    def shaping(self, opened: State) -> Callable[[Checkpoint], Checkpoint]:
        if self.to:
            output = Output(hf.FORMAT, WriteOptions(), self.reading)
            output.note_models(opened)
            return output.shaped
        settings: list[Any] = [getattr(module.unwrapped, "config", None) for module in opened.modules]
        configs = [json.loads(config.to_json_string()) for config in settings if hasattr(config, "to_json_string")]
        reading: ReadOptions = {**self.reading, "replicas": "check"}
        return lambda whole: apply_reading(whole.with_config(configs[0]) if len(configs) == 1 else whole, reading)


class Lender:
    """All members of the team call ``take``. The first ``size`` have the state, and any others only take the steps."""

    def __init__(self, team: Team, size: int, loan: Loan) -> None:
        self._team, self._size, self.loan = team, size, loan
        self._take_first = loan.reading.get("replicas") == "first"
        self._roster: Roster | None = None  # this rank's, for which the distribution holds
        self._peers = Peers(team, Distribution(), {})
        self._encoded_values = b""
        self.distribution = Distribution()
        self.parts: Parts = {}  # by name and box; until ``release``, so that the job may then offload them
        self.values_changed = False

    def take(self, state: State) -> bool:
        """Get hold of a state. Returns whether any tensor has another name, shape, dtype or place."""
        team, self._opened = self._team, state
        candidates, values = team.agree("look at the state", self._look, self._merged)
        self.values_changed, self._encoded_values = values != self._encoded_values, values
        changed: bool = team.agree("look for changes", lambda: self._has_changed(candidates), max)
        if changed:
            self._roster = None
            roster = team.agree("compare tensors", lambda: encoding.encode_roster(self._new_roster), merge_rosters)
            team.agree("find the holders", partial(self._distribute, roster))
            self._roster = self._new_roster
        team.agree("take the tensors", self._take_parts)
        return changed

    def compare_copies(self) -> None:
        """Refuse tiles whose copies are only assumed to be equal, and are not. This is a step of the team."""
        self._team.agree("compare copies", self._checksums, _same_copies, lambda _: None)

    def release(self) -> None:
        self.parts, self._opened, self._contents = {}, State({}), Contents(self._team.rank)
        self._peers.blobs = {}

    def _look(self) -> _Seen:
        self._contents = contents_of(self._opened, self._team.rank)
        return encoding.encode_candidates(self._contents.describer), encode(self._contents.values)

    def _merged(self, a: _Seen, b: _Seen) -> _Seen:
        values = merge_values(decode(a[1], type=Values), decode(b[1], type=Values), take_first=self._take_first)
        return encoding.common_candidates(a[0], b[0]), encode(values)

    def _has_changed(self, candidates: encoding.EncodedCandidates) -> bool:
        encoding.settle(self._contents.describer, candidates)
        self._new_roster = self._contents.roster(take_first=self._take_first)
        return self._new_roster != self._roster

    def _distribute(self, roster: encoding.EncodedRoster) -> None:
        if self._team.position < self._size:
            self.distribution = distribution_of(encoding.decode_roster(roster), self._team.rank)
            self._shaped = self.loan.shaping(self._opened)

    def _take_parts(self) -> None:
        tensors, held = self.distribution.tensors, self._contents.reduced(self.distribution)
        self.parts = {(tensors[n].name, box): part for n, live in held.items() for box, part in live.parts().items()}

    def _checksums(self) -> dict[str, tuple[int, int, str]]:
        check_parts(self.parts)
        checksums, rank = {}, self._team.rank
        for planned in (planned for planned in self.distribution.tensors if planned.compared):
            for tile, box in planned.spread.own:
                [blob] = lend({(0, 0): (self.parts[planned.name, box], planned.dtype)}).values()
                checksums[f"{tile} {planned.name}"] = checksum(blob), rank, planned.name
        return checksums

    def checkpoint(self) -> tuple[Checkpoint, dict[Tensor, Planned]]:
        """With the reading options applied, and the live tensors that it is made of. Read it while ``serving``."""
        distribution, self._peers = self.distribution, Peers(self._team, self.distribution, {})
        tensors = self._peers.tensors()
        values = complete_values(decode(self._encoded_values, type=Values), tensors, self._size)
        whole = live_checkpoint(tensors, distribution, values, Notes())
        return self._shaped(whole), {tensors[planned.name]: planned for planned in distribution.tensors}

    def lend(self) -> None:
        """Put this rank's tiles behind the last ``checkpoint``."""
        tiles = {
            (number, tile): (self.parts[planned.name, box], planned.dtype)
            for number, planned in enumerate(self.distribution.tensors)
            for tile, box in planned.spread.own
            if self._team.rank in planned.holders(tile)
        }
        self._peers.blobs = lend(tiles)

    def serving(self) -> AbstractContextManager[None]:
        """Answer the other ranks. The block must end with a step of the team."""
        return self._peers.serving()


def _same_copies(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
    for key in a.keys() & b.keys():
        (ours, our_rank, name), (theirs, their_rank, _) = a[key], b[key]
        if ours != theirs:
            raise ReshardError(
                f"The ranks {our_rank} and {their_rank} hold different values under the name {name!r}. If they are "
                "parts of one tensor, wrap them in LocalShard; to take the first rank's, pass replicas='first'. "
                "Pipeline stages and experts need names of their own."
            )
    return b | a
