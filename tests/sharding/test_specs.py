import dataclasses
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._shard import sharded_tensor, sharding_spec

from reshard import (
    ChunkShardingSpec,
    DevicePlacementSpec,
    EnumerableShardingSpec,
    Fused,
    LocalShard,
    Mesh,
    MeshShardingSpec,
    Partial,
    Replicate,
    ReshardError,
    Shard,
    ShardingPolicy,
    ShardMetadata,
    StridedShard,
)
from reshard.sharding.box import Box
from reshard.sharding.mesh_spec import spec_from_json
from reshard.sharding.placements import parse_placement
from reshard.sharding.split_factors import as_fsdp2_cuts, readings
from reshard.sharding.tiling import tile
from tests.support.corpus import CORPUS
from tests.support.sharding import local_tensor
from tests.support.tensors import part, shapes, tilings

ROWS = json.loads((CORPUS / "placements.json").read_text())["rows"]
KINDS = {"Shard": Shard, "StridedShard": StridedShard, "Replicate": Replicate, "Partial": Partial}


def listed_runs(spec, shape, at):
    runs = [[[run.start, run.stop] for run in dim] for dim in spec.runs(shape, at)]
    return runs if all(runs) else None


def test_every_row_of_the_table_from_torch():
    assert len(ROWS) == 100
    for row in ROWS:
        shape, mesh = row["shape"], Mesh({f"dim{i}": size for i, size in enumerate(row["mesh"])})
        placements = [KINDS[p["type"]](**{k: v for k, v in p.items() if k != "type"}) for p in row["placements"]]
        spec = MeshShardingSpec(mesh, placements)
        for shard in row["shards"]:
            at = shard["coord"]
            assert listed_runs(spec, shape, at) == shard["runs"], row
            assert list(spec.compute_local_shape(shape, at)) == shard["local_shape"], row
            if shard["runs"]:
                assert list(spec.compute_local_offset(shape, at)) == [dim[0][0] for dim in shard["runs"]], row
            if "fsdp2_runs" in shard:
                assert listed_runs(as_fsdp2_cuts(spec) or spec, shape, at) == shard["fsdp2_runs"], row
        if "fsdp2_runs" in row["shards"][0]:
            assert (len(readings(spec, shape)) == 2) == ("fsdp2_disagrees" in row["flags"]), row
        assert spec_from_json(json.loads(json.dumps(spec.to_json()))) == spec
        tile(tuple(shape), tuple(shard.box for shard in spec.split(shape)))


def test_offsets_add_up_and_a_rank_outside_holds_nothing():
    spec = MeshShardingSpec(Mesh({"a": 2, "b": 2}, ranks=[4, 5, 6, 7]), [Shard(0), Shard(0)])
    assert [spec.compute_local_offset([5], rank) for rank in range(4, 8)] == [(0,), (2,), (3,), (4,)]
    assert spec.compute_local_shape([5, 2], np.int64(5)) == (1, 2)
    assert (spec.compute_local_shape([5, 2], 0), spec.local_shards([5, 2], 0)) == ((0, 0), [])


def test_an_order_cuts_as_no_split_factor_can():
    spec = MeshShardingSpec(Mesh({"dp": 4, "tp": 2}), [Shard(0), Shard(0)], order=["tp", "dp"])
    rows = [local_tensor(torch.arange(9), spec, rank).tolist() for rank in range(8)]
    assert rows == [[0, 1], [5], [2, 3], [6], [4], [7], [], [8]]


def test_specs_that_cut_alike_are_equal():
    mesh = Mesh({"dp": 2, "tp": 2})
    assert len({MeshShardingSpec(mesh, [Shard(0), Shard(1)], order) for order in (None, ["tp"], ["dp", "tp"])}) == 1
    assert len({MeshShardingSpec(mesh, [Shard(1), Shard(-1)], order) for order in (None, ["tp"])}) == 2
    assert MeshShardingSpec(mesh, {"tp": Shard(0)}) == MeshShardingSpec(mesh, [Replicate(), Shard(0)])


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(1, 3), st.integers(1, 8), st.integers(1, 3))
def test_fused_sections_are_cut_apart_and_repeated_as_equal_boxes(units, unit, tp, dp):
    sizes = [count * unit for count in units]
    whole = torch.arange(sum(sizes))
    spec = MeshShardingSpec(Mesh({"dp": dp, "tp": tp}), [Shard(0), Fused(0, sizes, unit)], ["tp"])

    def share(tensor, parts, index):
        return [*tensor.chunk(parts), *[tensor[:0]] * parts][index]

    for rank in range(dp * tp):
        heads, t = [section.reshape(-1, unit) for section in whole.split(sizes)], rank % tp
        held = [share(h, tp, t) if len(h) >= tp else h[t * len(h) // tp] for h in heads]
        expected = share(torch.cat([h.flatten() for h in held]), dp, rank // tp)
        assert local_tensor(whole, spec, rank).tolist() == expected.tolist()
    tiling, _ = tile(whole.shape, tuple(shard.box for shard in spec.split(whole.shape)))
    assert sorted(tiling) == sorted(spec.tiling(whole.shape))


def test_placements_say_what_they_are():
    placements = [Shard(1), StridedShard(1, 2), Fused(1, [2, 2]), Replicate(), Partial("max")]
    assert [p.is_shard() for p in placements] == [p.is_shard(1) for p in placements] == [True] * 3 + [False] * 2
    assert not any(p.is_shard(0) or p.is_partial("sum") for p in placements)
    assert [(p.is_replicate(), p.is_partial()) for p in placements[2:]] == [(0, 0), (1, 0), (0, 1)]
    assert len({*placements, *map(parse_placement, map(repr, placements))}) == 5
    assert Shard(0) != StridedShard(0, 1) and Partial() == Partial("sum") and Fused(0, [2]) == Fused(0, (2,))


@pytest.mark.parametrize(
    ("text", "placement"),
    [
        (" shard( 0 ) ", Shard(0)),
        ("S(-1)", Shard(-1)),
        ("Shard (dim=1)", Shard(1)),
        ("_StridedShard(dim=0, sf=2)", StridedShard(0, 2)),
        ("_S(0, 2)", StridedShard(0, 2)),
        ("R", Replicate()),
        ("replicate", Replicate()),
        ("P(avg)", Partial("avg")),
        ("Fused(0, sizes=[512, 128, 128], unit=64)", Fused(0, [512, 128, 128], 64)),
    ],
)
def test_spellings(text, placement):
    assert parse_placement(text) == placement


@pytest.mark.parametrize(
    ("given", "text", "rank"),
    [
        ("rank:1/cuda:0", "rank:1/cuda:0", 1),
        ("rank:0", "rank:0/cpu", 0),
        ("cpu", "cpu", None),
        ("cuda:0", "cuda:0", None),
        ("worker/cpu", "worker/cpu", None),
        (torch.device("cuda", 3), "cuda:3", None),
        (DevicePlacementSpec("rank:2/cpu"), "rank:2/cpu", 2),
        (sharding_spec.DevicePlacementSpec("rank:2/cpu"), "rank:2/cpu", 2),
    ],
)
def test_shard_metadata_takes_every_kind_of_placement(given, text, rank):
    shard = ShardMetadata([0, 1], shard_sizes=torch.Size([2, 3]), placement=given)
    assert (shard.placement, shard.rank, shard.shard_lengths, shard.shard_sizes) == (text, rank, (2, 3), (2, 3))
    assert {shard} == {ShardMetadata((0, 1), (2, 3), text)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        shard.placement = "cpu"


@given(shapes.filter(lambda shape: shape and 0 not in shape), st.lists(st.integers(0, 2), min_size=1), st.data())
def test_chunks_match_torchs_spec(shape, ranks, data):
    dim, placements = data.draw(st.integers(-len(shape), len(shape) - 1)), [f"rank:{rank}/cpu" for rank in ranks]
    spec, properties = ChunkShardingSpec(dim, placements), sharded_tensor.TensorProperties()
    theirs = sharding_spec.ChunkShardingSpec(dim, list(placements)).build_metadata(shape, properties).shards_metadata
    for ours, shard in zip(spec.split(shape), theirs, strict=True):
        assert (list(ours.shard_lengths), ours.placement) == (shard.shard_sizes, str(shard.placement))
        assert list(ours.shard_offsets) == shard.shard_offsets or 0 in shard.shard_sizes
    assert list(spec.tiling(shape)) == [shard.box for shard in spec.split(shape) if shard.box.numel]
    assert spec_from_json(spec.to_json()) == spec


@given(shapes.filter(len), st.data())
def test_listed_shards_are_accepted_exactly_if_each_element_is_held_once(shape, data):
    boxes = [[list(offsets), list(lengths)] for offsets, lengths in data.draw(tilings(shape))]
    nudged, dim = (
        data.draw(st.sampled_from([n for box in boxes for n in box])),
        data.draw(st.integers(0, len(shape) - 1)),
    )
    nudged[dim] = max(0, nudged[dim] + data.draw(st.integers(-1, 1)))
    held = np.zeros([size + 1 for size in shape], int)
    for box in boxes:
        part(held, *box)[...] += 1
    shards = [ShardMetadata(*box, "cpu") for box in boxes]
    if held.max() > 1:
        with pytest.raises(ReshardError, match="overlap"):
            EnumerableShardingSpec(shards)
    elif held.sum() == part(held, [0] * len(shape), shape).sum() == np.prod(shape):
        assert EnumerableShardingSpec(shards).split(shape) == shards
    else:
        with pytest.raises(ReshardError, match=r"hole|outside"):
            EnumerableShardingSpec(shards).check_tensor(shape)


@pytest.mark.parametrize("columns", [1, 64])
def test_finding_overlaps_does_not_compare_all_pairs(columns, monkeypatch):
    comparisons, intersect = [], Box.intersect
    monkeypatch.setattr(Box, "intersect", lambda a, b: comparisons.append(1) or intersect(a, b))
    EnumerableShardingSpec([ShardMetadata(divmod(i, columns), (1, 1), "cpu") for i in range(4096)])
    assert len(comparisons) <= 3 * 4096 * 12


ONE_BY_TWO = MeshShardingSpec(Mesh({"tp": 2}), [Shard(1)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ShardMetadata([-1], [1], "cpu"), "negative"),
        (lambda: ShardMetadata([0], [-1], "cpu"), "negative"),
        (lambda: ShardMetadata([0], [1.5], "cpu"), "whole numbers"),
        (lambda: ShardMetadata([0, 0], [1], "cpu"), "one number for each dim"),
        (lambda: ShardMetadata([0], [1], shard_sizes=[1]), "either"),
        (lambda: ShardMetadata([0], [1], "rank:x/cpu"), "not a placement"),
        (lambda: ShardMetadata([0], [1], "rank:0/gpu"), "not a placement"),
        (lambda: ShardMetadata([0], [1], "cuda:-1"), "not a placement"),
        (lambda: ShardMetadata([0], [1], 0), "not a placement"),
        (lambda: LocalShard(torch.ones(2, 3), ShardMetadata([0, 0], [3, 2])), "must be equal"),
        (lambda: ChunkShardingSpec(0, []), "at least one"),
        (lambda: ChunkShardingSpec("N", ["cpu"]), "whole number"),
        (lambda: ChunkShardingSpec(-3, ["cpu"]).split([2, 2]), "out of range"),
        (lambda: EnumerableShardingSpec([]), "at least one"),
        (lambda: EnumerableShardingSpec([ShardMetadata([0], [1]), ShardMetadata([0, 1], [1, 1])]), "differ in rank"),
        (lambda: EnumerableShardingSpec([ShardMetadata([], [])] * 2), "overlap"),
        (lambda: EnumerableShardingSpec([ShardMetadata([0], [1])]).check_tensor([1, 1]), "have 1 dims"),
        (lambda: MeshShardingSpec(Mesh({"tp": 2}), []), "one placement for each"),
        (lambda: MeshShardingSpec(Mesh({"tp": 2}), [Shard(0)], ["tp", "tp"]), "twice"),
        (lambda: ONE_BY_TWO.split([4]), "Dim 1 is out of range"),
        (lambda: ONE_BY_TWO.compute_local_shape([4, 4], [2]), "not a coordinate"),
        (lambda: MeshShardingSpec(Mesh({"tp": 2}), [Fused(0, [2, 2])]).split([5]), "add up to 4"),
        (lambda: Fused(0, [4, 3], unit=2), "whole number of units"),
        (lambda: StridedShard(0, 0), "1 or more"),
        (lambda: Partial("mean"), "sum, avg, max, min, product"),
        (lambda: parse_placement("Shard(__import__('os'))"), "not a placement"),
        (lambda: ShardingPolicy(0), "1 or more"),
        (lambda: ShardingPolicy(3, 1).get_sharded_shape([3, 4]), "does not divide into 3"),
        (lambda: ShardingPolicy(3, 2).get_sharded_shape([3, 3]), "out of range"),
        (lambda: ShardingPolicy(3, 0).get_sharded_shape([3], shard_index=3), "no shard 3"),
        (lambda: ShardingPolicy(2, 0).get_unsharded_shape([[2, 3]]), "1 shapes were given"),
        (lambda: ShardingPolicy(2, 0).get_unsharded_shape([[2, 3], [2, 4]]), "no even split"),
        (lambda: ShardingPolicy(2, 0).get_unsharded_shape([[2, 3], [1, 3]]), "no even split"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ReshardError, match=message) as error:
        make()
    assert isinstance(error.value, ValueError)


def test_a_policy_splits_evenly_and_back():
    policy = ShardingPolicy(3, 1, number_of_partitions=2)
    assert policy.get_sharded_shape([4, 9], shard_index=2) == (4, 3)
    assert policy.get_unsharded_shape([[4, 3]] * 3) == (4, 9)
    assert policy.get_unpartitioned_shape([4, 3]) == (4, 6)
    assert ShardingPolicy().get_sharded_shape([]) == ShardingPolicy().get_unsharded_shape([[]]) == ()


def test_a_policy_merges_until_it_is_frozen():
    policy = ShardingPolicy(shard_dimension=2)
    assert policy.number_of_shards is None
    policy.merge(ShardingPolicy(4))
    policy.set_shard_dimension(1)
    policy.freeze()
    policy.merge(ShardingPolicy(shard_dimension=1))
    with pytest.raises(ReshardError, match="frozen with 4"):
        policy.merge(ShardingPolicy(5))
    with pytest.raises(ReshardError, match="frozen with 1"):
        policy.set_number_of_partitions(2)
    assert (policy.number_of_shards, policy.shard_dimension) == (4, 1)

    unset = ShardingPolicy()
    unset.freeze()
    assert (unset.number_of_shards, unset.shard_dimension, unset.number_of_partitions) == (1, 0, 1)
