"""The sharded output of DCP's Hugging Face writer."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.formats.base import Format, Source


def _read(source: Source) -> Checkpoint:
    raise ReshardError("Reading dcp-hf is not implemented.")


FORMAT = Format("dcp-hf", lambda source: False, _read)
