"""How tensor parallelism has cut each parameter: as a layout says, as the files record, or as its family is cut."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from reshard.checkpoint.computed import reduced
from reshard.checkpoint.stored import ShardedTensor, StoredShard
from reshard.checkpoint.tensor import Tensor, crop
from reshard.documents import blaming
from reshard.errors import InvalidError, ReshardError
from reshard.formats.pytorch.saved.tensors import as_shape
from reshard.formats.ranks.joining import join
from reshard.models.families.registry import model_of
from reshard.models.naming import PackedTensor, packed_tensors
from reshard.sharding.box import Box, Shape, replaced, row_major_strides
from reshard.sharding.mesh import Mesh
from reshard.sharding.rulebook import Rulebook
from reshard.sharding.rules import Rule

# Makes the whole of a parameter, or of some state in its shape, from its name and each rank's part.
Join = Callable[[str, Sequence[Tensor]], Tensor]
_KINDS = ("tp_replicated_parameter", "parameter_with_row_parallelism", "vocabulary_parameter", "parameter_to_average")
_HALVES = "parameter_with_2_sub_params_cat_dim_0"


class _Piece(NamedTuple):
    rank: int
    whole: Box
    local: Box


def _of_pieces(shape: Shape, pieces: Sequence[_Piece], rows: int | None, name: str, parts: Sequence[Tensor]) -> Tensor:
    """``rows`` of a padded vocabulary mean something."""
    shards = [StoredShard(box, f"rank:{rank}/cpu", partial(crop, parts[rank], local)) for rank, box, local in pieces]
    tensor = ShardedTensor(name, shape, parts[0].dtype, shards)
    tensor.unpadded_shape = (rows, *shape[1:]) if rows is not None and rows < shape[0] else None
    return tensor


def copies(name: str, parts: Sequence[Tensor]) -> Tensor:
    box = parts[0].box
    if any(part.shape != box.lengths for part in parts):
        raise InvalidError("each rank should have a copy of it, but their shapes differ")
    return _of_pieces(box.lengths, [_Piece(rank, box, box) for rank in range(len(parts))], None, name, parts)


def _along(dim: int, widths: Sequence[Sequence[int]], shapes: Sequence[Shape], rows: int | None = None) -> Join:
    """The whole is some sections, and each rank holds its width of each in turn."""
    shape = replaced(shapes[0], dim, sum(map(sum, widths)))
    if [replaced(shape, dim, sum(own)) for own in zip(*widths, strict=True)] != list(shapes):
        raise InvalidError(f"the ranks' shapes do not fit its cut of dim {dim}")
    starts = accumulate((width for section in widths for width in section), initial=0)
    pieces, filled = [], [0] * len(shapes)
    for section in widths:
        for rank, width in enumerate(section):
            box = Box.whole(shape).along(dim, next(starts), width)
            pieces.append(_Piece(rank, box, box.along(dim, filled[rank], width)))
            filled[rank] += width
    return partial(_of_pieces, shape, pieces, rows)


class _Patterns:
    """AutoTP writes one for each name, and those are looked up rather than tried in turn."""

    def __init__(self, patterns: Any) -> None:
        self._all = list(patterns or ())
        self._loose = [each for each in self._all if not re.fullmatch(r"\^(\w|\\[.-])+\$", each)]
        self._exact = set(self._all)

    def find(self, name: str) -> str | None:
        if (exact := f"^{re.escape(name)}$") in self._exact:
            return exact
        return next((pattern for pattern in self._loose if re.match(pattern, name)), None)


class RecordedCuts:
    """The ``universal_checkpoint_info`` that AutoTP and Megatron-DeepSpeed save for DeepSpeed's own converter."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        self._info = info
        maps = info.get("affine_map") or {}
        self._maps: Mapping[str, Any] = maps.get("params", {}) if maps.get("version", 1) == 1 else {}
        self._fused = {
            pattern: each for each in info.get("parameter_with_sub_params", ()) for pattern in each["patterns"]
        }
        self._lists = {
            kind: _Patterns(info.get(f"{kind}_patterns")) for kind in (*_KINDS, "autotp_unsupported_parameter")
        }
        self._lists |= {_HALVES: _Patterns(info.get(_HALVES)), "map": _Patterns(self._maps)}
        self._lists["fused"] = _Patterns(self._fused)
        self._lists["stage"] = _Patterns(info.get("pipeline_replicated_parameter_patterns"))

    def counts_on_first_stage(self, name: str) -> bool:
        """Whether it has said that a tied module's parameter counts only on the first stage that has it."""
        return bool(self._lists["stage"].find(name))

    def join(self, name: str, shapes: Sequence[Shape]) -> Join | None:
        found = {kind: patterns.find(name) for kind, patterns in self._lists.items()}
        if found["map"]:
            return _mapped(self._maps[found["map"]], shapes)
        if found["autotp_unsupported_parameter"] or not any(self._info.get(f"{kind}_patterns") for kind in _KINDS):
            return None
        if found["tp_replicated_parameter"]:
            return copies
        if found["parameter_to_average"]:
            return lambda _, parts: reduced(parts, "avg")
        if pattern := found["fused"]:
            return self._sections(pattern, shapes)
        dim, sections = int(bool(found["parameter_with_row_parallelism"])), 2 if found[_HALVES] else 1
        if len(shapes[0]) <= dim:
            return None
        rows = self._info.get("original_vocab_size") if found["vocabulary_parameter"] else None
        return _along(dim, [[shape[dim] // sections for shape in shapes]] * sections, shapes, rows)

    def _sections(self, pattern: str, shapes: Sequence[Shape]) -> Join | None:
        shape, dim = self._fused[pattern]["shape"], self._fused[pattern]["partition_dim"]
        if len(shape) != len(shapes[0]) or not isinstance(shape[dim], tuple | list):
            return None
        even = [[size // len(shapes)] * len(shapes) for size in shape[dim]]
        return _along(dim, self._info.get("sub_param_shard_widths", {}).get(pattern, even), shapes)


def _mapped(affine: Mapping[str, Any], shapes: Sequence[Shape]) -> Join | None:
    """Each piece is an offset and strides in the whole, and in a rank's part. None if one is no plain box of both."""
    shape = as_shape(affine["logical_shape"])
    ranks = {int(rank): each for rank, each in affine["ranks"].items()}
    if {rank: as_shape(each["shard_shape"]) for rank, each in ranks.items()} != dict(enumerate(shapes)):
        raise InvalidError("the ranks' shapes are not those that its recorded cut gives them")
    pieces = []
    for rank, each in ranks.items():
        for piece in each["pieces"]:
            lengths = as_shape(piece["shape"])
            if 0 in lengths:
                continue
            whole, local = _box(shape, lengths, *piece["source"]), _box(shapes[rank], lengths, *piece["dest"])
            if whole is None or local is None or piece.get("scale", 1) != 1:
                return None
            pieces.append(_Piece(rank, whole, local))
    return partial(_of_pieces, shape, pieces, None)


def _box(shape: Shape, lengths: Shape, offset: int, strides: Sequence[int]) -> Box | None:
    if tuple(strides) != row_major_strides(shape) or len(lengths) != len(shape):
        return None
    box = Box(tuple(offset // stride % size for stride, size in zip(strides, shape, strict=True)), lengths)
    return box if box.fits(shape) else None


def by_layout(book: Rulebook, size: int, shapes: Mapping[str, Shape]) -> dict[str, Join]:
    """Its rules name the tensors as they are read."""
    if book.mesh.sizes.get("tp") != size:
        raise InvalidError(f"{book.source} has the mesh {book.mesh}, but the job had tp={size}. Correct the mesh.")
    return {name: partial(_by_rule, rule) for name, rule in book.match(shapes, {}).items()}


def _by_rule(rule: Rule, name: str, parts: Sequence[Tensor]) -> Tensor:
    with blaming(f"{rule.label}, tensor {name!r}"):
        holders = {rank: f"Tensor-parallel rank {rank}" for rank in range(len(parts))}
        return join(name, rule, Mesh({"tp": len(parts)}), dict(enumerate(parts)), holders)


def by_family(config: Mapping[str, Any] | None, shapes: Mapping[str, Shape]) -> dict[str, Join]:
    """For the parameters that the config's family declares, by the model's own names."""
    with suppress(ReshardError):  # the config lacks its family's sizes
        if model := model_of(config):
            return {name: partial(_as_declared, each) for name, each in packed_tensors(model, model.hf, shapes).items()}
    return {}


def _as_declared(declared: PackedTensor, name: str, parts: Sequence[Tensor]) -> Tensor:
    """AutoTP leaves some weights whole that could be cut, such as embeddings. The config has their whole shape."""
    shapes = [part.shape for part in parts]
    if declared.tp is None or shapes[0] == declared.shape:
        whole = copies(name, parts)
    else:
        dim, axes = declared.tp
        even = [[axis.length // len(parts)] * len(parts) for axis in axes]
        uneven = [[sum(shape[dim : dim + 1]) for shape in shapes]]
        whole = _along(dim, even if axes[1:] else uneven, shapes)(name, parts)
    if whole.shape != declared.shape:
        raise InvalidError(f"its parts do not make the {list(declared.shape)} of the model's config")
    return whole
