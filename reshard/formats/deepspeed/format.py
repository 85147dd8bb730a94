"""DeepSpeed checkpoints."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.formats.base import Format, Source


def _read(source: Source) -> Checkpoint:
    raise ReshardError("Reading deepspeed is not implemented.")


FORMAT = Format("deepspeed", lambda source: False, _read)
