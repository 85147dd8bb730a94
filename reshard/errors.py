"""How reshard refuses and warns. A message names the cause and the next step."""

import struct
import sys
import warnings


class ReshardError(Exception):
    """Any refusal."""


class InvalidError(ReshardError, ValueError):
    """An argument that makes no sense."""


class DamagedError(ReshardError):
    """A checkpoint that is incomplete, or contradicts itself or its checksums."""

    def __init__(self, message: str, file: str | None = None) -> None:
        super().__init__(message)
        self.file = file


class ChangedError(ReshardError):
    """A source that is no longer the one that was opened."""


class ConnectionLostError(ReshardError):
    """A request was cut off. Asking again may well succeed."""


class ReshardWarning(UserWarning):
    """Something was left out or chosen for the user."""


RESTORE = "Copy it again from where the checkpoint was saved, or use another checkpoint."


def damaged(file: object, problem: str) -> DamagedError:
    """The error for a file that is not as it should be. ``problem`` continues the sentence that the file starts."""
    return DamagedError(f"{file} {problem}. {RESTORE}", str(file))


def changed(file: object, how: str = "changed") -> ChangedError:
    return ChangedError(f"{file} {how} while it was being read. Wait until its writer is done, then try again.")


class parsing:
    """Blames the file for whatever goes wrong while its metadata is taken apart: damage can give it any structure."""

    def __init__(self, file: object, expected: str) -> None:
        self._file, self._expected = file, expected

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, InvalidError):
            raise ReshardError(f"Cannot read {self._file}: {error}") from error
        if isinstance(error, _MALFORMED) and not isinstance(error, ReshardError):
            cause = f"{type(error).__name__}: {str(error)[:100]}"
            raise damaged(self._file, f"is not {self._expected} ({cause})") from error


_MALFORMED = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
    struct.error,
)


def warn(message: str) -> None:
    """Python then shows the user's line that called reshard, and none of reshard's own."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("reshard", "contextlib"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ReshardWarning, stacklevel=level)
