"""Checkpoints that the real Megatron-Core saved come out bit for bit."""

import pytest
from safetensors.torch import load_file

import reshard
from tests.support.corpus import CORPUS, checkpoint_of, expected_tensors
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*(run folder|object entr):reshard.ReshardWarning")
CASES = sorted(path.name for path in CORPUS.glob("megatron-*"))


@pytest.mark.parametrize("case", CASES)
def test_corpus(case, tmp_path):
    result = reshard.convert(checkpoint_of(case), tmp_path / "out.safetensors")
    assert result.source_format == "megatron"
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), expected_tensors(case))
