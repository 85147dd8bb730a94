"""The model files: names and shapes of the parameters, and everything that the optimizer does not own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from math import prod
from operator import index
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Value
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.checkpoint.stored import ShardedTensor, StoredShard
from reshard.checkpoint.tensor import Tensor, check_stored_as
from reshard.errors import DamagedError, damaged, parsing, warn
from reshard.formats.deepspeed.entries import required_tensor
from reshard.formats.deepspeed.files import FORMAT_NAME, model_file, rank_model_file, refusal, strays
from reshard.formats.deepspeed.flat import Fragment, Spread, unflattened
from reshard.formats.entries import Entries, entries_of
from reshard.formats.pytorch.per_rank import united_value
from reshard.formats.pytorch.saved.archive import load_saved
from reshard.formats.pytorch.saved.entries import as_checkpoint
from reshard.formats.pytorch.saved.tensors import SavedTensor, as_shape, saved_tensor
from reshard.formats.unsupported import UnsupportedError
from reshard.sharding.box import Shape, ceil_div
from reshard.sharding.mesh import MAX_RANKS
from reshard.sharding.specs import unsharded
from reshard.storage.folder import Folder
from reshard.text import some

# These say how the checkpoint is stored, so they would be false in any other.
LAYOUT_KEYS = frozenset(
    {
        "module",
        "buffer_names",
        "param_shapes",
        "frozen_param_shapes",
        "frozen_param_fragments",
        "shared_params",
        "sparse_tensor_module_names",
        "dp_world_size",
        "mp_world_size",
        "checkpoint_parallel_dimensions",
        "universal_checkpoint_info",
        "ds_version",
        "num_experts",
        "ds_autoep_layers",
    }
)
_NONE_IF_UNUSED = ("optimizer", "lr_scheduler", "data_sampler", "random_ltd")
_EXPECTED = "a DeepSpeed model file"


class _RankState(NamedTuple):
    """What is kept of one model file. There may be thousands, so their stand-ins for parameters are not."""

    file: str
    module: dict[EntryPath, Value]
    others: dict[EntryPath, Value]  # step counts, the scheduler, the client's state
    frozen_fragments: Mapping[str, Any]

    @property
    def step(self) -> object:
        read = self.others.get(("global_steps",))
        return read() if callable(read) else None

    def check_same_step(self, other: _RankState) -> None:
        if other.step != self.step:
            raise damaged(other.file, f"is from step {other.step}, but {self.file} is from step {self.step}")


class ModelFiles:
    """Stages 1 and 2 save one file, with whole 16-bit parameters. Stage 3 saves one a rank, with empty stand-ins."""

    def __init__(self, folder: Folder, *, per_rank: bool, mp_rank: int = 0) -> None:
        self._folder, self._mp_rank = folder, mp_rank
        blob = folder.file(rank_model_file(0, mp_rank) if per_rank else model_file(mp_rank))
        self.name, saved = blob.name, load_saved(blob)
        self._rank = cache(self._load_rank)
        with parsing(self.name, _EXPECTED):
            self._read_parallelism(saved)
            _refuse_unsupported(saved, folder, per_rank=per_rank, is_parallel=self.is_parallel)
            if not mp_rank:
                self._refuse_strays()
            self.world_size = index(saved["dp_world_size"])
            if not 0 < self.world_size <= MAX_RANKS:
                raise ValueError(f"it claims {self.world_size} ranks")
            self.groups = [_shapes(group) for group in saved.get("param_shapes") or ()]
            self._views = {name: saved_tensor(node) for name, node in (saved["module"] or {}).items()}
            self._positions = {name: position for position, name in enumerate(self._views)}
            # People copy stage 3's file to the other name, to load a universal checkpoint at stage 2.
            self._partitioned = per_rank or self._has_stand_ins()
            self._frozen = _shapes(saved.get("frozen_param_shapes") or {}) if self._partitioned else {}
            self._shared = dict(saved.get("shared_params") or ())
            self.buffers = set(saved.get("buffer_names") or ())
            self.round_robin = self._used_round_robin(saved)
            self._first = self._rank_state(saved, self.name)

    def _read_parallelism(self, saved: Mapping[str, Any]) -> None:
        """Earlier releases record only the product of the two degrees."""
        recorded = saved.get("checkpoint_parallel_dimensions")
        self._tensor_ranks = index(recorded["tp_degree"]) if recorded else None
        self._ranks = index(
            recorded["pp_degree"] * recorded["tp_degree"] if recorded else saved.get("mp_world_size", 1)
        )
        if not 0 < self._ranks <= MAX_RANKS:
            raise ValueError(f"it claims {self._ranks} model-parallel ranks")
        self.is_pipeline = saved["module"] is None  # each layer has a file of its own
        self.is_parallel = self.is_pipeline or self._ranks > 1
        self.cuts: Mapping[str, Any] = saved.get("universal_checkpoint_info") or {}
        experts = saved.get("num_experts")
        self.expert_counts = list(map(index, experts)) if isinstance(experts, list) else []
        config = saved.get("ds_config")
        # Whether the ranks that share experts are neighbours. None if only the config's path was saved.
        self.data_before_experts = (
            bool(config.get("use_data_before_expert_parallelism")) if isinstance(config, Mapping) else None
        )

    def _refuse_strays(self) -> None:
        found = strays(self._folder, self._ranks, is_pipeline=self.is_pipeline, has_experts=bool(self.expert_counts))
        for file, kind in found:
            raise DamagedError(
                f"{file} is from a job with {kind}, unlike {self.name}. Move the older job's files elsewhere.",
                self.name,
            )

    def degrees(self, ranks_of_layer_files: int) -> tuple[int, int]:
        """The numbers of pipeline stages, and of tensor-parallel ranks in each."""
        size = self._tensor_ranks or (ranks_of_layer_files if self.is_pipeline else self._ranks)
        if self._ranks % size or (self._ranks > size and not self.is_pipeline):
            raise damaged(self.name, "has numbers of ranks that do not fit the files of its layers")
        return self._ranks // size, size

    def check_same_step(self, other: ModelFiles) -> None:
        self._first.check_same_step(other._first)

    def __contains__(self, name: str) -> bool:
        return name in self._views

    def position(self, name: object) -> int:
        """A parameter's place in the model's state dict. ZeRO may store them in another order."""
        return self._positions.get(name, len(self._positions))

    def add_to(self, entries: Entries, masters: Mapping[str, Value], ranks: Sequence[int]) -> None:
        """Add the model, with ``masters`` for its trained parameters, and the rest of the run's state.

        The files of ``ranks`` are compared, as each has its own copy of the buffers and of the client's state.
        """
        with parsing(self.name, _EXPECTED):
            parameters = {**{name: self._frozen_parameter(name) for name in self._frozen}, **masters}
            parameters |= {alias: parameters[owner] for alias, owner in self._aliases(parameters).items()}
        for name, view in self._views.items():
            # exclude_frozen_parameters takes a tied parameter out under its first name only.
            if name not in parameters and self._is_stand_in(name, view) and self._shared.get(name, name) in self:
                parameters[name] = DamagedError(
                    f"{self.name} names the parameter {name!r}, but ZeRO-3 saved no values for it: it was neither "
                    "frozen nor in the optimizer. Leave it out with --exclude.",
                    self.name,
                )
        model: dict[EntryPath, Value] = {("model", name): entry for name, entry in parameters.items()}
        for path, entry in self._first.module.items():
            model.setdefault(path, self._agreed(path, entry, ranks))
        for path in sorted(model, key=lambda path: self.position(path[1])):
            entries.add(path, model[path])
        for path, entry in self._first.others.items():
            entries.add(path, self._agreed(path, entry, ranks))

    def _used_round_robin(self, saved: Mapping[str, Any]) -> bool | None:
        """None if that cannot be told. Of a config given as a file, releases such as 0.16 save only the path."""
        if isinstance(saved.get("ds_config"), Mapping):
            return bool(_zero_config(saved).get("round_robin_gradients"))
        for group in self.groups:
            names = sorted(group, key=self.position)
            dealt = [names[i] for i in sorted(range(len(names)), key=lambda i: i % self.world_size)]
            if list(group) == dealt != names:
                return True
        return None

    def _has_stand_ins(self) -> bool:
        views = (self._views.get(name) for group in self.groups for name, shape in group.items() if prod(shape))
        return any(view and view.shape == (0,) for view in views)

    def _is_stand_in(self, name: str, view: SavedTensor | None) -> bool:
        return self._partitioned and view is not None and view.shape == (0,) and name not in self.buffers

    def _aliases(self, parameters: Iterable[str]) -> dict[str, str]:
        """``shared_params`` misses the second name of a module, which shows as a second view of the same bytes."""
        owners: dict[SavedTensor | None, list[str]] = {}
        for name in parameters:
            owners.setdefault(self._views.get(name), []).append(name)
        stored = {name for names in owners.values() for name in names}
        aliases = {
            name: owners[view][0] for name, view in self._views.items() if view and len(owners.get(view, ())) == 1
        }
        for alias, owner in self._shared.items():
            view = self._views.get(alias)
            # It is made by comparing addresses, and all empty parameters have the same one.
            if owner in stored and (self._partitioned or view is None or 0 not in view.shape):
                aliases[alias] = owner
        return {alias: owner for alias, owner in aliases.items() if alias not in stored}

    def _load_rank(self, rank: int) -> _RankState:
        if rank == 0:
            return self._first
        blob = self._folder.file(rank_model_file(rank, self._mp_rank))
        with parsing(blob.name, _EXPECTED):
            state = self._rank_state(load_saved(blob), blob.name)
        self._first.check_same_step(state)
        if lost := sorted(map(flat_name, state.others.keys() - self._first.others.keys())):
            warn(
                f"Left out {some(lost)}, which other ranks have saved but rank 0 has not. To keep such client state, "
                "save it under the same keys on all ranks."
            )
        return state

    def _rank_state(self, saved: Mapping[str, Any], file: str) -> _RankState:
        module = {
            name: v for name, v in (saved["module"] or {}).items() if not self._is_stand_in(name, saved_tensor(v))
        }
        rest = {
            key: value
            for key, value in saved.items()
            if key not in LAYOUT_KEYS and (value is not None or key not in _NONE_IF_UNUSED)
        }
        others = entries_of(as_checkpoint(rest, FORMAT_NAME, file))
        module_entries = entries_of(as_checkpoint({"model": module} if module else {}, FORMAT_NAME, file))
        return _RankState(file, module_entries, others, saved.get("frozen_param_fragments") or {})

    def _agreed(self, path: EntryPath, first: Value, ranks: Sequence[int]) -> Value:
        """Tensors must be the same on all ranks. Other values that differ are kept for each rank."""
        if len(ranks) == 1 or isinstance(first, DamagedError):
            return first

        def copy_of(rank: int) -> Any:
            state = self._rank(rank)
            entry = state.module.get(path) or state.others.get(path)
            if isinstance(entry, Tensor) and isinstance(first, Tensor):
                check_stored_as(state.file, (first.shape, first.dtype), (entry.shape, entry.dtype))
            elif not (callable(entry) and callable(first)):
                raise damaged(state.file, f"lacks the entry {flat_name(path)!r} that {self.name} has")
            return entry

        if not isinstance(first, Tensor):
            return lambda: united_value([copy_of(rank) for rank in ranks])
        copies = [StoredShard(first.box, f"rank {rank}", partial(copy_of, rank)) for rank in ranks]
        return ShardedTensor(flat_name(path), first.shape, first.dtype, copies, unsharded(first.shape))

    def _frozen_parameter(self, name: str) -> Value:
        """Stage 3 cuts it as it cuts the trained ones, and each rank saves its slice in its model file."""
        shape, first = self._frozen[name], required_tensor(self._first.frozen_fragments[name])
        if first.dtype.name == "int8" and (stand_in := self._views.get(name)) and stand_in.dtype is not first.dtype:
            return UnsupportedError(
                f"{self.name} has the frozen parameter {name!r} quantized, without its scales. "
                "Leave it out with --exclude, and take it from the base model.",
                self.name,
            )
        run = ceil_div(prod(shape), self.world_size)

        def find(fragment: Fragment) -> Tensor:
            state = self._rank(fragment.rank)
            with parsing(state.file, _EXPECTED):
                saved = required_tensor(state.frozen_fragments[name])
            check_stored_as(state.file, ((run,), first.dtype), (saved.shape, saved.dtype))
            return saved.data()

        return unflattened(f"model.{name}", shape, first.dtype, Spread(run), find)


def _shapes(shapes: Mapping[str, Any]) -> dict[str, Shape]:
    return {str(name): as_shape(shape) for name, shape in shapes.items()}


def _zero_config(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """The job's config may be saved as a path, and its ZeRO section as a bare ``true``."""
    match saved.get("ds_config"):
        case {"zero_optimization": dict() as config}:
            return config
    return {}


def _refuse_unsupported(saved: Mapping[str, Any], folder: Folder, *, per_rank: bool, is_parallel: bool) -> None:
    if saved.get("ds_autoep_layers"):
        raise refusal(folder, "with expert parallelism by AutoEP")
    if isinstance(saved.get("num_experts"), list) and is_parallel:
        raise refusal(folder, "with expert parallelism beside tensor or pipeline parallelism")
    if per_rank and 0 < _zero_config(saved).get("mics_shard_size", 0) < saved["dp_world_size"]:
        raise refusal(folder, "with MiCS replica groups")
