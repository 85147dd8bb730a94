"""Each family in both directions, against Megatron-LM and Megatron-Bridge themselves. See ``families_job.py``."""

import json
import warnings
from fnmatch import fnmatch

import pytest
from safetensors.torch import load_file

import reshard
from reshard.formats.megatron.parameter_order import ModuleChoices, ParameterOrder
from reshard.models.families.registry import families
from tests.support.families import SETTINGS, add_prediction_layer, auto_class, save_tiny, tiny_config
from tests.support.mcore import run_families
from tests.support.models import assert_close, logits_of
from tests.support.tensors import assert_same_tensors

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")]


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **values}}


_YARN = {"factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 16.0, "beta_slow": 2.0}
_LATENT_YARN = rope("yarn", **_YARN, mscale=0.7, mscale_all_dim=0.9)
_LLAMA3 = rope("llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192)
_LLAMA3 = {"rope_parameters": _LLAMA3["rope_parameters"] | {"rope_theta": 5e5}, "max_position_embeddings": 16384}
_LLAMA4 = {"attn_temperature_tuning": False}
# Megatron-Bridge has a fixed order of layers, and a fixed epsilon in the norms of outputs.
_GEMMA3 = {"num_hidden_layers": 7, "layer_types": None, "rms_norm_eps": 1e-5}

# A case is called by its builder, its family and any more words. Each has its changes to the tiny model's config.
CASES = {
    **{f"lm {family}": {} for family in ("llama", "mistral", "gpt_oss", "glm4_moe", "glm4_moe_lite", "deepseek_v2")},
    **{f"lm {family}": {} for family in ("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text")},
    "lm llama biased": {"attention_bias": True, "mlp_bias": True, **rope("linear", factor=3.0)},
    "lm llama scaled": _LLAMA3,
    "lm qwen3 yarn": rope("yarn", **_YARN),
    "lm qwen2 windowed": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    **{f"lm {family}": _LLAMA4 for family in ("llama4_text", "llama4")},
    "lm deepseek_v3 predicting": _LATENT_YARN,
    "lm deepseek_v3 halves": {"rope_interleave": False},
    "lm deepseek_v32": {"index_topk": 5},
    "lm qwen3_moe local": {},
    "lm qwen3 unstacked": {},
    "lm deepseek_v2 ranked": {"q_lora_rank": 26, "topk_method": "group_limited_greedy", "num_experts_per_tok": 2},
    **{f"bridge {family}": {} for family in ("llama", "mistral", "qwen2", "qwen3", "gpt_oss", "minimax_m2")},
    **{f"bridge {family}": {} for family in ("qwen3_vl", "qwen3_vl_moe")},
    "bridge qwen2_5_vl": rope("default", mrope_section=[16, 24, 24]),  # its provider knows no other
    **{f"bridge {family} predicting": {} for family in ("deepseek_v3", "qwen3_next")},
    "bridge glm4_moe_lite predicting": {"rms_norm_eps": 1e-6},  # which transformers has in the latent norms
    **{f"bridge {family} predicting hybrid": {} for family in ("qwen3_5_text", "qwen3_5", "qwen3_5_moe")},
    "bridge glm4_moe predicting": {"n_shared_experts": 1},
    **{f"bridge {family}": _GEMMA3 for family in ("gemma3_text", "gemma3")},
    "bridge qwen3_moe": {"mlp_only_layers": []},
    "bridge olmoe": {"num_key_value_heads": 4},
}
# Every other family that declares Megatron, and so any new one, is built by Megatron-LM as it is.
_LISTED = {case.split()[1] for case in CASES}
CASES |= {f"lm {name}": {} for name, family in families().items() if family.megatron and name not in _LISTED}
NEED_A_CONFIG = ("glm", "llama4_text", "llama4")
TOWERS_LEFT_OUT = {
    "gemma3": ["vision_tower.*", "multi_modal_projector.*"],
    "llama4": ["vision_model.*", "multi_modal_projector.*"],
}


def family_of(folder):
    return folder.name.split()[1]


def prepare(root, case):
    folder, (_, family, *words) = root / case, case.split()
    save_tiny(family, folder / "hf", vocab_size=62, **CASES[case])
    if "predicting" in words:
        add_prediction_layer(folder / "hf")
    options = {"transformer_impl": "local" if "local" in words else "transformer_engine"}
    options |= {"is_hybrid_model": "hybrid" in words, "stack_layers": "unstacked" not in words}
    reading = {"recipe": "hf-to-megatron", "config": options, "exclude": TOWERS_LEFT_OUT.get(family)}
    reshard.convert(folder / "hf", folder / "ours", to="megatron", **reading)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    run_families([prepare(root, case) for case in CASES])
    return root


@pytest.fixture(params=CASES)
def folder(request, root):
    error = root / request.param / "error.txt"
    assert not error.exists(), error.read_text()
    return root / request.param


def assert_logits_of_megatron(path, folder):
    family = json.loads((path / "config.json").read_text())["model_type"]
    kind = type(tiny_config(family))
    config = kind.from_pretrained(path, model_type=kind.model_type)
    model, report = auto_class(family).from_pretrained(
        path, config=config, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    spare = [name for name in report["unexpected_keys"] if not name.startswith("model.layers.3.")]  # that predicts
    assert not report["missing_keys"] and not spare
    truth = load_file(folder / "logits.safetensors")
    assert_close(logits_of(model, truth["tokens"]), truth["logits"][..., :62])


def has_tower(folder):
    return family_of(folder) not in TOWERS_LEFT_OUT and "vision_config" in SETTINGS[family_of(folder)]


def their_tower(folder):
    """Megatron-Bridge saves one that reshard does not move."""
    return TOWERS_LEFT_OUT["gemma3"] if family_of(folder) == "gemma3" else None


def test_megatron_loads_the_model(folder):
    """The job has compared the weights of a model with a tower."""
    if not has_tower(folder):
        assert_logits_of_megatron(folder / "hf", folder)


def test_megatrons_checkpoint_gives_the_model_with_its_config(folder):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        back = reshard.open(
            folder / "theirs", recipe="megatron-to-hf", config=folder / "hf", exclude=their_tower(folder)
        )
    weights, tower = load_file(folder / "hf/model.safetensors"), TOWERS_LEFT_OUT.get(family_of(folder), ())
    assert_same_tensors(back, {name: w for name, w in weights.items() if not any(fnmatch(name, p) for p in tower)})
    assert [str(each.message) for each in said if "attention_chunk_size" not in str(each.message)] == []


def test_megatrons_checkpoint_tells_its_family(folder, tmp_path):
    if has_tower(folder) or family_of(folder) in NEED_A_CONFIG:
        with pytest.raises(reshard.ReshardError, match="config with --config"):
            reshard.open(folder / "theirs", recipe="megatron-to-hf")
    else:
        reshard.convert(
            folder / "theirs", tmp_path / "out", to="hf", recipe="megatron-to-hf", exclude=their_tower(folder)
        )
        assert_logits_of_megatron(tmp_path / "out", folder)


def test_export_needs_no_recipe(folder, tmp_path):
    tower = {"exclude": their_tower(folder), "fill_from_base": family_of(folder) in TOWERS_LEFT_OUT}
    reshard.export(folder / "theirs", tmp_path / "out", base=folder / "hf", **tower)
    assert_same_tensors(reshard.open(tmp_path / "out"), load_file(folder / "hf/model.safetensors"))


@pytest.mark.parametrize(
    "case", ["llama biased", "qwen2_moe", "qwen3_moe local", "gpt_oss", "gemma2", "deepseek_v3 halves", "deepseek_v32"]
)
def test_the_order_of_parameters_in_buckets(case, root):
    folder = root / f"lm {case}"
    shapes = {name: tensor.shape for name, tensor in reshard.open(folder / "theirs").items()}
    model, local_experts = ParameterOrder.of(shapes), range(9 if "deepseek" in case else 3)
    assert not model.unknown_keys()
    spec = ModuleChoices(fused_norms="local" not in case, grouped_experts=False)
    order = [parameter.key for parameter in model.stage(spec, range(3), local_experts, first=True, last=True)]
    assert order[::-1] == json.loads((folder / "order.json").read_text())
