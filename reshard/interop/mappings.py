"""A mapping of lazy tensors, torch tensors and values, as a checkpoint."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, Entry, Value
from reshard.checkpoint.dtypes import Array, dtype_named
from reshard.checkpoint.objects import TensorValue, TorchValue, encode, map_values
from reshard.checkpoint.paths import flat_name, flatten
from reshard.checkpoint.shards import in_memory
from reshard.checkpoint.tensor import Tensor
from reshard.documents import blaming
from reshard.engine.plan import Plan
from reshard.engine.sink import Transfer
from reshard.errors import InvalidError
from reshard.interop.applied import Applied
from reshard.interop.function_digest import Digests
from reshard.interop.lazy import LazyTensor, OpenCheckpoint
from reshard.interop.torch_values import bits_of
from reshard.storage.places import PathLike


def checkpoint_of(source: Mapping[Any, Any]) -> tuple[Checkpoint, set[PathLike]]:
    """Also returns the places that its lazy tensors were opened from."""
    if isinstance(source, OpenCheckpoint):
        return source._checkpoint, set(source._places)
    entries, places = {}, set[PathLike]()
    by_memory: dict[object, Tensor] = {}
    for path, item in flatten(source, lambda item: isinstance(item, LazyTensor) or _is_torch(item, "Tensor")):
        name, value = flat_name(path), None
        with blaming(f"The entry {name!r}"):
            if lazy := as_lazy(name, item):
                places |= lazy._places
                value = by_memory.setdefault(_memory(item), lazy._tensor)
            entries[name] = Entry(path if len(path) > 1 else (), value or _object(item))
    if not entries:
        raise InvalidError("The source is an empty mapping. Give it at least one tensor.")
    checkpoint = Checkpoint("mapping", "a mapping", entries)
    _FunctionKeys().give(checkpoint.tensors.values())
    return checkpoint, places


def as_lazy(name: str, item: Any) -> LazyTensor | None:
    """None if it is no tensor."""
    if not _is_torch(item, "Tensor"):
        return item if isinstance(item, LazyTensor) else None
    return LazyTensor(name, in_memory(_checked_bits(item), dtype_named(item.dtype)))


def _is_torch(item: object, *kinds: str) -> bool:
    """Nothing is torch's unless torch has been imported."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, tuple(getattr(torch, kind) for kind in kinds))


def _checked_bits(tensor: Any) -> Array:
    import torch

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise InvalidError(f"A {type(tensor).__name__} is no plain tensor. To write a job's state, use reshard.save.")
    if tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        raise InvalidError(
            "A tensor that is sparse, quantised or on the meta device has no plain elements to write. "
            "Give a dense one that has values."
        )
    return bits_of(tensor)


def _memory(item: Any) -> object:
    """The same for tensors that are tied."""
    if isinstance(item, LazyTensor):
        return item._tensor
    view = item.dtype, item.shape, item.stride(), item.is_conj(), item.is_neg()
    return item.device, item.data_ptr() or object(), *view


def _object(item: object) -> Value:
    def stored(inner: Any) -> object:
        if _is_torch(inner, "Tensor"):
            return TensorValue(_checked_bits(inner).view(dtype_named(inner.dtype).numpy))
        if _is_torch(inner, "Size"):
            return TorchValue("size", tuple(inner))
        if _is_torch(inner, "dtype", "device"):
            return TorchValue(type(inner).__name__, str(inner).removeprefix("torch."))
        return inner

    encode(value := map_values(item, stored))  # refuses what would need a pickle
    return lambda: value


class _FunctionKeys:
    """Made anew for each run, as the values that a function uses may have changed since the last."""

    def __init__(self) -> None:
        self._digest, self._seen = Digests(self._stand_in), set[Tensor]()

    def give(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self._seen:
                self._seen.add(tensor)
                if isinstance(tensor, Applied):
                    tensor.key = self._digest(tensor.function)
                self.give(tensor.inputs)

    def _stand_in(self, value: Any) -> list[object] | None:
        """For the tensors that a function uses from outside."""
        if isinstance(value, OpenCheckpoint):
            return [self._fingerprint(value._checkpoint.tensors)]
        if isinstance(value, LazyTensor):
            return [self._fingerprint({"": value._tensor})]
        return [str(value.dtype), _checked_bits(value)] if _is_torch(value, "Tensor") else None

    def _fingerprint(self, tensors: Mapping[str, Tensor]) -> str:
        self.give(tensors.values())
        return Plan([Transfer(name, tensor, None) for name, tensor in tensors.items()]).fingerprint
