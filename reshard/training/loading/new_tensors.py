"""Where tensors go that a fresh job does not have yet, such as an average that starts with the first step."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import empty as empty_dtensor

from reshard.checkpoint.tensor import Tensor
from reshard.interop.torch_values import torch_dtype
from reshard.sharding.box import Box, Shape
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.training.live.composites import Assembly, local_of
from reshard.training.live.state import LiveModule
from reshard.training.live.tensors import ORDINARY, Describer, LiveTensor, is_placed
from reshard.training.loading.fit import Fill
from reshard.training.loading.tree import CheckpointTree


def shape_of(stored: Tensor) -> Shape:
    return stored.unpadded_shape or stored.shape


def _cut_dims(stored: Tensor) -> set[int]:
    tiling = stored.spec.tiling(stored.shape)
    return {dim for dim, length in enumerate(tiling[0].lengths) if length < stored.shape[dim]} if len(tiling) else set()


def _on_mesh(stored: Tensor) -> bool:
    return isinstance(stored.spec, MeshShardingSpec)


def _cut(stored: Tensor) -> object:
    return stored.shape, stored.spec.tiling(stored.shape), _on_mesh(stored)


def _memory(local: torch.Tensor) -> object:
    return local.untyped_storage()._cdata, local.storage_offset()


def _runs_of_keys(name: str) -> Iterator[str]:
    keys = name.split(".")
    for length in range(len(keys) - 1, 0, -1):
        yield from (".".join(keys[start : start + length]) for start in range(len(keys) - length + 1))


class Placer:
    """A new tensor goes where those go that were stored in the same shape and cut. The name decides among them."""

    def __init__(
        self, fills: Mapping[str, Fill], modules: Sequence[LiveModule], describer: Describer, ranks: int
    ) -> None:
        self._fills, self._modules, self._describer, self._ranks = fills, modules, describer, ranks
        self.unsure: list[str] = []
        self.assemblies: list[Assembly] = []

    @cached_property
    def _alike(self) -> dict[object, dict[str, LiveTensor]]:
        alike: dict[object, dict[str, LiveTensor]] = {}
        for name, (source, target) in self._fills.items():
            if isinstance(target.value, torch.Tensor) and target.holding.claim.boxes is None:
                alike.setdefault(_cut(source), {}).setdefault(name.partition(".")[2] or name, target)
        return alike

    @cached_property
    def _sources(self) -> dict[object, Tensor]:
        return {_memory(local): source for source, target in self._fills.values() for local in target.locals}

    @cached_property
    def _parameters(self) -> dict[str, torch.Tensor]:
        """By their own names, which hooks may change in a state dict."""
        named = ((module.plain(key), p) for module in self._modules for key, p in module.module.named_parameters())
        return {name: p for name, p in named if type(local_of(p)) in ORDINARY and not is_placed(p)}

    @cached_property
    def _addresses(self) -> set[int]:
        return {local.data_ptr() for _, target in self._fills.values() for local in target.locals}

    def claim(self, tensor: torch.Tensor) -> bool:
        """Whether nothing else is to be read into its memory, as when a master weight is the parameter itself."""
        local = tensor._local_tensor if type(tensor) is DTensor else tensor
        address = local.data_ptr() if type(local) in ORDINARY else 0
        if address and address in self._addresses:
            return False
        self._addresses.add(address)
        return True

    def empty(self, name: str, stored: Tensor) -> torch.Tensor:
        dtype, alike = torch_dtype(stored.dtype), self._alike.get(_cut(stored), {}) if stored.shape else {}
        was_spread = _on_mesh(stored) or bool(_cut_dims(stored))
        model = self._namesake(name, stored, alike)
        if model is None:
            kinds = {live.holding: live.value for live in alike.values()}
            if was_spread and len(kinds) == 1:
                [model] = kinds.values()
            elif any(holding.claim.spec for holding in kinds) or (was_spread and not kinds and self._ranks > 1):
                self.unsure.append(name)
        if model is None:
            return torch.empty(shape_of(stored), dtype=dtype, device="cpu")
        return torch.empty_like(model, dtype=dtype, requires_grad=False)

    def _namesake(self, name: str, stored: Tensor, alike: Mapping[str, LiveTensor]) -> Any:
        for run in _runs_of_keys(name) if stored.shape else ():
            if run in alike:
                return alike[run].value
            parameter = self._parameters.get(run)
            if parameter is not None and parameter.shape == shape_of(stored) and not self.was_plain(stored, parameter):
                return parameter
        return None

    def beside(
        self, name: str, stored: Tensor, dtype: torch.dtype, parameter: DTensor, *, by_torch: bool
    ) -> torch.Tensor:
        """Optimizer state of another shape than its parameter, such as Adafactor's row and column sums."""
        shape, dims = shape_of(stored), _cut_dims(stored)
        if self.was_plain(stored, parameter):
            return torch.empty(shape, dtype=dtype, device=parameter.device)
        follows = {dim for dim in dims if dim < parameter.ndim and shape[dim] == parameter.shape[dim]}
        placements = [p if type(p) is Shard and p.dim in follows else Replicate() for p in parameter.placements]
        if not by_torch and (dims != follows or not (dims or _on_mesh(stored))):
            self.unsure.append(name)
        return empty_dtensor(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)

    def was_plain(self, stored: Tensor, parameter: torch.Tensor) -> bool:
        """Whether it is known to have been a plain tensor while its parameter was a DTensor."""
        if _on_mesh(stored) or (source := self._sources.get(_memory(local_of(parameter)))) is None:
            return False
        return _on_mesh(source) or (source.shape == stored.shape and not _cut_dims(stored) and bool(_cut_dims(source)))

    def assembled(self, assembly: Assembly, parameter: torch.Tensor | None = None) -> torch.Tensor:
        """A tensor subclass, cut as its parameter is."""
        self.assemblies.append(assembly)
        assembly.check()
        if not isinstance(parameter, DTensor) or parameter.shape != assembly.shape:
            return assembly.share(Box.whole(assembly.shape), "cpu" if parameter is None else parameter.device)
        local = parameter._local_tensor
        box = self._describer.own_box(assembly.name, parameter)
        share = assembly.share(box, local.device) if box else torch.empty_like(local, requires_grad=False)
        return wrapped_like(share, parameter)


class OtherStages:
    """What is named after a weight, such as its average, is for the pipeline stage that has the weight."""

    def __init__(self, stored: CheckpointTree, modules: Mapping[str, LiveModule]) -> None:
        """``modules`` are this rank's, by their stored names."""
        self._stored, self._modules = stored, modules

    @cached_property
    def _weights(self) -> dict[str, str]:
        """The stored names of the keys that this rank's modules lack."""
        own = {key for module in self._modules.values() for key in module.state}
        stored = {n.removeprefix(f"{name}."): n for name in self._modules if name for n in self._stored.below(name)}
        return {key: name for key, name in stored.items() if key not in own}

    def includes(self, name: str, unclaimed: Collection[str] = ()) -> bool:
        """Whether the entry is theirs. It is not if the weight is among those that no rank has."""
        weights = self._weights
        return bool(weights) and any(run in weights and weights[run] not in unclaimed for run in _runs_of_keys(name))


def wrapped_like(local: torch.Tensor, model: DTensor) -> torch.Tensor:
    wrapped = DTensor.from_local(local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())
    return wrapped.to(model.device)  # from_local takes an offloaded tensor to the mesh's device
