"""What must change in a checkpoint before one of torch's own loaders gets it."""

from __future__ import annotations

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.objects import RankValues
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
