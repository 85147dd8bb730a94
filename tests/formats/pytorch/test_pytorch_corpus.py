"""What PyTorch and its trainers wrote comes out bit for bit, directly and through each of torch's formats."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import reshard
from tests.support.corpus import CORPUS, checkpoint_of, expected_objects, expected_tensors, tagged
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning", "ignore:torch.distributed is")
CASES = sorted(
    path.name for path in CORPUS.iterdir() if path.name.startswith(("dcp-", "hf-", "ranks-", "torch", "accelerate-"))
)


def flat(value, prefix=()):
    """The tensors of a nested state, under DCP's names."""
    if isinstance(value, torch.Tensor):
        return {".".join(map(str, prefix)): value}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {name: tensor for key, inner in items for name, tensor in flat(inner, (*prefix, key)).items()}


def with_head(case):
    tensors = expected_tensors(case)
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]} if case == "hf-llama" else tensors


def objects_of(path):
    def in_notation(value):
        return {"$dict": [list(pair) for pair in value.items()]} if isinstance(value, dict) else tagged(value)

    return {name: in_notation(value) for name, value in reshard.open(path).objects.items() if not is_empty_dict(value)}


def is_empty_dict(value):
    return isinstance(value, dict) and not value


@pytest.mark.parametrize("case", CASES)
def test_directly(case):
    assert_same_tensors(reshard.open(checkpoint_of(case)), expected_tensors(case))
    assert objects_of(checkpoint_of(case)) == expected_objects(case)


@pytest.mark.parametrize("case", CASES)
def test_torch_loads_the_file(case, tmp_path):
    expected = with_head(case)
    reshard.convert(checkpoint_of(case), tmp_path / "out.pt")
    assert_same_tensors(flat(torch.load(tmp_path / "out.pt", weights_only=True, mmap=True)), expected)
    assert_same_tensors(reshard.open(tmp_path / "out.pt"), expected)


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("dcp-zoo", None),
        ("dcp-sharded-tensor", None),
        ("ranks-interleaved", None),
        ("ranks-sharded-tensor", None),
        ("torch2.3-dcp", None),
        ("dcp-zoo", "dp=3"),
        ("hf-llama", "dp=3,tp=2"),
        ("ranks-fsdp2-tp", "replicate=2,dp=2"),
        ("torch-save-zoo", "dp=2"),
    ],
)
def test_torch_loads_the_dcp(case, mesh, tmp_path):
    expected = with_head(case)
    reshard.convert(checkpoint_of(case), tmp_path / "out", to="dcp", mesh=mesh)
    dcp_to_torch_save(tmp_path / "out", tmp_path / "whole.pt")
    assert_same_tensors(flat(torch.load(tmp_path / "whole.pt", weights_only=False)), expected)
    assert_same_tensors(reshard.open(tmp_path / "out"), expected)
    assert objects_of(tmp_path / "out") == expected_objects(case)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("trap-dcp-hf-uneven-tp", "has a hole"),
        ("trap-dcp-several-runs", "that overlap"),
        ("trap-dcp-uneven-tp", "but the metadata says"),
    ],
)
def test_false_metadata_is_refused(case, reason, tmp_path):
    with pytest.raises(reshard.ReshardError, match=f"'weight'.*{reason}"):
        reshard.convert(checkpoint_of(case), tmp_path / "out.safetensors")
    assert not list(tmp_path.iterdir())


def test_rank_files_of_uneven_fsdp2_over_tp_are_read_as_fsdp2_cuts_them():
    case = "trap-ranks-uneven-tp"
    assert_same_tensors(reshard.open(checkpoint_of(case)), expected_tensors(case))
