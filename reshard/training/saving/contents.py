"""What one rank has to save, and how the ranks' plain values become those of one checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from reshard.checkpoint.checkpoint import Checkpoint, as_entries
from reshard.checkpoint.notes import FIRST_VERSION, Composite, Notes, Piece, piece_key
from reshard.checkpoint.objects import RankValues, decode, encode
from reshard.checkpoint.paths import EntryPath, flat_name, flatten, outer_names
from reshard.checkpoint.tensor import Tensor
from reshard.distributed.team import Team
from reshard.errors import InvalidError, ReshardError
from reshard.text import brief
from reshard.training.live import data_loaders, owners
from reshard.training.live.composites import dense_parts, form_of, has_parts, local_of
from reshard.training.live.optimizer_names import named_state, parameters_of
from reshard.training.live.param_groups import MEMBERS, OwnGroups
from reshard.training.live.state import State, is_stateful, is_zero_redundancy
from reshard.training.live.tensors import Describer, LiveTensor, is_tensor
from reshard.training.live.values import is_value, stored_value
from reshard.training.per_rank import PerRank
from reshard.training.ranks.distribution import Distribution, Roster, roster_of

Kind = Literal["shared", "per rank", "members"]  # members: a list to which each pipeline stage adds its parameters
_KINDS = {"shared": "a plain value", "per rank": "a PerRank", "members": "a list of parameter names"}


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
        self.notes = Notes()
        self.loaders: dict[str, object] = {}
        self.composites: dict[str, tuple[EntryPath, torch.Tensor]] = {}  # to be cut into pieces by ``add_pieces``
        self.groups: dict[str, OwnGroups] = {}  # by optimizer
        self.touched: dict[str, bool] = {}  # whether state that a load gave to all ranks has changed on this one

    def add(self, name: str, path: EntryPath, value: Any, *, members: bool = False) -> None:
        if is_tensor(value):
            try:
                self.tensors[name], self.paths[name] = self.describer.describe(name, value), path
            except ReshardError:
                if is_lazy(value) or is_value(value):
                    self.add_value(name, path, None if is_lazy(value) else value)
                elif has_parts(value) and not local_of(value).is_meta:
                    self.composites[name] = path, value
                    self.describer.holding_of(name, value)  # so that the ranks settle what its placements mean
                else:
                    raise
        elif isinstance(value, PerRank):
            own = value.value.state_dict() if is_stateful(value.value) else value.value
            self.add_value(name, path, own, "per rank")
            if is_stateful(value.value) and data_loaders.is_loader(value.value, own):
                self.loaders[name] = value.value
        else:
            by_name = members and all(isinstance(member, str) for member in value)
            self.add_value(name, path, value, "members" if by_name else "shared")

    def add_value(self, name: str, path: EntryPath, value: object, kind: Kind = "shared") -> None:
        try:
            self.values[name] = Value(path, self._rank, [encode(stored_value(name, value))], kind)
        except InvalidError as error:
            raise ReshardError(f"Cannot save the entry {name!r}. {error} Leave it out.") from None

    def add_pieces(self, name: str) -> None:
        """For a tensor that is a subclass of several parts on some rank. On this one, it may be dense or absent."""
        if name in self.tensors:
            self.composites[name] = self.paths.pop(name), self.tensors.pop(name).value
        if name not in self.composites:
            return
        path, tensor = self.composites.pop(name)
        composite = self.notes.composites[name] = Composite(tuple(tensor.shape), {})
        if box := self.describer.own_box(name, tensor):
            key = piece_key(box, composite.shape)
            composite.pieces[key] = Piece(*box, form_of(name, local_of(tensor)))
            for inner, part in dense_parts(local_of(tensor)):
                place = (*path, *filter(None, [key]), *inner)
                self.add(flat_name(place), place, part)

    def remove(self, names: Collection[str]) -> None:
        """With all that lies below them."""
        for entries in (self.tensors, self.paths, self.values) if names else ():
            for name in [name for name in entries if name in names or not set(outer_names(name)).isdisjoint(names)]:
                del entries[name]

    def replace(self, values: Mapping[EntryPath, Any]) -> None:
        self.remove(set(map(flat_name, values)))
        for path, value in values.items():
            for place, inner in flatten({"": value}, is_tensor):
                self.add(flat_name((*path, *place[1:])), (*path, *place[1:]), inner)

    def roster(self, *, take_first: bool) -> Roster:
        return roster_of(self._rank, self.tensors, self.paths, self.tensors if take_first else self.first_copies)

    def reduced(self, distribution: Distribution) -> dict[int, LiveTensor]:
        """This rank's tensors by their numbers in the distribution, with ``Partial`` placements resolved.

        That takes collectives. They run all together and in one order, so no rank can fail and leave the others in one.
        """
        own = ((n, self.tensors[p.name]) for n, p in enumerate(distribution.tensors) if p.name in self.tensors)
        return {number: live.reduced() if live.holding.claim.is_partial else live for number, live in own}


def contents_of(state: State, rank: int, team: Team | None = None) -> Contents:
    """Without a ``team`` there are no notes, and so no place for a tensor subclass of several parts."""
    contents, members = Contents(rank), set()
    for path in state.optimizers:
        named = named_state(state, path)
        state.add(path, named)
        groups = range(len(named["param_groups"]))
        members |= {flat_name((*path, "param_groups", group, key)) for group in groups for key in MEMBERS}
        if team and team.size > 1:
            _note_optimizer(contents, state, path, named, team)
    contents.first_copies.update(name for module in state.modules for name in module.broadcast_buffers())
    for name, (path, value, _, _) in state.entries.items():
        contents.add(name, path, value, members=name in members)
    if team:
        _note_containers(contents, state, team)
    else:
        for name, (_, tensor) in contents.composites.items():
            contents.describer.describe(name, tensor)  # which refuses it
    return contents


def _note_optimizer(contents: Contents, state: State, path: EntryPath, named: dict[str, Any], team: Team) -> None:
    optimizer, name = state.optimizers[path][0], flat_name(path)
    keys = [key for group in named["param_groups"] for key in group["params"]]
    if set(map(type, keys)) <= {str}:
        contents.groups[name] = OwnGroups(state, path, named["param_groups"])
    has, parameters = list(map(bool, map(named["state"].get, keys))), parameters_of(optimizer)
    if owners.is_watched(optimizer):
        names = [flat_name((*path, "state", key)) for key in keys]
        contents.touched |= owners.touched(optimizer, dict(zip(names, parameters, strict=True)))
        if all(has):  # because a load could not know the owners. The steps since then have shown them.
            has = [contents.touched.get(name, True) for name in names]
    if (
        not all(has)
        and not is_zero_redundancy(optimizer)
        and (noted := owners.owners_of(optimizer, parameters, has, team))
    ):
        contents.notes.owners[name] = noted


def _note_containers(contents: Contents, state: State, team: Team) -> None:
    notes = contents.notes
    for module in state.modules:
        versions = {module.plain_module(name): own for name, own in module.metadata.items() if own != FIRST_VERSION}
        if module.metadata:
            notes.add_container(flat_name(module.path), None, versions)
    for name, container in state.typed.items():
        notes.add_container(name, container, getattr(container, "_metadata", None))
    for path, owner in state.objects.items():
        if data_loaders.is_loader(owner, state.statefuls[path][""]):
            contents.loaders[flat_name(path)] = owner
    contents.loaders |= dict.fromkeys(data_loaders.known_by_state(contents.values, contents.loaders))
    notes.loaders = {name: data_loaders.sharing_ranks(loader, team.size) for name, loader in contents.loaders.items()}


def merge_values(a: Values, b: Values, *, take_first: bool) -> Values:
    return a | {name: _merged(name, a[name], value, take_first) if name in a else value for name, value in b.items()}


def _merged(name: str, a: Value, b: Value, take_first: bool) -> Value:
    if a.kind == b.kind == "per rank":
        return a._replace(forms=a.forms + b.forms)
    if a.kind == b.kind == "members":
        return a._replace(forms=[list(dict.fromkeys(a.forms[0] + b.forms[0]))])
    if a.kind != b.kind:
        raise ReshardError(
            f"The entry {name!r} is {_KINDS[a.kind]} on rank {a.rank}, and {_KINDS[b.kind]} on rank {b.rank}. Make it "
            "the same on all ranks, or give each its own name."
        )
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
            raise ReshardError(
                f"The entry {name!r} is a tensor on some ranks, but not on rank {value.rank}. Leave it out where there "
                "is no tensor, or wrap it in PerRank on all ranks."
            )
        if value.kind == "per rank" and len(value.forms) != size:
            raise ReshardError(f"Only some ranks have the PerRank entry {name!r}. Give the others PerRank(None).")
    return {name: value for name, value in values.items() if name not in tensors}


def live_checkpoint(
    tensors: Mapping[str, Tensor], distribution: Distribution, values: Values, notes: Notes
) -> Checkpoint:
    objects = {name: value.decoded for name, value in values.items()}
    paths = distribution.paths | {name: value.path for name, value in values.items()}
    return Checkpoint("live", "the state", as_entries({**tensors, **objects}, paths), stored_notes=notes)
