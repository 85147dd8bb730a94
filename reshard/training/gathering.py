"""What one rank has to save, and how the ranks' plain values become those of one checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from reshard.checkpoint.objects import RankValues, decode, encode
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.errors import InvalidError, ReshardError
from reshard.text import brief
from reshard.training.live import Describer, LiveTensor, is_tensor
from reshard.training.optimizers import MEMBERS, named_state
from reshard.training.per_rank import PerRank
from reshard.training.state import State, is_stateful
from reshard.training.values import stored_value

Kind = Literal["shared", "per rank", "members"]  # members: a list to which each pipeline stage adds its parameters


class Value(NamedTuple):
    """An object entry, in a form that later changes to the state do not reach."""

    path: EntryPath
    rank: int
    forms: list[Any]  # one; or, if each rank has its own, one for each
    kind: Kind

    def decoded(self) -> object:
        return RankValues(tuple(map(decode, self.forms))) if self.kind == "per rank" else decode(self.forms[0])


Values = dict[str, Value]


class Contents:
    """One rank's entries."""

    def __init__(self, rank: int) -> None:
        self._rank, self.describer = rank, Describer(rank)
        self.tensors: dict[str, LiveTensor] = {}
        self.paths: dict[str, EntryPath] = {}
        self.values: Values = {}
        self.first_copies: set[str] = set()  # tensors that may differ between ranks

    def add_value(self, name: str, path: EntryPath, value: object, kind: Kind = "shared") -> None:
        try:
            self.values[name] = Value(path, self._rank, [encode(stored_value(name, value))], kind)
        except InvalidError as error:
            raise ReshardError(f"Cannot save the entry {name!r}. {error} Leave it out.") from None


def contents_of(state: State, rank: int) -> Contents:
    members = set()
    for path in state.optimizers:
        named = named_state(state, path)
        state.add(path, named)
        groups = range(len(named["param_groups"]))
        members |= {flat_name((*path, "param_groups", group, key)) for group in groups for key in MEMBERS}
    contents = Contents(rank)
    contents.first_copies.update(name for module in state.modules for name in module.broadcast_buffers())
    for name, (path, value, _, _) in state.entries.items():
        if is_tensor(value):
            contents.tensors[name], contents.paths[name] = contents.describer.describe(name, value), path
        elif isinstance(value, PerRank):
            own = value.value.state_dict() if is_stateful(value.value) else value.value
            contents.add_value(name, path, own, "per rank")
        else:
            by_name = name in members and all(isinstance(member, str) for member in value)
            contents.add_value(name, path, value, "members" if by_name else "shared")
    return contents


def merge_values(a: Values, b: Values, *, take_first: bool) -> Values:
    return a | {name: _merged(name, a[name], value, take_first) if name in a else value for name, value in b.items()}


def _merged(name: str, a: Value, b: Value, take_first: bool) -> Value:
    if a.kind == b.kind == "per rank":
        return a._replace(forms=a.forms + b.forms)
    if a.kind == b.kind == "members":
        return a._replace(forms=[list(dict.fromkeys(a.forms[0] + b.forms[0]))])
    if a.kind != b.kind:
        raise ReshardError(f"The entry {name!r} is of one kind on rank {a.rank}, and of another on rank {b.rank}.")
    if not take_first and repr(a.forms) != repr(b.forms):  # as text, or 1 and True would be the same
        raise ReshardError(
            f"The entry {name!r} is {brief(a.decoded())} on rank {a.rank}, and {brief(b.decoded())} on rank {b.rank}. "
            "To save each rank's, wrap it in PerRank; to save the first one's, pass replicas='first'."
        )
    return a


def complete_values(values: Values, tensors: Mapping[str, object], size: int) -> Values:
    """Refuses what does not add up once all ranks are heard."""
    for name, value in values.items():
        if name in tensors and value.forms != [[]]:  # a rank with no shard of a tensor has an empty list of them
            raise ReshardError(f"The entry {name!r} is a tensor on some ranks, but not on rank {value.rank}.")
        if value.kind == "per rank" and len(value.forms) != size:
            raise ReshardError(f"Only some ranks have the PerRank entry {name!r}. Give the others PerRank(None).")
    return {name: value for name, value in values.items() if name not in tensors}
