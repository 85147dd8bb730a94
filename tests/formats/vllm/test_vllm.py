"""Sharded states, against two that vLLM saved. test_real_vllm.py has vLLM load every family."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from reshard import ReshardError, ReshardWarning
from reshard.models.frameworks.vllm import CLASSES
from tests.support.corpus import checkpoint_of, copy_of, expected_tensors
from tests.support.families import save_tiny
from tests.support.sharding import save_model
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("error::reshard.ReshardWarning", "ignore:.*--moe-backend triton")
DENSE, EXPERTS = "vllm-tied-tp4", "vllm-experts-tp2"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rank_of(folder, rank):
    return {name: t for file in folder.glob(f"model-rank-{rank}-*") for name, t in load_file(file).items()}


@pytest.fixture
def serve(tmp_path):
    """Converts the Hugging Face model behind a case, with other tensors or settings if they are given."""

    def convert(case, mesh="tp=2", tensors=None, settings=(), **options):
        config = config_of(checkpoint_of(case)) | dict(settings)
        source = save_model(tmp_path / "hf", tensors or expected_tensors(case), config)
        reshard.convert(source, tmp_path / "out", to="vllm", mesh=mesh, **options)
        return tmp_path / "out"

    return convert


def assert_as_vllm_saved(folder, case, ranks):
    assert len(list(folder.glob("*.safetensors"))) == ranks
    for rank in range(ranks):
        assert_same_tensors(rank_of(folder, rank), rank_of(checkpoint_of(case), rank))


@pytest.mark.parametrize(("case", "ranks"), [(DENSE, 4), (EXPERTS, 2)])
def test_each_rank_gets_what_vllm_saves(serve, case, ranks):
    folder = serve(case, {"tp": ranks})
    assert_as_vllm_saved(folder, case, ranks)
    assert config_of(folder) == config_of(checkpoint_of(case))


@pytest.mark.parametrize("case", [DENSE, EXPERTS])
def test_what_vllm_saved_reads_as_the_model(case):
    assert_same_tensors(reshard.open(checkpoint_of(case)), expected_tensors(case))
    assert reshard.verify(checkpoint_of(case)).ok


@pytest.mark.parametrize(("case", "ranks"), [(DENSE, 4), (EXPERTS, 2)])
def test_the_shards_are_what_each_ranks_files_hold(case, ranks):
    opened, whole = reshard.open(checkpoint_of(case)), expected_tensors(case)

    def held(rank, *names):
        shards = [(name, shard) for name in names for shard in opened[name].shards if shard.rank == rank]
        return torch.cat([whole[names[0]][:0], *(whole[name][shard.box.slices] for name, shard in shards)])

    for rank in range(ranks):
        saved, layer = rank_of(checkpoint_of(case), rank), "model.layers.1"
        for module, fused, parts in [("self_attn", "qkv", "qkv"), ("mlp", "gate_up", ("gate", "up"))]:
            names = [f"{layer}.{module}.{part}_proj.weight" for part in parts]
            assert torch.equal(held(rank, *names), saved[f"{layer}.{module}.{fused}_proj.weight"])
        rows = saved["lm_head.weight" if case == DENSE else "model.embed_tokens.weight"]  # vLLM keeps one name of a tie
        assert torch.equal(held(rank, "model.embed_tokens.weight"), rows[: max(75 - rank * len(rows), 0)])


@pytest.mark.parametrize(
    ("case", "mesh", "ranks"), [(DENSE, "tp=1", 4), (DENSE, "tp=2", 4), (EXPERTS, "tp=2,ep=2", 2), (EXPERTS, "tp=1", 2)]
)
def test_a_folder_goes_to_another_tp_and_back(case, mesh, ranks, tmp_path):
    reshard.convert(checkpoint_of(case), tmp_path / "other", to="vllm", mesh=mesh)
    reshard.convert(tmp_path / "other", tmp_path / "back", to="vllm", mesh={"tp": ranks})
    assert_as_vllm_saved(tmp_path / "back", case, ranks)


@pytest.mark.parametrize("family", CLASSES)
def test_a_trainers_state_of_each_family_comes_back_as_save_pretrained_writes_it(family, tmp_path):
    model = save_tiny(family, tmp_path / "hf", **({"head_dim": None} if family == "qwen2" else {}))
    torch.save({"model": model.state_dict()}, tmp_path / "run.pt")
    options = {"strip_prefix": "model.", "assets_from": tmp_path / "hf"}
    reshard.convert(tmp_path / "run.pt", tmp_path / "out", to="vllm", mesh="tp=2", **options)
    assert_same_tensors(reshard.open(tmp_path / "out"), load_file(tmp_path / "hf/model.safetensors"))
    assert (tmp_path / "out/generation_config.json").exists()


def test_a_sharded_source_with_a_padded_vocabulary_and_an_optimizer(tmp_path):
    tensors = expected_tensors(DENSE)
    state = {f"optimizer.state.{name}.exp_avg": tensor + 1 for name, tensor in tensors.items()}
    source = save_model(tmp_path / "hf", tensors | state, config_of(checkpoint_of(DENSE)))
    rule = {"match": "model.embed_tokens.weight", "placements": {"dp": "Shard(0)"}, "pad": 100}
    reshard.convert(source, tmp_path / "run.zarr", layout=reshard.Layout("dp=2", [rule], defaults=True))
    with pytest.warns(ReshardWarning, match="Left out") as caught:
        reshard.convert(tmp_path / "run.zarr", tmp_path / "out", to="vllm", mesh="tp=4")
    assert "no use for: optimizer.state" in str(caught[-1].message)
    assert_as_vllm_saved(tmp_path / "out", DENSE, 4)


def test_deepseeks_routing_is_spelt_out_and_its_draft_layer_left_out(tmp_path):
    save_tiny("deepseek_v3", tmp_path / "tiny")
    tensors = load_file(tmp_path / "tiny/model.safetensors") | {"model.layers.3.enorm.weight": torch.ones(40)}
    source = save_model(tmp_path / "hf", tensors, config_of(tmp_path / "tiny") | {"num_nextn_predict_layers": 1})
    with pytest.warns(ReshardWarning) as caught:
        reshard.convert(source, tmp_path / "out", to="vllm", mesh="tp=2")
    assert "1 tensor of multi-token prediction" in str(caught[0].message)
    assert config_of(tmp_path / "out").items() >= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}.items()


def test_kernels_that_hold_experts_otherwise_are_named(serve):
    with pytest.warns(ReshardWarning, match="experts are 8 wide.*--moe-backend triton"):
        ours = serve(EXPERTS)
    with pytest.warns(ReshardWarning, match="does not say which kernels") as caught:
        reshard.open(checkpoint_of(EXPERTS))
        reshard.open(ours)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("case", "mesh", "settings", "message"),
    [
        (DENSE, None, {}, "--mesh tp=N"),
        (DENSE, "dp=2,tp=2", {}, "--mesh tp=N"),
        (DENSE, "tp=2,ep=2", {}, "no experts to deal out"),
        (DENSE, "tp=3", {}, "The model takes tp=1, 2, 4\\."),
        (DENSE, "tp=8", {}, "does not divide heads = 4"),
        (EXPERTS, "tp=2,ep=4", {}, "tp=N,ep=N"),
        (DENSE, "tp=2", {"model_type": "phi3"}, "how vLLM 0.33.0 holds the model_type 'phi3'. It knows .*llama"),
        (DENSE, "tp=2", {"architectures": ["Qwen2ForSequenceClassification"]}, "and not Qwen2ForCausalLM"),
        (DENSE, "tp=2", {"head_dim": 4}, "has a head_dim of its own"),
        (EXPERTS, "tp=2", {"attention_bias": True}, "has a bias in self_attn"),
        (
            DENSE,
            "tp=2",
            {"model_type": "gemma2", "architectures": None, "tie_word_embeddings": False},
            "head of its own",
        ),
        (DENSE, "tp=2", {"tie_word_embeddings": False}, "lacks the weights for 1 tensor of vLLM's: lm_head.weight"),
        (DENSE, "tp=2", {"num_hidden_layers": 1}, "has no place for 12 tensors: model.layers.1"),
        (DENSE, "tp=2", {"vocab_size": 74}, r"embed_tokens.weight' has the shape \[75, 32\]"),
    ],
)
def test_what_vllm_would_not_run_is_refused(serve, tmp_path, case, mesh, settings, message):
    with pytest.raises(ReshardError, match=message):
        serve(case, mesh, settings=settings)
    assert not (tmp_path / "out").exists()


def test_a_layout_a_save_and_a_source_with_no_config_are_refused(tmp_path):
    source = save_model(tmp_path / "bare", expected_tensors(DENSE))
    with pytest.raises(ReshardError, match="--assets-from"):
        reshard.convert(source, tmp_path / "out", to="vllm", mesh="tp=2")
    with pytest.raises(ReshardError, match="with no --layout"):
        reshard.convert(source, tmp_path / "out", to="vllm", layout=reshard.Layout("tp=2", defaults=True))
    with pytest.raises(ReshardError, match="Use convert"):
        reshard.save(expected_tensors(DENSE), tmp_path / "out", to="vllm")


def test_a_head_that_was_trained_apart_from_its_embedding_is_not_tied(serve):
    tensors = expected_tensors(DENSE)
    with pytest.raises(ReshardError, match="lm_head"):
        serve(DENSE, tensors=tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + 1})


def test_quantised_weights_need_dequantising(tmp_path):
    source = save_model(tmp_path / "hf", expected_tensors(DENSE), config_of(checkpoint_of(DENSE)))
    reshard.convert(source, tmp_path / "fp8", to="hf", quantize="fp8-channel")
    with pytest.raises(ReshardError, match="Add --dequantize"):
        reshard.convert(tmp_path / "fp8", tmp_path / "out", to="vllm", mesh="tp=2")
    reshard.convert(tmp_path / "fp8", tmp_path / "out", to="vllm", mesh="tp=2", dequantize=True)
    assert "quantization_config" not in config_of(tmp_path / "out")
    for name, tensor in expected_tensors(DENSE).items():
        torch.testing.assert_close(reshard.open(tmp_path / "out")[name][...], tensor, rtol=0.07, atol=1e-3)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("model-rank-1-*", "model-rank-1-part-0.safetensors is missing"),
        ("model-rank-3-*", "model-rank-3-part-0.safetensors is missing: the other files are of tp=4"),
        ("model-rank-[23]-*", "model-rank-2-part-0.safetensors is missing: the other files are of tp=4"),
        ("model-rank-2-part-0*", "model-rank-2-part-0.safetensors is missing"),
        ("*-part-1*", "model-rank-0-part-1.safetensors is missing"),
        ("config.json", "no config.json to tell their cuts"),
    ],
)
def test_a_lost_file_is_named(lost, message, tmp_path):
    folder = copy_of(DENSE, tmp_path)
    for file in folder.glob(lost):
        file.unlink()
    with pytest.raises(ReshardError, match=message):
        reshard.open(folder)


def test_a_lone_file_of_an_unknown_family_opens_as_it_is(serve):
    folder = serve(DENSE, "tp=1")
    (folder / "config.json").write_text('{"model_type": "other"}')
    with pytest.warns(ReshardWarning, match="as it is, with vLLM's names"):
        assert_same_tensors(reshard.open(folder), rank_of(folder, 0))


def test_files_of_another_save_or_version_are_refused(serve, tmp_path):
    folder, first = serve(DENSE), "model-rank-0-part-0.safetensors"
    tensors = {name: tensor.clone() for name, tensor in rank_of(folder, 0).items()}
    for changes, message in [
        (
            {"model.norm.weight": tensors["model.norm.weight"] + 1},
            "model.norm.weight.*differ|differ.*model.norm.weight",
        ),
        ({"model.norm.scale": torch.ones(1)}, "does not load into this model: model.norm.scale"),
    ]:
        save_file(tensors | changes, folder / first)
        with pytest.raises(ReshardError, match=message):
            reshard.convert(folder, tmp_path / "back", to="hf")
    mixed = copy_of(DENSE, tmp_path)
    shutil.copy(folder / "model-rank-1-part-0.safetensors", mixed)
    with pytest.raises(ReshardError, match="both hold"):
        reshard.open(mixed)


def test_a_tensor_of_an_unknown_dtype_is_not_dropped(tmp_path):
    file = (folder := copy_of(DENSE, tmp_path)) / "model-rank-1-part-0.safetensors"
    save_file(load_file(file) | {"scale": torch.ones(2, dtype=torch.int16)}, tmp_path / "more")
    file.write_bytes((tmp_path / "more").read_bytes().replace(b'"I16"', b'"X16"', 1))
    with pytest.raises(ReshardError, match="has scale in an unknown dtype"):
        reshard.open(folder)


def test_overwriting_leaves_no_file_of_the_larger_tp(cli, tmp_path):
    folder = copy_of(DENSE, tmp_path)
    assert cli("convert", checkpoint_of(DENSE), folder, "--to", "vllm", "--mesh", "tp=2", "--overwrite").status == 0
    assert sorted(file.name for file in folder.iterdir()) == [
        "config.json",
        *(f"model-rank-{rank}-part-0.safetensors" for rank in range(2)),
    ]
