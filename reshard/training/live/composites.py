"""Tensor subclasses that are made of several tensors, taken apart and put together by their own protocols."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from reshard.checkpoint.notes import Form
from reshard.checkpoint.objects import Opaque, decode, encode
from reshard.checkpoint.paths import EntryPath
from reshard.checkpoint.tensor import Tensor
from reshard.engine.arrays import read_array
from reshard.errors import ReshardError, parsing
from reshard.interop.torch_values import torch_tensor
from reshard.sharding.box import Box, Shape, row_major_strides
from reshard.sharding.tiling import CoverageError, tile
from reshard.training.live.values import live_value, stored_value

ReadPiece = Callable[[Any], torch.Tensor]  # is given a live tensor of the same kind, or None


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def has_parts(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and hasattr(local_of(tensor), "__tensor_flatten__")


def _flattened(tensor: Any) -> tuple[dict[str, Any], Any]:
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def _unflattened(subclass: Any, parts: dict[str, Any], context: Any, shape: Shape) -> torch.Tensor:
    tensor: torch.Tensor = subclass.__tensor_unflatten__(parts, context, torch.Size(shape), row_major_strides(shape))
    return tensor


def dense_parts(tensor: torch.Tensor) -> Iterator[tuple[EntryPath, torch.Tensor]]:
    if not has_parts(tensor):
        yield (), tensor
        return
    for key, part in _flattened(tensor)[0].items():
        yield from (((key, *path), dense) for path, dense in dense_parts(part))


def _class_name(tensor: object) -> str:
    return f"{type(tensor).__module__}:{type(tensor).__qualname__}"


def form_of(name: str, tensor: torch.Tensor) -> Form | None:
    if not has_parts(tensor):
        return None
    parts, context = _flattened(tensor)
    forms = {key: form_of(name, part) for key, part in parts.items()}
    return Form(_class_name(tensor), tuple(tensor.shape), encode(stored_value(name, context, quiet=True)), forms)


def rebuilt(name: str, form: Form | None, read: Callable[[str], Any], allow_pickle: bool, like: Any) -> Any:
    """The class must be one that the job has imported: a checkpoint's word is no reason to run a module."""
    if form is None:
        return read(name)
    module, _, inner_name = form.subclass.partition(":")
    subclass: Any = type(like) if _class_name(like) == form.subclass else sys.modules.get(module)
    for key in () if subclass is type(like) else inner_name.split("."):
        subclass = vars(subclass).get(key) if hasattr(subclass, "__dict__") else None
    if not (isinstance(subclass, type) and issubclass(subclass, torch.Tensor)):
        raise ReshardError(f"{name!r} is a {inner_name}. Import {module} before loading, or leave the entry out.")
    with parsing(f"The note on {name!r}", "a tensor subclass's context"):
        context = decode(form.context)
    if isinstance(context, Opaque) and not allow_pickle and subclass is type(like):
        context = _flattened(like)[1]
    else:
        context = live_value(name, context, allow_pickle=allow_pickle)
    parts = {
        key: rebuilt(f"{name}.{key}", inner, read, allow_pickle, getattr(like, key, None))
        for key, inner in form.parts.items()
    }
    try:
        return _unflattened(subclass, parts, context, form.shape)
    except Exception as error:
        raise ReshardError(
            f"A {inner_name} cannot be made of the parts of {name!r} ({error!r}). Leave them uncast and under their "
            "names, and use the release of its library that saved them."
        ) from error


class Assembly:
    """A stored tensor that comes in pieces, each of which is read whole."""

    def __init__(self, name: str, shape: Shape, pieces: Sequence[tuple[Box, ReadPiece]]) -> None:
        self.name, self.shape, self._pieces = name, shape, pieces
        self.lost_form = False  # whether some share could only be given as plain numbers

    @staticmethod
    def of(name: str, tensor: torch.Tensor) -> Assembly:
        return Assembly(name, tuple(tensor.shape), [(Box.whole(tensor.shape), lambda _: tensor)])

    @staticmethod
    def around(name: str, stored: Tensor) -> Assembly:
        """A dense tensor, for a subclass to be filled from."""
        return Assembly(name, stored.shape, [(stored.box, lambda _: torch_tensor(read_array(name, stored)))])

    def check(self) -> None:
        check_covered(self.name, self.shape, [box for box, _ in self._pieces])

    def share(self, box: Box, device: torch.device | str = "cpu", like: Any = None) -> torch.Tensor:
        found = [(own, common, read(like)) for own, read in self._pieces if (common := own.intersect(box))]
        with suppress(Exception):  # a subclass raises what it likes for a cut that it cannot make
            cuts = sorted(
                ((common, _cut(piece, common.within(own))) for own, common, piece in found), key=itemgetter(0)
            )
            return _mapped(_joined(cuts, box), partial(torch.Tensor.to, device=device, copy=True))
        self.lost_form |= any(has_parts(piece) for _, _, piece in found)
        out = torch.empty(box.lengths, dtype=found[0][2].dtype if found else None, device=device)
        for own, common, piece in found:
            out[common.within(box).slices] = _dense(piece)[common.within(own).slices]
        return out

    @torch.no_grad()
    def fill(self, targets: Mapping[Box, torch.Tensor]) -> None:
        for box, target in targets.items():
            share = self.share(box, target.device, target)
            ours, theirs = dict(dense_parts(target)), dict(dense_parts(share))
            if type(share) is type(target) and _outline(ours) == _outline(theirs):
                for path, part in ours.items():
                    part.copy_(theirs[path])
            else:
                target.copy_(share if has_parts(target) else _dense(share))


def check_covered(name: str, shape: Shape, boxes: Sequence[Box]) -> None:
    try:
        tile(shape, tuple(boxes))
    except CoverageError as error:
        raise ReshardError(f"Tensor {name!r} {error}. All ranks that hold a part of it must save it.") from None


def _outline(parts: dict[EntryPath, torch.Tensor]) -> dict[EntryPath, object]:
    return {path: (part.shape, part.dtype) for path, part in parts.items()}


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if not has_parts(tensor):
        return tensor
    if type(tensor).dequantize is not torch.Tensor.dequantize:
        return tensor.dequantize()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _mapped(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    if not has_parts(tensor):
        return change(tensor)
    parts, context = _flattened(tensor)
    changed = {key: _mapped(part, change) for key, part in parts.items()}
    return _unflattened(type(tensor), changed, context, tuple(tensor.shape))


def _cut(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    for dim, (offset, length) in enumerate(zip(*box, strict=True)):
        if length != tensor.shape[dim]:
            tensor = tensor.narrow(dim, offset, length)
    return tensor


def _joined(cuts: Sequence[tuple[Box, torch.Tensor]], box: Box) -> torch.Tensor:
    """Subclasses can be sliced, but seldom concatenated. A trial slice shows along which dims their parts grow."""
    (own, first), tensors = cuts[0], [tensor for _, tensor in cuts]
    if len(cuts) == 1:
        return first
    [dim] = (dim for dim, length in enumerate(own.lengths) if length != box.lengths[dim])
    (parts, context), trial, joined = _flattened(first), _trial_slice(first, dim), {}
    for key, part in parts.items():
        grows = [d for d, length in enumerate(getattr(trial, key).shape) if length != part.shape[d]]
        joined[key] = torch.cat([getattr(tensor, key) for tensor in tensors], *grows) if grows else part
    if type(context) in (list, tuple):  # which may repeat the shape
        context = type(context)(torch.Size(box.lengths) if item == own.lengths else item for item in context)
    whole = _unflattened(type(first), joined, context, box.lengths)
    for common, tensor in cuts:
        again = zip(dense_parts(_cut(whole, common.within(box))), dense_parts(tensor), strict=True)
        if whole.shape != box.lengths or not all(torch.equal(_bytes(a), _bytes(b)) for (_, a), (_, b) in again):
            raise ValueError("the joined tensor does not hold its pieces")
    return whole


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _trial_slice(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    for length in range(1, tensor.shape[dim]):
        with suppress(Exception):
            return tensor.narrow(dim, 0, length)
    raise ValueError("it cannot be sliced")
