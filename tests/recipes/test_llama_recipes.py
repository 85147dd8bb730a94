"""The recipes for Meta's, torchtitan's and fused names, against transformers and a reference forward pass."""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import reshard
from reshard.checkpoint.checkpoint import Checkpoint, as_entries
from reshard.checkpoint.dtypes import DTYPES
from reshard.checkpoint.shards import zeros
from reshard.endpoints.recipes import apply_recipe
from reshard.interop.pretrained import Pretrained
from tests.support.corpus import CORPUS, checkpoint_of, expected_tensors
from tests.support.manual import blocks, commands_in, succeed
from tests.support.models import assert_close, logits_of, meta_logits, meta_weights, pretrained
from tests.support.sharding import documented_layout
from tests.support.tensors import assert_same_tensors
from tests.support.tiny import TASKS, tiny_config

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")


LLAMA_2 = {"dim": 32, "n_layers": 2, "n_heads": 4, "norm_eps": 1e-3, "multiple_of": 8, "vocab_size": -1}
LLAMA_3 = LLAMA_2 | {"n_kv_heads": 2, "vocab_size": 23, "rope_theta": 500000.0, "use_scaled_rope": True}


def released(folder, weights, params):
    folder.mkdir()
    torch.save(weights, folder / "consolidated.00.pth")
    (folder / "params.json").write_text(json.dumps(params))
    return folder / "consolidated.00.pth"


@pytest.mark.parametrize(("params", "extra"), [(LLAMA_2, {"rope.freqs": torch.ones(4)}), (LLAMA_3, {})])
def test_meta_gives_the_reference_logits_and_comes_back(params, extra, tmp_path):
    weights = meta_weights(params)
    reshard.convert(released(tmp_path / "meta", weights | extra, params), tmp_path / "hf", to="hf", recipe="meta-to-hf")
    assert_close(logits_of(pretrained(tmp_path / "hf")), meta_logits(weights, params))
    assert_same_tensors(reshard.open(tmp_path / "hf", recipe="hf-to-meta"), weights)


def test_meta_in_two_files(tmp_path):
    weights, cut_dims = meta_weights(LLAMA_3, vocab=24), {"wo": 1, "w2": 1}
    for rank in range(2):
        local = {
            name: t if t.ndim == 1 else t.chunk(2, cut_dims.get(name.split(".")[-2], 0))[rank].clone()
            for name, t in weights.items()
        }
        torch.save(local, tmp_path / f"consolidated.{rank:02}.pth")
    (tmp_path / "params.json").write_text(json.dumps(LLAMA_3 | {"vocab_size": 24}))
    layout = documented_layout("meta.toml", tmp_path).read_text()
    (tmp_path / "meta.toml").write_text(layout.replace("tp = 8", "tp = 2"))
    opened = reshard.open(tmp_path, from_layout=tmp_path / "meta.toml", recipe="meta-to-hf")
    model = small("llama", hidden_size=32, intermediate_size=24, vocab_size=24, rms_norm_eps=1e-3, rope_theta=1e4)
    model.load_state_dict({name: opened[name][...] for name in opened})
    assert_close(logits_of(model), meta_logits(weights, LLAMA_2))


def test_a_head_that_shares_its_storage_with_the_embedding(tmp_path):
    weights = meta_weights(LLAMA_3)
    weights["output.weight"] = weights["tok_embeddings.weight"]
    reshard.convert(released(tmp_path / "meta", weights, LLAMA_3), tmp_path / "hf", to="hf", recipe="meta-to-hf")
    assert_close(logits_of(pretrained(tmp_path / "hf")), meta_logits(weights, LLAMA_3))


def test_a_tied_model_goes_to_meta_with_its_params(tmp_path):
    reshard.convert(checkpoint_of("hf-llama"), tmp_path / "meta", to="hf", recipe="hf-to-meta")
    params = json.loads((tmp_path / "meta/params.json").read_text())
    weights = load_file(tmp_path / "meta/model.safetensors")
    assert_close(meta_logits(weights, params), logits_of(pretrained(checkpoint_of("hf-llama"))))
    inner = int(params["ffn_dim_multiplier"] * int(2 * 4 * params["dim"] / 3))  # as Meta's FeedForward has it
    assert -(-inner // params["multiple_of"]) * params["multiple_of"] == 22
    assert not reshard.diff(tmp_path / "meta", checkpoint_of("hf-llama"), recipe="meta-to-hf")


@pytest.mark.parametrize(
    ("params", "wrong", "message"),
    [
        (LLAMA_3, {"n_heads": 8}, r"wk.weight': Dim 0 of the shape \[16, 32\] should have length 8 \(2 heads of 4\)"),
        (LLAMA_3, {"n_kv_heads": 4}, "n_kv_heads = 4 from params.json"),
        (LLAMA_2, {"n_heads": 2}, r"'rope.freqs' has the shape \[4\]"),
        (LLAMA_2, {"n_heads": "4"}, "'4' is not a number"),
        (LLAMA_2, {"n_layers": 1}, "more than the config's 1 layers"),
    ],
)
def test_wrong_sizes_are_refused_before_anything_is_written(params, wrong, message, tmp_path):
    source = released(tmp_path / "meta", meta_weights(params) | {"rope.freqs": torch.ones(4)}, params | wrong)
    if params is LLAMA_3:
        torch.save(meta_weights(params), source)
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.convert(source, tmp_path / "hf", to="hf", recipe="meta-to-hf")
    assert [path.name for path in tmp_path.iterdir()] == ["meta"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"yarn": {"factor": 8}}, "cannot put into a config"),
        ({"sliding_window": [None, 32768]}, "window.*not a number"),
    ],
)
def test_attention_settings_that_the_config_would_lose_are_refused(setting, message, tmp_path):
    source = released(tmp_path / "meta", meta_weights(LLAMA_2, ffn=12), LLAMA_2 | setting)
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.open(source, recipe="meta-to-hf")


def test_another_activation_is_refused(tmp_path):
    small("llama", hidden_act="gelu").save_pretrained(tmp_path)
    with pytest.raises(reshard.ReshardError, match="hidden_act"):
        reshard.open(tmp_path, recipe="hf-to-meta")


def test_a_rope_scaling_that_is_added_to_a_newer_config_reaches_params_json(tmp_path):
    small("llama").save_pretrained(tmp_path / "hf")
    config = json.loads((tmp_path / "hf/config.json").read_text())
    scaling = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    (tmp_path / "hf/config.json").write_text(json.dumps(config | {"rope_scaling": scaling}))
    reshard.convert(tmp_path / "hf", tmp_path / "meta", to="hf", recipe="hf-to-meta")
    factor = transformers.AutoConfig.from_pretrained(tmp_path / "hf").rope_parameters["factor"]
    assert json.loads((tmp_path / "meta/params.json").read_text())["rope_scaling_factor"] == factor


def fused_as_torchtitan(weights):
    fused = dict(weights)
    fused["lm_head.weight"] = fused.pop("output.weight")
    for layer in ("layers.0", "layers.1"):
        by_group = [fused.pop(f"{layer}.attention.w{part}.weight").view(2, -1, 32) for part in "qkv"]
        fused[f"{layer}.attention.qkv_linear.wqkv.weight"] = torch.cat(by_group, 1).view(-1, 32)
        gate_and_up = [fused.pop(f"{layer}.feed_forward.w{part}.weight") for part in "13"]
        fused[f"{layer}.feed_forward.w13.weight"] = torch.stack(gate_and_up)
    return fused


@pytest.mark.parametrize("fused", [False, True])
def test_torchtitan_with_its_flattened_optimizer(fused, tmp_path):
    weights = meta_weights(LLAMA_3)
    model = fused_as_torchtitan(weights) if fused else weights
    state = {f"state.{name}.exp_avg": -tensor for name, tensor in model.items()}
    rates = {f"param_groups.{name}.lr": 0.5 for name in model}
    torch.save(model | {"optimizer": state | rates}, tmp_path / "titan.pt")
    reshard.convert(tmp_path / "titan.pt", tmp_path / "run.zarr", recipe="torchtitan-to-hf", config=LLAMA_3)

    run = reshard.open(tmp_path / "run.zarr")
    names = [name for name in run if not name.startswith("optimizer.")]
    assert dict(run.objects) == {f"optimizer.param_groups.{name}.lr": 0.5 for name in names}
    assert all(torch.equal(run[f"optimizer.state.{name}.exp_avg"][...], -run[name][...]) for name in names)
    reshard.convert(tmp_path / "run.zarr", tmp_path / "hf", to="hf", exclude="optimizer.*")
    assert_close(logits_of(pretrained(tmp_path / "hf")), meta_logits(weights, LLAMA_3))
    assert not reshard.diff(
        tmp_path / "run.zarr", tmp_path / "titan.pt", recipe="hf-to-torchtitan", config={"fused": fused}
    )


def test_without_a_config_the_error_asks_for_one(tmp_path):
    torch.save(meta_weights(LLAMA_3), tmp_path / "titan.pt")
    with pytest.raises(reshard.ReshardError, match=r"the source has no config\.json.*--config"):
        reshard.open(tmp_path / "titan.pt", recipe="torchtitan-to-hf")


def test_the_experts_that_transformers_holds_in_memory(tmp_path):
    in_memory = CORPUS / "hf-moe/expected-in-memory.safetensors"
    shutil.copy(in_memory, tmp_path / "weights.safetensors")
    config = checkpoint_of("hf-moe") / "config.json"
    reshard.convert(tmp_path / "weights.safetensors", tmp_path / "hf", to="hf", recipe="fused-to-hf", config=config)
    assert_same_tensors(load_file(tmp_path / "hf/model.safetensors"), expected_tensors("hf-moe"))
    assert_close(logits_of(pretrained(tmp_path / "hf")), logits_of(pretrained(checkpoint_of("hf-moe"))))
    assert_same_tensors(reshard.open(checkpoint_of("hf-moe"), recipe="hf-to-fused"), load_file(in_memory))


def small(family, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 12, "vocab_size": 23, "num_hidden_layers": 2}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "initializer_range": 0.4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, **(sizes | tokens | heads | options))
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def test_a_family_that_transformers_would_not_read_back_is_refused(tmp_path):
    model = small("granitemoe", num_local_experts=5)
    with pytest.raises(reshard.ReshardError, match="does not read granitemoe"):
        reshard.convert(model.state_dict(), tmp_path / "out.zarr", recipe="fused-to-hf", config=model.config.to_dict())
    with pytest.warns(reshard.ReshardWarning, match="does not know what mine calls its experts"):
        config = model.config.to_dict() | {"model_type": "mine"}
        reshard.convert(model.state_dict(), tmp_path / "out.zarr", recipe="fused-to-hf", config=config)


@pytest.mark.frameworks
def test_no_family_of_transformers_is_split_into_names_that_it_does_not_read():
    wrong, right = [], []
    for family, architecture in (TASKS["causal"] | TASKS["vision-language"]).items():
        kind = getattr(transformers, architecture, None)
        if (
            not kind
            or family == "phi3"
            or not re.search("gate_up_proj|qkv_proj", inspect.getsource(inspect.getmodule(kind)))
        ):
            continue
        if config := tiny_config(kind):
            model = Pretrained.build(config.to_dict(), architecture)
            blank = {name: zeros(shape, DTYPES["float32"]) for name, shape in model.shapes.items()}
            live = Checkpoint("", family, as_entries(blank)).with_config(config.to_dict())
            try:
                split = apply_recipe(live, "fused-to-hf", None, live)
            except reshard.ReshardError:
                continue
            (right if model.in_memory(split).tensors.keys() == blank.keys() else wrong).append(family)
    assert not wrong and len(right) > 30


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen2_moe", {"num_experts": 5, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 4}),
        ("phimoe", {"num_local_experts": 5}),
    ],
)
def test_other_experts_in_memory(family, sizes, tmp_path):
    model = small(family, **sizes)
    model.save_pretrained(tmp_path / "hf")
    save_file(model.state_dict(), tmp_path / "live.safetensors")
    assert not reshard.diff(
        tmp_path / "live.safetensors", tmp_path / "hf", recipe="fused-to-hf", config=tmp_path / "hf"
    )
    assert_same_tensors(reshard.open(tmp_path / "hf", recipe="hf-to-fused"), model.state_dict())


@pytest.mark.parametrize("window", [None, 4])
def test_phi3_becomes_a_model_with_separate_projections(window, tmp_path):
    model = small("phi3", sliding_window=window)
    model.save_pretrained(tmp_path / "phi")
    reshard.convert(tmp_path / "phi", tmp_path / "hf", to="hf", recipe="fused-to-hf")
    assert_close(logits_of(pretrained(tmp_path / "hf")), logits_of(model))
    assert_same_tensors(reshard.open(tmp_path / "hf", recipe="hf-to-fused"), model.state_dict())


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a.qkv_proj.weight": (32, 16), "a.qkv_proj.weight_scale": (32, 1)}, "No step matches .*weight_scale"),
        ({"a.experts.gate_up_proj": (4, 16, 20)}, r"has the shape \[4, 16, 20\]"),
        ({"a.q_proj.weight": (16, 16)}, "no qkv_proj or gate_up_proj"),
    ],
)
def test_what_cannot_be_split_is_refused(tensors, message, tmp_path):
    save_file({name: torch.ones(shape) for name, shape in tensors.items()}, tmp_path / "a.safetensors")
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.open(tmp_path / "a.safetensors", recipe="fused-to-hf", config=checkpoint_of("hf-moe"))


def test_the_dry_run_shows_each_target_with_its_sources(cli, tmp_path):
    arguments = "convert", checkpoint_of("hf-llama"), tmp_path / "out.zarr", "--recipe", "hf-to-fused", "--dry-run"
    origins = json.loads(cli(*arguments, "--json").out)["origins"]
    attention = "model.layers.1.self_attn"
    assert origins[f"{attention}.qkv_proj.weight"] == [f"{attention}.{part}_proj.weight" for part in "qkv"]
    assert origins["model.norm.weight"] == ["model.norm.weight"]
    assert len(origins) == 14
    assert "made from" in cli(*arguments).out
    assert not list(tmp_path.iterdir())


def test_a_live_model_loads_through_a_recipe(tmp_path):
    weights = meta_weights(LLAMA_2, ffn=12)
    model = small("llama", hidden_size=32, num_key_value_heads=4, rms_norm_eps=1e-3)
    reshard.load({"model": model}, released(tmp_path / "meta", weights, LLAMA_2), recipe="meta-to-hf")
    assert_close(logits_of(model), meta_logits(weights, LLAMA_2))


def test_the_commands_of_the_guide(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("hf_model", "base_model"):
        shutil.copytree(checkpoint_of("hf-llama"), name)
    shutil.copytree(checkpoint_of("megatron-torch-dist-optim"), "megatron_run")
    released(Path("Llama3.1-8B"), meta_weights(LLAMA_3), LLAMA_3)
    reshard.convert("hf_model", "checkpoint/step-1000", to="dcp", recipe="hf-to-torchtitan")
    reshard.convert("hf_model", "state_dict.safetensors", recipe="hf-to-fused")
    for _, text in blocks("docs/reference/migrations.md", "sh"):
        for command in commands_in(text):
            succeed(cli, [*command, "--overwrite"])


@pytest.mark.parametrize("change", [{"rope_theta": 123.0}, {"use_scaled_rope": True}])
def test_a_config_that_contradicts_params_json_is_pointed_out(change, tmp_path):
    base, meta = checkpoint_of("hf-llama"), tmp_path / "meta"
    reshard.convert(base, meta, to="hf", recipe="hf-to-meta")
    (meta / "config.json").unlink()
    (meta / "params.json").write_text(json.dumps(json.loads((meta / "params.json").read_text()) | change))
    with pytest.warns(reshard.ReshardWarning, match=next(iter(change))):
        reshard.convert(meta, tmp_path / "hf", to="hf", recipe="meta-to-hf", assets_from=base)
