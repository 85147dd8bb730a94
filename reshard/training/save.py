"""``reshard.save`` and ``reshard.async_save``."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any, Unpack, cast

import torch.distributed as dist

from reshard.distributed.team import Team
from reshard.endpoints.reading import ReadOptions, check_reading
from reshard.errors import ReshardError, warn
from reshard.pause import without_gc
from reshard.storage.places import PathLike, anchored
from reshard.training.live.state import State
from reshard.training.ranks import background
from reshard.training.ranks.teams import calling
from reshard.training.runs import check_keep, prune_checkpoints, run_folder_of
from reshard.training.saving.contents import Contents, contents_of
from reshard.training.saving.output import Output
from reshard.training.saving.steps import Saving


class SaveOptions(ReadOptions, total=False):
    to: str | None
    overwrite: bool
    keep_last: int | None
    packed: bool | None
    max_shard_size: int | str | None
    assets_from: PathLike | None


def save(
    state: object,
    path: PathLike,
    *,
    process_group: dist.ProcessGroup | None = None,
    timeout: float | timedelta | None = None,
    **options: Unpack[SaveOptions],
) -> None:
    """Write ``state`` to ``path``, which appears whole and durable, or not at all.

    ``state`` is a nested dict of tensors of any placement, modules, optimizers, other objects with a ``state_dict``,
    and plain values. The format is zarr, unless ``to`` or the path's suffix names another. ``keep_last`` then prunes
    the run folder around ``path``. The other keywords are those of ``reshard.convert``.

    All ranks of ``process_group`` must call this. If one fails, all raise ``ReshardError``. So they do if one
    gives no sign of life for ``timeout`` seconds, by default those of the group.
    """
    with calling("save", path, process_group, timeout) as (team, _), without_gc():
        _prepare(team, state, path, dict(options), snapshot=False)()


def async_save(
    state: object,
    path: PathLike,
    *,
    process_group: dist.ProcessGroup | None = None,
    timeout: float | timedelta | None = None,
    **options: Unpack[SaveOptions],
) -> Future[None]:
    """Like ``save``, but returns as soon as it has a copy of the state, and writes that in the background.

    It first waits for the save before it. An error that no rank has taken from the future is raised by the next
    ``save``, ``async_save`` or ``load``, or else ends the process with status 1.
    """
    with calling("save", path, process_group, timeout) as (team, at_work), without_gc():
        write = _prepare(team, state, path, dict(options), snapshot=True)
        return background.start(team, os.fspath(path), write, at_work.pop_all())


def _prepare(
    team: Team, state: object, path: PathLike, options: dict[str, Any], *, snapshot: bool
) -> Callable[[], None]:
    """Returns the rest of the save, which no longer looks at the state."""
    keep_last, step = options.pop("keep_last", None), anchored(path)
    saving = Saving(team, path, overwrite=options.pop("overwrite", False), keep_last=keep_last)

    def describe() -> tuple[Contents, Output]:
        opened = State(state)
        contents = contents_of(opened, team.rank, team)
        writing = {key: options.pop(key, None) for key in ("packed", "max_shard_size", "assets_from")}
        to, reading = options.pop("to", None), cast(ReadOptions, options)
        check_reading(reading, SaveOptions.__annotations__)
        output = Output.of(path, to, reading, **writing)
        output.note_models(opened)
        if keep_last is not None:
            check_keep(keep_last)
            run_folder_of(path)
        return contents, output

    def write() -> None:
        saving.write()
        if keep_last is not None:
            team.agree("prune", partial(_prune, team, step, keep_last))

    saving.prepare(describe, snapshot=snapshot)
    return write


def _prune(team: Team, path: PathLike, keep: int) -> None:
    if team.leads:
        try:
            prune_checkpoints(run_folder_of(path), keep, up_to=path)
        except (OSError, ReshardError) as error:  # the save is done, and its error would stop the next one
            warn(f"Saved {path}, but could not prune the checkpoints before it: {error}")
