"""``load``, ``save`` and the pause of ``async_save`` on 2 ranks, each beside DCP's. The better of two runs counts."""

import json
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from zlib_ng.zlib_ng import crc32

import reshard
from benchmarks.workloads import Workload

Row = tuple[str, str, float, float]  # job, peer, the peer's seconds, ours
RANKS = 2
RUNS = 2


def on_dim_0(name: str, shape: tuple[int, ...]) -> Placement:
    return Shard(0)


def for_tp(name: str, shape: tuple[int, ...]) -> Placement:
    return Replicate() if len(shape) == 1 else Shard(1 if "o_proj" in name or "down_proj" in name else 0)


class State:
    """A rank's shards of a workload, which can tell whether they hold the right values."""

    def __init__(self, workload: Workload, mesh: DeviceMesh, place: Callable[[str, tuple[int, ...]], Placement]):
        self.tensors: dict[str, DTensor] = {}
        for name, shape in workload.shapes.items():
            self.tensors[name] = distribute_tensor(
                workload.tensor(name), mesh, [place(name, shape)], src_data_rank=None
            )
        self._right = self._checksums()

    def _checksums(self) -> list[int]:
        return [crc32(tensor.to_local().contiguous().view(torch.uint8).numpy()) for tensor in self.tensors.values()]

    def time_load(self, load: Callable[[dict[str, DTensor]], object]) -> float:
        seconds = []
        for _ in range(RUNS):
            for tensor in self.tensors.values():
                tensor.to_local().zero_()
            seconds.append(timed(lambda: load(self.tensors))[0])
            if self._checksums() != self._right:
                raise SystemExit("A load gave wrong values.")
        return min(seconds)

    def time_save(
        self, save: Callable[[dict[str, DTensor], Path], object], source: Path, target: Path, runs: int = RUNS
    ) -> list[float]:
        """Until ``save`` returns. If that is with a future, the rest is not counted."""
        seconds = []
        for _ in range(runs):
            elapsed, future = timed(lambda: save(self.tensors, target))
            seconds.append(elapsed)
            if hasattr(future, "result"):
                future.result()
            if dist.get_rank() == 0:
                if not reshard.diff(source, target).equal:
                    raise SystemExit("A save gave wrong values.")
                shutil.rmtree(target)
        return seconds


def timed(call: Callable[[], object]) -> tuple[float, object]:
    """The time of the slowest rank."""
    dist.barrier()
    started = time.perf_counter()
    result = call()
    seconds = torch.tensor(time.perf_counter() - started)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds), result


def rows_of(workload: Workload, source: Path, scratch: Path) -> list[Row]:
    mesh, side_group = init_device_mesh("cpu", (RANKS,)), dist.new_group()
    rows, name, converted, saved = [], workload.name, scratch / "converted.zarr", scratch / "saved"

    def compare_loads(state: State, cut: str) -> float:
        peer = state.time_load(lambda tensors: dcp.load(tensors, checkpoint_id=source))
        ours = state.time_load(lambda tensors: reshard.load(tensors, source))
        rows.append((f"load {name} from DCP, {cut}", "dcp.load", peer, ours))
        return peer

    compare_loads(State(workload, mesh, for_tp), "cut for tp")
    state = State(workload, mesh, on_dim_0)
    peer = compare_loads(state, "cut on dim 0")
    ours = state.time_load(lambda tensors: reshard.load(tensors, converted))
    rows.append((f"load {name} from zarr, cut on dim 0", "dcp.load", peer, ours))

    peer = min(state.time_save(lambda tensors, path: dcp.save(tensors, checkpoint_id=path), source, saved))
    rows.append((f"save {name}", "dcp.save", peer, min(state.time_save(reshard.save, source, saved))))

    def dcp_async_save(tensors: dict[str, DTensor], path: Path) -> object:
        return dcp.async_save(tensors, checkpoint_id=path, process_group=side_group)

    peer, ours = (
        min(state.time_save(save, source, saved, 1 + RUNS)[1:]) for save in (dcp_async_save, reshard.async_save)
    )
    rows.append((f"pause of a repeated async_save of {name}", "dcp.async_save", peer, ours))
    return rows


def on_rank(rank: int, workload: Workload, source: Path, scratch: Path) -> None:
    torch.set_num_threads(1)  # as under torchrun
    dist.init_process_group("gloo", f"file://{scratch}/store", world_size=RANKS, rank=rank)
    rows = rows_of(workload, source, scratch)
    if rank == 0:
        (scratch / "rows.json").write_text(json.dumps(rows))
    dist.destroy_process_group()


def measure(workload: Workload, folder: Path) -> list[Row]:
    source = workload.saved_in(folder)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        reshard.convert(source, scratch / "converted.zarr")
        torch.multiprocessing.spawn(on_rank, (workload, source, scratch), RANKS)
        return [tuple(row) for row in json.loads((scratch / "rows.json").read_text())]
