import itertools
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support.tensors import assert_same_tensors, raw

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def hard_values(dtype):
    """Every 16-bit value; or for a wider type, those and the points on and around halfway between them."""
    patterns = torch.arange(-32768, 32768, dtype=torch.int16)
    if dtype.itemsize == 2:
        return patterns.view(dtype)
    values = torch.cat([patterns.view(narrow).to(dtype) for narrow in (torch.float16, torch.bfloat16)])
    halfway = values[:-1] / 2 + values[1:] / 2
    return torch.cat([values, halfway, halfway.nextafter(values[:-1]), halfway.nextafter(values[1:])])


@pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)))
def test_casts_round_as_torch_does(source, target, tmp_path):
    values = hard_values(source)
    save_file({"w": values}, tmp_path / "in.safetensors")
    found = reshard.open(tmp_path / "in.safetensors", dtype=target)["w"][...]
    expected = values.float().to(target)  # torch took doubles this way too, but 2.16 rounds them only once
    # Which NaN torch gives depends on the processor.
    assert torch.equal(found.isnan(), expected.isnan())
    assert raw(found[~found.isnan()]) == raw(expected[~expected.isnan()])


def test_only_floats_are_cast_and_kept_ones_are_not(tmp_path):
    tensors = {"w": torch.randn(3), "router.bias": torch.randn(3), "ids": torch.tensor([2**40 + 1])}
    tensors["q"] = torch.randn(3).to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "in.safetensors")
    opened = reshard.open(tmp_path / "in.safetensors", dtype="BF16", keep_dtype="router.*")
    assert_same_tensors(opened, tensors | {"w": tensors["w"].bfloat16()})


def test_values_that_overflow_are_reported(tmp_path):
    save_file({"w": torch.tensor([1.0, 1e6], dtype=torch.bfloat16)}, tmp_path / "in.safetensors")
    with pytest.warns(reshard.ReshardWarning, match="'w' are too large for float16"):
        reshard.convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors", dtype="fp16")


def test_bfloat16_needs_no_slow_import(tmp_path):
    values = torch.randn(700, 300)  # more than one part
    save_file({"w": values}, tmp_path / "in.safetensors")
    job = "reshard.convert('in.safetensors', 'out.safetensors', dtype='bf16'); assert 'ml_dtypes' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"import sys, reshard; {job}"], cwd=tmp_path, check=True)
    assert_same_tensors(reshard.open(tmp_path / "out.safetensors"), {"w": values.bfloat16()})
