"""megatron-to-hf and its reverse, against transformers, a reference forward pass and Megatron-Core itself."""

import argparse
import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from reshard.models.families.registry import families
from reshard.models.frameworks.megatron.identify import TOLD_BY_SETTINGS
from tests.support.corpus import CORPUS, checkpoint_of, expected_tensors
from tests.support.families import save_tiny
from tests.support.mcore import run_megatron
from tests.support.models import assert_close, logits_of, megatron_logits, megatron_weights, pretrained
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")

ARGS = {
    "num_layers": 2,
    "hidden_size": 12,
    "ffn_hidden_size": 10,
    "num_attention_heads": 6,
    "group_query_attention": True,
    "num_query_groups": 2,
    "kv_channels": 8,
    "vocab_size": 23,
    "padded_vocab_size": 32,
    "untie_embeddings_and_output_weights": True,
    "rotary_base": 500,
    "norm_epsilon": 1e-3,
    "max_position_embeddings": 16384,
    "transformer_impl": "local",
}
MOE = {"num_experts": 4, "moe_router_topk": 3, "moe_ffn_hidden_size": 8}
MODELS = {
    "llama": {},
    "llama tied": {"untie_embeddings_and_output_weights": False},
    "llama biased": {"add_bias_linear": True},
    "llama scaled": {"use_rope_scaling": True, "rope_scaling_factor": 32, "rotary_base": 500_000},
    "mistral": {"window_size": (3, 0)},
    "qwen2": {"add_qkv_bias": True},
    "qwen2 interleaved": {"add_qkv_bias": True, "rotary_interleaved": True},
    "qwen3": {"qk_layernorm": True},
    "qwen3 interleaved": {"qk_layernorm": True, "rotary_interleaved": True},
    "mixtral": MOE,
    "qwen2_moe": MOE | {"add_qkv_bias": True, "moe_shared_expert_intermediate_size": 6, "moe_router_pre_softmax": True},
    "qwen3_moe": MOE | {"qk_layernorm": True},
}


def saved(folder, weights, args):
    torch.save(weights | {"args": argparse.Namespace(**args)}, folder / "megatron.pt")
    return folder / "megatron.pt"


def tensors_of(path, **options):
    return {name: tensor[...] for name, tensor in reshard.open(path, **options).items()}


def zero_padded(weights, vocab):
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    for name, tensor in weights.items():
        if name.endswith(("word_embeddings.weight", "output_layer.weight")):
            tensor[vocab:] = 0
    return weights


@pytest.mark.parametrize("model", MODELS)
def test_each_family_gives_the_logits_of_the_source_and_comes_back(model, tmp_path):
    args = ARGS | MODELS[model]
    weights = megatron_weights(args)
    reshard.convert(saved(tmp_path, weights, args), tmp_path / "hf", to="hf", recipe="megatron-to-hf")
    loaded = pretrained(tmp_path / "hf")
    assert loaded.config.model_type == model.split()[0]
    assert_close(logits_of(loaded), megatron_logits(weights, args))

    options = {"padded_vocab_size": 32, "rotary_interleaved": args.get("rotary_interleaved")}
    back = reshard.open(tmp_path / "hf", recipe="hf-to-megatron", config=options)
    assert_same_tensors(back, zero_padded(weights, 23))
    assert_close(megatron_logits(weights, back.objects["args"]), logits_of(loaded))


def corpus_args(case):
    options = json.loads((CORPUS / case / "case.json").read_text())["options"]
    keys = {"num_layers": "layers", "num_query_groups": "groups", "kv_channels": "head_dim", "vocab_size": "vocab"}
    return {key: options[option] for key, option in keys.items()}


@pytest.mark.parametrize("case", ["megatron-torch-dist", "megatron-torch-dist-moe", "megatron-zarr-v0.12"])
def test_a_real_checkpoint_loads_after_one_command(case, cli, tmp_path):
    outcome = cli("convert", checkpoint_of(case), tmp_path / "hf", "--to", "hf", "--recipe", "megatron-to-hf")
    assert outcome.status == 0
    assert "assumed" in outcome.err and "rope_theta = 10000" in outcome.err
    assert_close(logits_of(pretrained(tmp_path / "hf")), megatron_logits(expected_tensors(case), corpus_args(case)))


def test_args_give_their_sizes_even_if_a_filter_leaves_them_out():
    opened = reshard.open(checkpoint_of("megatron-torch-dist"), include="*.linear_qkv.bias", recipe="megatron-to-hf")
    assert len(opened) == 12 and opened["model.layers.3.self_attn.k_proj.bias"].shape == (16,)


def test_a_legacy_checkpoint(tmp_path):
    reshard.convert(checkpoint_of("megatron-legacy"), tmp_path / "hf", to="hf", recipe="megatron-to-hf")
    stacks = {}
    for name, tensor in sorted(expected_tensors("megatron-legacy").items()):
        name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        name = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        stacks.setdefault(re.sub(r"layers\.\d\.", "layers.", name), []).append(tensor)
    weights = {name: torch.stack(parts) if "layers." in name else parts[0] for name, parts in stacks.items()}
    assert_close(logits_of(pretrained(tmp_path / "hf")), megatron_logits(weights, corpus_args("megatron-legacy")))


def test_masters_and_moments_follow_there_and_back(tmp_path):
    case = "megatron-torch-dist-optim"
    expected, args = expected_tensors(case), corpus_args(case)
    reshard.convert(checkpoint_of(case), tmp_path / "hf.zarr", recipe="megatron-to-hf")
    for prefix in ("optimizer.state.param.", "optimizer.state.exp_avg."):
        folder = tmp_path / prefix.split(".")[-2]
        reshard.convert(tmp_path / "hf.zarr", folder, to="hf", include=f"{prefix}*", strip_prefix=prefix)
        as_weights = {name.removeprefix(prefix): t for name, t in expected.items() if name.startswith(prefix)}
        assert_close(logits_of(pretrained(folder)), megatron_logits(as_weights, args))
    back = reshard.open(tmp_path / "hf.zarr", recipe="hf-to-megatron")
    assert_same_tensors(back, zero_padded(expected, args["vocab_size"]))


def test_dense_and_expert_layers_in_one_model(tmp_path):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 12, "moe_intermediate_size": 8, "vocab_size": 23, "head_dim": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 3, "num_experts_per_tok": 2}
    config = Qwen3MoeConfig(num_hidden_layers=2, mlp_only_layers=[0], initializer_range=0.4, **sizes, **heads)
    model = Qwen3MoeForCausalLM(config).eval()
    model.save_pretrained(tmp_path / "hf")
    options = {"transformer_impl": "transformer_engine"}
    reshard.convert(tmp_path / "hf", tmp_path / "megatron.pt", recipe="hf-to-megatron", config=options)
    names = reshard.open(tmp_path / "megatron.pt")
    assert "decoder.layers.0.mlp.linear_fc1.layer_norm_weight" in names
    assert "decoder.layers.1.pre_mlp_layernorm.weight" in names
    assert names["decoder.layers.1.mlp.experts.experts.linear_fc1.weight"].shape == (3, 16, 16)
    assert names["output_layer.weight"].shape == (128, 16)
    reshard.convert(tmp_path / "megatron.pt", tmp_path / "again", to="hf", recipe="megatron-to-hf")
    assert_close(logits_of(pretrained(tmp_path / "again")), logits_of(model))


@pytest.mark.parametrize("expert", ["local_experts.{number}.{linear}.weight", "{linear}.weight{number}"])
def test_sequential_and_grouped_experts_of_a_state_dict(expert, tmp_path):
    weights, numbered = megatron_weights(ARGS | MOE), {}
    for name, stack in weights.items():
        inner = name.removeprefix("decoder.layers.").replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
        for layer, weight in enumerate(stack) if inner != name else ():
            if match := re.fullmatch(r"mlp\.experts\.experts\.(\w+)\.weight", inner):
                parts = {f"mlp.experts.{expert.format(number=n, linear=match[1])}": w for n, w in enumerate(weight)}
            else:
                parts = {inner: weight}
            numbered |= {f"decoder.layers.{layer}.{part}": tensor.clone() for part, tensor in parts.items()}
    numbered |= {name: weight for name, weight in weights.items() if "layers" not in name}
    reshard.convert(saved(tmp_path, numbered, ARGS | MOE), tmp_path / "hf", to="hf", recipe="megatron-to-hf")
    assert_close(logits_of(pretrained(tmp_path / "hf")), megatron_logits(weights, ARGS | MOE))


def test_gate_and_up_stored_apart(tmp_path):
    weights = megatron_weights(ARGS)
    apart = dict(weights)
    name = "decoder.layers.mlp.linear_fc1.weight"
    apart[f"{name}_w"], apart[f"{name}_v"] = apart.pop(name).chunk(2, 1)
    reshard.convert(saved(tmp_path, apart, ARGS), tmp_path / "hf", to="hf", recipe="megatron-to-hf")
    assert_close(logits_of(pretrained(tmp_path / "hf")), megatron_logits(weights, ARGS))


def test_query_groups_count_only_where_the_args_turn_them_on(tmp_path):
    args = ARGS | {"num_query_groups": 6}
    weights = megatron_weights(args)
    source = saved(tmp_path, weights, args | {"group_query_attention": False, "num_query_groups": 1})
    reshard.convert(source, tmp_path / "hf", to="hf", recipe="megatron-to-hf")
    assert_close(logits_of(pretrained(tmp_path / "hf")), megatron_logits(weights, args))


def test_the_config_of_assets_from_wins(tmp_path):
    source = saved(tmp_path, megatron_weights(ARGS), ARGS)
    reshard.convert(source, tmp_path / "base", to="hf", recipe="megatron-to-hf")
    config = json.loads((tmp_path / "base/config.json").read_text()) | {"vocab_size": 30, "rope_theta": 600}
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    with pytest.warns(reshard.ReshardWarning, match="rope_theta = 600 .* the args have other values"):
        reshard.convert(source, tmp_path / "hf", to="hf", recipe="megatron-to-hf", assets_from=tmp_path / "base")
    assert json.loads((tmp_path / "hf/config.json").read_text()) == config
    assert pretrained(tmp_path / "hf").lm_head.weight.shape == (30, 12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_attention_heads": 4}, r"should have length 64 \(32 \+ 16 \+ 16\).*num_attention_heads = 4 from args"),
        ({"num_query_groups": 3}, "should have length 96"),
        ({"num_attention_heads": 8, "num_query_groups": 1}, r"o_proj.weight' has the shape \[12, 48\]"),
        ({"num_layers": 3}, "The stack has 2 tensors, but layers is 3"),
        ({"vocab_size": 33}, "too short to trim to 33"),
        ({"softmax_type": "off-by-one"}, "plain softmax"),
        (MOE | {"moe_router_load_balancing_type": "sinkhorn"}, "sinkhorn"),
        ({"swiglu": False}, "SwiGLU"),
        ({"window_size": ("wide", 0)}, "window_size"),
        ({"apply_layernorm_1p": True}, "apply_layernorm_1p"),
        ({"rotary_percent": 0.5}, "full rotary"),
    ],
)
def test_args_that_do_not_fit_are_refused_before_anything_is_written(change, message, tmp_path):
    source = saved(tmp_path, megatron_weights(ARGS), ARGS | change)
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.convert(source, tmp_path / "hf", to="hf", recipe="megatron-to-hf")
    assert list(tmp_path.iterdir()) == [source]


def test_no_trained_row_is_trimmed_quietly(tmp_path):
    source = saved(tmp_path, megatron_weights(ARGS), ARGS | {"vocab_extra_ids": 4})
    assert reshard.open(source, recipe="megatron-to-hf")["lm_head.weight"].shape == (27, 12)
    with pytest.raises(reshard.ReshardError, match="27 trained rows"):
        reshard.open(source, recipe="megatron-to-hf", config={"vocab_size": 23})
    with pytest.warns(reshard.ReshardWarning, match="from 32 to 27 rows"):
        reshard.open(source, recipe="megatron-to-hf", config={"make_vocab_size_divisible_by": 4})


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ("llama", {"use_rope_scaling": True}, "use_rope_scaling"),
        ("llama scaled", {"rope_scaling_factor": 8}, "rope_scaling_factor"),
        ("mixtral", {"moe_router_topk": 2}, "moe_router_topk"),
        ("qwen3_moe", {"moe_router_pre_softmax": True}, "norm_topk_prob"),
        ("mistral", {"window_size": (7, 0)}, "sliding_window = 4"),
        ("mistral", {"window_size": None}, "sliding_window = 4"),
    ],
)
def test_the_config_of_another_model_is_pointed_out(model, change, message, tmp_path, recwarn):
    args = ARGS | MODELS[model]
    weights, options = megatron_weights(args), {"to": "hf", "recipe": "megatron-to-hf"}
    reshard.convert(saved(tmp_path, weights, args), tmp_path / "base", **options)
    reshard.convert(saved(tmp_path, weights, args), tmp_path / "same", assets_from=tmp_path / "base", **options)
    assert not any("Correct the config" in str(warning.message) for warning in recwarn)
    with pytest.warns(reshard.ReshardWarning, match=message):
        source = saved(tmp_path, weights, args | change)
        reshard.convert(source, tmp_path / "hf", assets_from=tmp_path / "base", **options)


def test_a_config_that_contradicts_the_args_is_refused(tmp_path):
    config = {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 4}  # the same shapes
    with pytest.raises(reshard.ReshardError, match="--config has num_attention_heads = 12, but args has"):
        reshard.open(saved(tmp_path, megatron_weights(ARGS), ARGS), recipe="megatron-to-hf", config=config)


@pytest.mark.parametrize(
    ("args", "config", "message"),
    [
        ({"rotary_interleaved": False}, {"rotary_interleaved": True}, "but args has rotary_interleaved = False"),
        ({"rotary_percent": 0.5}, {"partial_rotary_factor": 1.0}, "full rotary"),
        ({}, {"model_type": "qwen2"}, "that the checkpoint lacks"),
        ({}, {"model_type": "qwen3"}, "that the checkpoint lacks"),
        ({}, {"attention_bias": True}, "that the checkpoint lacks"),
        ({}, {"mlp_bias": True}, "that the checkpoint lacks"),
    ],
)
def test_a_config_cannot_hide_what_the_model_is(args, config, message, tmp_path):
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.open(saved(tmp_path, megatron_weights(ARGS), ARGS | args), recipe="megatron-to-hf", config=config)


def test_either_name_of_the_epsilon_is_compared_with_the_config(tmp_path):
    source = saved(tmp_path, megatron_weights(ARGS), ARGS | {"norm_epsilon": None, "layernorm_epsilon": 1e-3})
    with pytest.warns(reshard.ReshardWarning, match="rms_norm_eps = 0.5, but the args have other values"):
        reshard.open(source, recipe="megatron-to-hf", config={"num_hidden_layers": 2, "rms_norm_eps": 0.5})


def test_the_end_token_of_an_older_null_tokenizer_keeps_its_row(tmp_path):
    weights, args = megatron_weights(ARGS), ARGS | {"tokenizer_type": "NullTokenizer"}
    older = saved(tmp_path, weights, args)
    head = reshard.open(older, recipe="megatron-to-hf")["lm_head.weight"][...]
    assert torch.equal(head, weights["output_layer.weight"][:24])
    with pytest.warns(reshard.ReshardWarning, match="end-of-document"):
        reshard.open(older, recipe="megatron-to-hf", config={"vocab_size": 23})
    newer = saved(tmp_path, weights, args | {"null_tokenizer_pad_id": -1})
    assert reshard.open(newer, recipe="megatron-to-hf")["lm_head.weight"].shape == (23, 12)


def test_an_unknown_tensor_inside_a_layer_is_not_passed_on(tmp_path):
    weights = megatron_weights(ARGS) | {"decoder.layers.mlp.router.expert_bias": torch.ones(2, 4)}
    with pytest.raises(reshard.ReshardError, match=r"No step matches 1 tensor: 'decoder.layers.mlp.router.expert_b"):
        reshard.open(saved(tmp_path, weights, ARGS), recipe="megatron-to-hf")


REAL = {
    "llama": {"tp": 2},
    "mistral": {"tp": 1, "config": {"window_size": [3, 0]}},
    "qwen2": {"tp": 2, "qkv_bias": True, "tied": True, "config": {"rotary_interleaved": True}},
    "qwen3": {"tp": 2, "config": {"qk_layernorm": True}},
    "mixtral": {"tp": 1, "dp": 2, "ep": 2, "experts": 4},
    "qwen2_moe": {
        "tp": 1,
        "experts": 4,
        "qkv_bias": True,
        "config": {
            "moe_shared_expert_intermediate_size": 8,
            "moe_shared_expert_gate": True,
            "moe_router_pre_softmax": True,
        },
    },
    "qwen3_moe": {"tp": 1, "experts": 4, "config": {"qk_layernorm": True, "moe_router_topk": 3}},
}


@pytest.mark.frameworks
@pytest.mark.parametrize("family", REAL)
def test_the_logits_of_the_real_gpt_model(family, tmp_path):
    options = REAL[family]
    run_megatron(tmp_path / "job", pp=1, logits=True, **options)
    source, hf = tmp_path / "job/checkpoint", tmp_path / "hf"
    reshard.convert(source, hf, to="hf", recipe="megatron-to-hf", config=options.get("config"))
    truth, model = load_file(tmp_path / "job/logits.safetensors"), pretrained(hf)
    assert model.config.model_type == family
    assert_close(logits_of(model, truth["tokens"]), truth["logits"][..., :27])


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("hf-llama", {"tp": 2, "layers": 2, "ffn": 22, "vocab": 37, "tied": True}),
        ("hf-moe", {"tp": 1, "dp": 2, "ep": 2, "layers": 1, "ffn": 10, "vocab": 29, "experts": 4}),
    ],
)
def test_the_real_gpt_model_resumes_from_hugging_face(case, options, tmp_path):
    hf = tmp_path / "hf"
    reshard.convert(checkpoint_of(case), hf, to="hf", dtype="bf16")
    config = json.loads((hf / "config.json").read_text())
    config |= {"rms_norm_eps": 1e-5, "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}  # the job's
    (hf / "config.json").write_text(json.dumps(config))
    reshard.convert(hf, tmp_path / "megatron", to="megatron", recipe="hf-to-megatron")
    run_megatron(tmp_path / "job", pp=1, padded_vocab=128, logits=True, resume=tmp_path / "megatron", **options)
    truth = load_file(tmp_path / "job/logits.safetensors")
    assert_close(logits_of(pretrained(hf), truth["tokens"]), truth["logits"][..., : options["vocab"]])


@pytest.mark.parametrize("family", [name for name, family in families().items() if family.megatron])
def test_the_args_that_are_written_describe_the_model(family, tmp_path):
    """test_megatron_families.py proves each direction by itself. This only keeps the two in step, at little cost."""
    save_tiny(family, tmp_path / "hf")
    towers = [f"{start}*" for start in families()[family].undeclared]
    reshard.convert(tmp_path / "hf", tmp_path / "out", to="megatron", recipe="hf-to-megatron", exclude=towers)
    if family in TOLD_BY_SETTINGS:
        (tmp_path / "out/config.json").unlink()
    back = reshard.open(tmp_path / "out", recipe="megatron-to-hf")
    assert_same_tensors(back, tensors_of(tmp_path / "hf", exclude=towers))


def test_a_plain_rope_stays_plain_in_a_family_that_scales_it_by_default(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 300.0}
    source = saved(tmp_path, *written_for_megatron("gpt_oss", tmp_path / "base", rope_parameters=rope))
    reshard.convert(source, tmp_path / "hf", to="hf", recipe="megatron-to-hf")
    assert_close(logits_of(pretrained(tmp_path / "hf")), logits_of(pretrained(tmp_path / "base")))


RUN_CONFIG = """
model:
  _target_: megatron.bridge.models.gpt.model_config.BridgeGPTModelConfig
  rotary_base: 500.0
  vocab_size: 23
  seq_length: 64
  transformer:
    activation_func: {_call_: false, _target_: torch.nn.functional.silu}
    num_layers: 2
    hidden_size: 12
    ffn_hidden_size: 10
    num_attention_heads: 6
    num_query_groups: 2
    kv_channels: 8
    layernorm_epsilon: 1.0e-03
    rotary_interleaved: true
    recompute_modules: [core_attn]
"""


def bridge_run(folder, weights, text):
    reshard.convert(weights, folder / "run", to="megatron")
    (folder / "run/run_config.yaml").write_text(text)
    return folder / "run"


def test_export_takes_the_settings_of_a_run_config(tmp_path, recwarn):
    weights = megatron_weights(ARGS)
    reshard.export(bridge_run(tmp_path, weights, RUN_CONFIG), tmp_path / "hf")
    assert_close(logits_of(pretrained(tmp_path / "hf")), megatron_logits(weights, ARGS | {"rotary_interleaved": True}))
    assert not any("not known" in str(warning.message) for warning in recwarn)


def test_export_takes_the_bases_config_where_there_are_no_settings(tmp_path):
    args = ARGS | MODELS["qwen3_moe"]
    weights = megatron_weights(args)
    reshard.export(saved(tmp_path, weights, args), tmp_path / "base")
    trained = {name: 0.9 * weight for name, weight in weights.items()}
    reshard.convert(trained, tmp_path / "run", to="megatron")
    reshard.export(tmp_path / "run", tmp_path / "hf", base=tmp_path / "base")
    assert_close(logits_of(pretrained(tmp_path / "hf")), megatron_logits(trained, args))


def test_export_refuses_the_bases_rope_for_a_run_with_another(tmp_path):
    weights = megatron_weights(ARGS)
    reshard.export(saved(tmp_path, weights, ARGS), tmp_path / "base")
    source = saved(tmp_path, weights, ARGS | {"rotary_base": 50_000})
    with pytest.raises(reshard.ReshardError, match=r"rope_theta = 500\.0 .* rotary_base = 50000"):
        reshard.export(source, tmp_path / "hf", base=tmp_path / "base")
    with pytest.warns(reshard.ReshardWarning, match="rotary_base = 50000"):
        reshard.export(source, tmp_path / "hf", base=tmp_path / "base", recipe="megatron-to-hf")


def test_zero_centred_norms_of_a_llama_get_their_one_back(tmp_path):
    weights = megatron_weights(ARGS)
    centred = {name: weight - ("norm" in name) * 1.0 for name, weight in weights.items()}
    reshard.convert(saved(tmp_path, weights, ARGS), tmp_path / "base", to="hf", recipe="megatron-to-hf")
    source = saved(tmp_path, centred, ARGS | {"apply_layernorm_1p": True})
    with pytest.warns(reshard.ReshardWarning, match=r"change by \+1"):
        reshard.export(source, tmp_path / "hf", base=tmp_path / "base")
    assert_close(logits_of(pretrained(tmp_path / "hf")), megatron_logits(weights, ARGS))


@pytest.mark.parametrize("text", ["model: [1", "train: {}", "model: 4", "model: !!python/object/apply:os.getpid []"])
def test_a_damaged_run_config_is_refused(text, tmp_path):
    with pytest.raises(reshard.ReshardError, match=r"run_config.yaml is not YAML with the settings of a model"):
        reshard.open(bridge_run(tmp_path, megatron_weights(ARGS), text), recipe="megatron-to-hf")


@pytest.mark.parametrize(
    "setting",
    [
        {"attn_logit_softcapping": 30.0},
        {"activation_func_tanh_clamp_scale": 4.0},
        {"softmax_scale": 0.1},
        {"use_mup": True},
        {"apply_residual_connection_post_layernorm": True},
        {"position_embedding_type": "learned_absolute"},
        {"hybrid_layer_pattern": "M*"},
        {"moe_router_topk_scaling_factor": 2.5},
        {"moe_apply_probs_on_input": True},
        {"moe_router_score_function": "sigmoid"},
    ],
)
@pytest.mark.parametrize("with_base", [False, True])
def test_a_setting_that_the_family_lacks_is_refused_by_name(setting, with_base, tmp_path):
    weights, base = megatron_weights(ARGS | MOE), tmp_path / "base" if with_base else None
    if base:
        reshard.convert(saved(tmp_path, weights, ARGS | MOE), base, to="hf", recipe="megatron-to-hf")
    with pytest.raises(reshard.ReshardError, match=f"has {next(iter(setting))} = "):
        reshard.open(saved(tmp_path, weights, ARGS | MOE | setting), recipe="megatron-to-hf", config=base)


@pytest.mark.parametrize(
    ("key", "value"),
    [("use_parallel_residual", True), ("spec", ["my_layers", "spec"]), ("moe_mlp_glu_interleave_size", 2)],
)
def test_a_doubtful_setting_is_named_and_export_refuses_it(key, value, tmp_path):
    weights = megatron_weights(ARGS | MOE)
    source = saved(tmp_path, weights, ARGS | MOE | {key: value})
    with pytest.warns(reshard.ReshardWarning, match=key):
        reshard.open(source, recipe="megatron-to-hf")
    with pytest.raises(reshard.ReshardError, match=key) as refusal:
        reshard.export(source, tmp_path / "hf")
    reshard.export(source, tmp_path / "hf", config=json.loads(re.search(r"put (\{.*\})", str(refusal.value))[1]))
    assert_close(logits_of(pretrained(tmp_path / "hf")), megatron_logits(weights, ARGS | MOE))
    assert "ignore_settings" not in (tmp_path / "hf/config.json").read_text()


def test_the_defaults_of_older_releases_are_no_doubt(tmp_path):
    older = {"query_in_block_prob": 0.1, "retro_num_neighbors": 2, "retriever_seq_length": 256}
    older |= {"async_tensor_model_parallel_allreduce": True, "indexer_log_interval": 1000}
    assert reshard.export(saved(tmp_path, megatron_weights(ARGS), ARGS | older), tmp_path / "hf").recipe


def written_for_megatron(family, folder, **changes):
    save_tiny(family, folder, **changes)
    opened = reshard.open(folder, recipe="hf-to-megatron")
    return {name: opened[name][...] for name in opened}, opened.objects["args"]


@pytest.mark.parametrize("setting", [{"new_kind_of_residual": 2}, {"rotary_base": 77}])
def test_a_later_family_refuses_where_the_first_seven_warn(setting, tmp_path):
    weights, args = written_for_megatron("glm4_moe", tmp_path)
    source, config = saved(tmp_path, weights, args | setting), json.loads((tmp_path / "config.json").read_text())
    with pytest.raises(reshard.ReshardError, match=f"{next(iter(setting))} = .*ignore_settings"):
        reshard.open(source, recipe="megatron-to-hf", config=config)
    back = reshard.open(source, recipe="megatron-to-hf", config=config | {"ignore_settings": list(setting)})
    assert_same_tensors(back, load_file(tmp_path / "model.safetensors"))


def test_a_router_that_transformers_computes_otherwise_is_not_passed_in_silence(tmp_path):
    source = saved(tmp_path, *written_for_megatron("glm4_moe", tmp_path / "base", num_experts_per_tok=6))
    with pytest.raises(reshard.ReshardError, match="scored by their best 2"):
        reshard.open(source, recipe="megatron-to-hf")
    with pytest.warns(reshard.ReshardWarning, match="scored by their best 2"):
        reshard.open(source, recipe="megatron-to-hf", config=tmp_path / "base")


def test_an_optimizer_with_interleaved_rows_is_refused(tmp_path):
    weights = megatron_weights(ARGS | MOE)
    moments = {f"optimizer.state.exp_avg.{name}": -weight for name, weight in weights.items()}
    source = saved(tmp_path, weights | moments, ARGS | MOE | {"moe_mlp_glu_interleave_size": 2})
    with pytest.raises(reshard.ReshardError, match=r"exp_avg.*linear_fc1.weight' has its gate and up rows interleaved"):
        reshard.open(source, recipe="megatron-to-hf")
    assert "lm_head.weight" in reshard.open(source, recipe="megatron-to-hf", exclude="optimizer.*")


def test_settings_for_the_job_are_written_or_refused():
    def args(**config):
        return reshard.open(checkpoint_of("hf-llama"), recipe="hf-to-megatron", config=config).objects["args"]

    assert args(rotary_base=77)["rotary_base"] == 77
    with pytest.raises(reshard.ReshardError, match="qk_layernorm = True, which is not what this llama computes"):
        args(qk_layernorm=True)


@pytest.mark.parametrize("model", ["llama biased", "mistral", "qwen2", "mixtral", "qwen2_moe", "qwen3_moe"])
def test_megatrons_sizes_serve_in_place_of_a_config(model, tmp_path):
    args = ARGS | MODELS[model]
    weights = megatron_weights(args)
    reshard.convert(saved(tmp_path, weights, args), tmp_path / "hf", to="hf", recipe="megatron-to-hf")
    (tmp_path / "hf/config.json").unlink()
    assert_same_tensors(reshard.open(tmp_path / "hf", recipe="hf-to-megatron", config=args), zero_padded(weights, 23))


def test_a_recipe_that_extends_this_one_sets_and_uses_its_values(tmp_path):
    weights, args = megatron_weights(ARGS), {key: value for key, value in ARGS.items() if key != "rotary_base"}
    source = saved(tmp_path, weights | {"value_head": torch.ones(12)}, args)
    steps = [{"check": {"value_head": ["hidden"]}}, {"drop": "value_head", "when": "not qk_norm"}]
    recipe = reshard.Recipe(steps, values={"theta": 500, "window": 4}, extends="megatron-to-hf")
    reshard.convert(source, tmp_path / "hf", to="hf", recipe=recipe)
    assert_close(logits_of(pretrained(tmp_path / "hf")), megatron_logits(weights, ARGS | MODELS["mistral"]))


@pytest.mark.parametrize(("form", "recipe"), [("megatron", "hf-to-megatron"), ("dcp", "hf-to-torchtitan")])
def test_an_fp8_release_becomes_bfloat16_in_one_pass(form, recipe, tmp_path):
    save_tiny("deepseek_v3", tmp_path / "plain")
    weights, stored = load_file(tmp_path / "plain/model.safetensors"), {}
    for name, weight in weights.items():
        if "_proj" in name:
            scales = torch.rand([math.ceil(length / 8) for length in weight.shape]) + 0.5
            stored[name], stored[f"{name}_scale_inv"] = weight.to(torch.float8_e4m3fn), scales
            weight = stored[name].float() * torch.kron(scales, torch.ones(8, 8))[: len(weight), : weight.shape[1]]
        weights[name] = weight.bfloat16()
    config = json.loads((tmp_path / "plain/config.json").read_text()) | {"dtype": "bfloat16"}
    quantized = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [8, 8]}}
    (tmp_path / "fp8").mkdir()
    save_file(weights | stored, tmp_path / "fp8/model.safetensors")
    (tmp_path / "fp8/config.json").write_text(json.dumps(config | quantized))
    reshard.convert(tmp_path / "fp8", tmp_path / "out", to=form, recipe=recipe, dequantize=True)
    reshard.convert(weights, tmp_path / "expected", to=form, recipe=recipe, config=config)
    assert_same_tensors(reshard.open(tmp_path / "out"), tensors_of(tmp_path / "expected"))
