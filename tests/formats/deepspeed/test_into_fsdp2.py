"""An FSDP2 job carries on from a ZeRO checkpoint."""

import pytest
import torch

import reshard
from tests.formats.deepspeed import fsdp2_job
from tests.formats.deepspeed.expected import TRAINED, with_steps
from tests.support.corpus import checkpoint_of, expected_tensors
from tests.support.ranks import needs_fsdp2_on_the_cpu, run_ranks
from tests.support.tensors import assert_same_tensors


def load_and_train(path):
    net, optimizer = fsdp2_job.start()
    for group in optimizer.param_groups:
        group.update(lr=1.0, weight_decay=0.5)
    reshard.load({"model": net, "optimizer": optimizer}, path)
    loaded = fsdp2_job.whole_state(net, optimizer)
    settings = [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
    fsdp2_job.train(net, optimizer, 1)
    return loaded, settings, fsdp2_job.whole_state(net, optimizer)


@needs_fsdp2_on_the_cpu
@pytest.mark.parametrize(("case", "world_size"), [("deepspeed-zero3-bf16", 3), ("deepspeed-zero2-aligned", 2)])
def test_masters_moments_and_step_arrive(case, world_size):
    expected = with_steps(expected_tensors(case))
    expected["model.frozen.weight"] = expected["model.frozen.weight"].float()
    for loaded, settings, trained in run_ranks(world_size, load_and_train, checkpoint_of(case)):
        assert_same_tensors(loaded, expected)
        assert settings == [(1e-2, 0.1), (3e-3, 0.0)]
        for name in TRAINED:
            assert trained[f"optimizer.state.{name}.step"] == 3
            assert not torch.equal(trained[f"model.{name}"], loaded[f"model.{name}"])
