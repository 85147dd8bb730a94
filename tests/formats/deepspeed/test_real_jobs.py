"""DeepSpeed itself saves what we read, and resumes from what we write."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import reshard
from tests.formats.deepspeed import fsdp2_job
from tests.formats.deepspeed.expected import with_steps
from tests.support.corpus import checkpoint_of, expected_tensors
from tests.support.frameworks import framework_python
from tests.support.ranks import run_ranks
from tests.support.tensors import assert_same_tensors

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")]
ROUND_ROBIN = '{"round_robin_gradients": true}'


def run_job(case, *options):
    python = framework_python("deepspeed", "deepspeed==0.20.3")
    command = [python, "-m", "tests.formats.deepspeed.gen_deepspeed", case, *map(str, options)]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=900)


def resumed(source, tmp_path, *options, **reading):
    """The live state of a job that has loaded ``source`` through reshard, and what else it saw."""
    reshard.convert(source, tmp_path / "universal", to="deepspeed", **reading)
    run_job(tmp_path / "job", "--resume", tmp_path / "universal", *options)
    return load_file(tmp_path / "job/resumed.safetensors"), json.loads((tmp_path / "job/resumed.json").read_text())


@pytest.mark.parametrize(
    "options",
    [
        ["--stage=1", "--world=5", "--vocab=101", "--dim=8", "--ffn=3"],
        ["--stage=2", "--world=12", "--vocab=11", "--dim=2", "--ffn=1"],  # the last ranks hold only padding
        ["--stage=2", "--world=1", "--dtype=fp16", "--optimizer=amsgrad"],
        ["--stage=2", "--world=3", "--zero", ROUND_ROBIN],
        ["--stage=2", "--world=3", "--zero", '{"elastic_checkpoint": true}'],
        ["--stage=2", "--world=3", "--zero", '{"parameter_alignment": true}', "--dtype=fp32"],
        ["--stage=3", "--world=12", "--vocab=64", "--dim=24", "--ffn=5", "--zero", '{"sub_group_size": 20}'],
        ["--stage=3", "--world=4", "--zero", '{"zero_hpz_partition_size": 2}'],
        ["--stage=1", "--world=3", "--universal", "--dtype=bf16-fp32grads"],
        ["--stage=3", "--world=2", "--universal", "--zero", '{"sub_group_size": 100}'],
    ],
    ids=" ".join,
)
def test_fresh_checkpoints_come_out_bit_for_bit(options, tmp_path):
    run_job(tmp_path, *options)
    assert_same_tensors(reshard.open(tmp_path / "checkpoint"), with_steps(load_file(tmp_path / "expected.safetensors")))


@pytest.mark.parametrize("options", [["--stage=3", "--steps=0"], ["--stage=2", "--optimizer=sgd"]], ids=" ".join)
def test_fresh_checkpoints_without_step_counts(options, tmp_path):
    run_job(tmp_path, *options)
    assert_same_tensors(reshard.open(tmp_path / "checkpoint"), load_file(tmp_path / "expected.safetensors"))


def test_what_ds_to_universal_scrambles_is_refused(tmp_path):
    run_job(tmp_path, "--world=3", "--universal", "--zero", ROUND_ROBIN)
    stored = torch.load(tmp_path / "checkpoint/global_step2_universal/zero/blocks.0.1.weight/fp32.pt")["param"]
    assert not torch.equal(stored, load_file(tmp_path / "expected.safetensors")["model.blocks.0.1.weight"])
    with pytest.raises(reshard.ReshardError, match="round_robin_gradients"):
        reshard.open(tmp_path / "checkpoint")


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("deepspeed-zero3-bf16", ["--stage=1", "--world=4"]),
        ("deepspeed-zero3-bf16", ["--stage=1", "--world=3", "--dtype=bf16-fp32grads"]),
        ("deepspeed-zero3-fp32-subgroups", ["--stage=2", "--world=3", "--dtype=fp32"]),
        ("deepspeed-zero2-aligned", ["--stage=3", "--world=3"]),
        ("deepspeed-universal-from-zero2", ["--stage=3", "--world=5", "--zero", '{"sub_group_size": 50}']),
    ],
)
def test_deepspeed_resumes_at_another_stage_and_size(case, options, tmp_path):
    state, seen = resumed(checkpoint_of(case), tmp_path, *options)
    assert_same_tensors(state, expected_tensors(case))
    assert [(group["lr"], group["weight_decay"]) for group in seen["groups"]] == [(1e-2, 0.1), (3e-3, 0.0)]
    assert (seen["global_steps"], seen["steps_after_training"]) == (2, [4])


def test_scheduler_loss_scale_and_client_state_survive(tmp_path):
    options = "--dtype=fp16", "--scheduler", "--client-state"
    run_job(tmp_path / "first", "--stage=3", "--world=2", *options)
    reshard.convert(tmp_path / "first/checkpoint", tmp_path / "stop.zarr")
    state, seen = resumed(tmp_path / "stop.zarr", tmp_path, "--stage=2", "--world=3", *options)
    assert_same_tensors(state, load_file(tmp_path / "first/expected.safetensors"))
    assert [group["lr"] for group in seen["groups"]] == [1e-2 / 4, 3e-3 / 4]
    assert (seen["last_epoch"], seen["loss_scale"], seen["epoch"]) == (2, 16, 7)


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_starts_from_bf16_weights_alone(stage, tmp_path):
    case = "deepspeed-zero2-bf16"
    reading = {"include": "model.*", "dtype": "bf16"}
    state, _ = resumed(checkpoint_of(case), tmp_path, f"--stage={stage}", "--weights-only", **reading)
    weights = {name: tensor for name, tensor in expected_tensors(case).items() if name.startswith("model.")}
    rounded = {name: t.bfloat16().to(t.dtype) if t.is_floating_point() else t for name, t in weights.items()}
    assert_same_tensors(state, rounded)


def train_and_save_with_fsdp2(path):
    net, optimizer = fsdp2_job.start()
    optimizer.param_groups[0]["betas"] = optimizer.param_groups[1]["betas"] = (0.8, 0.95)
    fsdp2_job.train(net, optimizer, 3)
    model_state, optimizer_state = get_state_dict(net, optimizer)
    dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=path)
    return fsdp2_job.whole_state(net, optimizer)


@pytest.mark.parametrize("stage", [2, 3])
def test_an_fsdp2_checkpoint_resumes_in_deepspeed(stage, tmp_path):
    expected, _ = run_ranks(2, train_and_save_with_fsdp2, tmp_path / "dcp")
    state, seen = resumed(tmp_path / "dcp", tmp_path, f"--stage={stage}", "--world=3", "--dtype=fp32")
    assert_same_tensors(with_steps(state, 3), expected)
    assert [group["betas"] for group in seen["groups"]] == [[0.8, 0.95]] * 2
    assert (seen["global_steps"], seen["steps_after_training"]) == (3, [5])
