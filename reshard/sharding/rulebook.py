"""A layout once it is read and has its mesh: which rule, and which part of the mesh, each tensor has."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from reshard.documents import blaming
from reshard.errors import InvalidError, warn
from reshard.sharding.box import Shape
from reshard.sharding.globs import globbed
from reshard.sharding.mesh import Mesh
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.placements import Cut
from reshard.sharding.rules import Deal, Rule
from reshard.text import suggest

DATA_PARALLEL = ("dp", "fsdp", "dp_shard")
_KNOWN_DIMENSIONS = (*DATA_PARALLEL, "replicate", "dp_replicate", "ddp", "tp", "ep", "pp")

Dealt = tuple[tuple[str, int], ...]  # a tensor's index along each mesh dimension that deals it


@dataclass(frozen=True)
class Rulebook:
    source: str  # for messages
    mesh: Mesh
    rules: Sequence[Rule]
    deals: Sequence[Deal]
    defaults: bool
    even: bool
    files: str | None
    prefix: str | None = None

    def __post_init__(self) -> None:
        mesh = self.mesh
        for name in mesh.names if self.defaults else ():
            if name not in _KNOWN_DIMENSIONS:
                known = suggest(name.lower(), _KNOWN_DIMENSIONS, len(_KNOWN_DIMENSIONS))
                raise InvalidError(
                    f"The mesh dimension {name!r} has no default layout.{known} "
                    "Any other name needs rules in a layout file."
                )
        for deal in self.deals:
            with blaming(deal.label):
                size = mesh.shape[mesh.index(deal.over)]
                if deal.counts is not None and len(deal.counts) != size:
                    raise InvalidError(f"counts is {list(deal.counts)}, but {deal.over} is {size}. Give one for each.")
        for rule in self.rules:
            with blaming(rule.label):
                MeshShardingSpec(rule.part_of(mesh), rule.placements, rule.order)
                ranks = {shard.rank: shard for shard in rule.shards.shards} if rule.shards else {}
                for rank, shard in ranks.items():
                    if rank is not None and mesh.coordinate(rank) is None:
                        raise InvalidError(f"{shard.placement} is not in the mesh {mesh}. Use one of its ranks.")

    def match(self, shapes: Mapping[str, Shape], leaders: Mapping[str, tuple[str, bool]]) -> dict[str, Rule]:
        """The rule of each tensor that has one. Refuses a pattern that matches nothing.

        ``leaders`` has the tensor that each follows, if any, and whether it is cut like it.
        """
        followed = {name: leader for name, (leader, same_shape) in leaders.items() if same_shape}
        first = self._first_rules([*shapes, *followed.values()])
        chosen = {}
        for name in shapes:
            rule = first.get(name)
            # State follows its parameter, unless a rule singles it out.
            if (parameter := followed.get(name)) and (rule is None or rule.matches(parameter)):
                rule = first.get(parameter)
            if rule is not None:
                chosen[name] = rule
        used = set(chosen.values())
        for rule in self.rules:
            if rule not in used and not rule.optional and rule.match != ("*",):
                warn(f"{rule.label} is not used: earlier rules take all that it matches. Move it up, or remove it.")
        _check_scalars(chosen, shapes)
        return chosen

    def _first_rules(self, names: Iterable[str]) -> dict[str, Rule]:
        known = dict.fromkeys(names)
        first: dict[str, Rule] = {}
        for rule in self.rules:
            for pattern in rule.match:
                found = globbed(pattern, known)
                if not found and not rule.optional:
                    raise InvalidError(
                        f"{rule.label}: {pattern!r} matches nothing.{suggest(pattern, known)} "
                        "A rule that may go unused needs optional = true."
                    )
                for name in found:
                    first.setdefault(name, rule)
        return first

    def part_for(self, rule: Rule, dealt: Dealt) -> Mesh:
        """The part of the mesh for a tensor of this rule, which deals have given to these indices."""
        part = rule.part_of(self.mesh)
        for name, index in dealt:
            if name in rule.at or (name in rule.placements and not rule.placements[name].is_replicate()):
                raise InvalidError(
                    f"A deal gives the whole tensor to one index of {name}. Leave {name} out of the rule."
                )
            part = part.select(name, range(index, index + 1))
        return part


def _check_scalars(chosen: Mapping[str, Rule], shapes: Mapping[str, Shape]) -> None:
    """A cut passes over scalars that its pattern catches among other tensors, but is not for scalars alone."""
    cutting = {rule for name, rule in chosen.items() if shapes[name] or rule.match == ("*",)}
    for name, rule in chosen.items():
        if rule not in cutting and any(isinstance(placement, Cut) for placement in rule.placements.values()):
            raise InvalidError(f"{rule.label}: {name!r} is a scalar, and has no dim to cut. Use Replicate().")
