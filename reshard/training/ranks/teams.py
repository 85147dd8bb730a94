"""The team of a process group. It meets once, and serves all later saves and loads of that group."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from hashlib import sha256
from numbers import Real
from typing import Any

import torch.distributed as dist

from reshard.distributed.gloo_team import GlooTeam
from reshard.distributed.team import Team, explain
from reshard.errors import InvalidError, ReshardError
from reshard.training.ranks import background
from reshard.training.ranks.turns import Call, Turns

_lock = threading.Lock()
_teams: dict[tuple[str, tuple[int, ...]], Turns] = {}
_world: list[object] = [None]  # the store of the job that the teams belong to
_alone = threading.local()  # each thread has a team of one to itself


class _LoneRank(Team):
    """Raises what each of several ranks would."""

    def agree(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().agree(*arguments, **keywords)
        except ReshardError:
            raise
        except Exception as error:
            raise ReshardError(explain(error)) from error


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def ranks_of(group: dist.ProcessGroup | None) -> tuple[int, ...]:
    if not is_distributed():
        return (0,)
    if isinstance(group, int):  # which new_group gives to the ranks outside it
        raise InvalidError(f"Rank {own_rank()} is not in the given process_group. Only its members may make this call.")
    if not isinstance(group, dist.ProcessGroup | None):
        raise InvalidError(f"process_group is a {type(group).__name__}. Give a ProcessGroup, such as mesh.get_group().")
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))


def team_of_ranks(ranks: tuple[int, ...], lane: str) -> Team:
    """Teams in different lanes may be at work at the same time."""
    return _turns_of(ranks, lane).team


def _turns_of(ranks: tuple[int, ...], lane: str) -> Turns:
    if len(ranks) == 1:
        own: dict[str, Turns] = vars(_alone)
        return own.setdefault(f"{lane}/{ranks}", Turns(_LoneRank(ranks, ranks[0])))
    world = dist.distributed_c10d._get_default_store()
    with _lock:
        if world is not _world[0]:
            _teams.clear()
            _world[0] = world
        if (lane, ranks) not in _teams:
            store = dist.PrefixStore(f"reshard/{lane}/{sha256(repr(ranks).encode()).hexdigest()[:32]}", world)
            _teams[lane, ranks] = Turns(GlooTeam(ranks, own_rank(), store, seconds_of(None, None), "rank"))
        return _teams[lane, ranks]


@contextmanager
def calling(
    verb: str, path: object, group: dist.ProcessGroup | None, timeout: float | timedelta | None
) -> Iterator[tuple[Team, ExitStack]]:
    """A group's team, once it is this call's turn and earlier saves are done. See ``Turns.take`` for the stack."""
    turns, seconds = _turns_of(ranks_of(group), "main"), seconds_of(timeout, group)
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    background.wait_for_path(name)
    group_name = getattr(group or dist.group.WORLD, "group_name", "") if turns.team.size > 1 else ""
    with turns.take(Call(verb, name, group_name), seconds) as at_work:
        background.finish(turns.team)
        yield turns.team, at_work


def seconds_of(timeout: object, group: dist.ProcessGroup | None) -> float:
    if timeout is None:
        timeout = timedelta(minutes=30)
        with suppress(AttributeError, RuntimeError, ValueError, IndexError):  # torch has no public way to ask
            group = group or dist.distributed_c10d._get_default_group()
            timeout = group._get_backend(group._device_types[0]).options._timeout
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) > 0:
        raise InvalidError(f"timeout={timeout!r} is no time to wait. Give a number of seconds above zero, such as 600.")
    return float(seconds)
