"""One save, step by step. ``prepare`` needs the live state; ``write`` may run on another thread."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from reshard.checkpoint.dtypes import DType
from reshard.checkpoint.notes import Notes
from reshard.checkpoint.paths import outer_names
from reshard.distributed.team import Team
from reshard.endpoints.target import check_target
from reshard.engine.budget import Budget
from reshard.engine.plan import Plan, Sharing
from reshard.engine.run import run
from reshard.errors import ReshardError
from reshard.sharding.box import Box
from reshard.storage.places import PathLike, anchored, local_path
from reshard.storage.staging import LocalTarget
from reshard.storage.target import Target
from reshard.storage.threads import share
from reshard.text import some
from reshard.training.live.composites import check_covered
from reshard.training.live.memory import Snapshot, TileKey, check_memory, checksum, lend
from reshard.training.live.param_groups import united
from reshard.training.live.tensors import Candidates, common_candidates
from reshard.training.ranks.agreement import check_same, outline_of, same_or
from reshard.training.ranks.distribution import Distribution, Roster, distribution_of, merge_rosters
from reshard.training.ranks.peers import Peers
from reshard.training.saving.contents import Contents, Values, complete_values, live_checkpoint, merge_values
from reshard.training.saving.output import Output
from reshard.training.saving.own_files import own_files

_WITH_NOTES = ("zarr", "dcp", "torch")
_OTHER_TENSORS = (
    "The ranks would write different tensors. Give all the same recipe and config and, for a Hugging Face folder, "
    "the model under the same key."
)


@dataclass
class _Kept:
    """What a team keeps from one save to the next, as long as no rank's tensors change in name, shape or place."""

    roster: Roster = field(default_factory=dict)  # this rank's
    distribution: Distribution = field(default_factory=Distribution)
    snapshot: Snapshot = field(default_factory=Snapshot)


_kept: WeakKeyDictionary[Team, _Kept] = WeakKeyDictionary()


class _Arrival(NamedTuple):
    request: dict[str, str]  # the path and the options
    target: Target | None
    candidates: Candidates
    composites: set[str]
    touched: set[str]
    outlines: dict[str, tuple[str, ...] | None]  # of each optimizer's groups; None if the ranks have different ones

    def merged(self, other: _Arrival) -> _Arrival:
        check_same(
            self.request,
            other.request,
            "All ranks write one checkpoint together, so give them the same path, on a disk that they share, and the "
            "same options.",
        )
        outlines = {n: own if self.outlines.get(n, own) == own else None for n, own in other.outlines.items()}
        return self._replace(
            candidates=common_candidates(self.candidates, other.candidates),
            composites=self.composites | other.composites,
            touched=self.touched | other.touched,
            outlines=self.outlines | outlines,
        )


class _Agreed(NamedTuple):
    values: Values
    balances: dict[str, int]  # of tensors whose copies are compared: zero if they are equal
    notes: Notes

    def merged(self, other: _Agreed, *, take_first: bool) -> _Agreed:
        balances = self.balances | {name: self.balances.get(name, 0) + n for name, n in other.balances.items()}
        return _Agreed(
            merge_values(self.values, other.values, take_first=take_first), balances, self.notes | other.notes
        )


class Saving:
    def __init__(self, team: Team, path: PathLike, *, overwrite: bool, keep_last: int | None = None) -> None:
        self._team, self._path, self._overwrite, self._keep_last = team, path, overwrite, keep_last
        self._kept = _kept.setdefault(team, _Kept())

    def prepare(self, describe: Callable[[], tuple[Contents, Output]], *, snapshot: bool) -> None:
        """Agree on a plan, and get hold of this rank's tiles: in place, or as copies that training cannot change."""
        team = self._team
        arrival: _Arrival = team.agree("save", partial(self._arrive, describe), _Arrival.merged)
        assert arrival.target is not None
        self._target = arrival.target
        if isinstance(self._target, LocalTarget):  # each rank's own view of the path must be the shared disk
            self._target = replace(self._target, path=Path(os.path.realpath(local_path(self._path))))
        for name in sorted(name for name, outline in arrival.outlines.items() if outline is None):
            own = self._contents.groups.get(name)
            groups = team.agree("unite the parameter groups", own.listed if own else dict, united)
            with team.failing_together():
                self._contents.replace(own.entries(groups) if own else {})
        if team.agree("look for changes", partial(self._has_changed, arrival), max):
            self._kept = _kept[team] = _Kept()
            roster = team.agree("compare tensors", lambda: self._roster, merge_rosters)
            team.agree("plan", partial(self._plan, roster))
            self._kept.roster = self._roster
        del self._roster  # so many new objects would set off the garbage collector before training goes on
        team.agree("take the tensors", partial(self._take, snapshot))

    def _arrive(self, describe: Callable[[], tuple[Contents, Output]]) -> _Arrival:
        self._contents, self._output = contents, output = describe()
        self._take_first = output.reading.get("replicas") == "first"
        target = None
        if self._team.leads:
            target = check_target(self._path, overwrite=self._overwrite, one_file=output.format.one_file)
        own = {"path": str(anchored(self._path)), "overwrite": bool(self._overwrite), "keep_last": self._keep_last}
        request = {option: repr(value) for option, value in (own | output.settings).items()}
        touched = {name for name, changed in contents.touched.items() if changed}
        outlines: dict[str, tuple[str, ...] | None] = {name: own.outline for name, own in contents.groups.items()}
        return _Arrival(request, target, contents.describer.candidates, set(contents.composites), touched, outlines)

    def _has_changed(self, arrival: _Arrival) -> bool:
        contents = self._contents
        contents.describer.settle(arrival.candidates)
        for name in sorted(arrival.composites):
            contents.add_pieces(name)
        contents.remove({name for name in arrival.touched if contents.touched.get(name) is False})  # stale copies
        for name, live in contents.tensors.items():
            for local in live.locals:
                check_memory(name, local)
        self._roster = contents.roster(take_first=self._take_first)
        return self._roster != self._kept.roster

    def _plan(self, roster: Roster) -> None:
        self._kept.distribution = distribution_of(roster, self._team.rank)

    def _take(self, snapshot: bool) -> None:
        distribution, rank = self._kept.distribution, self._team.rank
        parts: dict[TileKey, tuple[torch.Tensor, DType]] = {}
        for number, live in self._contents.reduced(distribution).items():
            planned, own = distribution.tensors[number], live.parts()
            for tile, box in planned.spread.own:
                if planned.compared or planned.mover(tile) == rank:
                    parts[number, tile] = own[box], planned.dtype
        self._peers = Peers(self._team, distribution, self._kept.snapshot.take(parts) if snapshot else lend(parts))
        self._values, self._notes = self._contents.values, self._contents.notes
        del self._contents

    def write(self) -> None:
        team, merge = self._team, partial(_Agreed.merged, take_first=self._take_first)
        checkpoint_id, values, self._notes = team.agree(
            "compare values", self._values_and_balances, merge, self._complete
        )
        team.agree("plan the files", partial(self._plan_files, checkpoint_id, values), same_or(_OTHER_TENSORS))
        run(self._files, team)

    def _values_and_balances(self) -> _Agreed:
        """Each holder of a tile adds its checksum, and its writer takes that off once for each. Equal copies cancel."""
        distribution, rank, terms = self._kept.distribution, self._team.rank, list[tuple[str, int]]()

        def add(key: TileKey) -> None:
            planned, tile = distribution.tensors[key[0]], key[1]
            writes = planned.mover(tile) == rank
            weight = 1 - len(planned.spread.holders[tile]) * writes
            terms.append((planned.name, weight * (tile + 1) * checksum(self._peers.blobs[key])))

        compared = [(n, tile) for n, p in enumerate(distribution.tensors) if p.compared for tile, _ in p.spread.own]
        share(compared, [add] * Budget.within(cores=self._team.cores).threads)
        balances: dict[str, int] = {}
        for name, term in terms:
            balances[name] = balances.get(name, 0) + term
        return _Agreed(self._values, balances, self._notes)

    def _complete(self, agreed: _Agreed) -> tuple[str, Values, Notes]:
        """On the first rank."""
        if differing := [name for name, balance in agreed.balances.items() if balance]:
            raise ReshardError(
                f"Ranks hold different values under the same name: {some(sorted(differing))}. To save each rank's, "
                "wrap it in PerRank; to save the first one's, pass replicas='first'. Pipeline stages and experts "
                "need names of their own."
            )
        for name, composite in agreed.notes.composites.items():
            check_covered(name, composite.shape, [Box(p.offsets, p.lengths) for p in composite.pieces.values()])
        self._values = complete_values(agreed.values, self._kept.distribution.owners, self._team.size)
        # Another format's files depend on the objects, so each of their writers needs them.
        return uuid.uuid4().hex, {} if self._output.is_native else self._values, agreed.notes

    def _plan_files(self, checkpoint_id: str, values: Values) -> int:
        """Returns a checksum of the tensors that this rank takes the checkpoint to have."""
        team, distribution, output = self._team, self._kept.distribution, self._output
        values = self._values if team.leads else values
        checkpoint = output.shaped(live_checkpoint(self._peers.tensors(), distribution, values, self._notes))
        if output.format.name not in _WITH_NOTES and (
            subclasses := set(checkpoint.notes.composites) & {n for t in checkpoint.tensors for n in outer_names(t)}
        ):
            raise ReshardError(
                f"{output.format.name} cannot hold the tensor subclasses {some(sorted(subclasses))}. Leave them "
                "out, or save as zarr, DCP or a torch file."
            )
        if output.is_native:
            sink = own_files(team, distribution, checkpoint, checkpoint_id, output.options.packed)
            self._files = Plan(sink.slots.transfers, Sharing.OWN, sink, self._target)
        else:  # a file's writer fetches what it lacks, a band at a time
            assert output.format.write is not None
            sink = output.format.write(checkpoint, replace(output.options, checkpoint_id=checkpoint_id))
            self._files = Plan(sink.slots.transfers, Sharing.FILES, sink, self._target, serving=self._peers.serving)
        return outline_of(checkpoint)
