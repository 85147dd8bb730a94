"""zarr groups and arrays that others wrote."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.formats.base import Format, Source


def _read(source: Source) -> Checkpoint:
    raise ReshardError("Reading foreign_zarr is not implemented.")


FORMAT = Format("foreign_zarr", lambda source: False, _read)
