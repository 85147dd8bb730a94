"""What each rank runs. It lies apart from its test, so that the ranks need not import the quantisers' libraries."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import reshard


def save_and_load_cut_through_blocks(folder, plain, targets):
    mesh = init_device_mesh("cpu", (3,))

    def cut(tensors):
        return {name: distribute_tensor(t, mesh, [Shard(n % 2)]) for n, (name, t) in enumerate(tensors.items())}

    found = {}
    for scheme, to in targets.items():
        reshard.save(cut(plain), folder / scheme, to=to, quantize=scheme)
        state = cut({name: torch.zeros_like(tensor) for name, tensor in plain.items()})
        reshard.load(state, folder / scheme, dequantize=True)
        found[scheme] = {name: tensor.full_tensor() for name, tensor in state.items()}
    return found
