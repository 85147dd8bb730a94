"""A small training job in float64, whose steps do not depend on how it is cut."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import reshard

VOCAB, BATCH = 13, 12
UNEVEN_OVER_TP = torch.__version__ >= "2.8"  # whether FSDP2 can cut a tensor-parallel weight unevenly
HIDDEN = 10 if UNEVEN_OVER_TP else 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, HIDDEN), nn.Linear(HIDDEN, 6)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.blocks = nn.Embedding(VOCAB, 6), nn.Sequential(Block(), Block())
        self.head = nn.Linear(6, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        self.double()

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Job:
    """``mesh`` is like ``{"dp": 2, "tp": 2}``, with ``replicate`` for HSDP; without one, the model is plain."""

    def __init__(self, mesh=None, seed=0, lr=0.05):
        self.model, self.share = Model(seed), slice(None)
        if mesh:
            devices = init_device_mesh("cpu", tuple(mesh.values()), mesh_dim_names=tuple(mesh))
            tp = mesh.get("tp", 1)
            if tp > 1:
                for block in self.model.blocks:
                    parallelize_module(block, devices["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            for module in (*self.model.blocks, self.model):
                fully_shard(module, mesh=devices[tuple(name for name in mesh if name != "tp")])
            self.share = slice(dist.get_rank() // tp, None, dist.get_world_size() // tp)
        groups = [
            {"params": [p for p in self.model.parameters() if p.ndim > 1], "weight_decay": 0.1},
            {"params": [p for p in self.model.parameters() if p.ndim == 1], "weight_decay": 0.0, "lr": lr / 2},
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=lr, foreach=False)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10)
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler, "step": 0}

    def train(self, steps):
        for _ in range(steps):
            tokens = torch.randint(VOCAB, (BATCH, 2), generator=torch.Generator().manual_seed(self.state["step"]))
            inputs, labels = tokens[self.share].T
            nn.functional.cross_entropy(self.model(inputs), labels).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.state["step"] += 1
        return self

    def tensors(self):
        """Weights and optimizer state, whole, under the names that DCP gives them."""
        found = {f"model.{name}": whole(tensor) for name, tensor in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            state = self.optimizer.state.get(parameter, {})
            found |= {f"optimizer.state.{name}.{key}": whole(value) for key, value in state.items()}
        return found


def assert_close(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name][...], tensor, rtol=0, atol=1e-9, msg=lambda text, n=name: f"{n}: {text}")


def error_of(call, *arguments, **options):
    """The message with which a call on a rank is refused. DCP wraps the errors of all ranks in one of its own."""
    with pytest.raises((reshard.ReshardError, CheckpointException)) as refusal:
        call(*arguments, **options)
    return str(refusal.value)


def own_rows(value, columns=1024):
    """This rank's 8 rows of a tensor."""
    return reshard.LocalShard(
        torch.full((8, columns), float(value)), reshard.ShardMetadata([8 * dist.get_rank(), 0], [8, columns])
    )


def all_rows(values, columns=1024):
    return torch.cat([torch.full((8, columns), float(value)) for value in values])
