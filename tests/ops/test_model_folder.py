"""``convert`` and ``average`` make a Hugging Face folder by the same rules."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file

import reshard
from tests.support.corpus import checkpoint_of, expected_tensors
from tests.support.lora import loaded, save_base, trained
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["convert", "average"])
def write(request, tmp_path, monkeypatch):
    """Writes the folder ``out``, and returns the warnings."""
    monkeypatch.chdir(tmp_path)

    def call(source, **options):
        sources = [source, source] if request.param == "average" else source
        with warnings.catch_warnings(record=True, action="always") as caught:
            getattr(reshard, request.param)(sources, "out", to="hf", **options)
        return [str(each.message) for each in caught if each.category is reshard.ReshardWarning]

    return call


def test_a_recipe_for_a_whole_run_leaves_out_all_but_the_model(write):
    model = checkpoint_of("hf-llama")
    run = {**reshard.open(model, recipe="hf-to-torchtitan"), "train_state.loss": torch.ones(1)}
    said = write(run, recipe="torchtitan-to-hf", assets_from=model)
    assert_same_tensors(load_file("out/model.safetensors"), expected_tensors("hf-llama"))
    assert "Left out 1 tensor of the run: train_state.loss. To keep them, convert to zarr." in said


def test_a_head_that_an_adapter_unties_is_no_stray_tensor(write):
    save_base("base", "gpt2")
    trained(loaded("base"), target_modules=["wte"]).save_pretrained("adapter")
    said = write("base", merge_lora="adapter", assets_from="base")
    assert not loaded("out").config.tie_word_embeddings
    assert not [message for message in said if "may not load" in message]


def test_a_folder_of_any_family_is_compared_with_its_source(write, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/config.json").write_text(json.dumps({"model_type": "new"}))
    reshard.convert({"a.weight": torch.ones(2), "b.weight": torch.ones(2)}, "in/model.safetensors")
    [message] = write("in", exclude="b.weight")
    assert "lacks 1 tensor of in: b.weight" in message
