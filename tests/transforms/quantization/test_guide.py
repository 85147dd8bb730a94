"""The examples of docs/guides/quantization.md run as they are printed."""

import pytest
import torch.distributed.checkpoint as dcp

import reshard
from tests.support.manual import blocks, follow
from tests.transforms.quantization.models import assert_near, expanded, save_wide


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_guide(cli, tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors", minversion="0.15")
    monkeypatch.chdir(tmp_path)
    model = save_wide("llama", "base_model")
    dcp.save({"model": model.state_dict()}, checkpoint_id="step_100")
    follow(cli, blocks("docs/guides/quantization.md", "sh", "python"), reshard=reshard, model=model)
    for folder in ("tuned_nvfp4", "model_mxfp4", "trained_fp8"):
        assert_near(expanded("llama", folder), model, 0.14)
