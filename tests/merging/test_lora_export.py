"""``export`` of a PeftModel's training checkpoint: transformers loads the model, and PEFT the adapter."""

import json
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import reshard
from tests.support.lora import (
    ATTENTION,
    EXPERTS,
    QWEN_MOE,
    assert_same_logits,
    from_fp8_channel,
    loaded,
    save_base,
    shaken,
    trained,
)
from tests.support.models import TOKENS
from tests.support.ranks import run_ranks
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore")
TIED = {"tie_word_embeddings": True}
CASES = {
    "plain": ({}, ATTENTION | {"use_rslora": True}),
    "dora and copies": (TIED, ATTENTION | {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}),
    "embedding": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tokens and biases": (TIED | {"mlp_bias": True}, ATTENTION | {"trainable_token_indices": [3, 5], "bias": "all"}),
    "experts": (QWEN_MOE, EXPERTS),
}


def adapted(base=None, settings=ATTENTION):
    model = trained(loaded(save_base("base", **base or {})), **settings)
    model.peft_config["default"].save_pretrained("settings")
    return model


def save_as_verl(model, state=None, **meta):
    model.config.save_pretrained("actor/huggingface")
    torch.save(state or model.state_dict(), "actor/model_world_size_1_rank_0.pt")
    if meta:
        Path("actor/lora_train_meta.json").write_text(json.dumps({"r": 4, "task_type": "CAUSAL_LM"} | meta))


def with_adapter(folder):
    return peft.PeftModel.from_pretrained(loaded("base"), folder)


@pytest.mark.parametrize(("base", "settings"), CASES.values(), ids=CASES)
def test_a_training_checkpoint_gives_the_model_or_the_adapter(base, settings):
    model = adapted(base, settings)
    optimizer = torch.optim.Adam(parameter for parameter in model.parameters() if parameter.requires_grad)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id="step_1")

    result = reshard.export("step_1", "merged", base="base", adapter_config="settings")
    assert (result.model, result.left_out) == ("model", ["optimizer"])
    assert_same_logits(loaded("merged"), model)

    reshard.export("step_1", "adapter", adapter=True, adapter_config="settings/adapter_config.json")
    model.save_pretrained("theirs")
    assert_same_tensors(*(load_file(f"{folder}/adapter_model.safetensors") for folder in ("adapter", "theirs")))
    assert_same_logits(with_adapter("adapter"), model)


@pytest.mark.parametrize("only_trained", [False, True])
def test_verls_own_files_give_alpha(only_trained, cli):
    model = adapted(settings=ATTENTION | {"modules_to_save": ["norm"]})
    save_as_verl(model, only_trained and {n: p for n, p in model.named_parameters() if p.requires_grad}, lora_alpha=6)
    assert cli("export", "actor", "merged", *["--base", "base"] * only_trained).status == 0
    assert_same_logits(loaded("merged"), model)
    assert not Path("merged/lora_train_meta.json").exists()
    assert cli("export", "actor", "adapter", "--adapter").status == 0
    assert sorted(path.name for path in Path("adapter").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    assert_same_logits(with_adapter("adapter"), model)


def test_verls_whole_config_comes_before_its_summary():
    save_as_verl(model := adapted(*CASES["plain"]), lora_alpha=6)
    model.save_pretrained("actor/lora_adapter")
    reshard.export("actor", "merged")
    assert_same_logits(loaded("merged"), model)


@pytest.mark.parametrize(("base", "settings"), [CASES["plain"], CASES["dora and copies"], CASES["experts"]])
def test_an_adapters_folder_is_merged_into_the_base(base, settings):
    (model := adapted(base, settings)).save_pretrained("run/checkpoint-5")
    with pytest.raises(reshard.ReshardError, match=r"without its model \(base\)\. Add --base"):
        reshard.export("run", "merged")
    reshard.export("run", "merged", base="base")
    assert_same_logits(loaded("merged"), model)


def test_a_classifier_from_its_run_or_its_adapters_folder():
    kind = "AutoModelForSequenceClassification"
    model = trained(loaded(save_base("base"), kind, whole=False, num_labels=3), task_type="SEQ_CLS", **ATTENTION)
    model.save_pretrained("adapter")
    torch.save(model.state_dict(), "run.pt")
    for source, out in (("run.pt", "of_run"), ("adapter", "of_folder")):
        reshard.export(source, out, base="base", adapter_config="adapter")
        assert_same_logits(loaded(out, kind), model)
    assert reshard.export("run.pt", "again", adapter=True, adapter_config="adapter").left_out == []
    assert_same_tensors(*(load_file(f"{folder}/adapter_model.safetensors") for folder in ("again", "adapter")))


def test_an_adapter_of_a_quantised_base():
    reshard.convert(save_base("plain"), "base", to="hf", quantize="fp8-channel")
    (plain := loaded("plain")).load_state_dict(from_fp8_channel("base"))
    (model := trained(plain, **ATTENTION)).save_pretrained("adapter")
    with pytest.warns(reshard.ReshardWarning, match="base is quantised"):
        reshard.export("adapter", "merged", base="base")
    assert_same_logits(loaded("merged"), model)


def test_the_config_may_lie_in_the_folder_of_the_step():
    model = adapted()
    dcp.save({"model": peft.get_peft_model_state_dict(model)}, checkpoint_id="checkpoint-5/weights")
    model.peft_config["default"].save_pretrained("checkpoint-5")
    reshard.export("checkpoint-5/weights", "merged", base="base")
    assert_same_logits(loaded("merged"), model)


def test_wrappers_and_a_second_model():
    actor, critic = adapted(), trained(loaded("base"), **ATTENTION)
    layers = actor.base_model.model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    state = {f"_orig_mod.{name}": parameter.data for name, parameter in actor.named_parameters()}
    torch.save({"actor": state, "critic": critic.state_dict()}, "run.pt")
    with pytest.raises(reshard.ReshardError, match="several models with adapters"):
        reshard.export("run.pt", "merged", base="base", adapter_config="settings")
    reshard.export("run.pt", "merged", base="base", adapter_config="settings", model="actor")
    assert_same_logits(loaded("merged"), actor)


def test_of_several_adapters_the_user_chooses():
    model = adapted()
    model.add_adapter("reference", peft.LoraConfig(init_lora_weights=False, **ATTENTION))
    save_as_verl(model, lora_alpha=6)
    with pytest.raises(reshard.ReshardError, match=r"several adapters.*--exclude '\*\.reference\*'"):
        reshard.export("actor", "merged")
    reshard.export("actor", "merged", exclude="*.reference*")
    assert_same_logits(loaded("merged"), model)


def test_an_adapter_that_was_injected_has_no_prefix():
    model = loaded(save_base("base"))
    model.add_adapter(settings := peft.LoraConfig(**ATTENTION))
    settings.save_pretrained("settings")
    torch.save({"state_dict": shaken(model).state_dict(), "epoch": 3}, "run.pt")
    reshard.export("run.pt", "merged", base="base", adapter_config="settings")
    assert_same_logits(loaded("merged"), model)
    with pytest.raises(reshard.ReshardError, match="where the model's own names begin in 'state_dict"):
        reshard.export("run.pt", "adapter", adapter=True, adapter_config="settings")
    reshard.export("run.pt", "adapter", adapter=True, adapter_config="settings", model="state_dict")
    assert_same_logits(with_adapter("adapter"), model)


def test_a_whole_checkpoint_holds_the_weights_that_pissa_has_changed():
    save_as_verl(model := adapted(settings=ATTENTION | {"init_lora_weights": "pissa"}))
    reshard.export("actor", "merged", adapter_config="settings")
    assert_same_logits(loaded("merged"), model)


def test_an_adapter_keeps_embeddings_that_have_grown():
    model, fresh = loaded(save_base("base")), loaded("base")
    for each in (model, fresh):
        each.resize_token_embeddings(43)
    save_as_verl(model := trained(model, **ATTENTION), lora_alpha=6)
    reshard.export("actor", "adapter", adapter=True, base="base")
    assert_same_logits(peft.PeftModel.from_pretrained(fresh, "adapter"), model)


@pytest.mark.parametrize(("meta", "words"), [({}, "--adapter-config"), ({"lora_alpha": 0}, "alpha 0")])
@pytest.mark.parametrize("adapter", [False, True])
def test_alpha_is_never_guessed(meta, words, adapter):
    save_as_verl(adapted(), **meta)
    with pytest.raises(reshard.ReshardError, match=words):
        reshard.export("actor", "out", adapter=adapter)
    assert not Path("out").exists()


@pytest.mark.parametrize("change", [{"r": 8}, {"target_modules": ["q_proj"]}, {"target_modules": ".*q_proj"}])
def test_an_adapter_is_not_written_with_another_ones_config(change):
    save_as_verl(adapted())
    peft.LoraConfig(**{"r": 4} | ATTENTION | change).save_pretrained("other")
    with pytest.raises(reshard.ReshardError, match=r"rank 4 for .*_proj, which the adapter's config does not call for"):
        reshard.export("actor", "out", adapter=True, adapter_config="other")


def test_another_kind_of_adapter_is_refused_by_name():
    (model := peft.get_peft_model(loaded(save_base("base")), peft.IA3Config())).save_pretrained("run")
    torch.save(model.state_dict(), "run.pt")
    for source, words in (("run", "type 'IA3'"), ("run.pt", "adapter of 'ia3_l'")):
        with pytest.raises(reshard.ReshardError, match=words):
            reshard.export(source, "out", base="base")


def test_a_model_without_an_adapter_has_none_to_export():
    adapted()
    with pytest.raises(reshard.ReshardError, match="holds no LoRA factors"):
        reshard.export("base", "out", adapter=True, adapter_config="settings")


def train_with_fsdp2(folder, settings):
    """Three ranks cut the factors of rank 4 into 2, 2 and 0 rows. Rank 0 saves what PEFT makes of the whole."""
    base, mesh = folder / "base", init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(1)
    model = trained(loaded(base), **settings).train()
    for layer in model.base_model.model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(parameter for parameter in model.parameters() if parameter.requires_grad)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()

    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "dcp")
    reshard.save({"model": model, "optimizer": optimizer}, folder / "zarr")
    trainable = get_model_state_dict(model, options=StateDictOptions(ignore_frozen_params=True))
    dcp.save({"model": trainable}, checkpoint_id=folder / "trainable")
    (folder / "verl").mkdir(exist_ok=True)
    torch.save(model.state_dict(), folder / f"verl/model_world_size_{mesh.size()}_rank_{dist.get_rank()}.pt")
    whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "theirs", state_dict=whole)


# On torch 2.6, FSDP2 fails in the backward pass of experts that PEFT has adapted.
SHARDED = ["dora and copies"] if torch.__version__ < "2.7" else ["dora and copies", "experts"]


def train_each_with_fsdp2(folder):
    for case in SHARDED:
        train_with_fsdp2(folder / case, CASES[case][1])


@pytest.fixture(scope="module")
def sharded_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    for case in SHARDED:
        save_base(folder / case / "base", **CASES[case][0])
    run_ranks(3, train_each_with_fsdp2, folder)
    return folder


@pytest.mark.parametrize("case", SHARDED)
def test_a_run_that_fsdp2_has_sharded(case, sharded_runs, monkeypatch):
    monkeypatch.chdir(sharded_runs / case)
    expected = with_adapter("theirs")
    for run in ("dcp", "zarr", "trainable", "verl"):
        reshard.export(run, f"{run}_merged", base="base", adapter_config="theirs")
        assert_same_logits(loaded(f"{run}_merged"), expected)
        reshard.export(run, f"{run}_adapter", adapter=True, adapter_config="theirs")
        assert_same_tensors(*(load_file(f"{each}/adapter_model.safetensors") for each in (f"{run}_adapter", "theirs")))
