"""One torch.save file."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.formats.base import Format, Source


def _read(source: Source) -> Checkpoint:
    raise ReshardError("Reading torch is not implemented.")


FORMAT = Format("torch", lambda source: False, _read)
