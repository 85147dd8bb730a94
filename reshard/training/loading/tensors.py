"""Which stored tensor fills each tensor of a state, or takes its place."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from reshard.checkpoint.computed import agreed
from reshard.checkpoint.objects import RankValues, TensorValue
from reshard.checkpoint.shards import in_memory
from reshard.checkpoint.tensor import Tensor
from reshard.errors import ReshardError
from reshard.interop.torch_values import torch_dtype
from reshard.models.names import EXTRA_STATE
from reshard.models.ties import HEAD, with_tied_head
from reshard.sharding.box import Box, Shape
from reshard.text import brief
from reshard.training.live.composites import Assembly, has_parts, local_of
from reshard.training.live.state import StateEntry
from reshard.training.live.tensors import LiveTensor, is_placed, is_tensor
from reshard.training.live.values import is_value, saved_per_rank
from reshard.training.loading.fit import Fill, fitted, number_as, other_shape
from reshard.training.loading.new_tensors import shape_of
from reshard.training.loading.objects import ObjectLoad
from reshard.training.loading.pending import PendingLoad
from reshard.transforms.quantization.guards import check_loadable


def _stays_tied(entry: StateEntry, owner: ObjectLoad, other: ObjectLoad | None) -> bool:
    """A matrix that one object has under two names is taken for the tied weight of a model that it stands for."""
    if not isinstance(entry.value, torch.Tensor) or is_placed(entry.value):  # for which no other can be made
        return True
    return owner is other and entry.value.ndim > 1 and type(entry.place[-1]) is str


class TensorMatching:
    def __init__(self, load: PendingLoad) -> None:
        self._load, self._stored, self._entries = load, load.stored, load.state.entries
        self.later: list[str] = []  # matched as values, when it is known where the tensors lie

    def match(self) -> list[str]:
        """Returns the names of the entries that are no tensors."""
        tied: dict[Hashable, dict[str, LiveTensor]] = {}
        values, unusual = [], []
        for name, entry in self._entries.items():
            # A module's extra state is whatever it likes, often bytes of another length each time.
            if not is_tensor(entry.value) or (name.endswith(EXTRA_STATE) and type(entry.value) is torch.Tensor):
                values.append(name)
                continue
            try:
                live = self._load.describer.describe(name, entry.value)
            except ReshardError as error:
                unusual.append((name, error))
            else:
                tied.setdefault(live.memory, {})[name] = live
        dtypes = {self._load.stored_name(name): live.dtype for names in tied.values() for name, live in names.items()}
        check_loadable(self._stored.checkpoint, dtypes.get)
        copied = set[str]().union(*(module.copied for module in self._load.modules))
        for sharing in tied.values():
            if names := sharing if len(sharing) == 1 else self._still_tied(sharing):
                self._match_tensor(names, bool(copied) and not copied.isdisjoint(names))
        for name, refusal in unusual:
            self._match_unusual(name, refusal, name in copied)
        return values

    def _source(self, name: str, target: LiveTensor) -> Tensor | None:
        """The stored entry as a tensor, if it is one or stands for one."""
        stored, entry, name = self._stored, self._entries[name], self._load.stored_name(name)
        if name in stored.checkpoint.tensors:
            return stored.tensor(name)
        if not stored.has(name) or name not in stored:  # asking opens a dict that is stored as one value
            return None
        value = stored.raw(name)
        if isinstance(value, RankValues):
            raise saved_per_rank(name)
        if isinstance(value, TensorValue):
            return in_memory(value.array)
        if self._load.has_numbers and self._load.owner(entry):
            return None
        if isinstance(value, int | float) and (target.dtype.is_castable or isinstance(value, int)):
            return number_as(name, value, target.dtype)
        return None

    def _implied_head(self, name: str) -> Tensor | None:
        checkpoint = self._stored.checkpoint
        head = with_tied_head(checkpoint, name).tensors.get(name) if name.endswith(HEAD) else None
        self._stored.used.update(other for other, tensor in checkpoint.tensors.items() if head and tensor is head)
        return head

    def _still_tied(self, names: Mapping[str, LiveTensor]) -> dict[str, LiveTensor]:
        """A fresh object may have one tensor in several places, such as its best and last loss, which part later."""
        owners = {name: self._load.owner(self._entries[name]) for name in names}
        tied, filled = {}, None
        for name in sorted(names, key=lambda name: owners[name] is not None):
            entry, owner, live = self._entries[name], owners[name], names[name]
            source = self._source(name, live)
            if owner and not source and self._stored.has(self._load.stored_name(name)):
                self.later.append(name)
            elif owner and source and filled and source is not filled[0] and not _stays_tied(entry, owner, filled[1]):
                self._hand_over({name: live}, source)
            elif not owner or source or not owner.leave_out(entry, self._load.read, strict=self._load.strict):
                tied[name], filled = live, filled or (source and (source, owner))
        return tied

    def _match_tensor(self, names: Mapping[str, LiveTensor], copied: bool) -> None:
        """Fill one tensor from whichever of its names are stored."""
        first, target = next(iter(names.items()))
        sources = {source: name for name in names if (source := self._source(name, target))}
        if not sources and (head := self._implied_head(self._load.stored_name(first))):
            sources = {head: first}
        if not sources:
            self._match_without_source(names, copied)
            return
        advice = "They are tied in this job: untie them, or leave one of them out with exclude=."
        source, claim = next(iter(sources)), target.holding.claim
        if (copied and claim.boxes is None) or (
            (source.dtype is not target.dtype or source.shape != claim.shape) and self._would_spoil(names, source)
        ):
            self._hand_over(names, agreed(list(sources), list(sources.values()), advice))
            return
        of_module = self._load.is_of_module(self._entries[first])
        copies = [fitted(name, source, target, of_module=of_module) for source, name in sources.items()]
        self._load.fills[first] = Fill(agreed(copies, list(sources.values()), advice), target)

    def _would_spoil(self, names: Mapping[str, LiveTensor], source: Tensor) -> bool:
        """Whether objects own the tensor, and filling it would hide the stored shape or values from them."""
        target, entries = next(iter(names.values())), self._entries
        if target.holding.claim.boxes is not None or not all(
            n in entries and self._load.owner(entries[n]) for n in names
        ):
            return False
        widened = (
            source.dtype.is_castable and target.dtype.is_castable and source.dtype.itemsize < target.dtype.itemsize
        )
        exact = source.dtype is target.dtype or widened or isinstance(target.value, DTensor)
        return not exact or target.holding.claim.shape not in (source.shape, source.unpadded_shape)

    def _hand_over(self, names: Mapping[str, Any], source: Tensor) -> None:
        """Give the owners a new tensor as it is stored, in place of their own."""
        first = next(iter(names))
        own, dtype = self._entries[first].value, torch_dtype(source.dtype)
        if isinstance(own, DTensor) and own.shape == shape_of(source) and not has_parts(own):
            new = torch.empty_like(own, dtype=dtype, requires_grad=False)
        else:  # modules are used to tensors on the CPU, and other objects keep what they are given
            device = own.device if self._load.owner(self._entries[first]) else "cpu"
            new = torch.empty(shape_of(source), dtype=dtype, device=device)
        self._load.fill(first, source, new)
        for name in names:
            self._give(self._entries[name], new)

    def _give(self, entry: StateEntry, value: Any) -> None:
        if owner := self._load.owner(entry):
            owner.replace(entry.place, value)
        elif self._load.is_of_module(entry):
            self._load.changes.append(partial(entry.assign, value))

    def _match_without_source(self, names: Mapping[str, LiveTensor], copied: bool) -> None:
        stored, entries = self._stored, self._entries
        for name, target in names.items():
            if self._load.stored_name(name) not in stored:
                continue
            if assembly := stored.assembly(self._load.stored_name(name)):
                self._assemble(name, assembly, target.holding.claim.shape, target.parts)
            elif self._load.owner(entries[name]) or copied:
                self.later += names
            else:
                value = brief(stored.raw(self._load.stored_name(name)))
                raise ReshardError(f"{name!r} is a tensor in the state, but {value} in the checkpoint. Rename one.")
            return
        for name in names:
            if self._load.owner(entries[name]):
                self.later.append(name)
            else:
                self._load.lacks(name, entries[name])

    def _match_unusual(self, name: str, refusal: ReshardError, copied: bool) -> None:
        """A tensor that is no plain memory: lazy, sparse, quantized, or a subclass of several parts."""
        stored, entry, stored_name = self._stored, self._entries[name], self._load.stored_name(name)
        own, source = entry.value, stored.checkpoint.tensors.get(stored_name)
        if has_parts(own) and not local_of(own).is_meta:
            assembly = Assembly.around(name, stored.tensor(stored_name)) if source else stored.assembly(stored_name)
            if assembly is None:
                self._load.lacks(name, entry)
                return
            self._load.describer.holding_of(name, own)  # so that the ranks settle what its placements mean

            def parts() -> dict[Box, torch.Tensor]:
                return {box: local_of(own)} if (box := self._load.describer.own_box(name, own)) else {}

            self._assemble(name, assembly, tuple(own.shape), parts)
        elif is_lazy(own) and source and (copied or self._load.owner(entry)):
            self._hand_over({name: own}, stored.tensor(stored_name))
        elif is_lazy(own) and not source:
            if stored_name not in stored or stored.raw(stored_name) is not None:  # None if it was lazy then too
                self._load.lacks(name, entry)
        elif is_value(own) and not source:
            self.later.append(name)
        else:
            raise refusal

    def _assemble(
        self, name: str, assembly: Assembly, shape: Shape | None, parts: Callable[[], Mapping[Box, Any]]
    ) -> None:
        if shape is not None and shape != assembly.shape:
            raise other_shape(name, assembly.shape, shape)
        assembly.check()
        self._load.changes.append(lambda: assembly.fill(parts()))
