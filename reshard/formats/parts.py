"""Checkpoints that are several files or folders, each of which could be read on its own."""

from collections.abc import Iterable

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import DamagedError


def joined(format: str, location: str, parts: Iterable[Checkpoint]) -> Checkpoint:
    """The entries of all parts. One that is in two of them is set aside, as nothing says which is meant."""
    parts = list(parts)
    holders: dict[str, Checkpoint] = {}
    twice: dict[str, DamagedError] = {}
    for part in parts:
        for name in part.names:
            if (other := holders.setdefault(name, part)) is not part:
                twice[name] = DamagedError(
                    f"{other.location} and {part.location} both have the entry {name!r}. Leave it out with --exclude, "
                    "or read one of them on its own."
                )
    return Checkpoint(
        format,
        location,
        {name: tensor for part in parts for name, tensor in part.tensors.items() if name not in twice},
        {name: read for part in parts for name, read in part.objects.items() if name not in twice},
        {name: path for part in parts for name, path in part.paths.items()},
        damage={name: error for part in parts for name, error in part.damage.items()} | twice,
    )
