"""One file a rank."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.formats.base import Format, Source


def _read(source: Source) -> Checkpoint:
    raise ReshardError("Reading ranks is not implemented.")


FORMAT = Format("ranks", lambda source: False, _read)
