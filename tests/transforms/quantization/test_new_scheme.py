"""A scheme takes one declaration. Here is one whose numbers and names reshard knows nothing of."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import reshard
from reshard import Layout, Recipe, ReshardError
from reshard.checkpoint.dtypes import DTYPES
from reshard.transforms.quantization.decoding import Decoded, bytes_of
from reshard.transforms.quantization.encoding import Codes, Encoding, Scales
from reshard.transforms.quantization.scales import scaling
from reshard.transforms.quantization.scheme import Meaning, Quantizer, Scheme
from reshard.transforms.quantization.schemes import SCHEMES
from reshard.transforms.quantization.weight import CODES, axes_of_codes, axes_of_side
from tests.support.quantized import weights
from tests.support.sharding import load_ranks, save_model
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("error::reshard.ReshardWarning")


class Ticks:
    bits, largest, dtype = 8, 100, DTYPES["int8"]

    def encode(self, values):
        return np.rint(values).astype(np.int8).view(np.uint8)


def encode(fused):
    encodings = (Encoding(name, tensor, Ticks(), (1, 8), DTYPES["float32"]) for name, tensor in fused.items())
    return {each.name: {"_ticks": Codes(each), "_pitch": Scales(each)} for each in encodings}


def read(stored):
    if stored.leaf not in ("weight_ticks", "ticks"):
        return None
    codes, step = stored.codes, scaling(stored, "pitch", stored.codes.shape, [(1, 8)])
    axes = {CODES: axes_of_codes(codes, 1), "pitch": axes_of_side(stored.side("pitch"), step.block)}
    return Meaning(Decoded(stored.weight, codes, bytes_of(codes.dtype), [step]), axes)


RULER = Scheme(
    methods=("ruler",),
    read=read,
    quantizers=(Quantizer("ruler", encode, lambda kept: {"quant_method": "ruler"}, group=8),),
    codes_names=("weight_ticks", "ticks"),
    side_names=("weight_pitch", "pitch"),
)


@pytest.fixture(autouse=True)
def _declared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SCHEMES.append(RULER)
    yield
    SCHEMES.remove(RULER)


@pytest.fixture
def expected(tmp_path):
    """Leaves a model in "plain". Gives its codes, its scales, and the values that they stand for."""
    torch.manual_seed(0)
    save_model(tmp_path / "plain", {"a.up_proj.weight": (weight := weights(4, 32))}, {"dtype": "float32"})
    pitch = weight.unflatten(1, (-1, 8)).abs().amax(2) / torch.tensor([100.0])
    ticks = (weight / pitch.repeat_interleave(8, 1)).round().to(torch.int8)
    return ticks, pitch, ticks * pitch.repeat_interleave(8, 1)


def test_it_is_offered_written_and_read(expected, tmp_path, cli):
    ticks, pitch, values = expected
    assert "nvfp4 or ruler." in " ".join(cli("convert", "--help").out.split())
    assert cli("convert", "plain", "out", "--to", "hf", "--quantize", "ruler").status == 0
    stored = {"a.up_proj.weight_ticks": ticks, "a.up_proj.weight_pitch": pitch}
    assert_same_tensors(load_file("out/model.safetensors"), stored)
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"] == {"quant_method": "ruler"}
    assert_same_tensors(reshard.open("out", dequantize=True), {"a.up_proj.weight": values})


def test_its_own_names_keep_codes_and_scales_together(expected, tmp_path):
    ticks, pitch, values = expected
    stored = {"a.up_proj.ticks": ticks, "a.up_proj.pitch": pitch}
    save_model(tmp_path / "in", stored, {"quantization_config": {"quant_method": "ruler"}, "dtype": "float32"})
    assert_same_tensors(reshard.open("in", dequantize=True), {"a.up_proj.weight": values})
    with pytest.warns(reshard.ReshardWarning, match="leaves quantised weights and their scales"):
        assert_same_tensors(reshard.open("in", dtype="bf16"), stored)
    with pytest.raises(ReshardError, match=r"means nothing without 'a\.up_proj\.pitch'"):
        reshard.open("in", dequantize=True, exclude="*.pitch")

    halves = Recipe([{"split": "a.up_proj.weight", "into": ["b.up_proj.weight", "c.up_proj.weight"]}])
    assert torch.equal(reshard.open("in", recipe=halves)["c.up_proj.pitch"][...], pitch[2:])

    by_columns = [{"match": "*", "placements": {"tp": "Shard(1)"}}]
    reshard.convert("in", "two", to="ranks", layout=Layout({"tp": 2}, by_columns))
    assert torch.equal(load_ranks(tmp_path / "two")[1]["a.up_proj.pitch"], pitch[:, 2:])
    with pytest.raises(ReshardError, match="split a block"):
        reshard.convert("in", "eight", to="ranks", layout=Layout({"tp": 8}, by_columns))


def test_its_scales_are_noticed_without_their_codes(expected, tmp_path):
    ticks, pitch, _ = expected
    stored = {"a.up_proj.ticks": ticks, "a.up_proj.pitch": pitch, "b.up_proj.pitch": pitch.clone()}
    save_model(tmp_path / "in", stored, {"quantization_config": {"quant_method": "ruler"}})
    with pytest.raises(ReshardError, match=r"'b\.up_proj\.pitch' holds scales, but no codes"):
        reshard.open("in", dequantize=True)
