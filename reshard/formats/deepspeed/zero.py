"""Reads what ZeRO stages 1, 2 and 3 save.

Where each parameter lies follows from rank 0's files. Another rank's is opened only when its elements are needed,
and is then checked against what was expected of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint, Value
from reshard.checkpoint.dtypes import DType
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.tensor import Tensor
from reshard.errors import DamagedError, ReshardError, damaged, parsing, warn
from reshard.formats.deepspeed.entries import add_settings, add_step, required_tensor, state_path
from reshard.formats.deepspeed.files import FORMAT_NAME, MODEL_FILE, RANK_FILE, optimizer_file, refusal
from reshard.formats.deepspeed.flat import FlatGroup, Fragment, joined_group, sliced_group, unflattened
from reshard.formats.deepspeed.layer_files import ExpertFiles
from reshard.formats.deepspeed.model_files import ModelFiles
from reshard.formats.deepspeed.optimizer_file import EXPECTED, OptimizerFile
from reshard.formats.entries import Entries
from reshard.formats.pytorch.saved.tensors import lazy_tensor, saved_tensor
from reshard.formats.pytorch.saved.values import entry_value
from reshard.formats.unsupported import UnsupportedError
from reshard.storage.folder import Folder
from reshard.text import count, natural_order, some
from reshard.transforms.views import SameShape, narrow


class _Home(NamedTuple):
    """Where a parameter lies."""

    group: FlatGroup
    name: str  # as its ranks call it


def _file_prefix(folder: Folder) -> str:
    """The optimizer files' names start with ``bf16_`` if the run used it."""
    matches = map(RANK_FILE.fullmatch, folder.files)
    prefixes = sorted({match["prefix"] or "" for match in matches if match and match["kind"] == "optim"})
    if len(prefixes) > 1:
        raise ReshardError(
            f"{folder} has the optimizer files of two runs, named like "
            f"{' and '.join(optimizer_file(prefix, 0) for prefix in prefixes)}. Move the older ones elsewhere."
        )
    if prefixes:
        return prefixes[0]
    missing = f"{folder} lacks the files with the parameters' masters, named like {optimizer_file('', 0)}."
    if MODEL_FILE not in folder.files:
        raise DamagedError(f"{missing} Copy them from where the checkpoint was saved.", str(folder))
    model = ModelFiles(folder, per_rank=False)
    advice = f"give {model.name} itself, with --include 'module.*' --strip-prefix module"
    if model.is_parallel:
        advice = "describe its files with --from-layout"
    if not model.groups:
        raise refusal(folder, "saved without ZeRO (stage 0)", f"To read its weights, {advice}.")
    raise DamagedError(f"{missing} Copy them, or for the 16-bit weights alone {advice}.", str(folder))


class ZeroRanks:
    """What the data-parallel ranks of one model-parallel rank have saved."""

    def __init__(self, folder: Folder, prefix: str, mp_rank: int) -> None:
        self._folder, self._prefix, self._mp_rank = folder, prefix, mp_rank
        self._first = OptimizerFile(folder.file(optimizer_file(prefix, 0, mp_rank)))
        self.model = ModelFiles(folder, per_rank=self._first.is_stage_3, mp_rank=mp_rank)
        self._world_size = self.model.world_size
        self._rank = cache(self._load_rank)
        if not len(self.model.groups) == len(self._first.partitions) == len(self._first.partition_counts):
            raise self._mismatch()

    @staticmethod
    def first(folder: Folder) -> ZeroRanks:
        return ZeroRanks(folder, _file_prefix(folder), 0)

    def of_rank(self, mp_rank: int) -> ZeroRanks:
        return ZeroRanks(self._folder, self._prefix, mp_rank)

    def _mismatch(self) -> DamagedError:
        return damaged(self._first.name, f"does not fit the ranks and parameters that {self.model.name} lists")

    def checkpoint(self) -> Checkpoint:
        if not self._mp_rank:
            self._warn_of_leftovers()
        model, first, entries = self.model, self._first, Entries(FORMAT_NAME, str(self._folder))
        experts = ExpertFiles(self._folder, model.expert_counts)
        with parsing(first.name, EXPECTED):
            members = [
                {name: home for number in group["params"] for name, home in self._homes(number, group, experts)}
                for group in first.param_groups
            ]
            homes = {name: home for group in members for name, home in group.items()}
            masters = {name: self._tensor(("model", name), home, None) for name, home in homes.items()}
            model.add_to(entries, experts.saved | masters, range(self._world_size if first.is_stage_3 else 1))
            for name in sorted(homes, key=model.position):
                self._add_state(entries, name, homes[name])
            listed = (sorted(group, key=model.position) for group in members)
            add_settings(entries, zip(first.param_groups, listed, strict=True), first.saved, first.name)
        return replace(entries.checkpoint(), audit=self._audit)

    def _homes(self, number: int, settings: Mapping[str, Any], experts: ExpertFiles) -> Iterator[tuple[str, _Home]]:
        """Each expert-parallel rank has a flat group of this number, for its own experts."""
        holders, world_size = self._first.partition_counts[number], self._world_size
        if holders != world_size and (not settings.get("moe") or world_size % holders):
            raise self._mismatch()
        shares = world_size // holders
        if 1 < shares < world_size and self.model.data_before_experts is None:
            warn(
                f"{self.model.name} lacks the job's config. Took use_data_before_expert_parallelism to be off. If it "
                "was on, the experts are mixed up: save again, and give DeepSpeed its config as a dict."
            )
        for share in range(shares):
            neighbours = range(share * holders, (share + 1) * holders)
            group = self._flat_group(
                number, neighbours if self.model.data_before_experts else range(share, world_size, shares)
            )
            for name in group.spreads:
                yield experts.whole_name(name, share, shares) if settings.get("moe") else name, _Home(group, name)

    def _audit(self) -> Iterator[DamagedError]:
        """A rank that holds only padding is never read, yet DeepSpeed needs its file."""
        for rank in range(self._world_size):
            try:
                self._rank(rank)
            except DamagedError as error:
                yield error

    def _warn_of_leftovers(self) -> None:
        matches = map(RANK_FILE.fullmatch, self._folder.files)
        if leftovers := [match[0] for match in matches if match and int(match["rank"]) >= self._world_size]:
            warn(
                f"{self._folder} was saved by {count(self._world_size, 'rank')}. Ignored the files of an earlier, "
                f"larger run: {some(sorted(leftovers, key=natural_order), 3)}."
            )

    def _flat_group(self, number: int, ranks: range) -> FlatGroup:
        shapes = self.model.groups[number]
        if self._first.is_stage_3:
            group = sliced_group(number, shapes, self._world_size)
        else:
            recorded = self._first.saved.get("param_alignment_paddings")
            group = joined_group(number, shapes, recorded[number] if recorded else [0] * len(shapes), ranks)
        if not group.fits(self._first.partitions[number].master.shape, 0):
            raise self._mismatch()
        return group

    def _add_state(self, entries: Entries, parameter: str, home: _Home) -> None:
        first, group = self._first, home.group
        state = {key: node for key, node in first.partitions[group.number].state.items() if key != "step"}
        views = {key: view for key, node in state.items() if (view := saved_tensor(node)) and view.shape}
        # Block scales or factored moments belong to the partition as a whole, and its other state depends on them.
        separable = all(group.fits(view.shape, 0) and view.dtype.is_castable for view in views.values())
        for key, node in state.items():
            path = state_path(parameter, key)
            entry: Value
            if not separable:
                entry = UnsupportedError(
                    f"The optimizer state in {first.name} ({some(state)}) is quantized or not one value for each "
                    "element, so it cannot be divided among parameters. Add --exclude 'optimizer.*'.",
                    first.name,
                )
            elif key in views:
                entry = self._tensor(path, home, key)
            elif scalar := lazy_tensor(node, flat_name(path)):
                entry = SameShape(scalar)  # equal for all parameters, but not tied
            else:
                entry = partial(entry_value, node, first.name)
            entries.add(path, entry)
        step = first.steps[group.number]
        if first.partitions[group.number].state and step is not None:
            add_step(entries, parameter, step)

    def _tensor(self, path: EntryPath, home: _Home, key: str | None) -> Tensor:
        """A parameter's share of the optimizer state ``key``, or with None of the masters."""
        group, parameter = home
        partition = self._first.partitions[group.number]
        dtype = (partition.master if key is None else required_tensor(partition.state[key])).dtype
        shape = self.model.groups[group.number][parameter]
        find = partial(self._find, parameter, group, key, dtype)
        return unflattened(flat_name(path), shape, dtype, group.spreads[parameter], find)

    def _find(self, parameter: str, group: FlatGroup, key: str | None, dtype: DType, fragment: Fragment) -> Tensor:
        file = self._rank(rank := group.ranks[fragment.rank])
        with parsing(file.name, EXPECTED):
            partition = file.partitions[group.number]
            saved = partition.master if key is None else required_tensor(partition.state[key])
        if saved.dtype is not dtype or not group.fits(saved.shape, fragment.rank):
            found = f"{saved.dtype} {list(saved.shape)}"
            raise damaged(file.name, f"has {found} for flat group {group.number}, in place of {dtype} [{group.size}]")
        # With round_robin_gradients, DeepSpeed records the addresses as if it had not reordered the parameters.
        addresses = None if self.model.round_robin else partition.addresses
        if addresses is not None and addresses.get(parameter) != (fragment.start, fragment.numel):
            raise damaged(file.name, f"does not hold the part of {parameter!r} that rank {rank} should have")
        return narrow(saved.data(), 0, fragment.start, fragment.numel)

    def _load_rank(self, rank: int) -> OptimizerFile:
        if rank == 0:
            return self._first
        first, file = self._first, OptimizerFile(self._folder.file(optimizer_file(self._prefix, rank, self._mp_rank)))
        if (file.is_stage_3, file.partition_counts) != (first.is_stage_3, first.partition_counts):
            raise damaged(file.name, f"is from a run with another stage or number of ranks than {first.name}")
        if file.steps != first.steps:
            raise damaged(file.name, f"is from another training step than {first.name}")
        return file
