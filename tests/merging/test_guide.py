import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from tests.support.lora import ATTENTION, assert_same_logits, loaded, save_base, shaken, trained
from tests.support.manual import blocks, follow


@pytest.mark.filterwarnings("ignore")
def test_the_guide_runs_as_it_is_printed(cli):
    model = trained(loaded(save_base("base_model")), **ATTENTION)
    model.save_pretrained("adapter")
    dcp.save({"model": model.state_dict()}, checkpoint_id="lora_step_100")
    for step in (700, 800, 900, 1000):
        shaken(loaded("base_model")).save_pretrained(f"run/step_{step}")
    torch.save({"model.norm.weight": torch.zeros(16)}, "trained_layers.pt")

    follow(cli, blocks("docs/guides/merging.md", "sh", "python"))

    for folder in ("merged", "tuned"):
        assert_same_logits(loaded(folder), model)
    norms = [loaded(f"run/step_{step}").model.norm.weight for step in (800, 900, 1000)]
    torch.testing.assert_close(loaded("averaged").model.norm.weight, sum(norms) / 3)
    assert not loaded("whole").model.norm.weight.any()
    assert sum(bool(delta.any()) for delta in load_file("task_vector.safetensors").values()) == 4
