"""The corpus cases of the main job come out bit for bit, directly and through zarr."""

import pytest
from safetensors.torch import load_file

import reshard
from tests.support.corpus import checkpoint_of, expected_objects, expected_tensors, tagged
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
CASES = ["dcp-fsdp2", "dcp-fsdp2-tp", "dcp-hsdp", "dcp-dtensor-nested", "dcp-zoo", "hf-llama", "hf-moe"]


@pytest.mark.parametrize("case", CASES)
def test_directly(case, tmp_path):
    expected = expected_tensors(case)
    reshard.convert(checkpoint_of(case), tmp_path / "out.safetensors")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), expected)
    opened = reshard.open(checkpoint_of(case))
    assert_same_tensors(opened, expected)
    assert {name: tagged(value) for name, value in opened.objects.items()} == expected_objects(case)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("mesh", [None, "dp=3,tp=2"])
@pytest.mark.parametrize("case", CASES)
def test_through_zarr(case, mesh, packed, tmp_path):
    expected = expected_tensors(case)
    reshard.convert(checkpoint_of(case), tmp_path / "stop.zarr", mesh=mesh, packed=packed)
    reshard.convert(tmp_path / "stop.zarr", tmp_path / "out.safetensors")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), expected)
    opened = reshard.open(tmp_path / "stop.zarr")
    assert {name: tagged(value) for name, value in opened.objects.items()} == expected_objects(case)
    assert reshard.diff(checkpoint_of(case), tmp_path / "stop.zarr").equal
    if mesh is None:
        source = reshard.open(checkpoint_of(case))
        assert {name: opened[name].shards for name in opened} == {name: source[name].shards for name in source}
