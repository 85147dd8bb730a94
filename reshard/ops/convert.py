"""``reshard.convert``."""

from __future__ import annotations

from typing import Unpack

from reshard.distributed.team import Progress
from reshard.endpoints.reading import ReadOptions, apply_reading, check_reading
from reshard.endpoints.sources import SourceLike
from reshard.endpoints.writing import Conversion, Destination
from reshard.engine.budget import DEFAULT_MAX_MEMORY
from reshard.models.place import LayoutLike, MeshLike
from reshard.storage.places import PathLike


def convert(
    src: SourceLike,
    dst: PathLike,
    *,
    to: str | None = None,
    mesh: MeshLike | None = None,
    layout: LayoutLike | None = None,
    packed: bool | None = None,
    assets_from: PathLike | None = None,
    max_shard_size: int | str | None = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    overwrite: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> Conversion:
    """Write the checkpoint at ``src`` to ``dst``, in another format or on another mesh.

    ``src`` may also be a mapping of lazy tensors, torch tensors and values, nested or not.
    The keywords are the options of ``reshard convert``. ``progress`` is called with the bytes done and in all.
    ``dst`` appears whole and durable, or not at all. Raises ``ReshardError``.
    """
    check_reading(reading, convert.__kwdefaults__)
    destination = Destination(
        dst,
        to=to,
        mesh=mesh,
        layout=layout,
        packed=packed,
        assets_from=assets_from,
        max_shard_size=max_shard_size,
        max_memory=max_memory,
        overwrite=overwrite,
        resume=resume,
        dry_run=dry_run,
        progress=progress,
    )
    return destination.write_from([src], reading, lambda stored: apply_reading(stored[0], reading))
