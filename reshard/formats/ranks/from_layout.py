"""Rank files that record no placement, read through a layout."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from math import prod
from typing import TypeVar

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.documents import blaming
from reshard.errors import RESTORE, DamagedError, InvalidError, ReshardError
from reshard.formats import safetensors
from reshard.formats.assets import find_assets
from reshard.formats.base import Source
from reshard.formats.pytorch import save_file
from reshard.formats.pytorch.per_rank import united_value
from reshard.formats.ranks.file_names import Template, usual_template
from reshard.formats.ranks.index import INDEX
from reshard.formats.ranks.tensors import JoinedTensor
from reshard.sharding.box import Shape
from reshard.sharding.layout import Layout
from reshard.sharding.local import local_tensors
from reshard.sharding.mesh import Mesh
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.names import optimizer_states
from reshard.sharding.placements import Fused
from reshard.sharding.policy import ShardingPolicy
from reshard.sharding.rules import ANY_LENGTH, Deal, Rule, filled
from reshard.sharding.specs import ListedShards, ShardingSpec
from reshard.storage.blob import Blob
from reshard.text import count, some
from reshard.transforms.place import LayoutLike, as_layout

T = TypeVar("T")
_FORMAT = "ranks"
_ADVICE = (
    "If they are shards, give the tensor's rule a placement that cuts it. If each rank numbers its own layers or "
    "experts from 0, add a [[deal]] with local = true. To take the first copy all the same, use --replicas first."
)


def read_with_layout(source: Source, layout: LayoutLike) -> Checkpoint:
    layout, folder = as_layout(layout), source.folder
    mesh = layout.mesh
    if source.file and mesh.size > 1:
        raise ReshardError(f"--from-layout reads the files of all ranks, and {source} is one. Give {folder}.")
    with blaming(layout.source):
        if layout.defaults:
            raise InvalidError("A source's cuts cannot be guessed from names. Replace defaults = true with rules.")
        files = Template(source.file or layout.files or usual_template(folder), mesh).find(folder)
    ranks = {rank: _read_rank(map(folder.file, keys)) for rank, keys in files.keys.items() if keys}
    if files.missing:
        lost = folder.file(files.missing[0]).name
        others = f" (and {some(files.missing[1:], 3)})" if files.missing[1:] else ""
        raise DamagedError(f"{lost} is missing{others}.{_first_hole(layout, ranks)} {RESTORE}", lost)
    for deal in layout.deals:
        with blaming(deal.label):
            ranks = _numbered_as_a_whole(deal, mesh, ranks)
    return replace(_joined(layout, ranks), location=str(source), assets=find_assets(folder))


def _read_file(blob: Blob) -> Checkpoint:
    if not blob.name.endswith(".safetensors"):
        return save_file.read_file(blob)
    file = safetensors.read_file(blob)
    if INDEX in file.metadata or file.shard_offsets is not None:
        raise ReshardError(f"{blob.name} records where its shards lie. Read its folder without --from-layout.")
    return Checkpoint(_FORMAT, blob.name, file.tensors)


def _read_rank(blobs: Iterable[Blob]) -> Checkpoint:
    rank, *others = map(_read_file, blobs)
    for part in others:
        for name in sorted(set(part.names) & set(rank.names)):
            raise ReshardError(f"{rank.location} and {part.location} both hold {name!r}, for one rank. Remove one.")
        rank = replace(
            rank,
            location=f"{rank.location} or {part.location.rpartition('/')[2]}",
            tensors={**rank.tensors, **part.tensors},
            objects={**rank.objects, **part.objects},
            paths={**rank.paths, **part.paths},
            damage={**rank.damage, **part.damage},
        )
    return rank


def _first_hole(layout: Layout, ranks: Mapping[int, Checkpoint]) -> str:
    """A sentence on what a missing file held, as far as the other files tell."""
    try:
        holes = [error for error in _joined(layout, ranks).damage.values() if isinstance(error, _HoleError)]
    except ReshardError:
        return ""
    return f" No file holds {holes[0].part}." if holes else ""


def _numbered_as_a_whole(deal: Deal, mesh: Mesh, ranks: Mapping[int, Checkpoint]) -> dict[int, Checkpoint]:
    """Check the numbers that each rank holds against the deal and, if they are its own, make them the model's."""
    total = deal.total([name for rank in ranks.values() for name in rank.names])
    holders = {rank: (mesh.coordinate(rank) or ())[mesh.index(deal.over)] for rank in ranks}
    held: list[set[int]] = [set() for _ in range(mesh.sizes[deal.over])]
    for rank, content in ranks.items():
        held[holders[rank]] |= {int(match[1]) for match in map(deal.find, content.names) if match}
    counts = deal.counts or tuple(map(len, held))
    starts = list(accumulate(counts, initial=0))
    for holder, numbers in enumerate(held):
        first = 0 if deal.local else starts[holder]
        if len(numbers) != counts[holder] or not all(first <= number < first + len(numbers) for number in numbers):
            restart = not deal.local and total < sum(map(len, held))
            raise InvalidError(
                f"The files at {deal.over}={holder} hold the {deal.name} {some(sorted(numbers), 8) or 'none'}, not "
                f"{first} to {first + counts[holder] - 1}. "
                + ("If each numbers its own from 0, add local = true." if restart else "Correct the deal.")
            )
    if not deal.local:
        return dict(ranks)

    def new_name(name: str, start: int) -> str:
        match = deal.find(name)
        return f"{name[: match.start(1)]}{start + int(match[1])}{name[match.end(1) :]}" if match else name

    # Origins are for the user's own renames: a local number is no name that could be asked for.
    renamed = {
        rank: replace(content.renamed({n: new_name(n, starts[holders[rank]]) for n in content.names}), origins={})
        for rank, content in ranks.items()
    }
    _check_no_gaps(deal, {name: None for content in renamed.values() for name in content.names})
    return renamed


def _check_no_gaps(deal: Deal, names: Mapping[str, None]) -> None:
    """A deal that catches two lists of different lengths would number the shorter one wrongly."""
    states = optimizer_states(names)
    lists: dict[str, set[int]] = {}
    for name in names:
        if name not in states and (match := deal.find(name)):
            lists.setdefault(name[: match.start(1) - 1], set()).add(int(match[1]))
    for name, numbers in lists.items():
        if len(numbers) != max(numbers) + 1:
            raise InvalidError(
                f"It would number {name} as {some(sorted(numbers), 8)}, with a gap. "
                f'Give each list a deal of its own, like name = "{name}".'
            )


def _by_name(
    ranks: Mapping[int, Checkpoint], entries: Callable[[Checkpoint], Mapping[str, T]]
) -> dict[str, dict[int, T]]:
    gathered: dict[str, dict[int, T]] = {}
    for rank, content in ranks.items():
        for name, entry in entries(content).items():
            gathered.setdefault(name, {})[rank] = entry
    return gathered


def _joined(layout: Layout, ranks: Mapping[int, Checkpoint]) -> Checkpoint:
    held = _by_name(ranks, lambda rank: rank.tensors)
    values = _by_name(ranks, lambda rank: rank.objects)
    damage = {name: error for rank in ranks.values() for name, error in rank.damage.items()}
    for name in sorted(held.keys() & values.keys()):
        damage[name] = DamagedError(f"{name!r} is a tensor on some ranks only. Leave it out with --exclude.")
    rules = layout.match({name: next(iter(local.values())).shape for name, local in held.items()})
    if unmatched := [name for name in held if name not in rules]:
        raise InvalidError(
            f"{layout.source} has no rule for {count(len(unmatched), 'tensor')}: {some(unmatched)}. The files do not "
            "say how they were cut, so add rules. For those that each rank has whole, write placements = {}."
        )

    files = {rank: content.location for rank, content in ranks.items()}
    tensors: dict[str, Tensor] = {}
    tied: dict[object, Tensor] = {}
    for name, local in held.items():
        if name in damage:
            continue
        rule = rules[name]
        dealt = {
            deal.over: (layout.mesh.coordinate(min(local)) or ())[layout.mesh.index(deal.over)]
            for deal in layout.deals
            if deal.find(name)
        }
        try:
            with blaming(f"{rule.label}, tensor {name!r}"):
                tensor = _join(name, rule, layout.part_for(rule, dealt), local, files)
            tensors[name] = tied.setdefault((tensor.spec, tensor.unpadded_shape, *local.items()), tensor)
        except DamagedError as error:
            damage[name] = error
    objects = {name: partial(united_value, list(read.values())) for name, read in values.items() if name not in damage}
    paths = {name: path for rank in ranks.values() for name, path in rank.paths.items()}
    return Checkpoint(_FORMAT, "", tensors, objects, paths, damage=damage)


class _HoleError(DamagedError):
    def __init__(self, part: str, rank: int, file: str | None) -> None:
        super().__init__(
            f"No file holds {part}: the layout puts it on rank {rank}, but it is not in {file}. If that rank has one "
            "more file, copy it again. If it should not hold this, say so with at or a [[deal]].",
            file,
        )
        self.part = part


def _join(name: str, rule: Rule, mesh: Mesh, local: Mapping[int, Tensor], files: Mapping[int, str]) -> Tensor:
    first = next(iter(local.values()))
    spec = rule.spec(mesh, first.shape)
    shape, unpadded_shape = _shapes(rule, spec, {rank: tensor.shape for rank, tensor in local.items()})
    rule.check(shape, spec)
    expected = local_tensors(spec, shape)
    if any(part.suffix for part in expected):
        raise InvalidError("A rank has several shards here, but one tensor in its file. Give each rank one shard.")
    for rank in sorted(local.keys() - {part.rank for part in expected}):
        raise InvalidError(
            f"It is in {files[rank]}, but the layout puts none of it on rank {rank}. Correct the layout."
        )

    present = [part for part in expected if part.rank in local]
    for part in present:
        found = local[part.rank]
        if (found.shape, found.dtype) != (part.shape, first.dtype) and not (0 in found.shape and 0 in part.shape):
            raise DamagedError(
                f"{files[part.rank]} holds tensor {name!r} as {found.dtype} of shape {list(found.shape)}, but "
                f"{rule.label} gives rank {part.rank} {first.dtype} of shape {list(part.shape)}. Correct the rule, or "
                "leave the tensor out with --exclude.",
                files[part.rank],
            )
    if len(present) < len(expected):
        # A rank may leave out a copy, as pipeline stages do, but not the only one, nor its part of a sum.
        needs_all = any(placement.is_partial() for placement in rule.placements.values())
        boxes = {shard.box for part in present for shard in part.shards}
        for part in expected:
            for shard in part.shards if part.rank not in local else ():
                if shard.box.numel and (needs_all or shard.box not in boxes):
                    raise _HoleError(f"{shard.box} of tensor {name!r}", part.rank, files.get(part.rank))
        if not needs_all:
            spec = ListedShards(shard for part in present for shard in part.shards)

    tensor = JoinedTensor(name, shape, first.dtype, spec, lambda part: local[part.rank], _ADVICE)
    tensor.unpadded_shape = None if unpadded_shape == shape else unpadded_shape
    return tensor


def _shapes(rule: Rule, spec: ShardingSpec, local: Mapping[int, Shape]) -> tuple[Shape, Shape]:
    """The shape of the whole tensor as it is stored, and without its padding."""
    first = next(iter(local.values()))
    if not first:
        return (), ()
    if rule.pad and rule.shape is None and rule.unpadded_shape is None:
        raise InvalidError("The files do not say how much of it is padding. Add unpadded_shape.")
    stated = rule.shape or (ANY_LENGTH,) * len(first)
    if isinstance(spec, MeshShardingSpec):
        if len(stated) == len(first):
            stated = tuple(_length(spec, dim, local) if n == ANY_LENGTH else n for dim, n in enumerate(stated))
        shape = filled("shape", stated, first)
    else:
        stops = zip(*(shard.box.stops for shard in (rule.shards.shards if rule.shards else ())), strict=True)
        bounds = tuple(map(max, stops))
        shape = filled("shape", rule.shape or bounds, bounds)
    stored = rule.padded(shape, spec)
    return stored, rule.unpadded(stored) or shape


def _length(spec: MeshShardingSpec, dim: int, local: Mapping[int, Shape]) -> int:
    """The whole length of a dim that the rule leaves open. Only an even split tells it."""
    first = next(iter(local.values()))
    cuts = spec.cuts(first)[dim]
    if not cuts:
        return first[dim]
    if isinstance(outermost := cuts[0][1], Fused):
        return sum(outermost.sizes)
    if any(isinstance(cut, Fused) for _, cut in cuts):
        raise InvalidError(f"The length of dim {dim} does not follow from its shards. Add shape.")
    shards = prod(spec.mesh.shape[index] for index, _ in cuts)
    # Replicas and lost files are dealt with later: here, each length that occurs stands for its shards.
    lengths = list(dict.fromkeys(shape[dim : dim + 1] for shape in local.values() if len(shape) == len(first)))
    try:
        return ShardingPolicy(shards, 0).get_unsharded_shape((lengths * shards)[:shards])[0]
    except InvalidError:
        rank, other = next((r, shape) for r, shape in local.items() if shape[dim : dim + 1] == lengths[1])
        raise InvalidError(
            f"It has the shape {list(first)} on rank {min(local)} and {list(other)} on rank {rank}, which is no even "
            "split. If the split is meant to be uneven, give the whole tensor's shape in the rule."
        ) from None
