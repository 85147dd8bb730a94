"""One torch.save file a rank."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.formats.base import Format, Source


def _read(source: Source) -> Checkpoint:
    raise ReshardError("Reading verl is not implemented.")


FORMAT = Format("verl", lambda source: False, _read)
