"""The main job, on a real model: train a step under FSDP2, export by one command, and compare the logits."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.ranks import run_ranks

TEXT = "A checkpoint is worth weeks of cluster time."


def logits_of(model, folder):
    with torch.no_grad():
        return model.eval()(**AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")).logits


def train_a_step(base, step):
    model = AutoModelForCausalLM.from_pretrained(base)
    before = logits_of(model, base)
    for module in (*model.transformer.h, model):
        fully_shard(module)
    *others, last = model.parameters()  # momentum for all would double the checkpoint, and an export leaves it out
    optimizer = torch.optim.SGD([{"params": others}, {"params": [last], "momentum": 0.9}], lr=1e-3)
    tokens = AutoTokenizer.from_pretrained(base)(TEXT, return_tensors="pt").input_ids
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=step)
    return before, logits_of(model, base)


@pytest.mark.pretrained
def test_distilgpt2_after_a_step(tmp_path, cli):
    base = snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    step, out = tmp_path / "step", tmp_path / "out"
    (before, after), _ = run_ranks(2, train_a_step, base, step, timeout=600)
    outcome = cli("export", step, out, "--base", base)
    assert outcome.status == 0, outcome.err

    exported, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    assert not torch.allclose(after, before, atol=1e-2)
    torch.testing.assert_close(logits_of(exported, out), after)
    assert "lm_head.weight" not in safe_open(out / "model.safetensors", "pt").keys()  # noqa: SIM118
