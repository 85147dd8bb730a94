"""The real Megatron-Core saves what we read, and resumes from what we write at other parallel sizes."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reshard
from tests.support.corpus import CORPUS, checkpoint_of, expected_tensors
from tests.support.mcore import run_megatron
from tests.support.tensors import assert_same_tensors

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")]
_MODEL = (
    "layers",
    "hidden",
    "ffn",
    "heads",
    "groups",
    "head_dim",
    "vocab",
    "padded_vocab",
    "experts",
    "tied",
    "qkv_bias",
)
RESHARDABLE = "fully_reshardable"


def model_of(case):
    options = json.loads((CORPUS / case / "case.json").read_text())["options"]
    return {name: options[name] for name in _MODEL}


def with_new_master_name(tensors):
    return {name.replace(".fp32_param.", ".param."): tensor for name, tensor in tensors.items()}


def resumed_report(job):
    return json.loads((job / "resumed.json").read_text())


@pytest.mark.parametrize(
    ("case", "job"),
    [
        ("megatron-torch-dist", {"tp": 4, "pp": 1}),
        ("megatron-torch-dist", {"tp": 1, "pp": 1, "version": "0.12"}),
        ("megatron-zarr-v0.12", {"tp": 1, "pp": 2, "version": "0.21"}),
        ("megatron-torch-dist-moe", {"tp": 2, "pp": 1}),
        ("megatron-torch-dist-optim", {"tp": 1, "pp": 1, "dp": 3, "optim": RESHARDABLE}),
        ("megatron-torch-dist-optim-buckets", {"tp": 1, "pp": 1, "optim": RESHARDABLE}),
        ("megatron-torch-dist-optim-flattened-v0.12", {"tp": 1, "pp": 2, "optim": RESHARDABLE}),
        ("megatron-torch-dist-optim-v0.21", {"tp": 2, "pp": 1, "optim": RESHARDABLE, "version": "0.21"}),
    ],
)
def test_resumes_after_a_stop_in_zarr(case, job, tmp_path):
    reshard.convert(checkpoint_of(case), tmp_path / "stop.zarr", mesh="dp=3")
    reshard.convert(tmp_path / "stop.zarr", tmp_path / "out", to="megatron")
    live = run_megatron(tmp_path / "job", resume=tmp_path / "out", **model_of(case), **job)
    assert_same_tensors(live, with_new_master_name(expected_tensors(case)))
    report = resumed_report(tmp_path / "job")
    assert (report["iteration"], report["hidden_size"]) == (2, model_of(case)["hidden"])
    if "optim" in job:
        assert [group["step"] for group in report["param_groups"]] == [2, 2]


_GPT2 = {"gated_linear_unit": False, "add_bias_linear": True, "normalization": "LayerNorm"}
_QWEN_MOE = {"moe_shared_expert_intermediate_size": 12, "moe_shared_expert_gate": True, "qk_layernorm": True}
# The model, the job that saves it, and the job that resumes it.
FRESH = {
    "buckets of virtual stages": (
        {"layers": 8, "tied": True, "qkv_bias": True},
        {"tp": 2, "pp": 2, "vp": 2, "optim": "dp_reshardable"},
        {"tp": 1, "pp": 1, "dp": 2, "optim": RESHARDABLE},
    ),
    "many buckets of a GPT-2": (
        {"layers": 3, "hidden": 24, "positions": "learned_absolute", "config": _GPT2},
        {"tp": 2, "pp": 1, "dp": 2, "bucket_size": 700, "optim": "dp_reshardable"},
        {"tp": 1, "pp": 3, "optim": RESHARDABLE},
    ),
    "buckets of experts": (
        {"experts": 4, "config": _QWEN_MOE},
        {"tp": 2, "pp": 1, "dp": 2, "ep": 2, "optim": "dp_reshardable"},
        {"tp": 1, "pp": 2, "optim": RESHARDABLE},
    ),
    "buckets of 0.21, with dense and expert layers": (
        {"version": "0.21", "layers": 4, "experts": 4, "config": {"moe_layer_freq": 2}},
        {"tp": 1, "pp": 2, "dp": 2, "ep": 2, "optim": "dp_reshardable"},
        {"tp": 1, "pp": 1, "dp": 4, "ep": 4, "optim": RESHARDABLE},
    ),
    "experts that get expert parallelism": (
        {"experts": 6},
        {"tp": 1, "pp": 2, "optim": RESHARDABLE},
        {"tp": 1, "pp": 1, "dp": 3, "ep": 3, "optim": RESHARDABLE},
    ),
    "an optimizer that is not distributed": (
        {},
        {"tp": 2, "pp": 1, "optim": "plain"},
        {"tp": 1, "pp": 2, "optim": "plain"},
    ),
    "flattened state in zarr": (
        {"hidden": 20, "ffn": 28},
        {"version": "0.12", "tp": 2, "pp": 1, "dp": 2, "format": "zarr", "optim": "fully_sharded_model_space"},
        {"tp": 1, "pp": 1, "optim": RESHARDABLE},
    ),
    "flattened state that DP cuts inside shards": (
        {"hidden": 20, "ffn": 28, "qkv_bias": True},
        {"version": "0.12", "tp": 1, "pp": 1, "dp": 3, "optim": "fully_sharded_model_space"},
        {"tp": 2, "pp": 1, "optim": RESHARDABLE},
    ),
}


@pytest.mark.parametrize(("model", "saving", "resuming"), FRESH.values(), ids=FRESH)
def test_fresh_checkpoints(model, saving, resuming, tmp_path):
    saved = run_megatron(tmp_path / "first", **model, **saving)
    assert_same_tensors(reshard.open(tmp_path / "first/checkpoint"), saved)
    mesh = {"ep": resuming.get("ep", 1)} if "experts" in model else None
    reshard.convert(tmp_path / "first/checkpoint", tmp_path / "out", to="megatron", mesh=mesh)
    live = run_megatron(tmp_path / "second", resume=tmp_path / "out", **model, **resuming)
    assert_same_tensors(live, saved if resuming["optim"] == "plain" else with_new_master_name(saved))


@pytest.mark.parametrize(
    ("model", "saving", "resuming"),
    [
        ({"layers": 8, "tied": True, "qkv_bias": True}, {"tp": 2, "pp": 2, "vp": 2}, {"tp": 1, "pp": 1}),
        ({"positions": "learned_absolute", "config": _GPT2}, {"tp": 2, "pp": 1}, {"tp": 1, "pp": 2}),
        ({"experts": 4, "config": _QWEN_MOE}, {"tp": 2, "pp": 1, "dp": 2, "ep": 2}, {"tp": 1, "pp": 1}),
        ({"experts": 4, "layers": 4, "config": {"moe_layer_freq": 2}}, {"tp": 1, "dp": 2, "ep": 2}, {"pp": 1}),
    ],
)
def test_legacy_files_become_torch_dist(model, saving, resuming, tmp_path):
    saved = run_megatron(tmp_path / "first", format="legacy", **model, **saving)
    assert_same_tensors(reshard.open(tmp_path / "first/checkpoint"), saved)
    reshard.convert(tmp_path / "first/checkpoint", tmp_path / "out", to="megatron")
    live = run_megatron(tmp_path / "second", format="legacy", resume=tmp_path / "out", **model, **resuming)
    assert_same_tensors(live, saved)


@pytest.mark.parametrize("version", ["0.16", "0.21"])
def test_resumes_the_state_of_a_torch_adamw(version, tmp_path):
    """As FSDP2 saves it: float32 weights, each layer apart, and state under the parameter's name."""
    weights = {name: torch.nn.Parameter(w.float()) for name, w in expected_tensors("megatron-legacy").items()}
    optimizer = torch.optim.AdamW(weights.values(), lr=0.01, betas=(0.8, 0.9), weight_decay=0.25)
    for _ in range(3):
        sum((weight**3).sum() for weight in weights.values()).backward()
        optimizer.step()
    state = {name: optimizer.state[weight] for name, weight in weights.items()}
    groups = [optimizer.param_groups[0] | {"params": list(weights)}]
    dcp.save({"model": weights, "optimizer": {"state": state, "param_groups": groups}}, checkpoint_id=tmp_path / "in")

    reshard.convert(tmp_path / "in", tmp_path / "out", to="megatron", strip_prefix="model.")
    job = {"tp": 2, "pp": 2, "optim": RESHARDABLE, "format": "legacy", "min_lr": 0.0, **model_of("megatron-legacy")}
    live = run_megatron(tmp_path / "job", version, resume=tmp_path / "out", **job)
    expected = {name: weight.detach().bfloat16() for name, weight in weights.items()}
    for name, weight in weights.items():
        expected[f"optimizer.state.param.{name}"] = weight.detach()
        expected |= {f"optimizer.state.{kind}.{name}": state[name][kind] for kind in ("exp_avg", "exp_avg_sq")}
    assert_same_tensors(live, expected)
    settings = [(g["step"], g["betas"], g["weight_decay"]) for g in resumed_report(tmp_path / "job")["param_groups"]]
    assert settings == [(3, [0.8, 0.9], 0.25), (3, [0.8, 0.9], 0.0)]
