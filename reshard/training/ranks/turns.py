"""Threads that call on the same ranks take turns, in an order that all ranks agree on.

Each rank's threads come in an order of their own. So whichever is first takes a step in which the ranks compare the
calls that they have waiting, and the turn goes to one that all of them have.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from reshard.distributed.team import Team
from reshard.training.ranks import background

_COPIES_SECONDS = 10.0  # after which loads of different paths are taken for loads of copies of one checkpoint
_PAUSE_SECONDS = 0.02


class Call(NamedTuple):
    verb: str
    path: str
    group: str


class _Offer(NamedTuple):
    calls: list[Call]  # that all these ranks have waiting
    patience: float  # seconds for which it is worth waiting for more

    def merged(self, other: _Offer) -> _Offer:
        return _Offer([call for call in self.calls if call in other.calls], max(self.patience, other.patience))


@dataclass(eq=False)
class _Ticket:
    call: Call
    thread: threading.Thread = field(default_factory=threading.current_thread)


class Turns:
    def __init__(self, team: Team) -> None:
        self.team = team
        self._changed = threading.Condition()
        self._waiting: list[_Ticket] = []
        self._holder: _Ticket | None = None
        self._at_work = ExitStack()

    @contextmanager
    def take(self, call: Call, timeout: float) -> Iterator[ExitStack]:
        """The team is at work until the block ends, or until what is popped from the given stack is closed."""
        ticket, team = _Ticket(call), self.team
        try:
            with self._changed:
                self._waiting.append(ticket)
            while not self._is_given(ticket):
                background.wait_for(team)
                if team.broken:
                    background.finish(team)
                with ExitStack() as stack:
                    stack.enter_context(team.working(timeout))
                    chosen = self._choose(timeout)
                    self._at_work = stack.pop_all()
                with self._changed:
                    self._holder = chosen
                    self._changed.notify_all()
            with self._at_work.pop_all() as stack, team.working(timeout):
                yield stack
        finally:
            with self._changed:
                self._waiting.remove(ticket)
                self._holder = None if self._holder is ticket else self._holder
                self._changed.notify_all()

    def _is_given(self, ticket: _Ticket) -> bool:
        """Waits until the turn is given to this ticket, or is free: the ticket then holds it in order to choose."""
        with self._changed:
            self._changed.wait_for(lambda: self._holder in (None, ticket))
            given, self._holder = self._holder is ticket, ticket
        return given

    def _choose(self, timeout: float) -> _Ticket:
        """If no call is common and no more will come, the oldest go ahead, and find out for themselves if they fit."""
        start = time.monotonic()

        def offer() -> _Offer:
            waiting = self._waiting.copy()
            if all(ticket.thread is threading.main_thread() for ticket in waiting):
                patience = 0.0
            else:
                patience = min(timeout, _COPIES_SECONDS) if all(t.call.verb == "load" for t in waiting) else timeout
            return _Offer([ticket.call for ticket in waiting], start + patience - time.monotonic())

        while not (agreed := self.team.agree("take turns", offer, _Offer.merged)).calls and agreed.patience > 0:
            time.sleep(max(_PAUSE_SECONDS, min((time.monotonic() - start) / 4, timeout / 8, 1)))
        waiting = self._waiting.copy()
        return next((ticket for ticket in waiting if ticket.call in agreed.calls[:1]), waiting[0])
