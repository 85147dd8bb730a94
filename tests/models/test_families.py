"""The declared families, against what transformers saves."""

import copy
import json
from contextlib import suppress

import pytest
from safetensors.torch import load_file

import reshard
from reshard import ReshardError
from reshard.models.families import declared
from reshard.models.families.config import Config
from reshard.models.families.registry import families, model_of, stores_experts_apart
from reshard.models.naming import packed_tensors
from tests.support.families import SETTINGS, TEXT, save_tiny, tiny_config
from tests.support.manual import blocks
from tests.support.models import assert_close, logits_of, megatron_logits
from tests.support.sharding import save_model
from tests.support.tensors import assert_same_tensors

VARIANTS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("gemma2", {"tie_word_embeddings": False}),
    ("qwen2_moe", {"decoder_sparse_step": 2, "qkv_bias": False}),
    ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True, "first_k_dense_replace": 0}),
    ("llama4_text", {"moe_layers": None, "interleave_moe_layer_step": 2}),
]


def declared_shapes(model):
    tensors = packed_tensors(model, model.hf)
    return {name: stored.shape for name, stored in tensors.items() if not stored.is_mtp}


@pytest.mark.parametrize(("family", "changes"), [*((family, {}) for family in SETTINGS), *VARIANTS])
def test_names_and_shapes_are_those_that_transformers_saves(family, changes, tmp_path):
    save_tiny(family, tmp_path, **changes)
    config = json.loads((tmp_path / "config.json").read_text())
    model = model_of(config)
    saved = {name: tuple(tensor.shape) for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    assert declared_shapes(model) == {
        n: shape for n, shape in saved.items() if not n.startswith(model.family.undeclared)
    }
    assert [model.family.architecture] == config["architectures"]
    assert stores_experts_apart(family) == any(name.endswith(".experts.0.gate_proj.weight") for name in saved)


@pytest.mark.parametrize("family", SETTINGS)
def test_defaults_are_those_of_transformers(family):
    kind = type(tiny_config(family).get_text_config())
    config = (kind(use_sliding_window=True) if hasattr(kind, "use_sliding_window") else kind()).to_dict()
    rope = config["rope_parameters"]
    known, defaults = config | rope.get("full_attention", rope), dict(families()[family].defaults)
    assert defaults.pop("rope_parameters", {}).items() <= rope.items()
    assert {key: known.get(key, value) for key, value in defaults.items()} == defaults


@pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
@pytest.mark.parametrize("family", list(filter(stores_experts_apart, SETTINGS)))
def test_experts_in_memory_are_quantised_as_those_on_disk(family, tmp_path):
    model = save_tiny(family, tmp_path / "disk")
    config = json.loads((tmp_path / "disk/config.json").read_text())
    save_model(tmp_path / "memory", model.state_dict(), config)
    options = {"include": "*.2.mlp.experts.*", "quantize": "fp8-channel"}
    found, expected = (reshard.open(tmp_path / form, **options) for form in ("memory", "disk"))
    assert_same_tensors(found, {name: tensor[...] for name, tensor in expected.items()})


def assert_means_what_transformers_takes(config, family):
    """Unless either refuses the config, or it describes other weights: then the checkpoint would not fit."""
    with suppress(ReshardError):
        model, completed = model_of(config), None
        with suppress(Exception):
            completed = type(tiny_config(family)).from_dict(copy.deepcopy(config)).to_dict()
        theirs = completed and model_of(completed | {"model_type": family})
        if theirs and theirs.weights == model.weights:
            assert model.family.megatron.settings(model) == model.family.megatron.settings(theirs)
            return True
    return False


@pytest.mark.parametrize("family", [name for name, family in families().items() if family.megatron])
def test_a_key_that_is_left_out_means_what_it_does_to_transformers(family, monkeypatch):
    """This finds what a declaration's ``defaults`` lack."""
    whole = tiny_config(family, use_sliding_window=True).to_dict() | {"model_type": family}
    asked, get = set(), Config.get
    with monkeypatch.context() as patch:
        patch.setattr(Config, "get", lambda self, *keys: asked.update(keys) or get(self, *keys))
        families()[family].megatron.settings(model_of(whole))
    compared = 0
    for key in sorted(asked & whole.get("text_config", whole).keys()):
        config = copy.deepcopy(whole)
        del config.get("text_config", config)[key]
        compared += assert_means_what_transformers_takes(config, family)
    assert compared


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_a_rope_scaling_that_is_added_to_a_newer_config_counts(family):
    config = tiny_config(family).to_dict() | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}
    assert assert_means_what_transformers_takes(config, family)


@pytest.fixture
def manuals_family(tmp_path, monkeypatch):
    """The manual's example, as one more file among the declarations."""
    [(_, example)] = blocks("docs/reference/families.md", "python")
    (tmp_path / "seed.py").write_text(example)
    monkeypatch.setattr(declared, "__path__", [*declared.__path__, str(tmp_path)])
    monkeypatch.setitem(SETTINGS, "seed_oss", {})
    families.cache_clear()
    yield "seed_oss"
    families.cache_clear()


@pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
def test_one_new_file_gives_a_family_the_frameworks_that_it_declares_and_no_other(manuals_family, tmp_path):
    model = save_tiny(manuals_family, hf := tmp_path / "hf")
    opened = reshard.open(hf, recipe="hf-to-megatron")
    weights = {name: opened[name][...] for name in opened}
    assert_close(megatron_logits(weights, opened.objects["args"]), logits_of(model))
    assert not families()[manuals_family].torchtitan and not families()[manuals_family].vllm
    with pytest.raises(ReshardError, match="model_type is seed_oss, and this recipe knows"):
        reshard.open(hf, recipe="hf-to-torchtitan")
    with pytest.raises(ReshardError, match=r"does not know how vLLM .* holds the model_type 'seed_oss'"):
        reshard.convert(hf, tmp_path / "vllm", to="vllm", mesh="tp=2")


def test_cuts_follow_the_packing():
    tensors = {}
    for family in ("phi3", "gpt_oss", "qwen3_next"):
        model = model_of(tiny_config(family).to_dict())
        tensors |= {(family, name): stored for name, stored in packed_tensors(model, model.hf).items()}

    def cut(family, name):
        dim, axes = tensors[family, f"model.layers.2.{name}"].tp
        return dim, [(axis.units, axis.width) for axis in axes]

    assert cut("phi3", "self_attn.qkv_proj.weight") == (0, [(4, 16), (2, 16), (2, 16)])
    assert cut("gpt_oss", "mlp.experts.gate_up_proj") == (2, [(28, 2)])
    assert cut("gpt_oss", "mlp.experts.down_proj") == (1, [(28, 1)])
    assert cut("qwen3_next", "self_attn.q_proj.weight") == (0, [(4, 32)])
    assert tensors["gpt_oss", "model.layers.2.mlp.experts.down_proj_bias"].tp is None
    assert tensors["gpt_oss", "model.layers.2.mlp.experts.down_proj_bias"].expert_dim == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_attention_heads": "4"}, "num_attention_heads = '4', which must be a whole number"),
        ({"num_hidden_layers": 10**12}, "at most 10,000"),
        ({"attention_bias": "false"}, "true or false"),
        ({"text_config": [1]}, "a table"),
        ({"head_dim": 10**400}, "head_dim = .*a whole number"),
        ({"head_dim": None, "num_attention_heads": 41}, "lacks head_dim"),
    ],
)
def test_a_config_that_makes_no_sense_is_refused(change, message):
    with pytest.raises(ReshardError, match=message):
        model_of(TEXT | {"model_type": "llama"} | change)


@pytest.mark.parametrize("value", [0, -1, float("inf"), float("nan"), 10**400], ids=lambda value: str(value)[:4])
def test_a_number_that_nothing_can_be_computed_with_is_refused(value):
    model = model_of(TEXT | {"model_type": "gemma2", "query_pre_attn_scalar": value})
    with pytest.raises(ReshardError, match=r"query_pre_attn_scalar = .*a number above 0"):
        model.family.megatron.settings(model)


def test_an_undeclared_family_has_no_model():
    assert model_of(TEXT | {"model_type": "mine"}) is None
