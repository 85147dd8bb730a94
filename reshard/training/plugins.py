"""Storage for ``dcp.save``, ``dcp.async_save`` and ``dcp.load``: torch plans, and reshard reads and writes."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, Literal, TypeVar, Unpack
from weakref import WeakValueDictionary

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType, WriteItem, WriteItemType
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.futures import Future
from torch.utils._pytree import tree_map_only

from reshard.checkpoint.roles import group_settings
from reshard.checkpoint.tensor import crop
from reshard.endpoints.reading import ReadOptions, anchored_reading, apply_reading, open_source
from reshard.engine.lookup import look_up
from reshard.engine.plan import Plan, Sharing
from reshard.engine.run import run
from reshard.errors import DamagedError, ReshardError, warn
from reshard.interop.torch_values import torch_dtype
from reshard.models.ties import with_tied_head
from reshard.sharding.box import Box
from reshard.sharding.metadata import LocalShard, ShardMetadata
from reshard.storage.places import PathLike, anchored
from reshard.training.live.memory import follow_training, transfer_into
from reshard.training.live.tensors import Describer, is_placed
from reshard.training.live.values import live_value
from reshard.training.loading.fit import fitted
from reshard.training.per_rank import PerRank
from reshard.training.ranks.agreement import Identity
from reshard.training.ranks.teams import own_rank, team_of_ranks
from reshard.training.saving.contents import Contents
from reshard.training.saving.output import Output
from reshard.training.saving.steps import Saving
from reshard.transforms.quantization.guards import check_loadable

T = TypeVar("T")

# Saves may overlap, but a team takes one at a time. So torch's coordinating rank gives each a lane that is free.
_lanes: WeakValueDictionary[int, StorageWriter] = WeakValueDictionary()
_lanes_lock = threading.Lock()


def _done(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


@contextmanager
def _picklable_errors() -> Iterator[None]:
    """torch sends an error to the other ranks, and leaves them waiting if it cannot: ours may hold open files."""
    try:
        yield
    except DamagedError as error:
        raise DamagedError(str(error), error.file) from None


def _check_planned(planner: object, instead: str) -> None:
    """Refuse the entries that torch's planner takes for something else than they are."""
    describer = Describer(own_rank())
    checked = set()
    for name, value in getattr(planner, "state_dict", {}).items():
        shards = value if isinstance(value, list) else [value]
        if any(isinstance(shard, PerRank | LocalShard) for shard in shards):
            raise ReshardError(f"torch's planner takes {name!r} for one value that all ranks share. Use {instead}.")
        if is_placed(value) and torch.__version__ < "2.14":
            raise ReshardError(
                f"This torch's planner ignores the CheckpointableTensor fields of {name!r}. Use {instead}."
            )
        if not isinstance(value, DTensor) or (holding := describer.describe(name, value).holding) in checked:
            continue
        checked.add(holding)
        if holding.boxes and holding.claim.spec:
            chunks = value.__create_chunk_list__()  # type: ignore[no-untyped-call]
            if holding.claim.is_partial or [_box(c.offsets, c.sizes) for c in chunks] != [b[0] for b in holding.boxes]:
                raise ReshardError(
                    f"torch's planner would misplace the values of {name!r}, whose placements are "
                    f"{list(value.placements)}: it takes a rank's share for one plain box. Use {instead}."
                )


def _box(offsets: Any, lengths: Any) -> Box:
    return Box(tuple(offsets), tuple(lengths))


def _apart_from_training(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of a placed tensor would lose the fields by which it is refused."""
    return tensor.detach().clone() if tensor.device.type == "cpu" and not is_placed(tensor) else tensor


class _Located:
    """torch may use a plug-in long after it was made, and on another thread."""

    @property
    def checkpoint_id(self) -> PathLike:
        return self._given

    @checkpoint_id.setter
    def checkpoint_id(self, path: PathLike) -> None:
        self._given, self._path = path, anchored(path)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        # dcp.async_save repeats the path from its own thread, when the caller may have moved on.
        if checkpoint_id and (checkpoint_id != self._given or threading.current_thread() is threading.main_thread()):
            self.checkpoint_id = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return bool(os.fspath(checkpoint_id))


class StorageWriter(_Located, dcp.StorageWriter):
    """``dcp.save(state_dict, storage_writer=StorageWriter(path))`` writes what ``reshard.save`` would."""

    def __init__(
        self, path: PathLike, *, overwrite: bool = False, replicas: Literal["check", "first"] = "check"
    ) -> None:
        self.checkpoint_id, self._overwrite, self._replicas = path, overwrite, replicas
        self._held: list[WriteItem] = []

    if torch.__version__ < "2.7":
        # Its async_save copies no tensor that is on the CPU, such as Adam's step, and so would save later values.
        _synchronize_after_execute = should_synchronize_after_execute = False

        def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
            return BlockingAsyncStager().stage(tree_map_only(torch.Tensor, _apart_from_training, state_dict))

        def synchronize_staging(self) -> None:
            pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ReshardError("The ranks write one checkpoint together. Leave out use_collectives=False.")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        self._held = list(plan.items)  # before torch drops the copies, unseen, that it takes to be equal
        return replace(plan, storage_data=own_rank())

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        if any(plan.storage_data is None or not getattr(plan, "usable", True) for plan in plans):
            raise ReshardError("reshard keeps its own plan between saves. Leave out enable_plan_caching=True.")
        with _lanes_lock:
            self._lane = next(lane for lane in count() if _lanes.setdefault(lane, self) is self)
        team = tuple(plan.storage_data for plan in plans), f"dcp/{own_rank()}/{self._lane}"
        return [replace(plan, storage_data=team) for plan in plans]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        """Writes and commits: only here can all ranks clear up after a failure on one."""
        team = team_of_ranks(*plan.storage_data)
        try:
            with team.working():
                saving = Saving(team, self._path, overwrite=self._overwrite)
                saving.prepare(lambda: self._describe(plan, planner), snapshot=False)
                saving.write()
        except ReshardError as error:
            if team.broken:  # torch now waits for the lost rank, and then raises an error of its own that names none
                warn(str(error))
            raise
        return _done([WriteResult(item.index, item.tensor_storage_size() or 0, None) for item in plan.items])

    def _describe(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> tuple[Contents, Output]:
        _check_planned(planner, "reshard.save")
        paths = plan.planner_data if isinstance(plan.planner_data, Mapping) else {}
        contents, shapes, shards = Contents(own_rank()), {}, dict[str, list[LocalShard]]()
        for item in self._held:
            name, data = item.index.fqn, planner.resolve_data(item)
            path = tuple(paths.get(name, (name,)))
            if isinstance(data, io.BytesIO):  # just pickled by this process, so safe
                contents.add_value(name, path, torch.load(io.BytesIO(data.getvalue()), weights_only=False))
                continue
            assert item.tensor_data is not None
            contents.paths[name], shapes[name], chunk = path, tuple(item.tensor_data.size), item.tensor_data.chunk
            if item.type == WriteItemType.TENSOR:
                contents.tensors[name] = contents.describer.describe(name, data)
            else:
                local = data if data.numel() else data.reshape(chunk.sizes)
                shards.setdefault(name, []).append(LocalShard(local, ShardMetadata(chunk.offsets, chunk.sizes)))
        for name, held in shards.items():
            contents.tensors[name] = contents.describer.listed(shapes[name], held[0].tensor.dtype, held, held)
        return contents, Output.of(self._path, None, {"replicas": self._replicas})

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        with _lanes_lock:
            _lanes.pop(self._lane, None)


class StorageReader(_Located, dcp.StorageReader):
    """``dcp.load(state_dict, storage_reader=StorageReader(path))`` reads any format, with the reading options."""

    def __init__(self, path: PathLike, *, allow_pickle: bool = False, **reading: Unpack[ReadOptions]) -> None:
        self.checkpoint_id, self._allow_pickle, self._reading = path, allow_pickle, anchored_reading(reading)

    def read_metadata(self) -> dcp.Metadata:
        """Each tensor is shown as one chunk, so torch plans one read for each local shard."""
        source = open_source(self._path, self._reading)
        if not any(map(self._reading.get, ("recipe", "include", "exclude"))):
            source = with_tied_head(source)
        self._checkpoint = checkpoint = apply_reading(source, self._reading)
        entries: dict[str, Any] = dict.fromkeys(checkpoint.objects, dcp.BytesStorageMetadata())
        for name, tensor in checkpoint.tensors.items():
            if not hasattr(torch, tensor.dtype.name):  # so no state can ask for it
                continue
            size = torch.Size(tensor.shape)
            chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            entries[name] = dcp.TensorStorageMetadata(TensorProperties(torch_dtype(tensor.dtype)), size, [chunk])
        paths = {name: tuple(k if type(k) is int else str(k) for k in checkpoint.path(name)) for name in entries}
        return dcp.Metadata(entries, planner_data=paths)

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    @_picklable_errors()
    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        tensors, items = self._checkpoint.tensors, [item for item in plan.items if item.type == LoadItemType.TENSOR]
        # So that a hole or a lost file stops all ranks before any reads.
        look_up([crop(tensors[item.storage_index.fqn], _box(item.storage_offsets, item.lengths)) for item in items])
        return replace(plan, storage_data=Identity.of(self._checkpoint))

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        for plan in plans:
            plans[0].storage_data.check(plan.storage_data)
        wanted = {item.storage_index.fqn for plan in plans for item in plan.items}
        for optimizer in {setting.optimizer for setting in group_settings(wanted).values()}:
            state = {name for name in self._checkpoint.tensors if name.startswith(f"{optimizer}state.")}
            if state and not state & wanted:
                raise ReshardError(
                    f"The optimizer has no state yet, so dcp.load would restore nothing of {optimizer}state. Load into "
                    "what torch.distributed.checkpoint.state_dict.get_state_dict gives, or use reshard.load."
                )
        return plans

    @_picklable_errors()
    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        _check_planned(planner, "reshard.load")
        describer, transfers, targets, lives, values = Describer(own_rank()), [], [], [], []
        for item in plan.items:
            name = item.storage_index.fqn
            if item.type == LoadItemType.BYTE_IO:
                values.append((item, self._pickled(name)))
                continue
            targets.append((item, planner.resolve_tensor(item)))
            lives.append((name, _box(item.storage_offsets, item.lengths), describer.describe(name, targets[-1][1])))
        check_loadable(self._checkpoint, {name: live.dtype for name, _, live in lives}.get)
        for name, place, live in lives:
            source = fitted(name, crop(self._checkpoint.tensors[name], place), live)
            transfers += [transfer_into(name, source, box, out) for box, out in live.parts().items()]
        follow_training(tensor for _, tensor in targets)
        run(Plan(transfers, Sharing.OWN))
        for item, tensor in targets:
            planner.commit_tensor(item, tensor)
        for item, value in values:
            planner.load_bytes(item, value)
        return _done(None)

    def _pickled(self, name: str) -> io.BytesIO:
        """torch unpickles without restriction, so it gets a pickle of our own making, never the stored one."""
        data = io.BytesIO()
        torch.save(live_value(name, self._checkpoint.objects[name](), allow_pickle=self._allow_pickle), data)
        data.seek(0)
        return data
