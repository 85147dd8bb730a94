"""The two ends of scripts/demo, neither of which uses reshard: a training job, and a check of the export."""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

RANKS, STEPS, VOCABULARY = 4, 20, 101
PROMPT = torch.arange(10, 26).unsqueeze(0)
LOGITS = "logits.pt"


def train(rank: int, rendezvous: str, checkpoint: Path, base_model: Path) -> None:
    """Teach a model to count."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}/store", world_size=RANKS, rank=rank)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        architectures=["LlamaForCausalLM"],
    )
    model, mesh = LlamaForCausalLM(config), init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    torch.manual_seed(rank)
    for step in range(1, STEPS + 1):
        tokens = (torch.randint(VOCABULARY, (8, 1)) + torch.arange(16)) % VOCABULARY
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step in (1, STEPS):
            print(f"step {step:2}: loss {loss.item():.3f}")

    model_state, optimizer_state = get_state_dict(model, optimizer)
    dcp.save({"model": model_state, "optimizer": optimizer_state, "step": STEPS}, checkpoint_id=checkpoint)
    with torch.no_grad():
        logits = model(PROMPT).logits
    if rank == 0:
        config.save_pretrained(base_model)
        torch.save(logits, base_model / LOGITS)
    dist.barrier()
    dist.destroy_process_group()


def check(export: Path, base_model: Path) -> None:
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(export)(PROMPT).logits
    torch.testing.assert_close(logits, torch.load(base_model / LOGITS))
    print(f"transformers loads {export}, and gives the logits of the live training job.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["train", "check"])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("base_model", type=Path)
    arguments = parser.parse_args()
    if arguments.action == "check":
        check(arguments.checkpoint, arguments.base_model)
    else:
        with tempfile.TemporaryDirectory() as folder:
            paths = folder, arguments.checkpoint, arguments.base_model
            # Spawned ranks would each import torch and transformers again, which takes longer than the training.
            torch.multiprocessing.start_processes(train, paths, RANKS, start_method="fork")
