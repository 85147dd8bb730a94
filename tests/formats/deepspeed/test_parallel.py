"""Pipeline, tensor and expert parallelism come out as the live job had them.

parallel.tar.xz is made by parallel_job.py, with the options in STORED. Under ``frameworks``, it runs with others.
"""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import reshard
from tests.support.forked_jobs import run_jobs
from tests.support.frameworks import framework_python
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
STORED = {
    "pipeline": {"kind": "pipeline", "ranks": 4, "stages": 2},
    "tied in part": {"kind": "pipeline", "ranks": 2, "stages": 2, "bias": True},
    "megatron": {"kind": "megatron", "ranks": 4},
    "tensor": {"kind": "tensor", "ranks": 2, "model": "llama", "size": 2},
    "fused": {"kind": "tensor", "ranks": 2, "model": "glm4", "size": 2},
    "expert": {"kind": "expert", "ranks": 4, "size": 2},
}
WHOLE = [name for name in STORED if name != "tied in part"]
MLP_SPECS = [
    {"patterns": [r".*\.gate_up_proj\.weight$"], "partition_type": "column", "shape": [2, -1], "partition_dim": 0},
    {"patterns": [r".*\.down_proj\.weight$"], "partition_type": "row"},
]
FRESH = {
    "three stages": {"kind": "pipeline", "ranks": 3, "stages": 3, "by_zero": True},
    "one stage": {"kind": "pipeline", "ranks": 2, "stages": 1},
    "biases": {"kind": "tensor", "ranks": 4, "model": "qwen2", "size": 2, "stage": 2, "tied": True},
    "own specs": {"kind": "tensor", "ranks": 2, "model": "glm4", "size": 2, "specs": MLP_SPECS},
    "experts on all ranks": {"kind": "expert", "ranks": 3, "size": 3, "stage": 2},
    "data before experts": {"kind": "expert", "ranks": 4, "size": 2, "data_first": True},
}
MEGATRON_RULES = [
    {"match": "*.gate_up", "placements": {"tp": "Fused(0, sizes=[8, 8])"}},
    {"match": "*.down", "placements": {"tp": "Shard(1)"}},
    {"match": "*.table", "placements": {"tp": "Shard(0)"}},
    {"match": "*.norm.*", "placements": {}},
]


@pytest.fixture
def cases(tmp_path):
    with tarfile.open(Path(__file__).with_name("parallel.tar.xz")) as archive:
        archive.extractall(tmp_path / "cases", filter="data")
    return tmp_path / "cases"


def check(case, **reading):
    opened = reshard.open(case / "checkpoint", **reading)
    live = load_file(case / "expected.safetensors")
    steps = {name.replace("exp_avg_sq", "step"): torch.tensor(2.0) for name in live if name.endswith("exp_avg_sq")}
    assert_same_tensors(opened, live | steps)
    listed = [name for key, names in opened.objects.items() if key.endswith(".params") for name in names]
    assert sorted(f"optimizer.state.{name}.step" for name in listed) == sorted(n for n in opened if n.endswith(".step"))
    return opened


def change_model_files(case, change):
    for file in case.glob("checkpoint/*/mp_rank_*_model_states.pt"):
        saved = torch.load(file, weights_only=False)
        change(saved)
        torch.save(saved, file)


def forget_cuts(saved):
    """As earlier releases save."""
    del saved["universal_checkpoint_info"], saved["checkpoint_parallel_dimensions"]


@pytest.mark.parametrize("name", WHOLE)
def test_weights_and_moments_are_whole(name, cases):
    check(cases / name)
    assert reshard.verify(cases / name / "checkpoint").ok


@pytest.mark.frameworks
def test_fresh_jobs(tmp_path, subtests):
    jobs = [{"out": tmp_path / name, **job} for name, job in FRESH.items()]
    run_jobs(framework_python("deepspeed", "deepspeed==0.20.3"), "tests.formats.deepspeed.parallel_job", jobs)
    for name in FRESH:
        with subtests.test(name):
            check(tmp_path / name)


def test_a_tied_layers_other_parameters_differ_between_stages(cases, tmp_path):
    with pytest.raises(reshard.ReshardError, match=r"ends\.bias.*--replicas first"):
        reshard.convert(cases / "tied in part/checkpoint", tmp_path / "out.zarr")
    check(cases / "tied in part", replicas="first")


def test_the_groups_of_all_stages_are_paired_by_their_settings(cases):
    objects = reshard.open(cases / "pipeline/checkpoint").objects
    groups = [[objects[f"optimizer.param_groups.{n}.{key}"] for key in ("weight_decay", "params")] for n in (0, 1)]
    assert groups == [[0.1, ["tied_modules.ends.weight", "3.weight"]], [0, ["3.bias", "4.weight", "4.bias"]]]


def test_a_vocabulary_loses_its_padding_in_a_whole_file(cases, tmp_path):
    reshard.convert(cases / "megatron/checkpoint", tmp_path / "out.safetensors")
    whole, written = load_file(cases / "megatron/expected.safetensors"), load_file(tmp_path / "out.safetensors")
    for name in ("model.1.table", "optimizer.state.1.table.exp_avg"):
        assert torch.equal(written[name], whole[name][:9])
    assert reshard.open(cases / "megatron/checkpoint").objects["seed"].values == (0, 1, 2, 3)


@pytest.mark.parametrize("name", ["tensor", "fused"])
def test_cuts_from_the_patterns_alone(name, cases):
    change_model_files(cases / name, lambda saved: saved["universal_checkpoint_info"].pop("affine_map"))
    check(cases / name)


@pytest.mark.parametrize("name", ["tensor", "fused"])
def test_cuts_from_the_family(name, cases):
    change_model_files(cases / name, forget_cuts)
    check(cases / name)
    (cases / name / "checkpoint/config.json").unlink()
    with pytest.raises(reshard.ReshardError, match=r"do not record how it is cut.*--from-layout"):
        reshard.open(cases / name / "checkpoint")


def test_cuts_from_a_layout(cases):
    change_model_files(cases / "megatron", forget_cuts)
    check(cases / "megatron", from_layout=reshard.Layout("pp=2,tp=2", MEGATRON_RULES))
    for mesh, rules, problem in [("tp=2", MEGATRON_RULES[1:], "gate_up"), ("tp=4", MEGATRON_RULES, "had tp=2")]:
        with pytest.raises(reshard.ReshardError, match=problem):
            reshard.open(cases / "megatron/checkpoint", from_layout=reshard.Layout(mesh, rules))


@pytest.mark.parametrize("name", WHOLE)
def test_each_missing_file_is_named(name, cases, tmp_path):
    for file in sorted((cases / name).glob("checkpoint/global_step2/*")):
        if name == "pipeline" and file.name.startswith(("layer_00", "layer_01", "layer_05")):
            continue  # nothing lists the layers that have no masters under their own number
        shutil.move(file, tmp_path)
        with pytest.raises(reshard.ReshardError, match=file.name):
            reshard.convert(cases / name / "checkpoint", tmp_path / "out.zarr")
        shutil.move(tmp_path / file.name, file)


def test_a_stage_from_another_step_is_refused(cases):
    file = cases / "pipeline/checkpoint/global_step2/mp_rank_01_model_states.pt"
    torch.save(torch.load(file, weights_only=False) | {"global_steps": 1}, file)
    with pytest.raises(reshard.ReshardError, match="is from step 1"):
        reshard.open(cases / "pipeline/checkpoint")
    torch.save({key: v for key, v in torch.load(file, weights_only=False).items() if key != "global_steps"}, file)
    with pytest.raises(reshard.ReshardError, match=f"{file.name} is from step None"):
        reshard.open(cases / "pipeline/checkpoint")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_tensor_of_only_one_tensor_parallel_rank_is_not_dropped(rank, cases):
    file = cases / f"tensor/checkpoint/global_step2/mp_rank_0{rank}_model_states.pt"
    saved = torch.load(file, weights_only=False)
    saved["module"]["scale"] = torch.ones(2)
    torch.save(saved, file)
    with pytest.raises(reshard.ReshardError, match=r"'model\.scale' in one dtype on all tensor-parallel ranks"):
        reshard.open(cases / "tensor/checkpoint")
    check(cases / "tensor", exclude="model.scale")
