"""Train with FSDP2 on 2 CPU ranks, stop, and resume on 3. Run it with ``python scripts/resume_example.py``."""

import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import reshard


def train(run: Path, last_step: int) -> None:
    """An ordinary training loop, which goes on from the run's latest checkpoint if there is one."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 31), nn.Tanh(), nn.Linear(31, 1)).double()
    if ranks > 1:
        fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}

    if latest := reshard.latest_checkpoint(run):
        reshard.load(state, latest)
        if rank == 0:
            print(f"{ranks} ranks resume from step {state['step']}")

    saved = None
    for step in range(state["step"] + 1, last_step + 1):
        batch = torch.randn(12, 8, generator=torch.Generator().manual_seed(step)).double()[rank::ranks]
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        state["step"] = step
        saved = reshard.async_save(state, run / f"step_{step}", keep_last=2)
    if saved:
        saved.result()


def on_rank(rank: int, ranks: int, run: Path, last_step: int) -> None:
    """What torchrun would set up."""
    warnings.filterwarnings("ignore", module="torch")
    dist.init_process_group("gloo", f"file://{run}-store-{ranks}", world_size=ranks, rank=rank)
    train(run, last_step)
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        resumed, uninterrupted = Path(folder, "resumed"), Path(folder, "uninterrupted")
        for ranks, last_step in ((2, 3), (3, 6)):
            torch.multiprocessing.start_processes(on_rank, (ranks, resumed, last_step), ranks, start_method="fork")
            print(f"{ranks} ranks have trained up to step {last_step}:", *sorted(p.name for p in resumed.iterdir()))
        train(uninterrupted, 6)
        a, b = reshard.open(resumed / "step_6"), reshard.open(uninterrupted / "step_6")
        error = max(float((a[name][...] - b[name][...]).abs().max()) for name in b)
        if not error < 1e-9:
            raise SystemExit(f"The weights differ from those of an uninterrupted run by {error:.1e}.")
        print(f"The weights equal those of an uninterrupted run, within {error:.1e}.")


if __name__ == "__main__":
    main()
