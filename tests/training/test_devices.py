"""A new thread starts on GPU 0, and must not make a context there for a rank that works on another."""

import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch

from reshard.training.live import memory


def test_pinned_memory_and_streams_are_made_on_the_tensors_gpu(monkeypatch):
    """Against a mock of ``torch.cuda``, which notes the current device wherever torch would use it."""
    current, used, empty = [0], [], torch.empty

    @contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    @contextmanager
    def stream(_):
        used.append(("enter a stream", current[-1]))
        yield
        used.append(("leave a stream", current[-1]))

    def allocate(*arguments, pin_memory, **options):
        used.append(("pin" if pin_memory else "allocate", current[-1]))
        return empty(*arguments, **options)

    for name, mock in {"device": device, "stream": stream, "Stream": Mock()}.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(memory, "_side_streams", {})
    memory._allocate((4,), torch.uint8, torch.device("cuda:3"))
    with memory._copying(torch.device("cuda:3")):
        pass
    assert used == [("pin", 3), ("enter a stream", 3), ("leave a stream", 3)]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_rank_on_another_gpu_gets_no_context_on_the_first(tmp_path):
    script = """if True:
        import sys, reshard, torch
        torch.cuda.set_device(1)
        state = {f"w{i}": torch.ones(1 << 22, device="cuda") for i in range(8)}
        reshard.save(state, sys.argv[1] + "/a")
        reshard.async_save(state, sys.argv[1] + "/b").result()
        reshard.load(state, sys.argv[1] + "/b")
        assert not torch._C._cuda_hasPrimaryContext(0)
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=240)
