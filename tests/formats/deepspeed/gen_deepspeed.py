"""Run a small real DeepSpeed job on the CPU, to write a checkpoint with its ground truth or to resume from one.

From the repository root, in an environment that has DeepSpeed:

    python -m tests.formats.deepspeed.gen_deepspeed CASE --stage 2 --world 3 [--universal]
    python -m tests.formats.deepspeed.gen_deepspeed CASE --stage 3 --world 2 --resume DIR

The first writes CASE/checkpoint, and the job's live state as CASE/expected.safetensors. The second loads the universal
checkpoint DIR into a fresh job, writes its live state as CASE/resumed.safetensors, trains on, and writes what else it
saw as CASE/resumed.json.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from tests.formats.deepspeed.net import Net, param_groups

ENVIRONMENT = {"DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
os.environ.update(ENVIRONMENT)

import deepspeed  # noqa: E402  (it reads the environment as it is imported)
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state  # noqa: E402

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "amsgrad": lambda groups: torch.optim.AdamW(groups, amsgrad=True),
    "sgd": lambda groups: torch.optim.SGD(groups, momentum=0.9),
}


def relink(zero):
    """Correct the links from parameters to flat state that DeepSpeed's safe_get functions follow in stages 1 and 2."""
    if getattr(zero, "round_robin_gradients", False):  # they were made as if the parameters had not been reordered
        groups, zero.bit16_groups = zero.bit16_groups, zero.round_robin_bit16_groups
        zero._link_all_hp_params()
        zero.bit16_groups = groups
    if hasattr(zero, "_hp_optimizer_states_linked"):  # they were made before the second group had any state
        zero._hp_optimizer_states_linked = False
        zero._lazy_init_hp_params_optimizer_state()


def live_state(engine, optimizer):
    """Every full tensor, taken from the running job. Collective: all ranks call it."""
    relink(engine.optimizer)
    keys = sorted({key for state in optimizer.state.values() for key in state} - {"step"})
    out = {}
    for name, p in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters([p]):
            weight = p.detach().clone()
        out[f"model.{name}"] = safe_get_full_fp32_param(p) if p.requires_grad else weight
        assert torch.equal(out[f"model.{name}"].to(p.dtype), weight), f"{name} is not its master, rounded"
        for key in keys if p.requires_grad else ():
            out[f"optimizer.state.{name}.{key}"] = safe_get_full_optimizer_state(p, key)
    out["model.head.weight"] = out["model.embed.weight"]
    out.update({f"model.{name}": b for name, b in engine.module.named_buffers()})
    return {k: v.detach().clone().contiguous() for k, v in out.items()}


def start(a):
    net = Net(a.vocab, a.dim, a.ffn)
    if a.resume:  # DeepSpeed's universal loader skips frozen parameters
        [file] = a.resume.glob("*/mp_rank_00_model_states.pt")
        net.frozen.weight.data.copy_(torch.load(file)["module"]["frozen.weight"])
    optimizer = OPTIMIZERS[a.optimizer](param_groups(net))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step) if a.scheduler else None
    zero = {"stage": a.stage, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": a.dtype.startswith("bf16")},
        "fp16": {"enabled": a.dtype == "fp16", "initial_scale_power": 9 if a.resume else 4},
        "zero_optimization": zero | json.loads(a.zero),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "checkpoint": {"load_universal": bool(a.resume)},
    }
    if a.dtype == "bf16-fp32grads":  # with stage 1 this selects DeepSpeed's BF16_Optimizer
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    return engine, optimizer


def train(engine, a):
    for _ in range(a.steps):
        engine.backward(engine(torch.randint(a.vocab, (2, 9))))
        engine.step()


def save(engine, optimizer, a):
    train(engine, a)
    state = live_state(engine, optimizer)
    client_state = {"epoch": 7, "loader": {"seen": dist.get_rank(), "order": torch.arange(5)}} if a.client_state else {}
    engine.save_checkpoint(str(a.case / "checkpoint"), client_state=client_state)
    if dist.get_rank() == 0:
        save_file(state, a.case / "expected.safetensors")


def resume(engine, optimizer, a):
    _, client_state = engine.load_checkpoint(str(a.resume), load_optimizer_states=not a.weights_only)
    for moments in optimizer.state.values():  # stage 3 hands all groups one step tensor, which each would count up
        if torch.is_tensor(moments.get("step")):
            moments["step"] = moments["step"].clone()
    state = live_state(engine, optimizer)
    seen = {
        "global_steps": engine.global_steps,
        "groups": [{key: group[key] for key in ("lr", "weight_decay", "betas")} for group in optimizer.param_groups],
        "last_epoch": engine.lr_scheduler and engine.lr_scheduler.last_epoch,
        "loss_scale": getattr(engine.optimizer, "cur_scale", None),
        "epoch": client_state.get("epoch"),
    }
    train(engine, a)
    seen["steps_after_training"] = sorted({int(moments["step"]) for moments in optimizer.state.values()})
    if dist.get_rank() == 0:
        save_file(state, a.case / "resumed.safetensors")
        (a.case / "resumed.json").write_text(json.dumps(seen))


def worker(rank, a, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(a.world))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, no C++ build
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # slow on most processors, but it works
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=a.world)
    torch.manual_seed(a.seed + (1000 if a.resume else 0))
    engine, optimizer = start(a)
    torch.manual_seed(a.seed * 100 + rank)
    (resume if a.resume else save)(engine, optimizer, a)
    dist.barrier()


def make_universal(root):
    tag = (root / "latest").read_text()
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
    folders = ["--input_folder", f"./{tag}", "--output_folder", f"./{tag}_universal"]
    subprocess.run([*command, *folders, "--num_extract_workers=1", "--num_merge_workers=1"], cwd=root, check=True)
    shutil.rmtree(root / tag)
    (root / "latest").unlink()


def main():
    p = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    p.add_argument("case", type=Path)
    for name, default in {"stage": 2, "world": 2, "seed": 0, "steps": 2, "vocab": 37, "dim": 13, "ffn": 19}.items():
        p.add_argument(f"--{name}", type=int, default=default)
    p.add_argument("--dtype", choices=["bf16", "bf16-fp32grads", "fp16", "fp32"], default="bf16")
    p.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    p.add_argument("--zero", default="{}", help="JSON merged into zero_optimization")
    p.add_argument("--scheduler", action="store_true", help="halve the learning rates at each step")
    p.add_argument("--client-state", action="store_true")
    p.add_argument("--universal", action="store_true", help="keep only ds_to_universal's output")
    p.add_argument("--resume", type=Path)
    p.add_argument("--weights-only", action="store_true", help="resume without optimizer state")
    a = p.parse_args()
    a.case.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as tmp:
        torch.multiprocessing.start_processes(worker, (a, f"{tmp}/store"), a.world, start_method="fork")
    if a.universal:
        make_universal(a.case / "checkpoint")


if __name__ == "__main__":
    main()
