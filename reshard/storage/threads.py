"""Sharing a stream of work among threads."""

import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import Generic, TypeVar

T = TypeVar("T")

REQUESTS_AT_ONCE = 16  # where each waits for a network


class _Queue(Generic[T]):
    def __init__(self, items: Iterable[T], window: int | None) -> None:
        self.errors: list[BaseException] = []
        self._items, self._window = iter(items), window
        self._taken = 0
        self._running: set[int] = set()
        self._changed = threading.Condition(threading.Lock())

    def _may_take(self) -> bool:
        return (
            not self._window
            or bool(self.errors)
            or self._taken - min(self._running, default=self._taken) < self._window
        )

    def work_through(self, work: Callable[[T], object]) -> None:
        number = -1
        try:
            while True:
                with self._changed:
                    self._running.discard(number)
                    self._changed.notify_all()
                    self._changed.wait_for(self._may_take)
                    item = None if self.errors else next(self._items, None)
                    if item is None:
                        return
                    number, self._taken = self._taken, self._taken + 1
                    self._running.add(number)
                work(item)
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self.errors.append(error)
            self._changed.notify_all()


def share(items: Iterable[T], workers: Sequence[Callable[[T], object]], *, in_step: bool = False) -> None:
    """Hand out ``items`` (none may be None) in order. Each worker has a thread, and the first has this one.

    The first error, or Ctrl-C, stops them all before it is raised. With ``in_step``, an item starts only when all
    that are two rounds before it are done.
    """
    if len(workers) == 1:
        for item in items:
            workers[0](item)
        return
    items = iter(items)
    first = list(islice(items, len(workers)))
    queue = _Queue(chain(first, items), 2 * len(workers) if in_step else None)
    threads = [threading.Thread(target=queue.work_through, args=(work,)) for work in workers[1 : len(first)]]
    try:
        for thread in threads:
            thread.start()
        queue.work_through(workers[0])
    except BaseException as error:
        queue.fail(error)
    for thread in threads:
        while thread.is_alive():
            try:
                thread.join()
            except BaseException as interrupt:
                queue.fail(interrupt)
    if queue.errors:
        raise queue.errors[0]
