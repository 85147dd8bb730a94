"""Looking at one rank of a mesh without starting the others."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.tensors import part


@contextmanager
def as_rank(rank, world_size):
    """A process group that sends nothing: enough for meshes, and for distribute_tensor(src_data_rank=None)."""
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def local_tensor(whole, spec, rank):
    """What a mesh spec says that a rank holds."""
    local = torch.full(spec.compute_local_shape(whole.shape, rank), -1, dtype=whole.dtype)
    for shard in spec.local_shards(whole.shape, rank):
        part(local, shard.local_offsets, shard.shard_lengths).copy_(part(whole, *shard.box))
    return local
