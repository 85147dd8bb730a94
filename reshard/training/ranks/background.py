"""The one save that a team may have in flight. Its error is raised by its future, by the next call, or at exit."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import PurePath
from typing import NamedTuple

from reshard.distributed.team import Team
from reshard.errors import ReshardError


class _Outcome(Future[None]):
    """A future that knows whether anyone has been shown its error."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


class _Flight(NamedTuple):
    target: str
    place: PurePath  # the target, whatever the working directory becomes
    outcome: _Outcome
    caller: threading.Thread
    thread: threading.Thread

    def unseen_error(self) -> BaseException | None:
        wait([self.outcome])
        return None if self.outcome.seen else self.outcome.exception()


_flights: dict[Team, _Flight] = {}
_stuck: list[_Flight] = []  # given up, but their threads may never end


def start(team: Team, target: str, write: Callable[[], None], at_work: AbstractContextManager[object]) -> Future[None]:
    """``at_work`` is left when the write ends."""
    outcome = _Outcome()
    outcome.set_running_or_notify_cancel()  # one rank cannot call off what the others go on with

    def give_up(error: BaseException) -> None:
        _stuck.append(flight)
        outcome.set_exception(error)

    def run() -> None:
        with suppress(InvalidStateError):  # it was given up, and has come to life again
            try:
                with at_work, team.working(on_stuck=give_up):
                    write()
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

    thread = threading.Thread(target=run, name="reshard.async_save", daemon=False)
    _flights[team] = flight = _Flight(target, _place_of(target), outcome, threading.current_thread(), thread)
    thread.start()
    return outcome


def wait_for_path(path: str) -> None:
    """Wait for the saves to a path, or to one within or around it, whichever thread or team began them."""
    for flight in _flights.copy().values():
        if flight.place.is_relative_to(place := _place_of(path)) or place.is_relative_to(flight.place):
            wait([flight.outcome])


def _place_of(path: str) -> PurePath:
    return PurePath(os.path.realpath(os.path.expanduser(path)))


def wait_for(team: Team) -> None:
    if flight := _flights.get(team):
        wait([flight.outcome])


def finish(team: Team) -> None:
    """Wait for the save in flight. If it has failed and no rank has looked, raise its error on all of them.

    A team of one is a thread's, and also sees to the saves of threads that have ended.
    """
    orphans = [
        other for other, f in _flights.copy().items() if other.size == team.size == 1 and not f.caller.is_alive()
    ]
    for owner in (team, *orphans):
        if not (flight := _flights.get(owner)):
            continue
        unseen = flight.unseen_error()
        error = flight.outcome.exception()  # on every rank or on none
        claimed = _flights.pop(owner, None)
        if claimed and error and (team.broken or team.agree("report a failed save", partial(bool, unseen), min)):
            raise ReshardError(f"The earlier async_save to {flight.target} failed, so this call did nothing. {error}")


def _finish_at_exit() -> None:
    unseen = [flight for flight in _flights.copy().values() if flight.unseen_error()]
    for flight in unseen or [flight for flight in _stuck if flight.thread.is_alive()]:
        error = flight.outcome.exception()
        print(f"reshard: the async_save to {flight.target} failed. {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # nothing else changes the exit status now, and a job that lost its checkpoint has failed


os.register_at_fork(after_in_child=_flights.clear)  # a child, such as a data loader's worker, has no saving thread
# Ordinary exit handlers run when threads and thread pools can no longer be started, and a save needs both.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
