"""Unites what each rank of a job has saved with torch.save."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

from reshard.checkpoint.checkpoint import Checkpoint, Value, as_entries
from reshard.checkpoint.objects import RankValues
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.stored import ShardedTensor, StoredShard
from reshard.checkpoint.tensor import Tensor
from reshard.errors import DamagedError, InvalidError, damaged, parsing
from reshard.formats.pytorch.per_rank import united_value
from reshard.formats.pytorch.rank_files.distributed import RankNode, united_tensor
from reshard.formats.pytorch.saved.archive import load_saved
from reshard.formats.pytorch.saved.entries import OneRankError, entry_nodes, is_distributed
from reshard.formats.pytorch.saved.tensors import SavedTensor, is_tensor, saved_tensor, wrapper_subclass
from reshard.formats.pytorch.saved.values import entry_value
from reshard.formats.unsupported import UnsupportedError, unsupported
from reshard.sharding.box import Box
from reshard.storage.blob import Blob

MODEL, OPTIMIZER, EXTRA_STATE = "model", "optim", "extra_state"
_EXPECTED = "a rank's torch.save file"
_MAX_OWN_TENSOR_BYTES = 16 << 20  # of a tensor that is kept per rank, as an object entry


class RankSet:
    """Collects the entries of one or more kinds of rank file."""

    def __init__(self) -> None:
        self.has_placements = False
        self._values: dict[str, Value] = {}
        self._paths: dict[str, EntryPath] = {}
        self._tied: dict[tuple[object, ...], Tensor] = {}

    def checkpoint(self, format: str, location: str) -> Checkpoint:
        return Checkpoint(format, location, as_entries(self._values, self._paths))

    def add(self, kind: str | None, files: Sequence[Blob]) -> None:
        """One file for each rank, in order. Entries are named after their kind, if there is one."""
        entries, lost = self._load(kind, files)
        placed = any(is_distributed(parts[0].node) for parts in entries.values())
        self.has_placements |= placed
        for name, parts in entries.items():
            try:
                with parsing(parts[0].file, _EXPECTED):
                    value = self._values[name] = self._united(kind, name, parts, len(files), placed)
                if lost and isinstance(value, Tensor):
                    value.check_coverage()
            except DamagedError as error:
                self._values[name] = DamagedError(f"{lost} {error}", lost.file) if lost else error
        if lost:
            # The other ranks cannot show what it held. Entries with a hole come first, as their message says more.
            for name in entries:
                if not isinstance(self._values[name], DamagedError):
                    del self._values[name]
                    self._values[name] = DamagedError(f"Cannot read {name!r}: {lost}", lost.file)

    def _load(self, kind: str | None, files: Sequence[Blob]) -> tuple[dict[str, list[RankNode]], DamagedError | None]:
        entries: dict[str, list[RankNode]] = {}
        lost = None
        for rank, blob in enumerate(files):
            try:
                with parsing(blob.name, _EXPECTED):
                    root = load_saved(blob)
                    found = [] if root is None else list(entry_nodes(root, blob.name))
            except DamagedError as error:
                lost = lost or error
                continue
            for inner, node in found:
                path = (kind, *inner) if kind else inner
                if self._paths.setdefault(flat_name(path), path) != path:
                    raise damaged(blob.name, f"nests the entry {flat_name(path)!r} in another way than other files do")
                entries.setdefault(flat_name(path), []).append(RankNode(rank, blob.name, node))
        if lost and not entries:
            self._values[kind or "all"] = lost
        return entries, lost

    def _united(self, kind: str | None, name: str, parts: list[RankNode], world_size: int, placed: bool) -> Value:
        try:
            if any(is_distributed(part.node) for part in parts):
                return self._tied.setdefault(_identity(parts), united_tensor(name, parts))
            copies = [copy for part in parts if (copy := saved_tensor(part.node)) is not None]
        except InvalidError as error:
            raise unsupported(name, error, parts[0].file) from None
        read = cache(partial(_value, parts, world_size))
        if len(copies) < len(parts):
            return read
        if kind == EXTRA_STATE and _are_small(copies) and isinstance(read(), RankValues):
            return read  # such as an RNG state
        _check_copies(kind, name, parts, copies, placed)
        box = Box.whole(copies[0].shape)
        shards = [StoredShard(box, f"rank:{p.rank}/cpu", c.data) for p, c in zip(parts, copies, strict=True)]
        return self._tied.setdefault(tuple(copies), ShardedTensor(name, copies[0].shape, copies[0].dtype, shards))


def _identity(parts: Sequence[RankNode]) -> tuple[object, ...]:
    """Equal for tied tensors: on every rank, they are the same view of the same storage under the same spec."""
    identity: list[object] = []
    for part in parts:
        match wrapper_subclass(part.node):
            case ("DTensor", _, (_, {"_local_tensor": local, "_spec": spec}) | {"_local_tensor": local, "_spec": spec}):
                identity.append((saved_tensor(local), spec) if is_tensor(local) else part.node)
            case _:
                identity.append(part.node)  # not its id, which a node of the next kind of file may get again
    return tuple(identity)


def _value(parts: Sequence[RankNode], world_size: int) -> object:
    """A rank that lacks the entry has None."""
    readers = {part.rank: partial(entry_value, part.node, part.file) for part in parts}
    return united_value([readers.get(rank, lambda: None) for rank in range(world_size)])


def _are_small(copies: Sequence[SavedTensor]) -> bool:
    return all(Box.whole(copy.shape).numel * copy.dtype.itemsize <= _MAX_OWN_TENSOR_BYTES for copy in copies)


def _visibly_differ(copies: Sequence[SavedTensor]) -> bool:
    """From shapes and checksums alone. Copies that pass are still compared as they are read."""
    if len({(copy.shape, copy.dtype) for copy in copies}) > 1:
        return True
    checksums: dict[tuple[object, ...], set[int]] = {}
    for copy in copies:
        extent = copy.storage.locate()
        if extent.crcs and extent.size == Box.whole(copy.shape).numel * copy.dtype.itemsize and 0 not in copy.strides:
            checksums.setdefault((copy.offset, copy.strides, copy.conj, copy.neg), set()).add(extent.crcs[0])
    return any(len(found) > 1 for found in checksums.values())


def _check_copies(
    kind: str | None, name: str, parts: Sequence[RankNode], copies: Sequence[SavedTensor], placed: bool
) -> None:
    """Plain tensors are copies, unless they are shards that record no placement."""
    alike = len({(copy.shape, copy.dtype) for copy in copies}) == 1
    if alike and (placed or not copies[0].shape or not _visibly_differ(copies)):
        return
    advice = "Say how they are cut with --from-layout."
    if kind == OPTIMIZER:
        advice = (
            "FSDP1 saves its optimizer so, as flat shards whose parameters and padding only the job knows. Leave it "
            f"out with --exclude '{OPTIMIZER}.*', or save it with FSDP.optim_state_dict."
        )
    raise UnsupportedError(
        f"Tensor {name!r} differs between {parts[0].file} and the files of other ranks, which record no placement "
        f"for it. {advice}"
    )


def read_only_rank(blob: Blob, format: str) -> Checkpoint:
    """A file with DTensors or ShardedTensors, which is a checkpoint only if its job had one rank."""
    ranks = RankSet()
    ranks.add(None, [blob])
    checkpoint = ranks.checkpoint(format, blob.name)
    for name, tensor in checkpoint.tensors.items():
        try:
            tensor.check_coverage()
        except DamagedError:
            raise OneRankError(blob.name, name) from None
    return checkpoint
