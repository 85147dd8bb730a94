"""Hugging Face weights straight into FSDP2 shards, and back out. transformers is the oracle."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import reshard
from tests.support.ranks import run_ranks
from tests.support.resuming import said
from tests.support.tensors import assert_same_tensors

TOKENS = torch.arange(24).reshape(2, 12) * 7 % 31


def loss_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, labels=TOKENS).loss.item()


def load_and_export(source, export):
    config = AutoConfig.from_pretrained(source)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module)
    model.to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.zero_()  # as what to_empty leaves could be right by chance
    with pytest.warns(reshard.ReshardWarning, match="non-persistent buffers model.model.rotary_emb.inv_freq"):
        report = reshard.load({"model": model}, source)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    assert said(reshard.load, {"model": model}, source)[1] == ""
    loss = loss_of(model)
    with pytest.warns(reshard.ReshardWarning, match="Left out 1 entry: step"):
        reshard.save({"model": model, "step": 1}, export, to="hf", dtype="bf16", max_shard_size="100MB")
    return loss, report


def check_round_trip(source, export):
    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for loss, report in run_ranks(2, load_and_export, source, export, timeout=600):
        assert loss == pytest.approx(loss_of(reference), abs=1e-5)
        assert (report.format, report.missing, report.unused) == ("hf", [], [])
    exported, info = AutoModelForCausalLM.from_pretrained(export, dtype="auto", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert_same_tensors(exported.state_dict(), reference.bfloat16().state_dict())
    assert "lm_head.weight" not in reshard.open(export)


@pytest.fixture
def tiny(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=31, tie_word_embeddings=True, **sizes))
    model.save_pretrained(tmp_path / "tiny")
    return model


def test_a_tied_model_goes_into_shards_and_out_again(tiny, tmp_path):
    check_round_trip(tmp_path / "tiny", tmp_path / "export")


def test_a_head_that_only_the_config_implies_is_filled(tiny, tmp_path):
    for through_dcp in (False, True):
        untied = {name: torch.zeros_like(tensor) for name, tensor in tiny.state_dict().items()}
        if through_dcp:
            reader = reshard.StorageReader(tmp_path / "tiny", rename={"*": "model.*"})
            dcp.load({"model": untied}, storage_reader=reader)
        else:
            reshard.load({"model": untied}, tmp_path / "tiny")
        assert_same_tensors(untied, tiny.state_dict())


def loss_from_shards(source):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source))
    for module in (*model.transformer.h, model):
        fully_shard(module)
    reshard.load({"model": model}, source)
    return loss_of(model)


@pytest.mark.pretrained
def test_distilgpt2_gives_the_reference_loss_from_shards():
    from huggingface_hub import snapshot_download

    source = snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    expected = loss_of(AutoModelForCausalLM.from_pretrained(source))
    assert run_ranks(2, loss_from_shards, source, timeout=600) == [pytest.approx(expected, abs=1e-5)] * 2


def test_a_folder_fills_a_model_deep_in_the_state(tmp_path):
    config = LlamaConfig(vocab_size=31, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    saved, model = (AutoModelForCausalLM.from_config(config) for _ in range(2))
    saved.save_pretrained(tmp_path)
    reshard.load({"app": {"model": model}}, tmp_path)
    assert_same_tensors(model.state_dict(), saved.state_dict())


def test_only_unsaved_buffers_that_may_be_wrong_are_pointed_out(tiny, tmp_path):
    outer = torch.nn.ModuleDict({"policy": tiny.bfloat16()})
    reshard.save(outer, tmp_path / "saved")
    random_state = torch.get_rng_state()
    report, warned = said(reshard.load, outer, tmp_path / "saved")
    assert (report.unfilled_buffers[0], warned) == ("policy.model.rotary_emb.inv_freq", "")
    assert torch.equal(torch.get_rng_state(), random_state)

    outer.register_buffer("own", torch.ones(1), persistent=False)
    tiny.model.rotary_emb.inv_freq[-1] = 0
    assert "buffers own, policy.model.rotary_emb.inv_freq. If" in said(reshard.load, outer, tmp_path / "saved")[1]
