"""What computed tensors keep of a plain conversion: the budget, resuming, and the workers of a launcher."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from reshard.engine import units
from tests.ops.test_launched import UNIT, WORKER, srun

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")


def save_adapter(folder, shape, rank=4, alpha=8, a=1.0):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": alpha}))
    factors = {"A": torch.full((rank, shape[1]), a), "B": torch.ones(shape[0], rank)}
    factors = {f"base_model.model.q.lora_{part}.weight": tensor for part, tensor in factors.items()}
    save_file(factors, f"{folder}/adapter_model.safetensors")


@pytest.fixture
def weight(monkeypatch):
    monkeypatch.setattr(units, "MIN_UNIT_BYTES", UNIT)
    weight = torch.arange(600 * 500.0).reshape(600, 500)
    for name, tensor in (("a", weight), ("b", weight + 4), ("c", weight + 8)):
        save_file({"q.weight": tensor}, f"{name}.safetensors")
    save_adapter("adapter", weight.shape)
    return weight


def merged(alpha=8, a=1.0, **options):
    if (alpha, a) != (8, 1.0):
        save_adapter("adapter", (600, 500), alpha=alpha, a=a)
    return reshard.convert("a.safetensors", "out.zarr", merge_lora="adapter", **options)


def averaged(other="c", weights=(1, 1), **options):
    return reshard.average(["b.safetensors", f"{other}.safetensors"], "out.zarr", weights=weights, **options)


def computed(shift=1, function=torch.add, **options):
    lazy = reshard.compute(lambda part: function(part, shift), reshard.open("a.safetensors")["q.weight"])
    return reshard.convert({"q.weight": lazy}, "out.zarr", **options)


def in_memory(shift=2, **options):
    return reshard.convert({"q.weight": load_file("a.safetensors")["q.weight"] + shift}, "out.zarr", **options)


def interrupt(job):
    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job(progress=stop, max_memory="1MiB")


@pytest.mark.parametrize(("job", "shift"), [(merged, 8), (averaged, 6), (computed, 1), (in_memory, 2)])
def test_the_same_job_resumes(job, shift, weight):
    assert job(dry_run=True).bytes_to_write > weight.nbytes
    assert not list(Path().glob("*out*"))
    interrupt(job)
    assert job(resume=True).bytes_resumed > weight.nbytes / 3
    assert torch.equal(reshard.open("out.zarr")["q.weight"][...], weight + shift)


@pytest.mark.parametrize(
    ("job", "change"),
    [
        (merged, {"alpha": 4}),
        (merged, {"a": 2.0}),
        (averaged, {"weights": (1, 2)}),
        (averaged, {"other": "a"}),
        (computed, {"shift": 2}),
        (computed, {"function": torch.sub}),
        (in_memory, {"shift": 3}),
    ],
)
def test_another_function_does_not_resume(job, change, weight):
    interrupt(job)
    with pytest.raises(reshard.ReshardError, match="other"):
        job(resume=True, **change)
    assert not Path("out.zarr").exists()


def on_two_workers(command):
    Path("worker.py").write_text(WORKER)
    (shown, _, first), (silent, _, second) = results = srun(Path.cwd(), 2, *command.split())
    assert (first, second, silent) == (0, 0, ""), results
    return json.loads(shown)


def test_workers_share_an_average_of_merged_models_and_its_stats(weight):
    on_two_workers("average a.safetensors b.safetensors out.zarr --merge-lora adapter --json")
    assert torch.equal(reshard.open("out.zarr")["q.weight"][...], weight + 10)
    stats = on_two_workers("inspect out.zarr --stats --json")["tensors"]["q.weight"]["stats"]
    assert (stats["min"], stats["max"], stats["mean"]) == (10, 300_009, pytest.approx(150_009.5))


@pytest.mark.parametrize(
    ("command", "first"),
    [
        ("average a b c out.safetensors", 0),
        ("convert a out.safetensors --merge-lora adapter", 8),
        ("inspect a --stats", None),
    ],
)
def test_tensors_of_512_mib_in_64_mib(command, first):
    shape = 16384, 16384
    header = json.dumps({"q.weight": {"dtype": "BF16", "shape": shape, "data_offsets": [0, 512 << 20]}}).encode()
    for name in "abc":
        Path(name).mkdir()
        Path(name, "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(f"{name}/model.safetensors", 8 + len(header) + (512 << 20))  # zeros that take no disk
    save_adapter("adapter", shape, rank=16)
    script = "import atexit; from reshard.cli.main import main; atexit.register(lambda: print(open(f).read())); main()"
    arguments = [sys.executable, "-c", f"f = '/proc/self/status'; {script}", *command.split(), "--max-memory", "64MiB"]
    shown = subprocess.check_output(arguments, text=True)
    assert int(shown.partition("VmHWM:")[2].split()[0]) < 200 << 10
    if first is not None:
        assert reshard.open("out.safetensors")["q.weight"][-1].unique().tolist() == [first]
        os.unlink("out.safetensors")
