"""Checking what a job has written: each format is read by its own library, and compared with the workload's values."""

import json
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import tensorstore
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open

from benchmarks.workloads import Workload


def check_tensors(workload: Workload, names: Iterable[str], read: Callable[[str], torch.Tensor]) -> None:
    assert set(names) - {"lm_head.weight"} == workload.shapes.keys(), "An output has the wrong names."
    for name in workload.shapes:
        assert torch.equal(read(name), workload.tensor(name).bfloat16()), f"An output has wrong values in {name}."


def check_output(workload: Workload, output: Path) -> None:
    if output.is_file():
        with safe_open(output, "pt") as file:
            check_tensors(workload, file.keys(), file.get_tensor)
    elif (output / ".metadata").exists():
        _check_dcp(workload, output)
    else:
        names = (array.name for array in output.iterdir() if array.is_dir() and array.name != "_reshard")
        check_tensors(workload, names, lambda name: _zarr_array(output / name))


def shard_shape(output: Path, name: str) -> tuple[int, ...]:
    """Of a tensor in a zarr or DCP checkpoint."""
    if (output / ".metadata").exists():
        return tuple(dcp.FileSystemReader(output).read_metadata().state_dict_metadata[name].chunks[0].sizes)
    return tuple(json.loads((output / name / "zarr.json").read_text())["chunk_grid"]["configuration"]["chunk_shape"])


def _zarr_array(path: Path) -> torch.Tensor:
    array = tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}).result()
    return torch.from_numpy(array.read().result().view("int16")).view(torch.bfloat16)


def _check_dcp(workload: Workload, output: Path) -> None:
    stored = dcp.FileSystemReader(output).read_metadata().state_dict_metadata
    state = {name: torch.zeros(entry.size, dtype=entry.properties.dtype) for name, entry in stored.items()}
    with warnings.catch_warnings(action="ignore"):  # of having no process group
        dcp.load(state, checkpoint_id=output, no_dist=True)
    check_tensors(workload, state, state.__getitem__)
