"""Joins the model-parallel ranks of a ZeRO checkpoint. Each is a checkpoint of its own, of its part of the model.

``mp_rank`` counts the tensor-parallel ranks of the first pipeline stage, then those of the second, and so on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, Entry, Value
from reshard.checkpoint.computed import agreed
from reshard.checkpoint.objects import TensorValue, same_value
from reshard.checkpoint.tensor import Tensor
from reshard.engine.arrays import read_array
from reshard.errors import DamagedError, InvalidError, damaged, parsing
from reshard.formats.deepspeed.cuts import Join, RecordedCuts, by_family, by_layout, copies
from reshard.formats.deepspeed.layer_files import LayerFiles
from reshard.formats.deepspeed.zero import ZeroRanks
from reshard.formats.pytorch.per_rank import united_value
from reshard.formats.unsupported import UnsupportedError
from reshard.sharding.rulebook import Rulebook
from reshard.storage.folder import Folder

ReadConfig = Callable[[], Mapping[str, Any] | None]
_TIED_ADVICE = (
    "DeepSpeed keeps only a tied layer's tied_weight_attr equal. To take the first stage's, use --replicas first."
)


def read_parallel(folder: Folder, first: ZeroRanks, book: Rulebook | None, config: ReadConfig) -> Checkpoint:
    layers = LayerFiles(folder)
    stages, size = first.model.degrees(layers.tensor_ranks)
    zeros = [first, *(first.of_rank(rank) for rank in range(1, stages * size))]
    ranks = [zero.checkpoint() for zero in zeros]
    for zero in zeros[1:]:
        first.model.check_same_step(zero.model)
    with parsing(first.model.name, "a DeepSpeed model file"):
        recorded = RecordedCuts(first.model.cuts)
    buffers = {f"model.{name}" for zero in zeros for name in zero.model.buffers}
    columns = []  # for each tensor-parallel rank, all of the model
    for number in range(size):
        column = _across_stages(ranks[number::size])
        column = layers.completed(column, number, buffers) if first.model.is_pipeline else column
        columns.append(column.with_values(_tied(ranks[number::size], recorded)))
    whole = columns[0]
    if size > 1:
        whole = _Joining(columns, recorded, book, config, buffers).checkpoint()
    run_state = {name: _run_state(name, ranks) for rank in ranks for name in rank.entries if _is_run_state(rank, name)}
    return replace(whole.with_values(run_state), audit=lambda: chain.from_iterable(rank.audit() for rank in ranks))


def _is_run_state(rank: Checkpoint, name: str) -> bool:
    return rank.path(name)[0] not in ("model", "optimizer")


def _run_state(name: str, ranks: Sequence[Checkpoint]) -> Value:
    """Such as the scheduler, or Megatron's random states. What differs is kept for each model-parallel rank."""
    values = [rank.entries[name].value for rank in ranks if name in rank.entries]
    for value in values:
        if isinstance(value, DamagedError):
            return value
    readers = [partial(_read, name, value) for value in values]
    if isinstance(values[0], Tensor) and all(same_value(readers[0](), read()) for read in readers[1:]):
        return values[0]
    return partial(united_value, readers)


def _across_stages(stages: Sequence[Checkpoint]) -> Checkpoint:
    """What several stages have is the first one's."""
    entries: dict[str, Entry] = {}
    for stage in stages:
        for name in stage.entries:
            if name not in stage.roles.group_settings:
                entries.setdefault(name, stage.entries[name])
    return replace(stages[0], entries=entries | dict(_groups(stages)))


def _tied(stages: Sequence[Checkpoint], recorded: RecordedCuts) -> dict[str, Tensor]:
    """The tensors of which several stages have a copy. Those are compared as they are read."""
    holders: dict[str, dict[str, Tensor]] = {}
    for number, stage in enumerate(stages):
        for name, tensor in stage.tensors.items():
            if (parameter := _parameter_of(stage, name)) and not recorded.counts_on_first_stage(parameter):
                holders.setdefault(name, {})[f"{name} of stage {number}"] = tensor
    return {name: agreed(list(own.values()), list(own), _TIED_ADVICE) for name, own in holders.items() if len(own) > 1}


def _parameter_of(rank: Checkpoint, name: str) -> str | None:
    match rank.path(name):
        case ("model", str(parameter)) | ("optimizer", "state", str(parameter), _):
            return parameter
    return None


def _groups(stages: Sequence[Checkpoint]) -> Iterator[tuple[str, Entry]]:
    """A stage drops the groups that it has no parameters of, so groups are paired by their settings."""
    groups: list[tuple[dict[str, Entry], dict[str, None]]] = []
    for stage in stages:
        own: dict[int, dict[str, Entry]] = {}
        for name, setting in stage.roles.group_settings.items():
            own.setdefault(setting.group, {})[setting.key] = stage.entries[name]
        unpaired = list(groups)
        for settings in own.values():
            group = next((group for group in unpaired if _same_settings(group[0], settings)), None)
            if group is None:
                groups.append(group := (settings, {}))
            unpaired = [other for other in unpaired if other is not group]
            group[1].update(dict.fromkeys(_read("params", settings["params"].value)))
    for number, (settings, members) in enumerate(groups):
        for key, (path, value, _) in settings.items():
            entry = Entry((*path[:2], number, *path[3:]), partial(list, members) if key == "params" else value)
            yield f"optimizer.param_groups.{number}.{key}", entry


def _read(name: str, value: Value) -> Any:
    """As the value of an object entry. None if it is damaged."""
    if isinstance(value, Tensor):
        return TensorValue(read_array(name, value))
    return value() if callable(value) else None


def _same_settings(a: Mapping[str, Entry], b: Mapping[str, Entry]) -> bool:
    pairs = ((_read(key, a[key].value), _read(key, b[key].value)) for key in a if key != "params")
    return a.keys() == b.keys() and all(same_value(*pair) for pair in pairs)


class _Joining:
    """The whole tensors of some tensor-parallel ranks. State in the shape of its parameter is cut like it."""

    def __init__(
        self,
        ranks: Sequence[Checkpoint],
        recorded: RecordedCuts,
        book: Rulebook | None,
        config: ReadConfig,
        buffers: set[str],
    ) -> None:
        self._ranks, self._first = ranks, ranks[0]
        self._recorded, self._buffers = recorded, buffers
        own = {name: t.shape for name, t in self._first.tensors.items() if self._first.path(name)[0] == "model"}
        self._joins: dict[str, Join | None] = {**by_layout(book, len(ranks), own)} if book else {}
        self._declared = cache(lambda: by_family(config(), {n.removeprefix("model."): s for n, s in own.items()}))

    def checkpoint(self) -> Checkpoint:
        first, aliases = self._first, self._first.aliases
        damage = {name: error for rank in self._ranks for name, error in rank.damage.items()}
        not_on_first = {name: rank for rank in self._ranks for name in rank.tensors if name not in first.entries}
        wholes: dict[str, Value] = {}
        for name, rank in (dict.fromkeys(first.distinct_tensors, first) | not_on_first).items():
            if name not in damage and (parameter := _parameter_of(rank, name)):
                wholes[name] = self._whole(name, f"model.{parameter}")
        wholes |= {alias: wholes[owner] for alias, owner in aliases.items() if owner in wholes}
        return first.with_values(wholes | damage)

    def _whole(self, name: str, parameter: str) -> Value:
        location = self._first.location
        parts = [rank.tensors[name] for rank in self._ranks if name in rank.tensors]
        if len(parts) < len(self._ranks) or len({part.dtype for part in parts}) > 1:
            return damaged(location, f"does not have {name!r} in one dtype on all tensor-parallel ranks")
        if not parts[0].shape or name in self._buffers - self._joins.keys():
            join: Join | None = copies
        else:
            join = self._join(parameter)
        try:
            if join is None:
                raise InvalidError("the files do not record how it is cut, in a way that reshard knows")
            return join(name, parts)
        except InvalidError as error:
            return UnsupportedError(
                f"Cannot join {name!r} of {location}, which has tensor parallelism: {str(error).rstrip('.')}. "
                "Give its cut with --from-layout, or put the model's config.json beside the file 'latest'.",
                location,
            )

    def _join(self, parameter: str) -> Join | None:
        if parameter not in self._joins:
            shapes = [rank.tensors[parameter].shape for rank in self._ranks if parameter in rank.tensors]
            name = parameter.removeprefix("model.")
            with parsing(self._first.location, "a checkpoint with sound records of its cuts"):
                self._joins[parameter] = self._recorded.join(name, shapes) or self._declared().get(name)
        return self._joins[parameter]
