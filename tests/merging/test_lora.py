"""``--merge-lora`` beside PEFT: the weights of its merge, and the logits of the model that it trained."""

import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import reshard
from tests.support.lora import (
    ATTENTION,
    EXPERTS,
    QWEN_MOE,
    SIZES,
    assert_same_logits,
    from_fp8_channel,
    loaded,
    save_base,
    shaken,
    trained,
)
from tests.support.models import TOKENS
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore")
TIED = {"tie_word_embeddings": True}
BIASES = {"attention_bias": True, "mlp_bias": True}
GPT2 = {"model_type": "gpt2"}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 3}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 4}
ALL = {"target_modules": "all-linear"}
TABLES = {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}
PATTERNS = {"rank_pattern": {"v_proj": 2, r"1\.self_attn.q_proj": 3}, "alpha_pattern": {r"^model.layers.0.*": 1.5}}
CASES = {
    "plain": ({}, ALL),
    "rslora with patterns": ({}, ALL | PATTERNS | {"use_rslora": True}),
    "one layer": ({}, ATTENTION | {"layers_to_transform": [1]}),
    "embedding and head": ({}, TABLES),
    "dora": ({}, ALL | {"use_dora": True}),
    "dora on an embedding": ({}, TABLES | {"use_dora": True}),
    "modules to save": ({}, ATTENTION | {"modules_to_save": ["lm_head", "input_layernorm", "mlp"]}),
    "all biases": (BIASES, ATTENTION | {"bias": "all"}),
    "own biases": (BIASES, ATTENTION | {"bias": "lora_only", "lora_bias": True}),
    "tokens": ({}, ATTENTION | {"trainable_token_indices": [9, 3, 4, 39, 0]}),
    "tied tokens": (TIED, ATTENTION | {"trainable_token_indices": {"embed_tokens": [5, 1]}}),
    "tied, and copied apart": (TIED, ATTENTION | {"modules_to_save": ["lm_head"]}),
    "tied, and copied together": (TIED, ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "conv1d": (GPT2, ALL),
    "conv1d with dora": (GPT2, ALL | {"use_dora": True}),
    "experts": (QWEN_MOE, EXPERTS | {"rank_pattern": {"experts.down_proj": 2}}),
    "square experts": (QWEN_MOE | {"moe_intermediate_size": 8}, {"target_parameters": ["experts.gate_up_proj"]}),
    "experts by their old names": (QWEN_MOE, ALL),
    "experts and router under other names": (MIXTRAL, {"target_modules": ["w1", "w2", "w3", "gate", "o_proj"]}),
    "transposed experts": (GPT_OSS | {"intermediate_size": 16}, EXPERTS),
    "square transposed experts": (GPT_OSS | {"intermediate_size": 16}, {"target_parameters": ["experts.down_proj"]}),
}


def adapted(base=None, settings=ATTENTION):
    model = trained(loaded(save_base("base", **base or {})), **settings)
    model.save_pretrained("adapter")
    return model


def merge(**options):
    return reshard.convert("base", "out", **{"to": "hf", "merge_lora": "adapter"} | options)


def edit(file, **changes):
    with open(file) as stream:
        settings = json.load(stream)
    with open(file, "w") as stream:
        json.dump(settings | changes, stream)


@pytest.mark.parametrize(("base", "settings"), CASES.values(), ids=CASES)
def test_it_gives_the_folder_of_pefts_merge(base, settings):
    model = adapted(base, settings)
    merge()
    result = loaded("out")
    assert_same_logits(result, model)
    theirs = peft.PeftModel.from_pretrained(loaded("base"), "adapter").merge_and_unload()
    theirs.save_pretrained("theirs")
    assert reshard.diff("out", "theirs", atol=1e-6).differences == []
    assert result.config.tie_word_embeddings == theirs.config.tie_word_embeddings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", ["rslora with patterns", "embedding and head", "dora on an embedding", "experts"])
def test_it_rounds_as_peft_does(case, dtype):
    base, settings = CASES[case]
    adapted(base | {"dtype": dtype}, settings)
    merge()
    peft.PeftModel.from_pretrained(loaded("base"), "adapter").merge_and_unload().save_pretrained("theirs")
    found, expected = (load_file(f"{folder}/model.safetensors") for folder in ("out", "theirs"))
    steps = torch.cat([(found[name].view(torch.int16) - t.view(torch.int16)).flatten() for name, t in expected.items()])
    assert {tensor.dtype for tensor in found.values()} == {dtype}
    assert steps.abs().max() <= 1
    assert steps.count_nonzero() < len(steps) / 500


@pytest.mark.parametrize("case", ["own biases", "dora on an embedding", "experts"])
def test_a_wider_dtype_keeps_what_the_bases_would_round_away(case):
    base, settings = CASES[case]
    adapted(base | {"dtype": torch.bfloat16}, settings)
    merge(dtype="fp32")
    theirs = peft.PeftModel.from_pretrained(loaded("base", dtype=torch.float32), "adapter").merge_and_unload()
    torch.testing.assert_close(loaded("out").state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


def test_a_quantised_base_is_dequantised_first():
    reshard.convert(save_base("plain"), "base", to="hf", quantize="fp8-channel")
    (plain := loaded("plain")).load_state_dict(from_fp8_channel("base"))
    (model := trained(plain, **ALL)).save_pretrained("adapter")
    with pytest.raises(reshard.ReshardError, match="Add --dequantize"):
        merge()
    merge(dequantize=True)
    assert_same_logits(loaded("out"), model)


@pytest.mark.parametrize(
    ("base", "settings", "stays_tied"),
    [
        (TIED, {"target_modules": ["lm_head"]}, False),
        (TIED, {"target_modules": ["embed_tokens"]}, False),
        (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        (GPT2, {"target_modules": ["attn.c_proj", "lm_head"]}, False),  # PEFT saves fan_in_fan_out as false
        (GPT2 | {"hidden_size": 40}, {"target_modules": ["attn.c_proj", "lm_head"]}, False),  # both are square
    ],
)
def test_a_tied_model_keeps_the_logits_that_were_trained(base, settings, stays_tied):
    model = adapted(base, settings)
    merge()
    assert_same_logits(loaded("out"), model)
    assert ("lm_head.weight" not in load_file("out/model.safetensors")) == stays_tied
    assert loaded("out").config.tie_word_embeddings == stays_tied


def test_factors_are_not_taken_for_tied_on_the_configs_word():
    model = adapted(TIED, TABLES)
    edit("adapter/adapter_config.json", ensure_weight_tying=True)
    merge()
    assert_same_logits(loaded("out"), model)


@pytest.mark.parametrize("base", [{}, TIED])
def test_a_vocabulary_that_training_has_grown(base):
    model = loaded(save_base("base", **base))
    model.resize_token_embeddings(43)
    (model := trained(model, **ATTENTION)).save_pretrained("adapter")
    merge()
    assert_same_logits(loaded("out"), model)


@pytest.mark.parametrize("base", [{}, TIED])
def test_a_classifier_on_a_language_model(base):
    kind = "AutoModelForSequenceClassification"
    model = loaded(save_base("base", **base), kind, whole=False, num_labels=3)
    (model := trained(model, task_type="SEQ_CLS", **ATTENTION)).save_pretrained("adapter")
    with pytest.warns(reshard.ReshardWarning, match="Added score.weight"):
        merge()
    assert_same_logits(result := loaded("out", kind), model)
    assert result.config.architectures == ["LlamaForSequenceClassification"]


@pytest.mark.parametrize(
    ("task", "kind", "labels"), [("SEQ_CLS", "SequenceClassification", 3), ("QUESTION_ANS", "QuestionAnswering", 2)]
)
def test_a_new_head_takes_the_place_of_any_old_one(task, kind, labels):
    transformers.RobertaForMaskedLM(transformers.RobertaConfig(**SIZES)).save_pretrained("base")
    model = trained(loaded("base", f"AutoModelFor{kind}", whole=False, num_labels=labels), task_type=task)
    model.save_pretrained("adapter")
    merge()
    reshard.export("adapter", "exported", base="base")
    for folder in ("out", "exported"):
        result = loaded(folder, f"AutoModelFor{kind}")
        assert result.config.architectures == [f"RobertaFor{kind}"]
        torch.testing.assert_close(result(TOKENS)[0], model(TOKENS)[0])


def test_a_head_that_the_adapter_unties_is_no_stray_tensor(recwarn):
    adapted(GPT2, {"target_modules": ["wte"]})
    merge()
    assert ["no longer ties" in str(w.message) for w in recwarn if w.category is reshard.ReshardWarning] == [True]


def test_a_base_whose_files_lack_the_models_key():
    model = adapted(GPT2, ALL)
    bare = {name.removeprefix("transformer."): t for name, t in load_file("base/model.safetensors").items()}
    save_file(bare, "base/model.safetensors", {"format": "pt"})
    merge()
    assert load_file("out/model.safetensors").keys() == bare.keys()
    assert_same_logits(loaded("out"), model)


def test_a_vision_language_model_has_other_names_on_disk():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **sizes},
        text_config={"model_type": "llama", "vocab_size": 40, **sizes},
        image_token_index=39,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained("base")
    kind, settings = "LlavaForConditionalGeneration", {"modules_to_save": ["multi_modal_projector"]}
    model = trained(loaded("base", kind), target_modules=["q_proj", "patch_embedding"], **settings)
    model.save_pretrained("adapter")
    merge()
    assert load_file("out/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    torch.testing.assert_close(loaded("out", kind).state_dict(), model.merge_and_unload().state_dict())


class Net(nn.Module):
    """Its larger matrices span several tiles and bands."""

    def __init__(self):
        super().__init__()
        self.table, self.wide, self.square = nn.Embedding(700, 150), nn.Linear(2100, 130), nn.Linear(9, 9)
        self.line, self.plane, self.dot = nn.Conv1d(3, 5, 2), nn.Conv2d(3, 4, (2, 3)), nn.Conv2d(4, 4, 1)


def adapted_net(**settings):
    torch.manual_seed(0)
    save_file((net := Net()).state_dict(), "net.safetensors")
    (model := trained(net, target_modules=[name for name, _ in net.named_children()], **settings)).save_pretrained("a")
    return model.merge_and_unload().state_dict()


@pytest.mark.parametrize("dora", [False, True])
def test_any_module_with_any_budget_and_cut(dora):
    expected = adapted_net(use_dora=dora)
    whole = {name: tensor[...] for name, tensor in reshard.open("net.safetensors", merge_lora="a").items()}
    torch.testing.assert_close(whole, dict(expected))
    layout = reshard.Layout({"tp": 3}, [{"match": "*e.weight", "placements": {"tp": "Shard(1)"}}])
    reshard.convert("net.safetensors", "cut.zarr", layout=layout)
    reshard.convert("cut.zarr", "out.zarr", merge_lora="a", max_memory="1MiB")
    assert_same_tensors(result := reshard.open("out.zarr"), whole)
    assert len(result["wide.weight"].shards) == 3
    part = reshard.open("cut.zarr", merge_lora="a")["wide.weight"][63:66, 2040:2050]
    assert torch.equal(part, whole["wide.weight"][63:66, 2040:2050])


def test_an_adapter_of_transformers_4_has_factors_for_each_expert():
    save_base("base", **MIXTRAL)
    name, a, b = "model.layers.1.block_sparse_moe.experts.2.w2", torch.randn(2, 24), torch.randn(16, 2)
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=["w2"]).save_pretrained("adapter")
    factors = {f"base_model.model.{name}.lora_{part}.weight": t for part, t in (("A", a), ("B", b))}
    torch.save(factors, "adapter/adapter_model.bin")
    expected = load_file("base/model.safetensors")
    expected[f"{name}.weight"] += 1.5 * b @ a
    merge()
    torch.testing.assert_close(load_file("out/model.safetensors"), expected)


def test_the_other_reading_options_come_before_and_after(cli):
    expected = adapted().merge_and_unload().state_dict()
    torch.save({"net": loaded("base").state_dict()}, "run.pt")
    options = ["--include", "*.layers.1.*", "--strip-prefix", "net", "--merge-lora", "adapter", "--dtype", "fp64"]
    plan = cli("convert", "run.pt", "out.safetensors", *options, "--dry-run")
    assert [line.split()[0] for line in plan.out.splitlines() if line.endswith("adapter")] == [
        f"model.layers.1.self_attn.{name}.weight" for name in ATTENTION["target_modules"]
    ]
    assert cli("convert", "run.pt", "out.safetensors", *options).status == 0
    expected = {name: tensor.double() for name, tensor in expected.items() if ".layers.1." in name}
    torch.testing.assert_close(load_file("out.safetensors"), expected, atol=1e-6, rtol=0)


def test_a_model_loads_with_its_adapter_merged():
    model, live = adapted(), loaded("base")
    reshard.load(live, "base", merge_lora="adapter")
    assert_same_logits(live, model)


def test_a_plain_adapter_needs_no_torch():
    adapted()
    script = "import reshard, sys; reshard.convert('base', 'out', to='hf', merge_lora='adapter'); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "type 'IA3'"),
        ({"peft_type": "ADALORA"}, "type 'ADALORA'"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_next_years_idea": True}, "use_next_years_idea"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"r": 8}, "rank 4, but the adapter's config says 8"),
        ({"r": 0}, "no config of a LoRA"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "not a finite"),
        ({"alpha_pattern": {"(": 1}}, "no config of a LoRA"),
        ({"target_modules": "("}, "no config of a LoRA"),
        ({"target_modules": "q{99999999999}"}, "no config of a LoRA"),
        ({"rank_pattern": {"(" * 2000: 1}}, "no config of a LoRA"),
        ({"use_dora": True}, "calls for A, B, magnitude_vector"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(changes, words, tmp_path):
    adapted_net()
    edit("a/adapter_config.json", **changes)
    with pytest.raises(reshard.ReshardError, match=words):
        reshard.convert("net.safetensors", "out.zarr", merge_lora="a")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "net.safetensors"]


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("net", lambda t: t.pop("wide.weight"), "adapts 'wide.weight', which"),
        ("net", lambda t: t.update({"wide.weight": torch.zeros(130, 7)}), r"do not fit wide.weight \[130, 7\]"),
        ("net", lambda t: t.update({"square.weight": torch.zeros(9, 9, dtype=torch.int8)}), "--dequantize"),
        ("a/adapter_model", lambda t: t.pop("base_model.model.wide.lora_B.weight"), "holds A, but"),
        ("a/adapter_model", lambda t: t.update({"base_model.model.wide.lora_A.weight": torch.zeros(0)}), "ZeRO-3"),
        ("a/adapter_model", lambda t: t.update({"base_model.model.wide.lora_E": torch.zeros(4)}), "lora_E"),
        ("a/adapter_model", lambda t: t.update({"base_model.model.other.weight": torch.zeros(4)}), "'other.weight'"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(file, change, words):
    adapted_net()
    change(tensors := {name: tensor.clone() for name, tensor in load_file(f"{file}.safetensors").items()})
    save_file(tensors, f"{file}.safetensors")
    with pytest.raises(reshard.ReshardError, match=words):
        reshard.open("net.safetensors", merge_lora="a")


def test_alpha_is_never_guessed(tmp_path):
    adapted_net()
    (tmp_path / "a/adapter_config.json").unlink()
    with pytest.raises(reshard.ReshardError, match="do not show an adapter's alpha"):
        reshard.open("net.safetensors", merge_lora="a")


def test_a_multihead_attention_is_refused():
    save_file((net := nn.ModuleDict({"attention": nn.MultiheadAttention(8, 2)})).state_dict(), "net.safetensors")
    trained(net, target_modules=["attention"]).save_pretrained("a")
    with pytest.raises(reshard.ReshardError, match="MultiheadAttention"):
        reshard.open("net.safetensors", merge_lora="a")


def test_the_adapter_is_a_source_too():
    adapted_net()
    for target in ("a", "a/merged"):
        with pytest.raises(reshard.ReshardError, match="the source a"):
            reshard.convert("net.safetensors", target, to="hf", merge_lora="a", overwrite=True)


def test_the_adapters_tokenizer_is_named_and_can_be_taken(tmp_path):
    model = shaken(adapted())
    model.save_pretrained("adapter")
    for folder in ("base", "adapter"):
        (tmp_path / folder / "chat_template.jinja").write_text(folder)
    with pytest.warns(reshard.ReshardWarning, match="its own chat_template.jinja.*--assets-from adapter"):
        merge()
    merge(assets_from="adapter", overwrite=True)
    assert (tmp_path / "out/chat_template.jinja").read_text() == "adapter"
    assert not (tmp_path / "out/adapter_config.json").exists()
    assert_same_logits(loaded("out"), model)
