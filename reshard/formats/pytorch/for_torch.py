"""What must change in a checkpoint before one of torch's own loaders gets it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.objects import Opaque, RankValues
from reshard.errors import warn
from reshard.text import some
from reshard.transforms.ties import with_tied_head

_WITH_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def with_implied_head(checkpoint: Checkpoint) -> Checkpoint:
    """A model's state dict names its tied head, and a strict load misses it if only the config implies it."""
    architectures = (checkpoint.config() or {}).get("architectures")
    has_head = isinstance(architectures, list) and any(str(name).endswith(_WITH_HEAD) for name in architectures)
    return with_tied_head(checkpoint) if has_head else checkpoint


def values_for_all_ranks(checkpoint: Checkpoint, format_name: str) -> dict[str, object]:
    """The object entries, for a format that has one value under each name."""
    values = {name: read() for name, read in checkpoint.objects.items()}
    if per_rank := [name for name, value in values.items() if isinstance(value, RankValues)]:
        warn(
            f"{format_name} has one value for all ranks, so each of these is now a list of the ranks' values: "
            f"{some(per_rank, 40)}. To keep them per rank, convert to zarr or verl."
        )
    return {name: list(value.values) if isinstance(value, RankValues) else value for name, value in values.items()}


def is_weights_only(value: Any) -> bool:
    """Whether ``torch.load(weights_only=True)`` takes a value. It refuses NumPy's, and those of unknown classes."""
    if isinstance(value, Mapping):
        return is_weights_only(list(value.items()))
    if isinstance(value, list | tuple | set):
        return all(map(is_weights_only, value))
    if isinstance(value, int):
        return value.bit_length() < 8 * 255
    return not isinstance(value, Opaque | frozenset | np.ndarray | np.generic)
