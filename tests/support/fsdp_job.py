"""A small training job that saves and resumes with torch's own calls only. Run its functions through ``run_ranks``."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.up_proj = nn.Linear(6, 6, bias=False)
        self.down_proj = nn.Linear(6, 6, bias=False)
        self.score = nn.Linear(6, 1)
        self.register_buffer("scale", torch.rand(6))

    def forward(self, tokens):
        return self.score(self.down_proj(self.up_proj(self.embed(tokens) * self.scale).tanh()))


class Job:
    def __init__(self, mesh, seed):
        """``mesh`` gives the sizes by name, or is None for a job of one process."""
        torch.manual_seed(seed)
        self.model = Model()
        if mesh:
            world = init_device_mesh("cpu", tuple(mesh.values()), mesh_dim_names=tuple(mesh))
            if "tp" in mesh:
                plan = {"up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
                parallelize_module(self.model, world["tp"], plan)
            fully_shard(self.model, mesh=world["dp"] if "tp" in mesh else world)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05, foreach=False)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)

    def step(self):
        """Every rank takes the same batch, so that the result does not depend on their number."""
        self.optimizer.zero_grad()
        (self.model(torch.arange(11)) - 1).square().mean().backward()
        self.optimizer.step()
        self.scheduler.step()

    def snapshot(self):
        tensors = dict(self.model.state_dict())
        for name, parameter in self.model.named_parameters():
            tensors |= {f"{name}.{key}": value for key, value in self.optimizer.state[parameter].items()}
        whole = {name: t.full_tensor() if isinstance(t, DTensor) else t.clone() for name, t in tensors.items()}
        return whole | {"lr": torch.tensor(self.scheduler.get_last_lr())}

    def now_and_after_a_step(self):
        now = self.snapshot()
        self.step()
        return now, self.snapshot()

    def named_state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}

    def take_named_state(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])


def _rank_file(folder, kind):
    return folder / f"{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"


def train_and_save(mesh, folder):
    """Saves ``dcp`` and ``verl``. Returns the state that was saved, and the state one step later."""
    job = Job(mesh, seed=0)
    job.step()
    job.step()
    dcp.save(job.named_state(), checkpoint_id=folder / "dcp")
    (folder / "verl").mkdir(exist_ok=True)
    torch.manual_seed(100 + dist.get_rank())
    extra = {"lr_scheduler": job.scheduler.state_dict(), "rng": {"cpu": torch.get_rng_state()}}
    for kind, state in (
        ("model", job.model.state_dict()),
        ("optim", job.optimizer.state_dict()),
        ("extra_state", extra),
    ):
        torch.save(state, _rank_file(folder / "verl", kind))
    return job.now_and_after_a_step()


def resume_from_dcp(mesh, folder):
    job = Job(mesh, seed=1)
    state = job.named_state()
    dcp.load(state, checkpoint_id=folder)
    job.take_named_state(state)
    return job.now_and_after_a_step()


def resume_from_rank_files(mesh, folder):
    """As verl's checkpoint manager does. Also returns the seed of the RNG state that the rank was given."""
    job = Job(mesh, seed=1)
    model, optimizer, extra = (
        torch.load(_rank_file(folder, kind), weights_only=False) for kind in ("model", "optim", "extra_state")
    )
    job.model.load_state_dict(model)
    job.optimizer.load_state_dict(optimizer)
    job.scheduler.load_state_dict(extra["lr_scheduler"])
    if "rng" in extra:
        torch.set_rng_state(extra["rng"]["cpu"])
    return job.now_and_after_a_step(), torch.initial_seed()
