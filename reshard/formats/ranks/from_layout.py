"""Rank files that record no placement, read through a layout."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.formats.base import Source
from reshard.transforms.place import LayoutLike


def read_with_layout(source: Source, layout: LayoutLike) -> Checkpoint:
    raise ReshardError("--from-layout is not implemented.")
