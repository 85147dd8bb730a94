"""The strict even split of TPU jobs, and of rank files that record no shapes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from reshard.errors import InvalidError
from reshard.sharding.box import Shape, replaced
from reshard.sharding.specs import positive_dim

_DEFAULTS = {"number_of_shards": 1, "shard_dimension": 0, "number_of_partitions": 1}


class ShardingPolicy:
    """Cuts ``shard_dimension`` into ``number_of_shards`` equal shards, and refuses a shape that does not divide.

    Fields may be set later, or by ``merge``, until ``freeze``. One that is unset counts as 1 shard, or dim 0.
    ``number_of_partitions`` is a further even cut of each shard, over the cores that work on it together.
    """

    def __init__(
        self,
        number_of_shards: int | None = None,
        shard_dimension: int | None = None,
        number_of_partitions: int | None = None,
    ) -> None:
        self._fields: dict[str, int] = {}
        self._frozen = False
        for field, value in zip(_DEFAULTS, (number_of_shards, shard_dimension, number_of_partitions), strict=True):
            if value is not None:
                self._set({field: value})

    @property
    def number_of_shards(self) -> int | None:
        return self._fields.get("number_of_shards")

    @property
    def shard_dimension(self) -> int | None:
        return self._fields.get("shard_dimension")

    @property
    def number_of_partitions(self) -> int:
        return self._get("number_of_partitions")

    @property
    def frozen(self) -> bool:
        return self._frozen

    def set_number_of_shards(self, number_of_shards: int) -> None:
        self._set({"number_of_shards": number_of_shards})

    def set_shard_dimension(self, shard_dimension: int) -> None:
        self._set({"shard_dimension": shard_dimension})

    def set_number_of_partitions(self, number_of_partitions: int) -> None:
        self._set({"number_of_partitions": number_of_partitions})

    def freeze(self) -> None:
        """Give the unset fields their defaults, and refuse any later change."""
        self._fields, self._frozen = _DEFAULTS | self._fields, True

    def merge(self, other: ShardingPolicy) -> None:
        """Take over the fields that ``other`` has set. A conflict with a frozen policy changes nothing."""
        self._set(other._fields)

    def get_sharded_shape(self, shape: Sequence[int], shard_index: int | None = None) -> Shape:
        """The shape of a shard. It is the same for each ``shard_index``."""
        shards = self._get("number_of_shards")
        if shard_index is not None and not 0 <= shard_index < shards:
            raise InvalidError(f"There is no shard {shard_index} among {shards}. Use 0 to {shards - 1}.")
        if shards == 1:
            return tuple(shape)
        dim = positive_dim(self._get("shard_dimension"), shape)
        if shape[dim] % shards:
            raise InvalidError(
                f"Dim {dim} of the shape {list(shape)} does not divide into {shards} equal shards. "
                "Pad it, or use a number of shards that divides it."
            )
        return replaced(tuple(shape), dim, shape[dim] // shards)

    def get_unsharded_shape(self, shapes: Iterable[Sequence[int]]) -> Shape:
        """The shape of the whole tensor, from the shapes of all its shards."""
        given, shards = [tuple(shape) for shape in shapes], self._get("number_of_shards")
        if len(given) != shards:
            raise InvalidError(
                f"The policy has {shards} shards, but {len(given)} shapes were given. Give one for each."
            )
        for shape in given:
            if shape != given[0]:
                raise InvalidError(f"Shards of the shapes {list(given[0])} and {list(shape)} are no even split.")
        return self._multiplied(given[0], shards)

    def get_unpartitioned_shape(self, shape: Sequence[int]) -> Shape:
        """The shape of a shard, from the shape of one of its partitions."""
        return self._multiplied(tuple(shape), self.number_of_partitions)

    def _multiplied(self, shape: Shape, parts: int) -> Shape:
        if parts == 1:
            return shape
        dim = positive_dim(self._get("shard_dimension"), shape)
        return replaced(shape, dim, shape[dim] * parts)

    def _get(self, field: str) -> int:
        return self._fields.get(field, _DEFAULTS[field])

    def _set(self, fields: dict[str, int]) -> None:
        for field, value in fields.items():
            is_count = field != "shard_dimension"
            if not isinstance(value, int) or isinstance(value, bool) or (is_count and value < 1):
                raise InvalidError(f"{field} must be a whole number{' of 1 or more' * is_count}, not {value!r}.")
            if self._frozen and value != self._fields[field]:
                raise InvalidError(
                    f"Cannot set {field} to {value}: the policy is frozen with {self._fields[field]}. Make a new one."
                )
        self._fields |= fields

    def __repr__(self) -> str:
        return f"ShardingPolicy({', '.join(f'{field}={value}' for field, value in self._fields.items())})"
