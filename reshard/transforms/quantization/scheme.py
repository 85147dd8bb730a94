"""What a scheme declares."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError
from reshard.transforms.quantization.projections import Kept
from reshard.transforms.quantization.settings import Settings
from reshard.transforms.quantization.weight import Axes

Tensors = dict[str, Tensor]


class StoredWeight(NamedTuple):
    """One weight, as a scheme's ``read`` is shown it."""

    weight: str  # the name that the plain model has for it
    leaf: str  # the last word of the codes' name
    codes: Tensor
    sides: Mapping[str, Tensor]  # by role: the last word of the name, less any ``weight_`` before it
    settings: Settings

    def side(self, role: str) -> Tensor:
        if role not in self.sides:
            raise InvalidError(f"it has no {role} tensor")
        return self.sides[role]


class Meaning(NamedTuple):
    """What ``read`` makes of it."""

    plain: Tensor
    axes: Mapping[str, Axes]  # of each tensor that it has used, by role


class Quantizer(NamedTuple):
    """One value of ``--quantize``.

    ``encode`` gets the weights that a server fuses into one layer, by name. For each it gives the tensors that take its
    place, by what their names add to the weight's.
    """

    name: str
    encode: Callable[[Tensors], dict[str, Tensors]]
    settings: Callable[[Kept], dict[str, Any]]  # the ``quantization_config``
    group: int = 1  # a weight's inputs must be a multiple of this
    takes_stacks: bool = False  # whether loaders know a form of it for stacked experts


class Scheme(NamedTuple):
    """``read`` gives None for another layout, and an ``InvalidError`` from it says what is wrong with this one.

    The usual names of codes and side tensors, which ``coded.py`` has, need not be declared.
    """

    methods: tuple[str, ...] = ()  # the values of ``quant_method`` under which it appears
    read: Callable[[StoredWeight], Meaning | None] = lambda _: None
    quantizers: tuple[Quantizer, ...] = ()
    codes_names: tuple[str, ...] = ()  # the last word of each, within a module
    side_names: tuple[str, ...] = ()
