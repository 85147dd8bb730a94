"""From one framework's tensors to another's, as views: each is taken apart into weights, and those are packed anew.

The optimizer's state follows, as in any step of a recipe.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.computed import Elementwise
from reshard.checkpoint.dtypes import Array
from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError, ReshardError
from reshard.models.families.family import Model
from reshard.models.families.weights import Weight
from reshard.models.naming import Cell, Naming, PackedTensor, Packing, packed_tensors
from reshard.sharding.box import Shape
from reshard.transforms.moves import WITHOUT_OPTIMIZER, Move
from reshard.transforms.padding import unpadded
from reshard.transforms.recipes import geometry
from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.steps.naming import Tie, Untie
from reshard.transforms.reshape import reshape
from reshard.transforms.views import permute

_Key = tuple[Cell, str, str]  # with a role and a kind
_MASTERS = ("param", "fp32_param", "master_param", "fp32")
_UNMOVED_BY_OFFSETS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "step")


def parameter_shapes(checkpoint: Checkpoint) -> dict[str, Shape]:
    following = checkpoint.roles.followers
    return {name: t.unpadded_shape or t.shape for name, t in checkpoint.tensors.items() if name not in following}


def translate(run: Run, model: Model, source: Naming, target: Naming) -> None:
    """Move every tensor that ``source`` knows. Any other is left unaccounted for, and an absent one stays absent."""
    sources = packed_tensors(model, source, parameter_shapes(run.checkpoint))
    sections = {"head", *(stored.cells[0].section for stored in sources.values())}
    if copies := _take_copies(sources):
        known = packed_tensors(model, source) | sources
        for name, copy in copies.items():
            owner = _owner(model, copy, known)
            Tie(tie=name, owner=owner).apply(run)
            sources[owner] = known[owner]

    targets = packed_tensors(model, target)
    copies = _take_copies(targets)
    moves, before = list(_moves(sources, targets, target.framework)), run.checkpoint.tensors
    run.move(moves)
    for name in (move.sources[0] for move in moves if move.change is None):
        _check_shape(name, before[name], sources[name])
    for name in (name for move in moves for name in move.targets):
        weight = targets[name].weights[0]
        offset = target.offsets.get(weight.role, 0) - source.offsets.get(weight.role, 0)
        if offset and weight.kind == "weight":
            run.checkpoint = _with_offset(run.checkpoint, name, offset)
    for name, copy in copies.items():
        if (owner := _owner(model, copy, targets)) in run.checkpoint.tensors and copy.cells[0].section in sections:
            Untie(untie=name, owner=owner).apply(run)


def _take_copies(tensors: dict[str, PackedTensor]) -> dict[str, PackedTensor]:
    """Removes and returns those that are tied to another."""
    return {name: tensors.pop(name) for name in [name for name, t in tensors.items() if t.weights[0].copy_of]}


def _owner(model: Model, copy: PackedTensor, tensors: Mapping[str, PackedTensor]) -> str:
    weight = copy.weights[0]
    while weight.copy_of:
        weight = model.weights[weight.copy_of, weight.kind]
    return [name for name, stored in tensors.items() if stored.weights[0] == weight][-1]


def _keys(stored: PackedTensor) -> list[_Key]:
    return [(cell, weight.role, weight.kind) for cell in stored.cells for weight in stored.weights]


def _moves(sources: Mapping[str, PackedTensor], targets: Mapping[str, PackedTensor], framework: str) -> Iterator[Move]:
    """One move for each set of sources and targets that are made of the same weights."""
    source_of = {key: name for name, stored in sources.items() for key in _keys(stored)}
    target_of = {key: name for name, stored in targets.items() for key in _keys(stored)}
    done: set[str] = set()
    for first in sources:
        if first in done:
            continue
        done.add(first)
        taken, made = [first], dict[str, PackedTensor]()
        for name in taken:  # it grows
            for key in _keys(sources[name]):
                if key not in target_of:
                    raise ReshardError(f"{framework} has no place for {name!r}. Leave it out with --exclude.")
                if (goal := target_of[key]) not in made:
                    made[goal] = targets[goal]
                    needed = dict.fromkeys(
                        _source(source_of, other, name, targets[goal]) for other in _keys(made[goal])
                    )
                    taken += [other for other in needed if other not in done]
                    done.update(needed)
        parts = [sources[name] for name in taken]
        if len(made) == 1 and parts == list(made.values()):  # a mere rename, which keeps the tensor's shards
            yield Move((first,), tuple(made))
        else:
            yield Move(tuple(taken), tuple(made), partial(_repacked, parts, list(made.values())))


def _source(source_of: Mapping[_Key, str], key: _Key, beside: str, target: PackedTensor) -> str:
    if key not in source_of:
        cell, role, kind = key
        name = next(weight.hf for weight in target.weights if weight.role == role).replace("{expert}", str(cell.expert))
        where = "" if cell.layer is None else f" of layer {cell.layer}"
        raise ReshardError(f"{beside!r} is joined with {name}.{kind}{where}, which is missing. Take both or neither.")
    return source_of[key]


def _check_shape(name: str, tensor: Tensor, stored: PackedTensor) -> None:
    """Unpacking says which of the model's sizes does not fit."""
    if (tensor.unpadded_shape or tensor.shape) != stored.shape:
        try:
            dict(_unpack(unpadded(tensor), stored))
        except InvalidError as error:
            raise InvalidError(f"{name!r}: {error}") from None


def _repacked(
    sources: Sequence[PackedTensor], targets: Sequence[PackedTensor], tensors: Sequence[Tensor]
) -> list[Tensor]:
    weights: dict[_Key, Tensor] = {}
    for tensor, stored in zip(tensors, sources, strict=True):
        weights.update(_unpack(unpadded(tensor), stored))
    return [_pack(weights, stored) for stored in targets]


def _unpack(tensor: Tensor, stored: PackedTensor) -> Iterator[tuple[_Key, Tensor]]:
    if len(tensor.shape) != len(stored.shape):
        raise InvalidError(f"The shape {list(tensor.shape)} should be {list(stored.shape)}.")
    cells = [tensor]
    for what, length in stored.stacks.items():
        if cells[0].shape[0] != length:
            raise InvalidError(f"The stack has {cells[0].shape[0]} tensors, but {what} is {length}.")
        cells = [inner for outer in cells for inner in geometry.unstack(outer, 0)]
    for cell, packed in zip(stored.cells, cells, strict=True):
        for weight, part in zip(stored.weights, _split(packed, stored.packing), strict=True):
            _check_weight(weight, part)
            yield (cell, weight.role, weight.kind), part


def _split(tensor: Tensor, packing: Packing) -> Iterator[Tensor]:
    if packing.transposed:
        tensor = _transposed(tensor)
    if packing.then:
        tensor = packing.then.unpack(tensor, packing.joined_shape)
    sizes = [shape[0] for shape in packing.part_shapes]
    parts = geometry.split(tensor, 0, sizes, packing.groups) if len(sizes) > 1 else [tensor]
    for weight, form, part in zip(packing.weights, packing.forms, parts, strict=True):
        yield form.unpack(part, weight.shape) if form else part


def _check_weight(weight: Weight, tensor: Tensor) -> None:
    if tensor.shape != weight.shape:
        name, axes = f"{weight.hf}.{weight.kind}".rstrip("."), ", ".join(axis.name for axis in weight.axes)
        raise InvalidError(f"{name!r} has the shape {list(tensor.shape)}, but [{axes}] is {list(weight.shape)}.")


def _pack(weights: Mapping[_Key, Tensor], stored: PackedTensor) -> Tensor:
    cells = [_joined([weights[cell, w.role, w.kind] for w in stored.weights], stored.packing) for cell in stored.cells]
    return reshape(geometry.stack(cells, 0), stored.shape) if stored.stacks else cells[0]


def _joined(parts: Sequence[Tensor], packing: Packing) -> Tensor:
    formed = [form.pack(part) if form else part for part, form in zip(parts, packing.forms, strict=True)]
    tensor = geometry.fuse(formed, 0, packing.groups) if len(formed) > 1 else formed[0]
    if packing.then:
        tensor = packing.then.pack(tensor)
    return _transposed(tensor) if packing.transposed else tensor


def _transposed(tensor: Tensor) -> Tensor:
    dims = list(range(len(tensor.shape)))
    return permute(tensor, [*dims[:-2], dims[-1], dims[-2]])


def _with_offset(checkpoint: Checkpoint, parameter: str, offset: float) -> Checkpoint:
    """A master weight moves with its parameter. Gradients stay the same, and so do their moments."""

    def add(values: Array, out: Array) -> None:
        np.copyto(out, values.astype(np.float64) + offset, casting="unsafe")

    names = [parameter]
    for name, state in checkpoint.roles.states.items():
        if state.parameter == parameter and name in checkpoint.tensors and state.kind not in _UNMOVED_BY_OFFSETS:
            if state.kind not in _MASTERS:
                raise ReshardError(
                    f"{parameter!r} changes by {offset:+}, and it is not known what that means for {name!r}. "
                    f"{WITHOUT_OPTIMIZER}"
                )
            names.append(name)
    return checkpoint.with_values({name: Elementwise(add, offset, checkpoint.tensors[name]) for name in names})
