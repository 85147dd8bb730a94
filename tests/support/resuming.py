"""Holding ``reshard.load`` against ``load_state_dict`` of the same state dicts."""

import io
import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.optim.swa_utils import SWALR

import reshard

FORMATS = ("zarr", "dcp", "torch")
SWALR_NEEDS_PICKLE = "state_dict" not in vars(SWALR)  # in older torch, its state holds a function


def exactly(value, name=""):
    """Each leaf of a nested value as text, with all types, keys, placements and bits."""
    if torch.nn.parameter.is_lazy(value):
        return {name: "lazy"}
    if isinstance(value, DTensor):
        return {f"{name} placements": str(value.placements)} | exactly(value.to_local(), name)
    if hasattr(value, "__tensor_flatten__"):
        keys, context = value.__tensor_flatten__()
        return {name: f"{type(value)} {context}"} | exactly({key: getattr(value, key) for key in keys}, f"{name} part")
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        return {name: f"{value.dtype} {value.layout} {list(value.shape)} {dense.tolist()}"}
    if hasattr(value, "state_dict"):
        return exactly(value.state_dict(), name)
    if isinstance(value, Mapping | list | tuple):
        found = {name: type(value).__name__}
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            found |= exactly(inner, f"{name}[{key!r}]")
        return found
    return {name: repr((value.dtype.name, value.tolist()) if isinstance(value, np.ndarray) else value)}


def state_dicts(state):
    """Copies, as a file would give them."""
    file = io.BytesIO()
    torch.save(
        {key: value.state_dict() if hasattr(value, "state_dict") else value for key, value in state.items()}, file
    )
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def load_by_torch(state, saved):
    for key, value in saved.items():
        if hasattr(state[key], "load_state_dict"):
            state[key].load_state_dict(value)
        else:
            state[key] = value
    return state


def step(state):
    """With gradients that follow from the weights alone."""
    optimizer = state["optimizer"]
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = parameter.detach().cos() if parameter.requires_grad else None
    optimizer.step()
    if "scheduler" in state:
        state["scheduler"].step()


def said(call, *arguments, **options):
    """The result of a call, and reshard's warnings."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        result = call(*arguments, **options)
    return result, "\n".join(str(warning.message) for warning in seen if warning.category is reshard.ReshardWarning)


def seeded(call, seed, *arguments):
    torch.manual_seed(seed)
    return call(*arguments)


def assert_resumes_as_by_torch(folder, build, train=step, *, fresh=None, formats=FORMATS, steps=3, **options):
    """Through each format, and from a file of ``torch.save``: the same state at once, and after further steps."""
    first = seeded(build, 0)
    for number in range(steps):
        seeded(train, number, first)
    torch.save(state_dicts(first), folder / "by torch")
    for to in formats:
        said(reshard.save, first, folder / to, to=to)

    def course(state):
        found = [exactly(state)]
        for number in range(2):
            seeded(train, steps + number, state)
        return [*found, exactly(state)]

    expected = course(load_by_torch(seeded(fresh or build, 1), state_dicts(first)))
    assert expected[0] != exactly(seeded(fresh or build, 1)), "there is nothing to load"
    for source in (*formats, "by torch"):
        resumed = seeded(fresh or build, 1)
        report, _ = said(reshard.load, resumed, folder / source, **options)
        assert (source, report.missing, report.unused) == (source, [], [])
        for found, right in zip(course(resumed), expected, strict=True):
            assert found == right, source
    return resumed
