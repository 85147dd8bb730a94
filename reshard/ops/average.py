"""``reshard.average``: the weighted mean of checkpoints in any formats and layouts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Unpack

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.distributed.team import Progress
from reshard.endpoints.last_steps import last_steps
from reshard.endpoints.reading import ReadOptions, apply_changes, apply_filters, apply_precision, check_reading
from reshard.endpoints.sources import SourceLike
from reshard.endpoints.writing import Conversion, Destination
from reshard.engine.budget import DEFAULT_MAX_MEMORY
from reshard.errors import InvalidError
from reshard.formats.lightning import progress_of
from reshard.models.place import LayoutLike, MeshLike, trim_padding
from reshard.models.ties import with_tied_head
from reshard.storage.places import PathLike
from reshard.text import brief, count
from reshard.transforms.average import averaged, without_optimizers


def average(
    sources: PathLike | Iterable[SourceLike],
    dst: PathLike,
    *,
    weights: str | Iterable[float] | None = None,
    last: int | None = None,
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
    """Write the mean of checkpoints of one model, each of which may be whatever ``convert`` takes as its source.

    The keywords are the options of ``reshard average``. Integers, values and assets come from the last source, and
    optimizers are left out. Raises ``ReshardError``.
    """
    check_reading(reading, average.__kwdefaults__)
    if reading.get("also"):
        raise InvalidError("--also adds folders to one checkpoint, and there are several. Convert each to zarr first.")
    chosen = _chosen(sources, last)
    shares = _weights(weights, len(chosen))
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
    return destination.write_from(chosen, reading, lambda stored: _mean(stored, shares, reading))


def _mean(stored: Sequence[Checkpoint], shares: Sequence[float], reading: ReadOptions) -> Checkpoint:
    models = _models(stored, reading)
    mean = averaged([each.without(progress_of(each)) for each in models], shares)
    mean = apply_precision(replace(mean, entries={**models[-1].entries, **mean.entries}), reading)
    location, formats = ", ".join(each.location for each in stored), dict.fromkeys(each.format for each in stored)
    return replace(mean, location=location, format=", ".join(formats), id=None)


def _chosen(given: PathLike | Iterable[SourceLike], last: int | None) -> Sequence[SourceLike]:
    sources: list[SourceLike] = (
        [given] if isinstance(given, str | Mapping) or not isinstance(given, Iterable) else [*given]
    )
    if last is None:
        if len(sources) < 2:
            raise InvalidError("An average needs two or more sources before its target, or a run folder and --last N.")
        return sources
    if not isinstance(last, int) or last < 1:
        raise InvalidError(f"--last {brief(last)} is no number of checkpoints. Give 1 or more.")
    paths = [source for source in sources if not isinstance(source, Mapping)]
    if not paths or len(paths) < len(sources):
        raise InvalidError("--last goes by the steps in names. Give a run folder, or the paths of checkpoints.")
    return last_steps(paths, last)


def _weights(given: str | Iterable[float] | None, number: int) -> list[float]:
    if given is None:
        return [1.0] * number
    try:
        weights = [float(each) for each in (given.split(",") if isinstance(given, str) else given)]
    except (TypeError, ValueError, OverflowError):
        raise InvalidError(f"--weights {brief(given)} is no list of numbers. Write it like 1,1,2.") from None
    if len(weights) != number:
        raise InvalidError(
            f"--weights has {count(len(weights), 'number')} for {count(number, 'source')}. Give one each."
        )
    if min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise InvalidError(
            "--weights must be finite, none negative and not all 0. For other sums, use reshard.compute."
        )
    return weights


def _models(stored: Sequence[Checkpoint], reading: ReadOptions) -> list[Checkpoint]:
    """Formats differ in what they store of one model: a key around it, a tied head, padding."""
    names = [name for each in stored for name in each.names]  # a filter need not match in every source
    filtered = [without_optimizers(apply_filters(each, reading, other_names=names)) for each in stored]
    # A Hugging Face folder has the names that a job's state has without its key, even where both begin with "model.".
    prefix = reading.get("strip_prefix") or ""
    stripped = {n[len(prefix) :].removeprefix(".") for each in filtered for n in each.tensors if n.startswith(prefix)}
    models = []
    for each, whole in zip(filtered, stored, strict=True):
        for error in each.damage.values():
            raise error
        is_stripped = each.tensors.keys() <= stripped
        models.append(apply_changes(each, reading | {"strip_prefix": None} if is_stripped else reading, whole))

    everywhere = set(models[0].tensors).intersection(*(each.tensors for each in models))
    for name in sorted({name for each in models for name in each.tensors} - everywhere):
        models = [with_tied_head(each, name) for each in models]
    if any(len({(each.tensors[n].shape, each.tensors[n].unpadded_shape) for each in models}) > 1 for n in everywhere):
        models = list(map(trim_padding, models))
    assets = next((each.assets for each in reversed(models) if each.assets), {})
    return [*models[:-1], replace(models[-1], assets=assets)]
