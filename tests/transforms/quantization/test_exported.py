"""``export`` of quantised weights, and with ``--dequantize`` and ``--quantize``."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import reshard
from reshard import ReshardError, ReshardWarning
from tests.support.tensors import assert_same_tensors
from tests.transforms.quantization.models import assert_near, expanded, loaded, save_wide

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "error::reshard.ReshardWarning")
CASES = [("qwen2", "nvfp4"), ("mixtral", "fp8-block"), ("gpt_oss", "mxfp4")]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def released(family, scheme):
    """Leaves the folders "plain" and "release"."""
    model = save_wide(family, "plain")
    reshard.convert("plain", "release", to="hf", quantize=scheme)
    return model


def save_step(tensors):
    dcp.save({"model": tensors, "step": 7}, checkpoint_id="step")


def assert_is_the_release():
    assert_same_tensors(load_file("out/model.safetensors"), load_file("release/model.safetensors"))
    assert config_in("out") == config_in("release")


def config_in(folder):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize("base", ["plain", "release"])
@pytest.mark.parametrize(("family", "scheme"), CASES)
def test_a_run_is_quantised_under_the_names_on_disk(family, scheme, base):
    model = released(family, scheme)
    save_step(model.state_dict())
    reshard.export("step", "out", base=base, quantize=scheme)
    assert_is_the_release()
    assert_near(expanded(family, "out"), model, 0.13)


@pytest.mark.parametrize(("family", "scheme"), CASES)
def test_a_release_is_dequantised_or_kept(family, scheme):
    released(family, scheme)
    result = reshard.export("release", "back", dequantize=True)
    assert (result.left_out, list(result.config_changes)) == ([], ["quantization_config"])
    assert_near(loaded(family, "back"), expanded(family, "release"), 2**-8)
    assert not reshard.export("release", "out").left_out
    assert_is_the_release()


def test_a_run_that_holds_codes():
    released("llama", "fp8-block")
    save_step(load_file("release/model.safetensors"))
    reshard.export("step", "out", base="release")
    assert_is_the_release()
    for base in ("plain", "release"):
        reshard.export("step", f"from-{base}", base=base, dequantize=True)
        assert_near(loaded("llama", f"from-{base}"), expanded("llama", "release"), 2**-8)
    with pytest.raises(ReshardError, match=r"quantised.*config.*--dequantize"):
        reshard.export("step", "unexplained", base="plain")


def test_a_quantised_model_is_checked_too():
    released("llama", "nvfp4")
    with pytest.raises(ReshardError, match=r"layers.1.mlp.up_proj.weight"):
        reshard.export("release", "out", exclude="*.1.mlp.up_proj.*")
    save_step(
        {name: t for name, t in load_file("release/model.safetensors").items() if "1.mlp.up_proj.weight_g" not in name}
    )
    with pytest.raises(ReshardError, match=r"up_proj.weight_packed.*no global_scale"):
        reshard.export("step", "out", base="release")


def test_one_scheme_becomes_another_and_a_cast_spares_the_scales():
    released("llama", "fp8-block")
    reshard.export("release", "other", dequantize=True, quantize="fp8-channel")
    assert_near(expanded("llama", "other"), expanded("llama", "release"), 0.04)
    with pytest.warns(ReshardWarning, match="leaves quantised weights and their scales"):
        reshard.export("release", "out", dtype="fp16")
    assert {t.dtype for name, t in load_file("out/model.safetensors").items() if "scale" in name} == {torch.float32}


def test_frozen_weights_come_from_a_quantised_base():
    released("llama", "fp8-block")
    trained = expanded("llama", "release")
    save_step({name: t.mul_(2) for name, t in trained.state_dict().items() if "layers.0" not in name})
    reshard.export("step", "out", base="release", fill_from_base=True)
    assert_near(loaded("llama", "out"), trained, 2**-8)
