"""Offline conversions as whole processes, beside copying the files and beside torch's own converter."""

import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from shlex import quote
from typing import NamedTuple

import torch
from safetensors import safe_open

import reshard
from benchmarks.measure import Row, chill, race, remove, warm
from benchmarks.outputs import check_output, check_tensors, shard_shape
from benchmarks.workloads import DENSE, MOE, Workload, llama_shapes
from tests.support.frameworks import framework_python

PYTHON = quote(sys.executable)
RESHARD = f"{PYTHON} -m reshard"
COPY = "cp -r && sync"
COLUMNS = {"mesh": {"tp": 4}, "rule": [{"match": "*_proj.weight", "placements": {"tp": "Shard(1)"}}]}
LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "rope_theta": 500000,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
}


class Job(NamedTuple):
    name: str
    options: str
    cut: tuple[int, int] | None = None  # the shape that each shard of a 2,048 x 2,048 o_proj must have


def beside_copying(workload: Workload, folder: Path, rounds: int, *jobs: Job, cold: bool = False) -> Iterator[Row]:
    source, output = workload.saved_in(folder), folder / "output"
    paths = f"{quote(str(source))} {quote(str(output))}"
    commands = [f"cp -r {paths} && sync", *(f"{RESHARD} convert {paths} {job.options}" for job in jobs)]

    def check(position: int) -> None:
        if position:
            check_output(workload, output)
            cut = jobs[position - 1].cut
            assert cut is None or shard_shape(output, "model.layers.0.self_attn.o_proj.weight") == cut

    copy, *runs = race(commands, output, rounds, partial(chill if cold else warm, source), check)
    for job, run in zip(jobs, runs, strict=True):
        yield Row(job.name, COPY, copy.seconds, run.seconds, run.peak_bytes)


def main_jobs(folder: Path, rounds: int) -> Iterator[Row]:
    one_file = Job("dense to one safetensors file", "--to safetensors")
    sharded = Job("dense to zarr at tp=4", "--to zarr --mesh tp=4", (2048, 512))
    yield from beside_copying(DENSE, folder, rounds, one_file, sharded)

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
    columns = Job("dense from rows to columns", f"--to zarr --layout {quote(str(layout))}", (2048, 512))
    to_dcp = Job("dense to DCP at dp=2,tp=2", "--to dcp --mesh dp=2,tp=2", (1024, 1024))
    yield from beside_copying(DENSE, folder, rounds, columns, to_dcp)
    cold = Job("dense to safetensors, cold cache", "--to safetensors")
    yield from beside_copying(DENSE, folder, rounds, cold, cold=True)
    wide = replace(DENSE, name="dense-fp32", dtype=torch.float32)
    yield from beside_copying(wide, folder, rounds, Job("dense in fp32 to bf16", "--to safetensors --dtype bf16"))
    remove(folder / wide.name)  # to leave room for the tenfold workload


def recipe_job(folder: Path, rounds: int) -> Iterator[Row]:
    """Meta's format permutes the rows of each attention head. It has no tied head, so the embedding is left out."""
    source, output, config = DENSE.saved_in(folder), folder / "output", folder / "llama.json"
    config.write_text(json.dumps(LLAMA))
    layers = replace(DENSE, shapes={name: shape for name, shape in DENSE.shapes.items() if "embed" not in name})
    recipes = {"hf-to-megatron": (DENSE, ""), "hf-to-meta": (layers, " --exclude model.embed_tokens.weight")}
    for recipe, (workload, options) in recipes.items():
        plain = f"{RESHARD} convert {quote(str(source))} {quote(str(output))} --to zarr{options}"
        commands = [plain, f"{plain} --recipe {recipe} --config {quote(str(config))}"]
        back = {"recipe": f"{recipe.removeprefix('hf-to-')}-to-hf", "config": config}

        def check(position: int, workload: Workload = workload, back: dict[str, object] = back) -> None:
            opened = reshard.open(output, **(back if position else {}))  # the tests judge each recipe by its framework
            check_tensors(workload, opened, lambda name: opened[name][...])

        peer, ours = race(commands, output, rounds, partial(warm, source), check)
        yield Row(f"dense with {recipe}", "no recipe", peer.seconds, ours.seconds, ours.peak_bytes, peer.peak_bytes)


def zero_job(folder: Path, rounds: int) -> Iterator[Row]:
    """The fp32 weights out of a real ZeRO-3 checkpoint of 4 ranks and about 150 million parameters."""
    python, case, output = framework_python("deepspeed", "deepspeed==0.20.3"), folder / "zero3", folder / "output"
    if not (case / "expected.safetensors").exists():
        sizes = ["--stage=3", "--world=4", "--vocab=100000", "--dim=1024", "--ffn=16384", "--steps=1", "--dtype=fp32"]
        sizes.append('--zero={"reduce_bucket_size": 50000000, "allgather_bucket_size": 50000000}')
        subprocess.run(
            [python, "-m", "tests.formats.deepspeed.gen_deepspeed", case, *sizes], check=True, capture_output=True
        )
    paths = f"{quote(str(case / 'checkpoint'))} {quote(str(output))}"
    theirs = f"{quote(str(python))} -m deepspeed.utils.zero_to_fp32 {paths} --safe_serialization && sync"
    ours = f"{RESHARD} convert {paths} --to hf --include 'model.*' --strip-prefix model."

    def check() -> None:
        with (
            safe_open(case / "expected.safetensors", "pt") as expected,
            safe_open(output / "model.safetensors", "pt") as found,
        ):
            for name in filter(lambda name: name.startswith("model."), expected.keys()):
                assert torch.equal(found.get_tensor(name.removeprefix("model.")), expected.get_tensor(name)), name

    peer, own = race([theirs, ours], output, rounds, partial(warm, case / "checkpoint"), lambda n: n and check())
    yield Row(
        "ZeRO-3 to fp32 weights", "zero_to_fp32 && sync", peer.seconds, own.seconds, own.peak_bytes, peer.peak_bytes
    )


def tenfold_job(folder: Path, rounds: int) -> Iterator[Row]:
    """24.7 GB, more than the page cache holds. It needs twice that on the disk, and is removed afterwards."""
    large = replace(DENSE, name="dense-x10", shapes=llama_shapes(layers=199))
    try:
        yield from beside_copying(
            large, folder, 1, Job("dense x 10 to safetensors, cold cache", "--to safetensors"), cold=True
        )
    finally:
        remove(folder / large.name)
