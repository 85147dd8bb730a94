"""What ``reshard inspect`` shows."""

from collections import defaultdict
from functools import partial
from itertools import chain

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.statistics import Stats, joined, stats_of
from reshard.distributed.team import Progress, current_team
from reshard.endpoints.reading import ReadOptions, read_checkpoint
from reshard.engine.budget import Budget
from reshard.engine.lookup import look_up
from reshard.engine.plan import Plan
from reshard.engine.run import run
from reshard.engine.sink import Transfer
from reshard.errors import ReshardError
from reshard.sharding.box import Box
from reshard.storage.places import PathLike
from reshard.text import suggest

_MAX_SHARDS = 20_000  # looking at more would take longer than a listing should


def inspect(path: PathLike, tensor: str | None, reading: ReadOptions) -> Checkpoint:
    """The checkpoint, or only one tensor of it. Refuses holes and, in all but very large ones, missing files."""
    checkpoint = read_checkpoint(path, reading)
    if tensor is not None:
        if tensor not in checkpoint.tensors:
            raise ReshardError(f"{checkpoint.location} has no tensor {tensor!r}.{suggest(tensor, checkpoint.tensors)}")
        checkpoint = checkpoint.only({tensor})
    shards, looked_at = 0, []
    for each in checkpoint.distinct_tensors.values():
        each.check_coverage()
        shards += each.spec.shard_count(each.shape)
        if shards <= _MAX_SHARDS:
            looked_at.append(each)
    look_up(looked_at)
    return checkpoint


def measure(checkpoint: Checkpoint, budget: Budget, progress: Progress | None = None) -> dict[str, Stats]:
    """Of each tensor's values, which are read once."""
    team, tensors, aliases = current_team.get(), checkpoint.distinct_tensors, checkpoint.aliases
    bands: list[tuple[str, Stats]] = []

    def add(name: str, box: Box, elements: Array) -> None:
        bands.append((name, stats_of(elements, tensors[name].dtype)))

    plan = Plan([Transfer(name, tensor, partial(add, name)) for name, tensor in tensors.items()])
    run(plan, team, budget, progress=progress)
    parts = defaultdict(list)
    for name, stats in sorted(chain.from_iterable(team.gather(bands))):  # in one order, whichever thread came first
        parts[name].append(stats)
    return {name: joined(parts[aliases.get(name, name)]) for name in checkpoint.tensors}
