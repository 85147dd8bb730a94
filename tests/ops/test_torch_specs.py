import inspect
import itertools
import random

import pytest
import torch
from torch.distributed import device_mesh
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor, placement_types
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import reshard
from reshard import Fused, Mesh, MeshShardingSpec, Partial, Replicate, ReshardError, Shard, ShardMetadata, StridedShard
from reshard.interop.torch_specs import dtensor_specs, from_torch, to_torch
from tests.support.ranks import run_ranks
from tests.support.sharding import as_rank, local_tensor, numbers
from tests.support.training import UNEVEN_OVER_TP

cuts_alone = pytest.mark.skipif(
    "src_data_rank" not in inspect.signature(distribute_tensor).parameters,
    reason="this torch's distribute_tensor cannot cut a tensor without the other ranks",
)
SHARDS = [([0, 0], [3, 8], "rank:0/cpu"), ([3, 0], [5, 8], "rank:1/cuda:1")]
PAIRS = [
    (placement_types.Shard(1), Shard(1)),
    (placement_types._StridedShard(0, split_factor=3), StridedShard(0, 3)),
    (placement_types.Replicate(), Replicate()),
    (placement_types.Partial("max"), Partial("max")),
    (sharding_spec.ShardMetadata([1], [2], "worker/cpu"), ShardMetadata([1], [2], "worker/cpu")),
    (sharding_spec.ShardMetadata([1], [2]), ShardMetadata([1], [2])),
    (sharding_spec.DevicePlacementSpec("rank:2/cuda:0"), reshard.DevicePlacementSpec("rank:2/cuda:0")),
    (sharding_spec.ChunkShardingSpec(-1, ["rank:1/cpu", "cpu"]), reshard.ChunkShardingSpec(-1, ["rank:1/cpu", "cpu"])),
    (
        sharding_spec.EnumerableShardingSpec([sharding_spec.ShardMetadata(*shard) for shard in SHARDS]),
        reshard.EnumerableShardingSpec([ShardMetadata(*shard) for shard in SHARDS]),
    ),
]


@pytest.mark.parametrize(("theirs", "ours"), PAIRS, ids=lambda value: type(value).__name__)
def test_values_convert_both_ways(theirs, ours):
    assert from_torch(theirs) == ours
    assert to_torch(ours) == theirs


def test_a_local_shard_keeps_its_tensor():
    theirs = sharded_tensor.Shard(torch.ones(3, 8), sharding_spec.ShardMetadata(*SHARDS[0]))
    ours = from_torch(theirs)
    assert (ours.tensor is theirs.tensor, ours.metadata) == (True, ShardMetadata(*SHARDS[0]))
    assert to_torch(ours).metadata == theirs.metadata


@pytest.mark.filterwarnings("ignore:Please use DTensor")
def test_a_sharded_tensor_gives_its_boxes():
    with as_rank(0, 2):
        tensor = sharded_tensor.zeros(sharding_spec.ChunkShardingSpec(1, ["rank:1/cpu", "rank:0/cpu"]), 2, 5)
        shards = from_torch(tensor).split(tensor.shape)
    assert shards == [ShardMetadata([0, 0], [2, 3], "rank:1/cpu"), ShardMetadata([0, 3], [2, 2], "rank:0/cpu")]


def test_what_has_no_counterpart_is_refused():
    with pytest.raises(ReshardError, match="no counterpart of Fused"):
        to_torch(Fused(0, [2, 2]))
    with pytest.raises(ReshardError, match="none of torch's"):
        from_torch(torch.ones(1))
    with pytest.raises(ReshardError, match="not supported"):
        from_torch(getattr(placement_types, "_MaskPartial", type("Masked", (placement_types.Partial,), {}))())
    with pytest.raises(ReshardError, match="init_process_group"):
        to_torch(Mesh({"dp": 2}))


def test_sub_meshes_and_flattened_meshes_match_torch():
    ours = Mesh({"pp": 2, "dp": 3, "cp": 2, "tp": 2})
    for rank in (0, 7, 23):
        getattr(device_mesh._mesh_resources, "root_to_flatten_mapping", {}).clear()  # torch 2.6 keeps the last rank's
        with as_rank(rank, 24):
            theirs = init_device_mesh("cpu", (2, 3, 2, 2), mesh_dim_names=ours.names)
            assert from_torch(theirs) == ours
            for names in [("tp",), ("pp", "cp"), ("dp", "cp", "tp")]:
                assert to_torch(ours.submesh(*names, rank=rank)).mesh.tolist() == theirs[names].mesh.tolist()
            for names in [("dp", "cp"), ("pp", "tp")]:
                flat = ours.flatten(names, "flat").submesh("flat", rank=rank)
                assert to_torch(flat).mesh.tolist() == theirs[names]._flatten().mesh.tolist()


@cuts_alone
def test_random_meshes_and_placements_match_distribute_tensor():
    chance = random.Random(0)
    for _ in range(25):
        sizes = [chance.randint(1, 3) for _ in range(chance.randint(1, 3))]
        world_size = torch.Size(sizes).numel() + 1
        ranks = torch.tensor(chance.sample(range(world_size), world_size - 1)).reshape(sizes)
        cases = []
        for _ in range(12):
            whole = numbers(*(chance.randint(0, 13) for _ in range(chance.randint(1, 3))))
            choices = [placement_types.Replicate()]
            for dim in range(whole.ndim):
                strided = placement_types._StridedShard(dim, split_factor=chance.randint(2, 3))
                choices += [placement_types.Shard(dim), placement_types.Shard(dim), strided]
            cases.append((whole, [chance.choice(choices) for _ in sizes]))
        for rank in chance.sample(range(world_size), min(world_size, 4)):
            with as_rank(rank, world_size):
                mesh = DeviceMesh("cpu", ranks)
                for whole, placements in cases:
                    theirs = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                    spec = MeshShardingSpec(from_torch(mesh), map(from_torch, placements))
                    assert spec in dtensor_specs(theirs)
                    found = local_tensor(whole, spec, rank)
                    assert found.flatten().tolist() == theirs.to_local().flatten().tolist()
                    assert found.shape == theirs.to_local().shape or not found.numel()


@cuts_alone
def test_an_order_becomes_split_factors():
    mesh, whole = Mesh({"a": 2, "b": 3, "c": 2}, rank_order=["c", "a", "b"]), numbers(24, 2)
    for rank in (1, 6, 10):
        with as_rank(rank, 12):
            at = dict(zip(mesh.names, to_torch(mesh).get_coordinate(), strict=True))
            for order in itertools.permutations(mesh.names):
                expected = whole
                for name in order:
                    expected = expected.chunk(mesh.sizes[name])[at[name]]
                spec = MeshShardingSpec(mesh, [Shard(0), Shard(-2), Shard(0)], order)
                theirs = distribute_tensor(whole, *to_torch(spec, whole.shape), src_data_rank=None)
                assert torch.equal(theirs.to_local(), expected)
                assert from_torch(theirs).split(whole.shape) == spec.split(whole.shape)


def test_an_order_that_no_split_factor_expresses_is_refused():
    spec = MeshShardingSpec(Mesh({"dp": 4, "tp": 2}), [Shard(0), Shard(0)], order=["tp", "dp"])
    with pytest.raises(ReshardError, match="No torch placements cut the shape"):
        to_torch(spec, (9, 2))
    with pytest.raises(ReshardError, match="Pass shape="):
        to_torch(spec)


def test_a_local_tensor_that_contradicts_its_placements_is_refused():
    with as_rank(1, 2):
        mesh, placements = init_device_mesh("cpu", (2,)), [placement_types.Shard(0)]
        tensor = DTensor.from_local(torch.ones(3), mesh, placements, shape=torch.Size([5]), stride=(1,))
        with pytest.raises(ReshardError, match=r"local tensor of shape \[3\].*placements give \[2\]"):
            from_torch(tensor)


def run_fsdp2_over_uneven_tp():
    mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
    layer = torch.nn.Linear(2, 7, bias=False)
    layer.weight.data = numbers(7, 2)
    fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    local_shapes = [None] * 6
    torch.distributed.all_gather_object(local_shapes, layer.weight.to_local().shape)
    (spec,) = dtensor_specs(layer.weight, dict(enumerate(local_shapes)))
    assert torch.equal(local_tensor(numbers(7, 2), spec, mesh.get_rank()), layer.weight.to_local())
    try:
        return from_torch(layer.weight) == spec
    except ReshardError as error:
        return str(error)


@pytest.mark.skipif(not UNEVEN_OVER_TP, reason="this torch's FSDP2 cuts tensor-parallel weights only evenly")
def test_fsdp2_over_uneven_tp_is_read_as_it_really_cuts():
    outcomes = run_ranks(6, run_fsdp2_over_uneven_tp)
    assert True in outcomes
    assert all(outcome is True or "order=['tp', 'dp']" in outcome for outcome in outcomes)
