"""Orbax checkpoints."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.formats.base import Format, Source


def _read(source: Source) -> Checkpoint:
    raise ReshardError("Reading orbax is not implemented.")


FORMAT = Format("orbax", lambda source: False, _read)
