"""Names the flat buckets of a ``dp_reshardable`` optimizer, where that can be proved.

A bucket is one model-parallel rank's parameters, last to first, each starting at a multiple of 64 elements::

    | output_layer | norm |  gap  | fc2 | gap | fc1 ...

No file says so. But each parameter and each gap was saved as chunks of its own, so the chunks' edges must be exactly
the ones that the model's order gives. And a master weight must round to the model's weight, which tells apart
parameters of one size.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from reshard.checkpoint.stored import ShardedTensor, StoredShard
from reshard.checkpoint.tensor import Tensor, crop
from reshard.engine.arrays import read_array
from reshard.errors import DamagedError
from reshard.formats.megatron.names import CHAINED, EXPERTS, stacked_dims, state_name
from reshard.formats.megatron.parameter_order import MODULE_CHOICES, ModuleChoices, Parameter, ParameterOrder
from reshard.sharding.box import ceil_div
from reshard.sharding.metadata import ShardMetadata
from reshard.text import some
from reshard.transforms.reshape import reshape
from reshard.transforms.views import narrow

BUCKET = re.compile(
    rf"{CHAINED}optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)\.gbuf_idx_(?P<buffer>\d+)"
    r"\.dtype_.+\.bucket_idx_(?P<bucket>\d+)\.(?P<kind>[^.]+)"
)
_MASTER = "param"
_ALIGNMENT = 64
_SAMPLE = 256  # elements of each shard whose master is compared with its weight


class UnnamedError(Exception):
    """Why the buckets cannot be named with certainty."""


@dataclass(frozen=True, eq=False)
class _Bucket:
    name: str
    states: Mapping[str, Tensor]  # by kind
    size: int
    edges: frozenset[int]  # of its chunks


class _Range(NamedTuple):
    """A shard of a key, and where its state starts in a bucket."""

    key: str
    shard: ShardMetadata
    bucket: _Bucket
    start: int

    def state(self, kind: str) -> Tensor:
        return reshape(narrow(self.bucket.states[kind], 0, self.start, self.shard.box.numel), self.shard.box.lengths)

    def is_state_of(self, weight: Tensor) -> bool:
        return rounds_to(self.state(_MASTER), crop(weight, self.shard.box))


class _Ranks(NamedTuple):
    """The model-parallel ranks of one optimizer. Tensor ranks count fastest, and pipeline ranks slowest."""

    pipeline: int
    expert: int
    tensor: int


def name_buckets(weights: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state in the buckets ``stored``, in the shapes of the ``weights``. Raises ``UnnamedError``."""
    ranges = _Matcher(weights, _buffers(stored)).match()
    by_key: dict[str, list[_Range]] = defaultdict(list)
    for found in ranges:
        by_key[found.key].append(found)

    @cache  # once for all kinds of state
    def is_right(found: _Range) -> bool:
        return found.is_state_of(weights[found.key])

    def checked_state(found: _Range, kind: str) -> Tensor:
        if not is_right(found):
            raise DamagedError(
                f"The master weights in {found.bucket.name!r} are not those of {found.key!r} {found.shard.box}, so "
                "the optimizer's state cannot be named. Convert the model alone, with --exclude 'optimizer.*'."
            )
        return found.state(kind)

    states: dict[str, Tensor] = {}
    for (kind, like), (key, parts) in product(ranges[0].bucket.states.items(), by_key.items()):
        shards = [
            StoredShard(p.shard.box, p.shard.placement, partial(checked_state, p, kind), p.bucket.name) for p in parts
        ]
        states[state_name(kind, key)] = ShardedTensor(state_name(kind, key), weights[key].shape, like.dtype, shards)
    return states


def _buffers(stored: Mapping[str, Tensor]) -> dict[tuple[int, int, int], list[_Bucket]]:
    """The buckets of each optimizer, rank and buffer."""
    grouped: dict[tuple[int, ...], dict[str, Tensor]] = defaultdict(dict)
    names = {}
    for name, tensor in stored.items():
        match = BUCKET.fullmatch(name)
        assert match is not None
        place = tuple(int(match[part] or 0) for part in ("optimizer", "rank", "buffer", "bucket"))
        grouped[place][match["kind"]], names[place] = tensor, name.rpartition(".")[0]
    kinds = {(kind, tensor.dtype) for states in grouped.values() for kind, tensor in states.items()}

    buffers = defaultdict(list)
    for place, states in sorted(grouped.items()):
        master = states.get(_MASTER)
        if master is None or master.dtype.name != "float32" or len(master.shape) != 1:
            raise UnnamedError("they hold no flat float32 master weights to check the names by")
        if len(states) != len(kinds) or any(state.shape != master.shape for state in states.values()):
            raise UnnamedError("they do not all hold the same kinds of state")
        boxes = [shard.box for shard in master.spec.split(master.shape)]
        edges = frozenset(edge for box in boxes for edge in (*box.offsets, *box.stops))
        buffers[place[0], place[1], place[2]].append(_Bucket(names[place], states, master.shape[0], edges))
    return dict(buffers)


def rounds_to(master: Tensor, weight: Tensor) -> bool:
    """Whether the first elements of a master weight are, once rounded, those of the model's weight."""
    sample = next(master.box.bands(_SAMPLE), master.box)
    rounded = read_array("of master weights", master, sample).astype(weight.dtype.numpy)
    return rounded.tobytes() == read_array("of weights", weight, sample).tobytes()


class _Matcher:
    """Lays the model's parameters over the buckets. How the model was cut shows in the chunks of its weights."""

    def __init__(self, weights: Mapping[str, Tensor], buffers: Mapping[tuple[int, int, int], list[_Bucket]]) -> None:
        self._weights, self._buffers = weights, buffers
        self._model = ParameterOrder.of({key: tensor.shape for key, tensor in weights.items()})
        if unknown := self._model.unknown_keys():
            raise UnnamedError(f"the place of {some(map(repr, unknown), 2)} in the model's order is not known")

        self._shards: dict[Parameter, list[ShardMetadata]] = defaultdict(list)
        for key, tensor in weights.items():
            for shard in sorted(tensor.spec.split(tensor.shape), key=lambda shard: shard.shard_offsets):
                self._shards[Parameter(key, shard.shard_offsets[: stacked_dims(key)])].append(shard)

        self._experts = max((t.shape[stacked_dims(key) - 1] for key, t in weights.items() if EXPERTS in key), default=0)
        rank_counts = {optimizer: rank + 1 for optimizer, rank, _ in sorted(buffers)}
        dense = self._parts("self_attention.linear_proj.weight")
        self._ranks = [_Ranks(rank_counts.get(0, 0) // dense, 1, dense)]
        if 1 in rank_counts and self._ranks[0].pipeline:  # expert parallelism gives the experts their own optimizer
            pipeline, tensor_ranks = self._ranks[0].pipeline, self._parts(f"{EXPERTS}linear_fc2.weight")
            self._ranks.append(_Ranks(pipeline, rank_counts[1] // pipeline // tensor_ranks, tensor_ranks))
        if not all(all(ranks) for ranks in self._ranks):
            raise UnnamedError("their ranks do not fit the shards of the model")

    def _parts(self, ending: str) -> int:
        return max((len(shards) for p, shards in self._shards.items() if p.key.endswith(ending)), default=1)

    def match(self) -> list[_Range]:
        fitting = [ranges for spec in MODULE_CHOICES if (ranges := self._match_model(spec))]
        if not fitting:
            raise UnnamedError("their chunks do not lie where a GPTModel's parameters would")
        for ranges in fitting:
            if self._looks_right(ranges):
                return ranges
        raise UnnamedError("their master weights do not round to the model's weights")

    def _looks_right(self, ranges: list[_Range]) -> bool:
        """Check one shard of each kind of parameter now. The others are checked when they are read."""
        samples = {re.sub(r"\d+\.", "", found.key, count=1): found for found in ranges}
        for found in samples.values():
            try:
                if not found.is_state_of(self._weights[found.key]):
                    return False
            except DamagedError:
                continue  # it is reported for the entries that need the damaged file, and for those alone
        return True

    def _match_model(self, spec: ModuleChoices) -> list[_Range] | None:
        """Each stage takes as many layers as fill its buckets. A rank's buffers are its virtual stages."""
        buffer_count = max(buffer for _, _, buffer in self._buffers) + 1
        stages = list(product(range(buffer_count), range(self._ranks[0].pipeline)))
        ranges, layer_count, start = [], len(self._model.layers), 0
        for stage in stages:
            ends = {"first": stage == stages[0], "last": stage == stages[-1]}
            for stop in range(layer_count if ends["last"] else start, layer_count + 1):
                if (found := self._match_stage(spec, stage, range(start, stop), ends)) is not None:
                    break
            else:
                return None
            ranges += found
            start = stop
        every_bucket = {found.bucket.name for found in ranges} == {b.name for bs in self._buffers.values() for b in bs}
        return ranges if every_bucket else None

    def _match_stage(
        self, spec: ModuleChoices, stage: tuple[int, int], layers: range, ends: Mapping[str, bool]
    ) -> list[_Range] | None:
        buffer, pipeline_rank = stage
        ranges = []
        for optimizer, ranks in enumerate(self._ranks):
            for expert_rank, tensor_rank in product(range(ranks.expert), range(ranks.tensor)):
                experts = range(*(self._experts * rank // ranks.expert for rank in (expert_rank, expert_rank + 1)))
                held = (
                    self._held(parameter, tensor_rank, ranks.tensor)
                    for parameter in self._model.stage(spec, layers, experts, **ends)
                    if len(self._ranks) == 1 or (EXPERTS in parameter.key) == bool(optimizer)
                )
                rank = (pipeline_rank * ranks.expert + expert_rank) * ranks.tensor + tensor_rank
                found = _fill(self._buffers.get((optimizer, rank, buffer), []), held)
                if found is None:
                    return None
                ranges += found
        return ranges

    def _held(self, parameter: Parameter, rank: int, ranks: int) -> tuple[str, list[ShardMetadata]]:
        """A rank's shards of a parameter: the only one, its own, or its gate rows and then its up rows."""
        shards = self._shards.get(parameter, [])
        dims = len(parameter.position)
        if len(shards) not in (1, ranks, 2 * ranks) or any(s.shard_lengths[:dims] != (1,) * dims for s in shards):
            raise UnnamedError(f"the chunks of {parameter.key!r} are not those of {ranks} tensor-parallel ranks")
        return parameter.key, shards if len(shards) == 1 else shards[rank::ranks]


def _fill(buckets: list[_Bucket], parameters: Iterable[tuple[str, list[ShardMetadata]]]) -> list[_Range] | None:
    """Where the parameters lie, if they fill the buckets exactly and each starts and ends at a chunk's edge."""
    ranges, number, position = [], 0, 0
    for key, shards in parameters:
        if number == len(buckets) or position not in buckets[number].edges:
            return None
        bucket = buckets[number]
        for shard in shards:
            ranges.append(_Range(key, shard, bucket, position))
            position += shard.box.numel
        if position not in bucket.edges:
            return None
        position = ceil_div(position, _ALIGNMENT) * _ALIGNMENT
        if position >= bucket.size:
            number, position = number + 1, 0
    return ranges if number == len(buckets) else None
