"""What a format provides: a way to recognise it, a reader, and a writer's plan."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.engine.sink import Sink
from reshard.errors import warn
from reshard.formats.last_files import LastFile
from reshard.sharding.mesh import Mesh
from reshard.storage.folder import Folder
from reshard.text import count, some


@dataclass(frozen=True)
class Source:
    """A folder, and the file in it if the user named one."""

    folder: Folder
    file: str | None = None
    fill_missing_chunks: bool = False  # the user vouches that a foreign zarr array left out chunks of its fill value
    around: tuple[Folder, ...] = ()  # the folders from the path that the user gave down to this one, if they differ

    @property
    def files(self) -> Collection[str]:
        """The file that was named, or else all in the folder."""
        return [self.file] if self.file else self.folder.files

    def __str__(self) -> str:
        return self.folder.file(self.file).name if self.file else str(self.folder)


@dataclass(frozen=True)
class WriteOptions:
    """None stands for an option that was not given."""

    packed: bool | None = None
    max_shard_size: int | None = None  # in bytes
    checkpoint_id: str | None = None  # given where several processes plan one target, each from its own memory
    mesh: Mesh | None = None


@dataclass(frozen=True)
class Format:
    """Only the first three are needed. Patterns are regular expressions, and a folder's name ends in a slash."""

    name: str  # for --from and --to
    detect: Callable[[Source], bool]  # by names and magic numbers: a damaged checkpoint is still recognised
    read: Callable[[Source], Checkpoint]  # metadata only
    write: Callable[[Checkpoint, WriteOptions], Sink] | None = None  # stores each tensor cut by its own spec

    suffixes: tuple[str, ...] = ()  # a target whose name ends so needs no --to
    one_file: bool = False  # a target is one file, whose key is ""
    sharded: bool = False  # a target has shards, and so takes a mesh
    own_cuts: bool = False  # its consumer dictates how each tensor is cut, so it needs a mesh and takes no layout
    on_mesh: Format | None = None  # takes its place for a target with a mesh

    own_files: str | None = None  # a pattern for all at the top of its folder: --overwrite deletes nothing else
    reads: str | None = None  # a pattern for what ``read`` takes, by default ``own_files``: the rest is "left out"
    last_files: tuple[LastFile, ...] = ()  # that a writer saves last, and ``read`` can do without
    on_request: bool = False  # its checkpoints open as another format, unless --from or the target asks for this one


def warn_of_dropped_objects(checkpoint: Checkpoint, format_name: str) -> None:
    if checkpoint.objects:
        warn(
            f"Left out {count(len(checkpoint.objects), 'object entry', 'object entries')} that {format_name} cannot "
            f"hold: {some(checkpoint.objects, 40)}. To keep them, convert to zarr."
        )
