"""Recognising an Orbax item, or a step folder of several."""

from reshard.formats.base import Format, Source
from reshard.formats.last_files import LastFile
from reshard.formats.orbax.read import TREE_FILES, read
from reshard.formats.orbax.tree import COMMITTED, METADATA, STEP_METADATA
from reshard.formats.orbax.write import write


def _detect(source: Source) -> bool:
    folder = source.folder
    if any(name in source.files for name in (*TREE_FILES, STEP_METADATA)):
        return True
    # A step folder from before Orbax gave it metadata of its own.
    is_step = not source.files and folder.name.isdecimal()
    return is_step and any(METADATA in folder.folder(name).files for name in folder.folders)


# reshard always writes it, and an older Orbax only in an object store. So only a step by Orbax binds later ones to it.
_COMMITTED = LastFile((COMMITTED,), binds_later_steps=lambda folder: STEP_METADATA in folder.files)
_READS = r".*/|_.*|manifest\.ocdbt|commit_success\.txt|checkpoint"
FORMAT = Format("orbax", _detect, read, write, sharded=True, last_files=(_COMMITTED,), reads=_READS)
