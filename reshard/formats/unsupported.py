"""Entries that may well be sound, but that reshard cannot read: an unknown dtype, or shards with no placement."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import DamagedError, InvalidError


class UnsupportedError(DamagedError):
    """A reader sets such an entry aside as it does a damaged one, but the checkpoint does not count as damaged."""


def unsupported(name: str, error: InvalidError, file: str) -> UnsupportedError:
    return UnsupportedError(f"Cannot read tensor {name!r} in {file}: {error} Leave it out with --exclude.", file)


def unsupported_entries(checkpoint: Checkpoint) -> dict[str, UnsupportedError]:
    return {name: error for name, error in checkpoint.damage.items() if isinstance(error, UnsupportedError)}
