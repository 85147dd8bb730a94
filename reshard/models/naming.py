"""How a framework stores a model: a table of names by role, and the tensors that it comes to for one model.

::

    Pack(("q", "k", "v"), "self_attention.linear_qkv", groups="kv_heads")      with the prefix "decoder.layers."

    decoder.layers.self_attention.linear_qkv.weight      (layers, rows, hidden), its rows as  q q k v | q q k v
    decoder.layers.self_attention.linear_qkv.bias        (layers, rows), if the model has such biases
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from reshard.models.families.weights import Axis, Weight
from reshard.sharding.box import Shape

if TYPE_CHECKING:
    from reshard.models.families.family import Model
    from reshard.models.forms import Form

Prefixes = Mapping[str, Sequence[str]]  # of each section's names: the first is written, and any is read


@dataclass(frozen=True)
class Section:
    """Weights whose names start alike.

    Every model has ``text`` (embedding and last norm), each ``layer``, and ``head``. Some add ``mtp`` and
    ``mtp_layer``, or ``vision``, ``vision_layer``, ``merger`` and ``deepstack_layer``.
    """

    name: str
    layer: int | None
    weights: tuple[Weight, ...]

    @cached_property
    def roles(self) -> frozenset[str]:
        return frozenset(weight.role for weight in self.weights)


class Pack(NamedTuple):
    """The tensor in which a framework keeps one role, or several joined along their outputs.

    ``name`` gets ``.weight`` or ``.bias`` at its end, unless it has ``{kind}`` for those words or ``{_bias}`` for
    nothing and ``_bias``. Experts are stacked unless it has ``{expert}``, and layers unless the prefix has ``{layer}``.
    """

    role: str | tuple[str, ...]
    name: str
    groups: str | int = 1  # each group has a share of every role; an axis stands for its number of units
    transposed: bool = False  # a matrix lies as (inputs, outputs)
    then: Form | None = None  # done to the joined roles
    beside: str | None = None  # only for a section that has this role too
    without: str | None = None  # only for one that lacks this role
    if_fits: bool = False  # read only if the shape is right, as a later pack has the same name

    @property
    def roles(self) -> tuple[str, ...]:
        return (self.role,) if isinstance(self.role, str) else self.role

    def suits(self, roles: frozenset[str]) -> bool:
        return roles.issuperset((*self.roles, self.beside or self.roles[0])) and self.without not in roles

    def template(self, kind: str) -> str:
        if kind and "{kind}" not in self.name and "{_bias}" not in self.name:
            return f"{self.name}.{kind}"
        return self.name.replace("{kind}", kind).replace("{_bias}", "_bias" if kind == "bias" else "")


@dataclass(frozen=True)
class Naming:
    """A weight is written by the first pack whose roles its section has, and read by the first whose name is there."""

    framework: str  # for messages
    packs: Sequence[Pack]
    prefixes: Prefixes
    forms: Mapping[str, Form] = field(default_factory=dict)  # done to each role before it is packed
    offsets: Mapping[str, float] = field(default_factory=dict)  # added to the weight of a role that is packed alone
    copies: Collection[str] = ()  # the tied roles that are written all the same


class Cell(NamedTuple):
    """Whose weights these are."""

    section: str
    layer: int | None
    expert: int | None


@dataclass(frozen=True)
class Packing:
    """A pack at one model's sizes."""

    weights: tuple[Weight, ...]
    forms: tuple[Form | None, ...]
    groups: int
    transposed: bool
    then: Form | None

    @cached_property
    def part_shapes(self) -> list[Shape]:
        return [
            form.packed_shape(w.shape) if form else w.shape for w, form in zip(self.weights, self.forms, strict=True)
        ]

    @cached_property
    def joined_shape(self) -> Shape:
        return (sum(shape[0] for shape in self.part_shapes), *self.part_shapes[0][1:])

    @cached_property
    def shape(self) -> Shape:
        shape = self.then.packed_shape(self.joined_shape) if self.then else self.joined_shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape


class PackedTensor(NamedTuple):
    """One tensor of a framework: its cells, each packed alike, stacked on its leading dims."""

    packing: Packing
    cells: list[Cell]
    stacks: dict[str, int]  # the lengths of the leading dims: "layers", then "experts"

    @property
    def shape(self) -> Shape:
        return (*self.stacks.values(), *self.packing.shape)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.packing.weights

    @property
    def is_mtp(self) -> bool:
        """Whether it belongs to multi-token prediction."""
        return self.cells[0].section.startswith("mtp")

    @property
    def expert_dim(self) -> int | None:
        """The dim that expert parallelism cuts, if the experts are stacked."""
        return len(self.stacks) - 1 if "experts" in self.stacks else None

    @property
    def tp(self) -> tuple[int, tuple[Axis, ...]] | None:
        """The dim that tensor parallelism cuts, and the runs along it, each of which is dealt out by itself."""
        packing, dim = self.packing, self.weights[0].tp
        if dim is None or packing.then:
            return None
        axes = tuple(weight.axes[dim] for weight in (self.weights[:1] if dim else self.weights))
        if packing.groups > 1 and dim == 0:
            name = next((axis.name for axis in axes if axis.units == packing.groups), "groups")
            axes = (Axis(name, packing.groups, packing.joined_shape[0] // packing.groups),)
        return len(self.stacks) + (1 - dim if packing.transposed else dim), axes


def packed_tensors(model: Model, naming: Naming, found: Mapping[str, Shape] | None = None) -> dict[str, PackedTensor]:
    """What the framework writes for a model; or, given a checkpoint's shapes, what those of its names mean."""
    stored: dict[str, PackedTensor] = {}
    for section in model.sections:
        left = {
            (weight.role, weight.kind): weight
            for weight in section.weights
            if found is not None or not weight.copy_of or weight.role in naming.copies
        }
        for pack in naming.packs:
            if pack.suits(section.roles):
                for kind in ("weight", "bias", ""):
                    if all((role, kind) in left for role in pack.roles):
                        packing = _packing(model, naming, pack, tuple(left[role, kind] for role in pack.roles))
                        if _add(stored, model, section, naming, pack, packing, found):
                            for role in pack.roles:
                                del left[role, kind]
    return stored


def _packing(model: Model, naming: Naming, pack: Pack, weights: tuple[Weight, ...]) -> Packing:
    groups = model.axes[pack.groups].units if isinstance(pack.groups, str) else pack.groups
    forms = tuple(naming.forms.get(weight.role) for weight in weights)
    return Packing(weights, forms, groups, pack.transposed and len(weights[0].axes) == 2, pack.then)


def _add(
    stored: dict[str, PackedTensor],
    model: Model,
    section: Section,
    naming: Naming,
    pack: Pack,
    packing: Packing,
    found: Mapping[str, Shape] | None,
) -> bool:
    """Add a section's tensors for one pack, under the first prefix that has any."""
    for prefix in naming.prefixes.get(section.name, ()):
        tensors = dict(_named(prefix + pack.template(packing.weights[0].kind), model, section, packing))
        if found is not None:
            tensors = {
                name: tensor
                for name, tensor in tensors.items()
                if name in found and (not pack.if_fits or found[name] == tensor.shape)
            }
        for name, tensor in tensors.items():
            if (earlier := stored.setdefault(name, tensor)) is not tensor:
                earlier.cells.extend(tensor.cells)
                stored[name] = earlier._replace(stacks={"layers": 0} | earlier.stacks)
                stored[name].stacks["layers"] = len(earlier.cells) // len(tensor.cells)
        if tensors:
            return True
    return False


def _named(template: str, model: Model, section: Section, packing: Packing) -> Iterator[tuple[str, PackedTensor]]:
    name, stacks, experts = template, {}, packing.weights[0].experts
    if section.layer is not None:
        name = name.replace("{layer}", str(section.layer)).replace("{after_last}", str(model.layers + section.layer))
        if name == template and section.name.endswith("layer"):
            stacks["layers"] = 1
    cells = [Cell(section.name, section.layer, expert) for expert in (range(experts) or [None])]
    if "{expert}" in name:
        yield from (
            (name.replace("{expert}", str(cell.expert)), PackedTensor(packing, [cell], {**stacks})) for cell in cells
        )
    else:
        yield name, PackedTensor(packing, cells, stacks | ({"experts": experts} if experts else {}))
