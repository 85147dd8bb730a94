"""How reshard refuses and warns. A message names the cause and the next step."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class ReshardError(Exception):
    """Any refusal."""


class InvalidError(ReshardError, ValueError):
    """An argument that makes no sense."""


class DamagedError(ReshardError):
    """A checkpoint that is incomplete, or contradicts itself or its checksums."""

    def __init__(self, message: str, file: str | None = None) -> None:
        super().__init__(message)
        self.file = file


class ConnectionLostError(ReshardError):
    """A request was cut off. Asking again may well succeed."""


class ReshardWarning(UserWarning):
    """Something was left out or chosen for the user."""


RESTORE = "Copy it again from where the checkpoint was saved, or use another checkpoint."


def damaged(file: object, problem: str) -> DamagedError:
    """The error for a file that is not as it should be. ``problem`` continues the sentence that the file starts."""
    return DamagedError(f"{file} {problem}. {RESTORE}", str(file))


@contextmanager
def parsing(file: object, expected: str) -> Iterator[None]:
    """Blame the file for whatever goes wrong while its metadata is taken apart: damage can give it any structure."""
    try:
        yield
    except ReshardError as error:
        if isinstance(error, InvalidError):
            raise ReshardError(f"Cannot read {file}: {error}") from error
        raise
    except _MALFORMED as error:
        raise damaged(file, f"is not {expected} ({type(error).__name__}: {str(error)[:100]})") from error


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
    warnings.warn(message, ReshardWarning, stacklevel=3)
