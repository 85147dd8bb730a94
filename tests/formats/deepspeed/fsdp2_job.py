"""An FSDP2 job that trains ``Net`` with AdamW."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.formats.deepspeed.net import Net, param_groups


def start():
    torch.manual_seed(5)
    net = Net()
    for block in net.blocks:
        fully_shard(block)
    fully_shard(net)
    torch.manual_seed(dist.get_rank())
    return net, torch.optim.AdamW(param_groups(net))


def train(net, optimizer, steps):
    for _ in range(steps):
        net(torch.randint(37, (2, 9))).backward()
        optimizer.step()
        optimizer.zero_grad()


def whole_state(net, optimizer):
    """Every full tensor, taken from the running job. Collective: all ranks call it."""
    state = {f"model.{name}": tensor for name, tensor in net.state_dict().items()}
    for name, parameter in net.named_parameters():
        state |= {f"optimizer.state.{name}.{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    return {name: (t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for name, t in state.items()}
