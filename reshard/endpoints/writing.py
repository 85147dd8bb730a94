"""Writing a checkpoint to a target, with the options that shape it. Every offline operation ends here."""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256

import msgspec

from reshard.checkpoint import objects
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.distributed.team import Progress, current_team
from reshard.endpoints.assets_from import with_assets
from reshard.endpoints.base_model import Base
from reshard.endpoints.loadable import as_model_folder
from reshard.endpoints.reading import ReadOptions
from reshard.endpoints.sources import SourceLike, open_any
from reshard.endpoints.target import check_holds_no_source, check_target, format_for
from reshard.engine.budget import DEFAULT_MAX_MEMORY, Budget, size_in_bytes
from reshard.engine.plan import Plan
from reshard.engine.run import run
from reshard.errors import DamagedError, InvalidError, ReshardError
from reshard.formats.base import Format, WriteOptions
from reshard.formats.left_out import warn_of_left_out
from reshard.formats.registry import targets
from reshard.models.layout import rulebook_of
from reshard.models.place import LayoutLike, MeshLike, place, trim_padding
from reshard.sharding.layout_file import read_mesh
from reshard.storage.blob import Extent, Memory
from reshard.storage.places import PathLike, local_path, url_of
from reshard.transforms.quantization.claims import with_true_claims


@dataclass(frozen=True)
class Conversion:
    """What a conversion did or, after a dry run, would do."""

    source: str
    source_format: str
    target: str
    target_format: str
    tensors: int
    bytes_to_read: int
    bytes_to_write: int
    bytes_resumed: int  # that an interrupted run had done
    files: int
    peak_memory: int  # an upper bound for the whole process
    dry_run: bool
    seconds: float
    origins: dict[str, tuple[str, ...]]  # the source entries behind each target entry that has another name


class Destination:
    """Refuses bad options as it is made, and a bad path in ``keep_apart_from``, so both before the slow work."""

    def __init__(
        self,
        path: PathLike,
        *,
        to: str | Format | None = None,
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
    ) -> None:
        self._started, self._path, self._team = time.perf_counter(), path, current_team.get()
        self._mesh, self._layout, self._placed = mesh, layout, mesh is not None or layout is not None
        self._assets_from = assets_from
        self._overwrite, self._resume, self._dry_run, self._progress = overwrite, resume, dry_run, progress
        memory = size_in_bytes(max_memory, "--max-memory")
        self._upload_memory = memory // 2 if url_of(path) else 0
        self.budget = Budget.within(memory - self._upload_memory, self._team.cores)
        self.format = to if isinstance(to, Format) else format_for(path, to, overwrite=overwrite)
        if self._placed and self.format.on_mesh:
            self.format = self.format.on_mesh
        shard_size = None if max_shard_size is None else size_in_bytes(max_shard_size, "--max-shard-size")
        own_mesh = read_mesh(mesh) if self.format.own_cuts and mesh is not None and layout is None else None
        self._options = WriteOptions(packed, shard_size, mesh=own_mesh)
        check_write_options(self.format, self._options, placed=self._placed, assets=assets_from is not None)

    def keep_apart_from(self, sources: Iterable[PathLike]) -> None:
        self._target = check_target(
            self._path,
            overwrite=self._overwrite,
            sources=sources,
            one_file=self.format.one_file,
            format=self.format,
            upload_memory=self._upload_memory,
        )

    def write_from(
        self, sources: Sequence[SourceLike], reading: ReadOptions, make: Callable[[Sequence[Checkpoint]], Checkpoint]
    ) -> Conversion:
        """Open the sources, and write the checkpoint that ``make`` gives for them. It has the last one's config."""
        stored, places = zip(*(open_any(each, reading, self.format) for each in sources), strict=True)
        self.keep_apart_from(place for own in places for place in own)
        base = None if self._assets_from is None else Base(self._assets_from, "--assets-from")
        checkpoint = make([with_assets(each, base) for each in stored] if base else stored)
        if self.format.name == "hf":
            checkpoint = as_model_folder(checkpoint, stored[-1], base, reading)
        return self.write(checkpoint)

    def write(self, checkpoint: Checkpoint) -> Conversion:
        format, team, budget = self.format, self._team, self.budget
        checkpoint, options = with_true_claims(checkpoint), self._options
        if self._placed and not format.own_cuts:
            computes = format.name == "ranks"
            checkpoint = place(checkpoint, self._mesh, self._layout, computes=computes)
            options = replace(options, mesh=rulebook_of(self._layout, self._mesh).mesh)
            if computes:
                from reshard.transforms.quantization.cuts import check_cuts

                check_cuts(checkpoint)
        elif format.own_cuts or not format.sharded:
            checkpoint = trim_padding(checkpoint)
        for tensor in checkpoint.distinct_tensors.values():
            tensor.check_coverage()  # a writer takes the shards on trust
        assert format.write is not None
        sink = format.write(checkpoint, options)
        plan = Plan(sink.slots.transfers, sink=sink, target=self._target, extras=partial(_beside_elements, checkpoint))
        check_holds_no_source(self._path, (blob.name for blob in plan.source.blobs if not isinstance(blob, Memory)))
        warn_of_left_out(checkpoint, format, {blob.name for blob in plan.source.blobs})
        sizes = [*sink.sizes.values(), *(len(data) for _, data in sink.documents())]
        peak_memory = _memory_so_far() + budget.peak_bytes + self._upload_memory
        resumed = 0
        if not self._dry_run:
            resume = self._resume or team.restarted
            resumed = run(plan, team, budget, resume=resume, progress=self._progress).bytes_resumed
        return Conversion(
            source=checkpoint.location,
            source_format=checkpoint.format,
            target=url_of(self._path) or str(local_path(self._path)),
            target_format=format.name,
            tensors=len(checkpoint.tensors),
            bytes_to_read=plan.source.nbytes,
            bytes_to_write=sum(sizes),
            bytes_resumed=resumed,
            files=len(sizes),
            peak_memory=peak_memory,
            dry_run=self._dry_run,
            seconds=time.perf_counter() - self._started,
            origins={name: entry.origin for name, entry in checkpoint.entries.items() if entry.origin},
        )


def check_write_options(format: Format, options: WriteOptions, *, placed: bool, assets: bool) -> None:
    """An option that the format would ignore is a mistake about what will come out."""
    if format.own_cuts and options.mesh is None:
        raise ReshardError(f"{format.name} has cuts of its own. Use convert with --mesh tp=N, and with no --layout.")
    applies: dict[str, tuple[bool, Callable[[Format], bool]]] = {
        "--mesh or --layout": (placed, lambda other: other.sharded),
        "--assets-from": (assets, lambda other: not other.one_file),
        "--packed" if options.packed else "--no-packed": (
            options.packed is not None,
            lambda other: other.name == "zarr",
        ),
        "--max-shard-size": (options.max_shard_size is not None, lambda other: other.name == "hf"),
    }
    for option, (given, takes_it) in applies.items():
        if given and not takes_it(format):
            *first, last = (other.name for other in targets() if takes_it(other))
            others = f"{', '.join(first)} or {last}" if first else last
            raise ReshardError(f"{option} does not apply to {format.name}. Leave it out, or use --to {others}.")


def _beside_elements(checkpoint: Checkpoint) -> object:
    def content(read: Callable[[], object]) -> str | None:
        """None for a value that cannot be stored: the target may well leave it out."""
        try:
            value = read()
            data = value.read() if isinstance(value, Extent) else msgspec.json.encode(objects.encode(value))
        except (DamagedError, InvalidError):
            return None
        return sha256(data).hexdigest()

    values = *checkpoint.objects.items(), *checkpoint.assets.items()
    return checkpoint.names, [(name, content(read)) for name, read in values]


def _memory_so_far() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
