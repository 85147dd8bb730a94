"""Quantising and dequantising in the budget, in a dry run, after an interruption, on several workers, and live."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from reshard.engine import units
from tests.ops.test_launched import WORKER, srun, units_done
from tests.ops.test_resume import UNIT, interrupt
from tests.support.quantized import FP8, LAYERS, assert_within_a_step, save_layers, weights
from tests.support.ranks import run_ranks
from tests.support.sharding import save_model
from tests.support.tensors import assert_same_tensors
from tests.transforms.quantization.live_job import save_and_load_cut_through_blocks
from tests.transforms.quantization.models import SCHEMES, assert_near, expanded, loaded, save_wide

NAMES = [f"{layer}.{name}_proj" for layer in range(2) for name in ("q", "k", "o")]
JOBS = [*SCHEMES, "from fp8-block", "from gptq-reordered"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(units, "MIN_UNIT_BYTES", UNIT)
    torch.manual_seed(0)


def prepared(job, folder):
    """Writes the source, and what an undisturbed run makes of it. Returns the options."""
    if job.startswith("from "):
        save_layers(folder / "in", {name: LAYERS[job.removeprefix("from ")](640, 512) for name in NAMES})
    else:
        save_model(folder / "in", {f"{name}.weight": weights(640, 512, dtype=torch.bfloat16) for name in NAMES}, {})
    options = {"to": "hf"} | ({"dequantize": True} if job.startswith("from ") else {"quantize": job})
    reshard.convert("in", "whole", **options)
    return options


def assert_as_if_undisturbed():
    assert_same_tensors(load_file("out/model.safetensors"), load_file("whole/model.safetensors"))


@pytest.mark.parametrize("job", JOBS)
def test_a_dry_run_tells_what_a_run_writes_and_an_interrupted_one_resumes(job, tmp_path):
    planned = reshard.convert("in", "out", dry_run=True, **(options := prepared(job, tmp_path)))
    assert not (tmp_path / "out").exists()
    assert planned.bytes_to_write == sum(file.stat().st_size for file in (tmp_path / "whole").iterdir())
    assert planned.tensors == len(load_file("whole/model.safetensors"))

    interrupt("in", tmp_path / "out", **options)
    assert reshard.convert("in", "out", resume=True, **options).bytes_resumed
    assert_as_if_undisturbed()


def test_a_run_does_not_resume_with_other_zero_points(tmp_path):
    interrupt("in", tmp_path / "out", **(options := prepared("from gptq-4", tmp_path)))
    config = json.loads((tmp_path / "in/config.json").read_text())
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    (tmp_path / "in/config.json").write_text(json.dumps(config))
    with pytest.raises(reshard.ReshardError, match="the source or the options have changed"):
        reshard.convert("in", "out", resume=True, **options)


def test_workers_share_a_run_and_agree_on_the_global_scales(tmp_path):
    prepared("nvfp4", tmp_path)
    (tmp_path / "worker.py").write_text(WORKER)
    results = srun(tmp_path, 2, "convert", "in", "out", "--to", "hf", "--quantize", "nvfp4")
    assert [status for _, _, status in results] == [0, 0], results
    assert len(units_done(tmp_path)) == 2
    assert_as_if_undisturbed()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_damage_in_the_source_is_caught(scheme, tmp_path):
    torch.save({"o_proj.weight": (weight := weights(640, 512))}, "in.pt")
    data = bytearray((tmp_path / "in.pt").read_bytes())
    data[data.index(weight[300].numpy().tobytes())] ^= 1
    (tmp_path / "in.pt").write_bytes(data)
    with pytest.raises(reshard.ReshardError, match="checksum"):
        reshard.convert("in.pt", "out.safetensors", quantize=scheme, max_memory="1MiB")


GROWTH = """
import json, re, sys, reshard
def peak(name):
    reshard.convert(f"{name}.safetensors", f"{name}-out.safetensors", max_memory="16MiB", **json.loads(sys.argv[1]))
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(-peak("small") + peak("large"))
"""


@pytest.mark.parametrize("options", [{"quantize": "nvfp4"}, {"dequantize": True}], ids=str)
def test_a_weight_far_larger_than_the_budget_converts_within_it(options):
    for name, size in (("small", 128), ("large", 6144)):
        tensors = {"o_proj.weight": torch.ones(size, size, dtype=torch.bfloat16 if "quantize" in options else FP8)}
        tensors |= {} if "quantize" in options else {"o_proj.weight_scale": torch.ones(size, 1)}
        save_file(tensors, f"{name}.safetensors")
    assert int(subprocess.check_output([sys.executable, "-c", GROWTH, json.dumps(options)])) < 16 * 2**20


def test_ranks_whose_shards_cut_the_blocks_save_and_load(tmp_path):
    plain = {f"{name}.weight": weights(256, 320, dtype=torch.bfloat16) for name in NAMES}
    targets = dict(zip(SCHEMES, ("zarr", "safetensors", "dcp", "hf"), strict=True))
    found, *_ = run_ranks(3, save_and_load_cut_through_blocks, tmp_path, plain, targets)
    save_file(plain, "in.safetensors")
    for scheme in SCHEMES:
        reshard.convert("in.safetensors", whole := f"{scheme}.safetensors", quantize=scheme)
        assert_same_tensors(reshard.open(scheme), load_file(whole))
        for name, tensor in reshard.open(whole, dequantize=True).items():
            assert_within_a_step(found[scheme][name], tensor[...])


@pytest.mark.parametrize(("family", "scheme"), [("llama", "nvfp4"), ("qwen3_moe", "fp8-block"), ("mixtral", "mxfp4")])
def test_a_live_model_is_saved_quantised_and_loaded_plain(family, scheme):
    model = save_wide(family, "plain")
    reshard.save({"model": model}, "out", to="hf", quantize=scheme)
    assert_near(theirs := expanded(family, "out"), model, 0.13)
    reshard.load({"model": (again := loaded(family, "plain"))}, "out", dequantize=True)
    assert_near(again, theirs, 2**-8)
