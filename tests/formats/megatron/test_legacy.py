"""Legacy rank files, made here by cutting whole tensors as Megatron's layers do."""

import argparse
import itertools

import pytest
import torch

import reshard
from tests.support.tensors import assert_same_tensors, numbered

FC1, FC2 = "decoder.layers.0.mlp.linear_fc1.weight", "decoder.layers.0.mlp.linear_fc2.weight"
NORM, EMBEDDING = "decoder.final_layernorm.weight", "embedding.word_embeddings.weight"


def whole(*shape, start=0):
    return torch.from_numpy(numbered(*shape)) + start


def save_ranks(folder, model_of, *, tp=1, pp=1, ep=1, more=lambda *_: {}, **args):
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "expert_model_parallel_size": ep}
    for t, p, e in itertools.product(range(tp), range(pp), range(ep)):
        rank = folder / (f"mp_rank_{t:02d}" + f"_{p:03d}" * (pp > 1) + f"_{e:03d}" * (ep > 1))
        rank.mkdir()
        state = {"args": argparse.Namespace(**sizes | args), "iteration": 7, "model": model_of(t, p, e)}
        torch.save(state | more(t, p, e), rank / "model_optim_rng.pt")


def gated_shard(tensor, rank, ranks):
    return torch.cat([half.chunk(ranks)[rank] for half in tensor.chunk(2)])


@pytest.mark.parametrize("gated", [True, False])
def test_fc1_is_joined_by_halves_only_if_it_is_gated(gated, tmp_path):
    fc1, fc2 = whole(48 if gated else 24, 3), whole(3, 24)
    shard = gated_shard if gated else lambda tensor, rank, ranks: tensor.chunk(ranks)[rank]
    save_ranks(tmp_path, lambda t, p, e: {FC1: shard(fc1, t, 12), FC2: fc2.chunk(12, 1)[t]}, tp=12)
    assert_same_tensors(reshard.open(tmp_path), {FC1: fc1, FC2: fc2})


def test_uneven_stages_number_their_layers_on(tmp_path):
    def stage(t, p, e):
        return {f"decoder.layers.{i}.input_layernorm.weight": whole(2, start=3 * p + i) for i in range(3 - p)}

    save_ranks(tmp_path, stage, pp=2, num_layers=5)
    expected = {f"decoder.layers.{i}.input_layernorm.weight": whole(2, start=i) for i in range(5)}
    assert_same_tensors(reshard.open(tmp_path), expected)


@pytest.mark.parametrize("name", ["local_experts.{expert}.linear_fc{n}.weight", "linear_fc{n}.weight{expert}"])
def test_expert_ranks_number_their_experts_on(name, tmp_path):
    fc1, fc2 = whole(12, 8, 3), whole(12, 3, 4)

    def experts(numbers, first=0, t=0, tp=1):
        tensors = {}
        for expert in numbers:
            for n, tensor in (1, gated_shard(fc1[expert], t, tp)), (2, fc2[expert].chunk(tp, 1)[t]):
                tensors["decoder.layers.0.mlp.experts." + name.format(expert=expert - first, n=n)] = tensor
        return tensors

    source = tmp_path / "source"
    source.mkdir()
    save_ranks(source, lambda t, p, e: experts(range(6 * e, 6 * e + 6), 6 * e, t, 2), tp=2, ep=2, num_experts=12)
    assert_same_tensors(reshard.open(source), experts(range(12)))
    reshard.convert(source, tmp_path / "out", to="megatron")
    stacked = {f"decoder.layers.mlp.experts.experts.linear_fc{n}.weight": t[None] for n, t in ((1, fc1), (2, fc2))}
    assert_same_tensors(reshard.open(tmp_path / "out"), stacked)


@pytest.mark.parametrize(
    ("model_of", "options", "name"),
    [
        (lambda t, p, e: {NORM: whole(4, start=t)}, {"tp": 2}, NORM),
        (
            lambda t, p, e: {(EMBEDDING, "output_layer.weight")[p]: whole(4, start=p)},
            {"pp": 2, "untie_embeddings_and_output_weights": False},
            EMBEDDING,
        ),
    ],
    ids=["a norm", "a tied embedding"],
)
def test_copies_that_differ_are_an_explicit_choice(model_of, options, name, tmp_path):
    save_ranks(tmp_path, model_of, **options)
    with pytest.raises(reshard.ReshardError, match=r"mp_rank_00.*mp_rank_0.*--replicas first"):
        reshard.open(tmp_path)[name][...]
    assert_same_tensors(reshard.open(tmp_path, replicas="first"), {name: whole(4)})


def test_a_parameter_of_unknown_cut_is_never_guessed(cli, tmp_path):
    save_ranks(tmp_path, lambda t, p, e: {NORM: whole(4), "adapter.weight": whole(2, 2)}, tp=2)
    with pytest.raises(reshard.ReshardError, match=r"how tensor parallelism cut 'adapter\.weight'"):
        reshard.open(tmp_path)
    assert_same_tensors(reshard.open(tmp_path, exclude="adapter.*"), {NORM: whole(4)})
    assert cli("verify", tmp_path).status == 2  # it cannot be checked, but is not damaged


def norm_only(t, p, e):
    return {NORM: whole(4)}


@pytest.mark.parametrize(
    ("model_of", "options", "message"),
    [
        (lambda *_: {"language_model": {"encoder": {}}}, {}, "from before Megatron-Core"),
        (lambda *_: {"decoder.layers.0.mlp.experts.weight1": whole(4)}, {}, "legacy grouped GEMM"),
        (lambda t, p, e: {"decoder.layers.0.mlp.experts.weight1": whole(4)} if p else {}, {"pp": 2}, "grouped GEMM"),
        (lambda *_: {"encoder.layers.0.norm.weight": whole(4)}, {"pp": 2}, "other layers than decoder.layers"),
        (norm_only, {"moe_mlp_glu_interleave_size": 32}, "interleaved gate and up"),
        (norm_only, {"moe_shared_expert_glu_interleave_size": 32}, "interleaved gate and up"),
        (norm_only, {"tp": 2, "num_experts": 2, "expert_tensor_parallel_size": 1}, "expert tensor parallelism"),
        (norm_only, {"more": lambda *_: {"args": argparse.Namespace(model_parallel_size=1)}}, "no args with the"),
        (norm_only, {"tp": 2, "more": lambda t, p, e: {"iteration": t}}, "mp_rank_01.* another iteration"),
        (norm_only, {"tp": 4, "tensor_model_parallel_size": 2}, "mp_rank_02, mp_rank_03, but its args say TP 2"),
        (norm_only, {"pp": 2, "num_layers": 4}, "4 layers, but the stages hold 0"),
        (lambda t, p, e: {NORM: whole(4 + t)}, {"tp": 2}, r"int32 \[4\] in .* but int32 \[5\]"),
        (lambda t, p, e: {EMBEDDING: whole(4, 2)} if t else {}, {"tp": 2}, "not in the files of all 2"),
        (lambda *_: {"decoder.layers.0.mixer.norm.weight": whole(4)}, {"tp": 2}, "no parameter that reshard knows"),
        (lambda *_: {EMBEDDING: whole(4, 2), "output_layer.weight": whole(1, 2)}, {"tp": 2}, "cut 'output_layer"),
        (lambda *_: {FC1: whole(4, 2)}, {"tp": 2}, "no linear_fc2 that fits it"),
    ],
)
def test_refusals(model_of, options, message, tmp_path):
    save_ranks(tmp_path, model_of, **options)
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.open(tmp_path)


def test_the_optimizer_is_left_out_with_a_warning(tmp_path):
    save_ranks(tmp_path, norm_only, more=lambda *_: {"optimizer": {"optimizer": {"state": {0: {"exp_avg": whole(4)}}}}})
    with pytest.warns(reshard.ReshardWarning, match="Left out the optimizer"):
        opened = reshard.open(tmp_path)
    assert (list(opened), sorted(opened.objects)) == ([NORM], ["args", "iteration"])
