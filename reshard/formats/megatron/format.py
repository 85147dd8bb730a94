"""Megatron checkpoints."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.formats.base import Format, Source


def _read(source: Source) -> Checkpoint:
    raise ReshardError("Reading megatron is not implemented.")


FORMAT = Format("megatron", lambda source: False, _read)
