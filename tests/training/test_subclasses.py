"""Tensor subclasses of several parts, in one process."""

import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import reshard
from reshard import ReshardError
from tests.support.resuming import assert_resumes_as_by_torch, exactly, step

low_bit = pytest.importorskip("torchao.optim", reason="torchao needs a newer torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def job(kind=low_bit.AdamW8bit, steps=0):
    model = nn.Linear(64, 64)
    state = {"model": model, "optimizer": kind(model.parameters())}
    for _ in range(steps):
        step(state)
    return state


@pytest.mark.parametrize("kind", [low_bit.AdamW8bit, low_bit.AdamW4bit, low_bit.AdamWFp8])
def test_low_bit_moments_resume_as_by_torch(kind, tmp_path):
    assert_resumes_as_by_torch(tmp_path, lambda: job(kind), allow_pickle=True)


def test_they_need_no_pickle_and_load_into_a_trained_optimizer(tmp_path):
    reshard.save(first := job(steps=2), tmp_path / "saved")
    reshard.load(resumed := job(steps=1), tmp_path / "saved")
    assert exactly(resumed) == exactly(first)


def test_quantized_weights_resume_as_by_torch(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def build():
        quantize_(model := nn.Sequential(nn.Linear(32, 8)), Int8WeightOnlyConfig())
        return {"model": model}

    def run(state):
        state["model"](torch.ones(1, 32))

    assert_resumes_as_by_torch(tmp_path, build, run, allow_pickle=True)


def test_what_dcp_saved_of_them_verifies_without_their_code(tmp_path, monkeypatch):
    dcp.save(first := job(steps=2), checkpoint_id=tmp_path / "dcp")
    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith("torchao")]:
            patch.setitem(sys.modules, name, None)
        assert reshard.verify(tmp_path / "dcp").ok
        reshard.convert(tmp_path / "dcp", tmp_path / "copy.zarr")
    with pytest.raises(ReshardError, match=r"exp_avg' is a pickle .*allow_pickle=True"):
        reshard.load(job(), tmp_path / "copy.zarr")
    reshard.load(resumed := job(), tmp_path / "copy.zarr", allow_pickle=True)
    assert exactly(resumed) == exactly(first)


def test_a_class_that_the_job_has_not_imported_is_not_imported_for_it(tmp_path, monkeypatch):
    reshard.save(job(steps=1), tmp_path / "saved")
    state = job()
    monkeypatch.delitem(sys.modules, "torchao.optim.subclass_8bit")
    with pytest.raises(ReshardError, match=r"Import torchao\.optim\.subclass_8bit before loading"):
        reshard.load(state, tmp_path / "saved")


def test_a_format_without_notes_refuses_them(tmp_path):
    with pytest.raises(ReshardError, match=r"cannot hold the tensor subclasses optimizer\.state\.weight\.exp_avg"):
        reshard.save(job(steps=1), tmp_path / "saved.safetensors")
