"""Step counts, which torch's optimizers keep in a tensor and other frameworks in an integer."""

from typing import Any

import numpy as np

from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.objects import TensorValue
from reshard.checkpoint.tensor import Tensor
from reshard.engine.arrays import read_array
from reshard.errors import ReshardError
from reshard.text import brief


def step_count(name: str, value: Any) -> int:
    """The count in a number, or in a tensor of one element."""
    number = value.array if isinstance(value, TensorValue) else value
    if isinstance(value, Tensor) and value.box.numel == 1:
        number = read_array(name, value)
    try:
        number = number.item() if hasattr(number, "item") else number
        if number == int(number) >= 0:
            return int(number)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ReshardError(f"{name!r} should count steps, but is {brief(number)}. Leave it out with --exclude.")


def step_array(step: float) -> Array:
    """As torch keeps it, in float32, unless that would round it."""
    return np.array(step, np.float32 if step <= 1 << 24 else np.float64)
