"""Models of transformers, whose names on disk and in memory differ, and the guide's examples."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import reshard
from tests.support.jobs import in_threads, loopback_store
from tests.support.manual import blocks
from tests.support.tensors import assert_same_tensors
from tests.support.tiny import tiny


@pytest.mark.parametrize("architecture", ["MixtralForCausalLM", "Qwen3VLMoeForConditionalGeneration"])
def test_a_model_under_either_of_its_namings(architecture, tmp_path):
    model = tiny(architecture, tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert_same_tensors(dict(reshard.stream(model)), model.state_dict())
    assert_same_tensors(dict(reshard.stream(model, to="hf")), saved)

    def arrives(state, **options):
        other = tiny(architecture, seed=1, tie_word_embeddings=True)
        in_threads(
            lambda store: reshard.Sender(state, store, timeout=120, **options).send(),
            lambda store: reshard.Receiver(other, store, timeout=120).receive(),
        )
        assert_same_tensors(other.state_dict(), model.state_dict())

    arrives(model)
    arrives({"policy": model}, to="hf")
    arrives(saved)


def test_the_guide(tmp_path, monkeypatch):
    trainer, generator, streaming = (text for _, text in blocks("docs/guides/transfers.md", "python"))
    server, trained, seen = loopback_store(), [], []

    def store_on_loopback(host, port, is_master=False):
        return server if is_master else dist.TCPStore(host, port)

    def train(model):
        trained.append(nn.init.normal_(model.weight).detach().bfloat16())

    names = {"reshard": reshard, "dist": SimpleNamespace(TCPStore=store_on_loopback), "rank": 0, "steps": 3}
    names |= {"host": "127.0.0.1", "port": server.port, "train": train}
    names |= {"generate": lambda model: seen.append(model.weight.detach().clone())}
    sending, receiving = (names | {"model": nn.Linear(4, 3, dtype=dtype)} for dtype in (torch.float32, torch.bfloat16))
    in_threads(lambda _: exec(trainer, sending), lambda _: exec(generator, receiving))
    torch.testing.assert_close(seen, trained, rtol=0, atol=0)

    monkeypatch.chdir(tmp_path)
    model, loaded = receiving["model"], []
    reshard.save({"model": model, "step": 20}, "step_20")
    exec(streaming, receiving | {"server": SimpleNamespace(load_weights=lambda named: loaded.append(dict(named)))})
    torch.testing.assert_close(loaded, [model.state_dict()] * 2, rtol=0, atol=0)
