"""Offline conversions as whole processes, beside copying the files and beside torch's own converter."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from shlex import quote

import torch
from safetensors import safe_open

import reshard
from benchmarks.measure import Row, chill, race, remove, warm
from benchmarks.workloads import DENSE, MOE, Workload, llama_shapes

PYTHON = quote(sys.executable)
RESHARD = f"{PYTHON} -m reshard"
COPY = "cp -r && sync"
COLUMNS = {"mesh": {"tp": 4}, "rule": [{"match": "*_proj.weight", "placements": {"tp": "Shard(1)"}}]}
LLAMA = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}


def check_output(workload: Workload, output: Path, **reading: object) -> None:
    """Against the workload's own values. A safetensors file is read by the safetensors library."""
    if output.is_file():
        with safe_open(output, "pt") as file:
            names, read = file.keys(), file.get_tensor
            _check_tensors(workload, names, read)
    else:
        opened = reshard.open(output, **reading)
        _check_tensors(workload, list(opened), lambda name: opened[name][...])


def _check_tensors(workload: Workload, names: list[str], read) -> None:
    assert set(names) - {"lm_head.weight"} == workload.shapes.keys()
    for name in workload.shapes:
        assert torch.equal(read(name), workload.tensor(name).bfloat16()), name


def beside_copying(
    workload: Workload, folder: Path, rounds: int, jobs: dict[str, str], *, cold: bool = False
) -> Iterator[Row]:
    source, output = workload.saved_in(folder), folder / "output"
    paths = f"{quote(str(source))} {quote(str(output))}"
    commands = [f"cp -r {paths} && sync", *(f"{RESHARD} convert {paths} {options}" for options in jobs.values())]
    prepare = partial(chill if cold else warm, source)
    copy, *runs = race(commands, output, rounds, prepare, lambda position: position and check_output(workload, output))
    for job, run in zip(jobs, runs, strict=True):
        yield Row(job, COPY, copy.seconds, run.seconds, run.peak_bytes)


def main_jobs(folder: Path, rounds: int) -> Iterator[Row]:
    jobs = {"dense to one safetensors file": "--to safetensors", "dense to zarr at tp=4": "--to zarr --mesh tp=4"}
    yield from beside_copying(DENSE, folder, rounds, jobs)

    source, output = MOE.saved_in(folder), folder / "output"
    paths = f"{quote(str(source))} {quote(str(output))}"
    torchs = f"{PYTHON} -m torch.distributed.checkpoint.format_utils dcp_to_torch {paths} && sync"
    commands = [torchs, f"{RESHARD} convert {paths} --to safetensors"]
    peer, ours = race(commands, output, rounds, partial(warm, source), lambda n: n and check_output(MOE, output))
    yield Row(
        "moe to one safetensors file",
        "dcp_to_torch && sync",
        peer.seconds,
        ours.seconds,
        ours.peak_bytes,
        peer.peak_bytes,
    )

    commands = [
        f"{PYTHON} -c 'import torch.distributed.checkpoint'",
        f"{RESHARD} inspect {quote(str(DENSE.saved_in(folder)))}",
    ]
    peer, ours = race(commands, output, 2 * rounds + 1, lambda: None, lambda _: None)
    yield Row("inspect dense", "importing torch's DCP", peer.seconds, ours.seconds, ours.peak_bytes, peer.peak_bytes)


def other_jobs(folder: Path, rounds: int) -> Iterator[Row]:
    layout = folder / "columns.json"
    layout.write_text(json.dumps(COLUMNS))
    jobs = {
        "dense from rows to columns": f"--to zarr --layout {quote(str(layout))}",
        "dense to DCP at dp=2,tp=2": "--to dcp --mesh dp=2,tp=2",
    }
    yield from beside_copying(DENSE, folder, rounds, jobs)
    yield from beside_copying(
        DENSE, folder, rounds, {"dense to safetensors, cold cache": "--to safetensors"}, cold=True
    )
    wide = replace(DENSE, name="dense-fp32", dtype=torch.float32)
    yield from beside_copying(wide, folder, rounds, {"dense in fp32 to bf16": "--to safetensors --dtype bf16"})


def recipe_job(folder: Path, rounds: int) -> Iterator[Row]:
    """Meta's layout needs the most work of the built-in recipes: it permutes the rows of each attention head."""
    source, output, config = DENSE.saved_in(folder), folder / "output", folder / "llama.json"
    config.write_text(json.dumps(LLAMA))
    plain = f"{RESHARD} convert {quote(str(source))} {quote(str(output))} --to zarr"
    commands = [plain, f"{plain} --recipe hf-to-meta --config {quote(str(config))}"]

    def check(position: int) -> None:
        check_output(DENSE, output, **({"recipe": "meta-to-hf", "config": config} if position else {}))

    peer, ours = race(commands, output, rounds, partial(warm, source), check)
    yield Row(
        "dense with the hf-to-meta recipe",
        "the same with no recipe",
        peer.seconds,
        ours.seconds,
        ours.peak_bytes,
        peer.peak_bytes,
    )


def tenfold_job(folder: Path, rounds: int) -> Iterator[Row]:
    """24.7 GB, more than the page cache holds. It needs twice that on the disk, and is removed afterwards."""
    large = replace(DENSE, name="dense-x10", shapes=llama_shapes(layers=199))
    try:
        yield from beside_copying(
            large, folder, 1, {"dense x 10 to safetensors, cold cache": "--to safetensors"}, cold=True
        )
    finally:
        remove(folder / large.name)
