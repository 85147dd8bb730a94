"""The corpus and its ground truth, read without reshard."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

CORPUS = Path(__file__).parent.parent / "corpus"


def checkpoint_of(case):
    return CORPUS / case / "checkpoint"


def copy_of(case, folder):
    """A copy that a test may damage."""
    return shutil.copytree(checkpoint_of(case), folder / case)


def skip_unless_torch_holds(case):
    if case.endswith("-zoo") and not hasattr(torch, "float8_e8m0fnu"):
        pytest.skip("this torch has no float8_e8m0fnu")


def expected_tensors(case):
    skip_unless_torch_holds(case)
    return load_file(CORPUS / case / "expected.safetensors")


def expected_objects(case):
    path = CORPUS / case / "expected.json"
    return json.loads(path.read_text()) if path.exists() else {}


def tagged(value):
    """A value in the notation of expected.json."""
    if isinstance(value, tuple):
        return {"$tuple": [tagged(item) for item in value]}
    if isinstance(value, list):
        return [tagged(item) for item in value]
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, float) and not -float("inf") < value < float("inf"):
        return {"$float": repr(value)}
    if hasattr(value, "tolist"):
        return {"$array": value.tolist(), "dtype": str(value.dtype)}
    if isinstance(value, torch.dtype):
        return {"$repr": repr(value)}
    return value
