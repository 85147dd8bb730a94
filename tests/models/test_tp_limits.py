"""Where a block cannot be cut, it is whole on every rank, and the user is told."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import reshard
from reshard import ReshardWarning
from tests.support.families import save_tiny
from tests.support.sharding import load_ranks, save_model

pytestmark = pytest.mark.filterwarnings("error::reshard.ReshardWarning")


def cut_modules(source, mesh):
    """The modules of which the first rank has only a part."""
    reshard.convert(source, source.with_name("ranks"), to="ranks", mesh=mesh)
    whole, first = load_file(source / "model.safetensors"), load_ranks(source.with_name("ranks"))[0]
    return {name.split(".")[-2] for name, tensor in whole.items() if first[name].shape != tensor.shape}


VOCABULARY, MLP = {"embed_tokens", "lm_head"}, {"gate_proj", "up_proj", "down_proj"}
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_heads_that_do_not_divide_keep_the_attention_whole(tmp_path):
    save_tiny("llama", tmp_path / "hf")
    with pytest.warns(ReshardWarning, match="tp=3 does not divide .*heads.*replicated with their blocks: self_attn"):
        assert cut_modules(tmp_path / "hf", "tp=3") == VOCABULARY | MLP


def test_a_refusal_counts_the_heads_as_the_config_does(tmp_path):
    save_tiny("llama", tmp_path / "hf", num_attention_heads=9, num_key_value_heads=3, hidden_size=36)
    with pytest.raises(reshard.ReshardError, match=r"tp=2 does not divide heads = 9 and kv_heads = 3.*takes tp=1"):
        reshard.convert(tmp_path / "hf", tmp_path / "vllm", to="vllm", mesh="tp=2")


def test_an_unknown_tensor_keeps_its_block_whole_unless_it_has_a_rule(tmp_path):
    model = save_tiny("llama", tmp_path / "tiny", num_hidden_layers=1)
    tensors = model.state_dict() | {"model.layers.0.self_attn.head_scales": torch.ones(4)}
    source = save_model(tmp_path / "hf", tensors, model.config.to_dict())
    with pytest.warns(ReshardWarning, match="their blocks: self_attn.head_scales, self_attn.k_proj"):
        assert cut_modules(source, "tp=2") == VOCABULARY | MLP

    layout = reshard.Layout("tp=2", [{"match": "*.head_scales", "placements": {"tp": "Shard(0)"}}], defaults=True)
    specs = layout.specs({name: tensor.shape for name, tensor in tensors.items()}, model.config.to_dict())
    assert specs["model.layers.0.self_attn.q_proj.weight"].placements == (reshard.Shard(0),)


def test_half_a_pair_of_usual_names_is_not_cut(tmp_path):
    """T5's ``wo`` is a name of torchtitan's too, but its ``wi`` is not."""
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=4)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "hf")
    with pytest.warns(ReshardWarning) as caught:
        assert not cut_modules(tmp_path / "hf", "tp=2")
    assert "DenseReluDense.wi, DenseReluDense.wo" in str(caught[0].message)


def test_a_family_that_is_not_declared_is_cut_by_names_with_a_warning(tmp_path):
    model = save_tiny("llama", tmp_path / "tiny")
    source = save_model(tmp_path / "hf", model.state_dict(), model.config.to_dict() | {"model_type": "novel"})
    with pytest.warns(ReshardWarning, match="no declaration of 'novel'.*mlp.down_proj.*self_attn.q_proj"):
        assert cut_modules(source, "tp=2") == VOCABULARY | MLP | ATTENTION


def test_unknown_heads_matter_only_where_ranks_compute_with_their_shards(tmp_path):
    source = save_model(tmp_path / "bare", {"attention.wq.weight": torch.ones(8, 8)})
    reshard.convert(source, tmp_path / "stored.zarr", mesh="tp=2")
    with pytest.warns(ReshardWarning, match="may cut one in two: attention.wq"):
        reshard.convert(source, tmp_path / "ranks", to="ranks", mesh="tp=2")


@pytest.mark.parametrize(("family", "scheme"), [("llama", "nvfp4"), ("gpt_oss", "mxfp4")])
def test_each_rank_can_dequantise_its_own_part(family, scheme, tmp_path):
    save_tiny(family, tmp_path / "hf", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    reshard.convert(tmp_path / "hf", tmp_path / "small", to="hf", quantize=scheme)
    reshard.convert(tmp_path / "small", tmp_path / "codes", to="ranks", mesh="tp=2")
    reshard.convert(tmp_path / "small", tmp_path / "plain", to="ranks", mesh="tp=2", dequantize=True)
    for rank, (codes, plain) in enumerate(zip(*map(load_ranks, (tmp_path / "codes", tmp_path / "plain")), strict=True)):
        own = save_model(tmp_path / str(rank), codes)
        (own / "config.json").write_bytes((tmp_path / "small/config.json").read_bytes())
        found = reshard.open(own, dequantize=True)
        assert found.keys() == plain.keys() != codes.keys()
        assert all(torch.equal(found[name][...], tensor) for name, tensor in plain.items())
