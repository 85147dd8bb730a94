"""Renaming entries."""

from collections.abc import Mapping, Sequence

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError

Renames = str | Sequence[str] | Mapping[str, str]


def rename(checkpoint: Checkpoint, rules: Renames) -> Checkpoint:
    raise ReshardError("--rename is not implemented.")
