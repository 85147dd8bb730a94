"""Watching, failing and killing a writer at its storage operations."""

import gc
import io
import os
import threading
from contextlib import contextmanager

import pytest

from reshard.storage import posix

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_OPERATIONS = {
    (os, "open"): lambda path, flags, *_, **__: flags & _WRITING,
    (io, "open"): lambda path, mode="r", *_, **__: mode[0] != "r",
    **dict.fromkeys((os, name) for name in ("pwrite", "ftruncate", "fsync", "mkdir", "rename", "unlink", "rmdir")),
    **dict.fromkeys([(posix, "exchange"), (posix, "sync_file_system")]),
}


@contextmanager
def storage_operations(before):
    """Call ``before(number, name, arguments)`` ahead of each operation that changes a disk."""
    lock, count = threading.Lock(), [0]

    def watched(name, real, counts):
        def call(*arguments, **keywords):
            if counts is None or counts(*arguments, **keywords):
                with lock:
                    count[0] += 1
                    before(count[0], name, arguments)
            return real(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for (module, name), counts in _OPERATIONS.items():
            patch.setattr(module, name, watched(name, getattr(module, name), counts))
        yield


def killed_at(operation, action):
    """Run ``action`` in a child that dies, with no clean-up, before that operation. False if there were fewer."""
    return killed_when(lambda number: number == operation, action)


def killed_when(is_due, action):
    child = os.fork()
    if not child:
        status = 1
        gc.disable()  # a collection would walk, and so copy, all the memory of the test process
        try:
            with storage_operations(lambda number, *_: is_due(number) and os.kill(os.getpid(), 9)):
                action()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -9)
    return bool(status)
