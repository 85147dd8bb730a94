import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reshard
from reshard import ChunkShardingSpec, EnumerableShardingSpec, LocalShard, Mesh, MeshShardingSpec, ShardMetadata
from tests.support.sharding import numbers
from tests.support.tensors import part, raw, shapes, tilings

HALVES = ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])


def shards_of(whole, boxes):
    return [LocalShard(part(whole, *box), ShardMetadata(*box, "cpu")) for box in boxes]


@settings(max_examples=50)
@given(shapes, st.sampled_from([torch.bfloat16, torch.float64, torch.bool, torch.float8_e4m3fn]), st.data())
def test_any_tiling_to_any_other(shape, dtype, data):
    whole = numbers(*shape).to(dtype)
    target = [ShardMetadata(*box, f"rank:{i}/cpu") for i, box in enumerate(data.draw(tilings(shape)))]
    source = shards_of(whole, data.draw(tilings(shape)))
    found = reshard.redistribute(source, EnumerableShardingSpec(target), shape=shape)
    assert [shard.metadata for shard in found] == target
    assert [raw(shard.tensor) for shard in found] == [raw(part(whole, *shard.box)) for shard in target]


def test_a_ranks_runs_are_joined():
    whole = numbers(2, 8)
    source = shards_of(whole, [((0, 0), (1, 8)), ((1, 0), (1, 8))])
    fused = MeshShardingSpec(Mesh({"tp": 2}), [reshard.Fused(1, [4, 4])])
    twice = ChunkShardingSpec(-1, ["rank:0/cpu", "rank:1/cpu"] * 2)
    for spec in (fused, twice):
        assert torch.equal(reshard.redistribute(source, spec, rank=1), whole[:, [2, 3, 6, 7]])
        assert reshard.redistribute(source, spec, rank=2).shape == (0, 0)


def test_results_are_values_of_their_own():
    whole = torch.complex(numbers(4), numbers(4)).requires_grad_()
    first, _ = reshard.redistribute(shards_of(whole.conj(), [((0,), (4,))]), HALVES)
    assert first.tensor.tolist() == [1 - 1j, 2 - 2j]
    plain = numbers(4)
    reshard.redistribute(shards_of(plain, [((0,), (4,))]), HALVES, rank=0).zero_()
    assert plain.tolist() == [1, 2, 3, 4]


def row(offset, length, value=0.0):
    return LocalShard(torch.full((length,), value), ShardMetadata([offset], [length], f"rank:{int(value)}/cpu"))


@pytest.mark.parametrize(
    ("shards", "spec", "options", "message"),
    [
        ([], HALVES, {}, "one or more"),
        ([row(0, 2), row(3, 2)], HALVES, {}, r"no shard holds \[2:3\]"),
        ([row(0, 2)], HALVES, {"shape": [4]}, r"no shard holds \[2:4\]"),
        ([row(0, 3), row(2, 2)], HALVES, {}, "overlap"),
        ([row(0, 2), row(0, 2, 1.0)], HALVES, {}, "between rank:0/cpu and rank:1/cpu.*only the one"),
        ([row(0, 2), row(2, 2, 1)], HALVES, {}, "not of one tensor"),
        ([row(0, 2)], MeshShardingSpec(Mesh({"dp": 2}), [reshard.Partial()]), {}, "Partial describes a source"),
        ([row(0, 2)], "dp=2", {}, "not one of reshard's specs"),
        ([row(0, 2)], EnumerableShardingSpec([row(0, 1).metadata, row(1, 1).metadata]), {"rank": 0}, "no one tensor"),
    ],
)
def test_refusals(shards, spec, options, message):
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.redistribute(shards, spec, **options)
