"""Planning for more ranks than a test can start."""

import pickle
from functools import reduce

import torch

from reshard import Mesh, MeshShardingSpec, Shard
from reshard.checkpoint.dtypes import DTYPES
from reshard.training.live.tensors import Claim, Holding, LiveTensor
from reshard.training.ranks.distribution import distribution_of, merge_rosters, roster_of


def roster(ranks, tensors):
    """Tensors on the tp sub-meshes of a dp x tp mesh, so that the ranks' claims differ."""
    mesh, memory = Mesh({"dp": ranks // 4, "tp": 4}), torch.zeros(tensors)

    def of_rank(rank):
        holding = Holding(Claim((8, 2), MeshShardingSpec(mesh.submesh("tp", rank=rank), [Shard(0)])), rank)
        live = {f"w{i}": LiveTensor(holding, DTYPES["float32"], [part], None) for i, part in enumerate(memory)}
        return roster_of(rank, live, {})

    return reduce(merge_rosters, map(of_rank, range(ranks)))


def test_what_ranks_exchange_grows_with_ranks_plus_tensors():
    size = {(r, t): len(pickle.dumps(roster(r, t))) for r in (4, 256) for t in (1, 128)}
    assert size[256, 128] < 2 * (size[256, 1] + size[4, 128])  # the product would be 20 times that sum


def test_copies_on_sub_meshes_are_compared_and_their_writing_is_spread():
    plan = distribution_of(roster(256, 128), rank=5)
    writers = [rank for planned in plan.tensors for rank in planned.spread.movers(planned.turn)]
    assert sorted(writers) == sorted([*range(256)] * 2)
    assert all(planned.compared for planned in plan.tensors)
