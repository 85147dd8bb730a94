"""``load``, ``save`` and the pause of ``async_save`` on 2 ranks, each in turn with DCP's."""

import pickle
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Placement, Replicate, Shard, distribute_tensor
from zlib_ng.zlib_ng import crc32

import reshard
from benchmarks.measure import Row, clear, warm
from benchmarks.outputs import check_output
from benchmarks.workloads import DENSE, MOE, Workload

RANKS = 2


def on_dim_0(name: str, shape: tuple[int, ...]) -> Placement:
    return Shard(0)


def for_tp(name: str, shape: tuple[int, ...]) -> Placement:
    return Replicate() if len(shape) == 1 else Shard(1 if "o_proj" in name or "down_proj" in name else 0)


def timed(call: Callable[[], object]) -> float:
    """Until the slowest rank returns. If that is with a future, the rest is waited for and not counted."""
    dist.barrier()
    started = time.perf_counter()
    result = call()
    seconds = torch.tensor(time.perf_counter() - started)
    if isinstance(result, Future):
        result.result()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def medians(rounds: Sequence[Sequence[float]]) -> list[float]:
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


class State:
    """A rank's shards of a workload, which can tell whether they hold the right values."""

    def __init__(self, workload: Workload, mesh: DeviceMesh, place: Callable[[str, tuple[int, ...]], Placement]):
        self.workload = workload
        self.tensors = {
            name: distribute_tensor(workload.tensor(name), mesh, [place(name, shape)], src_data_rank=None)
            for name, shape in workload.shapes.items()
        }
        self._right = self._checksums()

    def _checksums(self) -> list[int]:
        return [crc32(tensor.to_local().contiguous().view(torch.uint8).numpy()) for tensor in self.tensors.values()]

    def time_load(self, load: Callable[..., object], source: Path) -> float:
        for tensor in self.tensors.values():
            tensor.to_local().zero_()
        warm(source)
        seconds = timed(lambda: load(self.tensors, source))
        assert self._checksums() == self._right, "A load gave wrong values."
        return seconds

    def time_save(self, save: Callable[..., object], target: Path, *, check: bool = False) -> float:
        seconds = timed(lambda: save(self.tensors, target))
        if dist.get_rank() == 0:
            if check:
                check_output(self.workload, target)
            clear(target)
        return seconds


def dcp_load(tensors: dict[str, torch.Tensor], path: Path) -> None:
    dcp.load(tensors, checkpoint_id=path)


def dcp_save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    dcp.save(tensors, checkpoint_id=path)


def dcp_async_save(group: dist.ProcessGroup, tensors: dict[str, torch.Tensor], path: Path) -> object:
    return dcp.async_save(tensors, checkpoint_id=path, process_group=group)


def rows_of(workload: Workload, source: Path, scratch: Path, rounds: int) -> Iterator[Row]:
    mesh, name = init_device_mesh("cpu", (RANKS,)), workload.name
    loads = [(dcp_load, source), (reshard.load, source), (reshard.load, scratch / "converted.zarr")]

    state = State(workload, mesh, for_tp)
    peer, ours = medians([[state.time_load(*load) for load in loads[:2]] for _ in range(rounds)])
    yield Row(f"load {name} from DCP, cut for tp", "dcp.load", peer, ours)

    del state
    state = State(workload, mesh, on_dim_0)
    peer, ours, from_zarr = medians([[state.time_load(*load) for load in loads] for _ in range(rounds)])
    yield Row(f"load {name} from DCP, cut on dim 0", "dcp.load", peer, ours)
    yield Row(f"load {name} from zarr, cut on dim 0", "reshard.load from DCP", ours, from_zarr)

    saves = {
        f"save {name}": ("dcp.save", dcp_save, reshard.save),
        f"pause of a repeated async_save of {name}": (
            "dcp.async_save",
            partial(dcp_async_save, dist.new_group()),
            reshard.async_save,
        ),
    }
    for job, (peer_name, theirs, own) in saves.items():
        state.time_save(theirs, scratch / "saved")  # a job saves again and again, so the first does not count
        state.time_save(own, scratch / "saved", check=True)
        times = [[state.time_save(save, scratch / "saved") for save in (theirs, own)] for _ in range(rounds)]
        yield Row(job, peer_name, *medians(times))


def on_rank(rank: int, workload: Workload, source: Path, scratch: Path, rounds: int) -> None:
    torch.set_num_threads(1)  # as under torchrun
    dist.init_process_group("gloo", f"file://{scratch}/store", world_size=RANKS, rank=rank)
    rows = list(rows_of(workload, source, scratch, rounds))
    if rank == 0:
        (scratch / "rows").write_bytes(pickle.dumps(rows))
    dist.destroy_process_group()


def training_jobs(folder: Path, rounds: int) -> Iterator[Row]:
    for workload in (DENSE, MOE):
        source = workload.saved_in(folder)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            scratch = Path(name)
            reshard.convert(source, scratch / "converted.zarr")
            torch.multiprocessing.spawn(on_rank, (workload, source, scratch, rounds), RANKS)
            yield from pickle.loads((scratch / "rows").read_bytes())
