"""``reshard.load``: any checkpoint into the live state of a job."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, Unpack

import torch.distributed as dist

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.paths import flat_name
from reshard.distributed.team import Team
from reshard.endpoints.reading import ReadOptions, read_checkpoint
from reshard.errors import ReshardError, warn
from reshard.formats.trainer import format as trainer
from reshard.pause import without_gc
from reshard.storage.places import PathLike
from reshard.text import count, natural_order, some, suggest
from reshard.training.live.state import State
from reshard.training.live.tensors import Candidates, Describer, common_candidates
from reshard.training.loading.buffers import doubtful_buffers, unsaved_buffers
from reshard.training.loading.matching import Matching
from reshard.training.loading.reads import Reads
from reshard.training.loading.translating import with_names_in_memory, with_torch_optimizer
from reshard.training.loading.tree import CheckpointTree
from reshard.training.ranks.agreement import Identity, check_same
from reshard.training.ranks.teams import calling


@dataclass(frozen=True)
class LoadReport:
    """``missing`` and ``unused`` are those of all ranks together. The rest is this rank's."""

    source: str
    format: str
    missing: list[str]  # in the state, but not in the checkpoint: left as they were
    unused: list[str]  # in the checkpoint, but in no rank's state
    unfilled_buffers: list[str]  # non-persistent, so that no checkpoint has them
    resized: dict[str, str]  # what became of each PerRank entry and data loader that another number of ranks saved
    bytes_read: int  # of tensor data


class _Findings(NamedTuple):
    missing: set[str]
    unclaimed: set[str]
    unused: set[str]  # those of them that are no other name of a tensor in use
    candidates: Candidates
    identity: Identity
    options: dict[str, bool]  # those that decide which steps the ranks take

    def merged(self, other: _Findings) -> _Findings:
        self.identity.check(other.identity)
        check_same(self.options, other.options, "All ranks load together, so give them the same.")
        return self._replace(
            missing=self.missing | other.missing,
            unclaimed=self.unclaimed & other.unclaimed,
            unused=self.unused & other.unused,
            candidates=common_candidates(self.candidates, other.candidates),
        )


class _Restored(NamedTuple):
    """What is known only once the modules have loaded."""

    missing: set[str]  # by those with hooks
    taken: set[str]  # the other stored names that their hooks have used

    def merged(self, other: _Restored) -> _Restored:
        return _Restored(self.missing | other.missing, self.taken | other.taken)


def load(
    state: object,
    path: PathLike,
    *,
    strict: bool = True,
    allow_pickle: bool = False,
    share_reads: bool = False,
    process_group: dist.ProcessGroup | None = None,
    timeout: float | timedelta | None = None,
    **reading: Unpack[ReadOptions],
) -> LoadReport:
    """Fill ``state`` in place from a checkpoint of any format, saved on any mesh.

    Names, shapes and coverage are checked on all ranks before any tensor changes, except where a module's hooks
    decide. With ``strict=False``, entries that the checkpoint lacks keep their values. With ``share_reads``, what
    several ranks need is read by one and sent to the others. The other keywords are the reading options of
    ``reshard.convert``.

    All ranks of ``process_group`` must call this. If one fails, all raise ``ReshardError``. So they do if one
    gives no sign of life for ``timeout`` seconds, by default those of the group.
    """
    with calling("load", path, process_group, timeout) as (team, _), without_gc():
        return _Load(team).run(state, path, reading, strict=strict, allow_pickle=allow_pickle, share_reads=share_reads)


def _check_missing(
    checkpoint: Checkpoint, missing: list[str], unused: Collection[str], *, strict: bool, note: str = ""
) -> None:
    if missing and (strict or len(unused) == len(checkpoint.names)):
        step = "To load the rest all the same, pass strict=False" if strict else "Nothing in it fits the state"
        raise ReshardError(
            f"{checkpoint.location} lacks {count(len(missing), 'entry', 'entries')} of the state: {some(missing)}."
            f"{suggest(missing[0], sorted(unused))} {step}; to change its names, rename= or recipe=.{note}"
        )


class _Load:
    def __init__(self, team: Team) -> None:
        self._team, self._describer = team, Describer(team.rank)

    def run(
        self,
        state: object,
        path: PathLike,
        reading: ReadOptions,
        *,
        strict: bool,
        allow_pickle: bool,
        share_reads: bool,
    ) -> LoadReport:
        team, options = self._team, {"strict": bool(strict), "share_reads": bool(share_reads)}
        found: _Findings = team.agree(
            "load", lambda: self._match(state, path, reading, allow_pickle, options), _Findings.merged
        )
        matching, checkpoint = self._matching, self._matching.stored.checkpoint
        missing = sorted(found.missing, key=natural_order)
        _check_missing(checkpoint, missing, found.unused, strict=strict)

        reads = Reads(team, matching.fills)
        if found.candidates:
            team.agree("place strided shards", lambda: self._describer.settle(found.candidates))
        if share_reads:
            reads.share_reads()

        def prepare() -> set[str]:
            matching.adopt(found.unclaimed)
            reads.prepare()
            return found.unused - matching.stored.used

        def restore() -> _Restored:
            matching.apply()
            return _Restored(
                {name for load in matching.modules for name in load.missing},
                {name for load in matching.modules for name in load.taken},
            )

        spare = team.agree("find the shards", prepare, set.intersection)
        bytes_read = reads.run()
        late, taken = team.agree("restore the state", restore, _Restored.merged)
        missing, unused = sorted({*missing, *late}, key=natural_order), sorted(spare - taken, key=natural_order)
        if late:
            _check_missing(checkpoint, missing, unused, strict=strict, note=" The other entries are loaded by now.")

        buffers = [module.prefix + key for module in matching.state.modules for key in unsaved_buffers(module)]
        report = LoadReport(
            checkpoint.location, checkpoint.format, missing, unused, buffers, matching.resized, bytes_read
        )
        self._warn(report)
        return report

    def _match(
        self, state: object, path: PathLike, reading: ReadOptions, allow_pickle: bool, options: dict[str, bool]
    ) -> _Findings:
        # First the state, as an object's state_dict may be a collective that a rank must not miss.
        opened = State(state)
        # These are written for the names that a step has when it opens as its model.
        is_renamed = any(map(reading.get, ("strip_prefix", "rename", "recipe")))
        source = read_checkpoint(path, reading, trainer.TO_RESUME if opened.optimizers and not is_renamed else None)
        stored = CheckpointTree(
            with_names_in_memory(with_torch_optimizer(source, opened), opened), allow_pickle=allow_pickle
        )
        self._matching = Matching(opened, stored, self._describer, self._team, strict=options["strict"])
        missing, identity = set(self._matching.missing), Identity.of(stored.checkpoint)
        unclaimed = stored.checkpoint.entries.keys() - stored.used
        unused = set(stored.unused() if unclaimed else ())
        return _Findings(missing, unclaimed, unused, self._describer.candidates, identity, options)

    def _warn(self, report: LoadReport) -> None:
        state = self._matching.state
        if report.missing:
            warn(f"{report.source} lacks these entries, which keep their values: {some(report.missing)}.")
        paths = [*(module.path for module in state.modules), *state.optimizers, *state.statefuls]
        paths += {entry.path[:1] for entry in state.entries.values()}
        prefixes = tuple(self._matching.stored_name(f"{flat_name(path)}.") if path else "" for path in paths)
        if spare := [name for name in report.unused if name.startswith(prefixes)]:
            warn(f"The state has no place for these entries of {report.source}: {some(spare)}.")
        if self._matching.left_empty and report.unused:
            warn(
                f"{report.source} has nothing for the empty {some(self._matching.left_empty)}, but has entries that "
                f"were not loaded: {some(report.unused)}. If they belong there, use the key that they were saved under."
            )
        if doubtful := [name for module in state.modules for name in doubtful_buffers(module)]:
            warn(
                f"No checkpoint holds the non-persistent buffers {some(doubtful)}. If the model was built on the "
                "meta device, they hold garbage after to_empty: compute them again."
            )
        for doubt in self._matching.doubts():
            warn(doubt)
        for name, outcome in report.resized.items():
            warn(f"{name!r} was {outcome}.")
