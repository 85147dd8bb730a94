import json
import math

import pytest
import torch

import reshard
from tests.support.corpus import checkpoint_of, expected_tensors


def stats(cli, path, *options):
    status, out, err = cli("inspect", path, "--stats", "--json", *options)
    assert status == 0, err
    return {name: tensor["stats"] for name, tensor in json.loads(out)["tensors"].items()}


def by_torch(tensor):
    values = (tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor.double()).flatten()
    finite = values[values.isfinite()]
    numbers = (finite.min(), finite.max(), finite.mean(), finite.square().mean().sqrt())
    found = dict(zip(("min", "max", "mean", "rms"), map(float, numbers), strict=True))
    return pytest.approx(found | {"nonfinite": len(values) - len(finite)}, rel=1e-10, abs=1e-14)


@pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
def test_every_dtype_in_many_bands_and_shards(cli, tmp_path):
    torch.manual_seed(0)
    values = 3 * torch.randn(300, 500) + 1
    broken = values.clone()
    broken[0, 0], broken[150], broken[-1, -1] = math.inf, math.nan, -math.inf
    floats = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2, torch.complex64]
    tensors = {str(dtype): broken.to(dtype) for dtype in floats} | {"scalar": torch.tensor(-2.5), "tied": values}
    tensors |= {str(dtype): values.to(dtype) for dtype in (torch.float8_e4m3fn, torch.int8, torch.int64, torch.bool)}
    reshard.convert(tensors | {"twin": values}, tmp_path / "in.zarr", mesh="dp=3")
    expected = {name: by_torch(tensor) for name, tensor in (tensors | {"twin": values}).items()}
    assert stats(cli, tmp_path / "in.zarr", "--max-memory", "1MiB") == expected


def test_a_real_checkpoint(cli):
    expected = {name: by_torch(tensor) for name, tensor in expected_tensors("dcp-fsdp2-tp").items()}
    assert stats(cli, checkpoint_of("dcp-fsdp2-tp")) == expected


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no float4_e2m1fn_x2")
def test_the_edges_of_the_numbers(cli, tmp_path):
    tensors = {"empty": torch.ones(0, 2), "nan": torch.full([3], math.nan), "long": torch.tensor([2**63 - 1, -(2**63)])}
    tensors |= {name: torch.tensor([x, x], dtype=torch.float64) for name, x in (("huge", 1.5e308), ("tiny", 1e-300))}
    tensors["packed"] = torch.ones(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    reshard.convert(tensors, tmp_path / "in.safetensors")
    found, nothing = stats(cli, tmp_path / "in.safetensors"), dict.fromkeys(("min", "max", "mean", "rms"))
    assert [found[name] for name in ("empty", "packed", "nan")] == [nothing | {"nonfinite": n} for n in (0, 0, 3)]
    assert (found["long"]["min"], found["long"]["max"]) == (-(2**63), 2**63 - 1)
    assert found["huge"] == dict.fromkeys(nothing, 1.5e308) | {"nonfinite": 0}
    assert found["tiny"] == dict.fromkeys(nothing, 1e-300) | {"nonfinite": 0}


def test_the_table_and_one_tensor(cli, tmp_path):
    torch.save({"w": torch.tensor([-3.0, 4.0, math.nan]), "none": torch.ones(0)}, path := tmp_path / "in.pt")
    rows = [line.split() for line in cli("inspect", path, "--stats").out.splitlines()]
    assert ["w", "float32", "[3]", "-3", "4", "0.5", "3.536", "1"] in rows
    assert ["none", "float32", "[0]", "-", "-", "-", "-", "0"] in rows
    assert "min -3, max 4, mean 0.5, rms 3.536, nonfinite 1" in cli("inspect", path, "--stats", "--tensor", "w").out
    assert "stats" not in cli("inspect", path, "--json").out
