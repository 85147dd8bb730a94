"""Object entries that each rank has saved its own copy of."""

from collections.abc import Callable, Sequence

from reshard.checkpoint.objects import RankValues, same_value


def united_value(readers: Sequence[Callable[[], object]]) -> object:
    """The one value if all ranks agree, and else each rank's own."""
    values = tuple(read() for read in readers)
    return values[0] if all(same_value(values[0], value) for value in values[1:]) else RankValues(values)
