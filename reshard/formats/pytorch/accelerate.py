"""accelerate's folder of DCP checkpoints."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.formats.base import Format, Source


def _read(source: Source) -> Checkpoint:
    raise ReshardError("Reading accelerate is not implemented.")


FORMAT = Format("accelerate", lambda source: False, _read)
