"""A layout is a mesh, and rules that give each tensor name its spec."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from reshard.documents import blaming, read_document
from reshard.errors import InvalidError, warn
from reshard.sharding.box import Shape
from reshard.sharding.defaults import DefaultLayout, check_dimensions
from reshard.sharding.layout_file import read_deal, read_rule, read_settings
from reshard.sharding.mesh import MAX_RANKS, Mesh
from reshard.sharding.mesh_spec import MeshShardingSpec
from reshard.sharding.names import Leader, glob, leaders
from reshard.sharding.placements import Cut, Fused
from reshard.sharding.rules import Rule, filled, holder_of, rounded_up
from reshard.sharding.specs import ShardingSpec
from reshard.text import suggest

MeshLike = Mesh | Mapping[str, int] | str


class Assignment(NamedTuple):
    spec: ShardingSpec
    shape: Shape  # with the padding that the layout gives it
    unpadded_shape: Shape
    named: bool  # whether the layout knows the tensor, or only has to put it somewhere


class Layout:
    """``Layout({"dp": 2, "tp": 4}, [{"match": "*.wo.weight", "placements": {"tp": Shard(1)}}])``.

    ``rules``, ``deals`` and the other keywords take what a layout file has under ``rule``, ``deal`` and the same keys.
    ``Layout(mesh, defaults=True)`` is the layout that the mesh's names stand for.
    """

    def __init__(
        self,
        mesh: MeshLike | None = None,
        rules: Iterable[Mapping[str, Any]] = (),
        *,
        deals: Iterable[Mapping[str, Any]] = (),
        **settings: Any,
    ) -> None:
        self._read({"mesh": mesh, "rule": list(rules), "deal": list(deals), **settings}, "The layout", None)

    @staticmethod
    def load(path: str | os.PathLike[str], mesh: MeshLike | None = None) -> Layout:
        """Read a TOML or JSON file. ``mesh`` is for a file that has none."""
        source = os.fspath(path)
        document = read_document(source, "A mesh goes with --mesh.") if "=" in source else read_document(source)
        layout = object.__new__(Layout)
        layout._read(document, source, mesh)
        return layout

    def on(self, mesh: MeshLike) -> Layout:
        """This layout on a mesh, if it has none of its own."""
        layout = object.__new__(Layout)
        layout._read(self._document, self.source, mesh)
        return layout

    def _read(self, document: Mapping[str, Any], source: str, mesh: MeshLike | None) -> None:
        self._document, self.source = document, source
        with blaming(source):
            settings = read_settings(document)
            self._mesh = _arranged(settings, read_settings({"mesh": mesh}).get("mesh"))
        self.files: str | None = settings.get("files")
        self.defaults: bool = settings.get("defaults", False)
        self._even: bool = settings.get("even", False)
        self._arranges = not settings.keys().isdisjoint(("rank_order", "ranks", "device"))
        self.rules = [read_rule(source, n, rule, even=self._even) for n, rule in enumerate(settings.get("rule", ()), 1)]
        self.deals = [read_deal(source, n, deal) for n, deal in enumerate(settings.get("deal", ()), 1)]
        if self._mesh is not None:
            self._check_names(self._mesh)

    def _check_names(self, mesh: Mesh) -> None:
        if self.defaults:
            check_dimensions(mesh)
        for deal in self.deals:
            with blaming(deal.label):
                size = mesh.shape[mesh.index(deal.over)]
                if deal.counts is not None and len(deal.counts) != size:
                    raise InvalidError(f"counts is {list(deal.counts)}, but {deal.over} is {size}. Give one for each.")
        for rule in self.rules:
            with blaming(rule.label):
                MeshShardingSpec(rule.part_of(mesh), rule.placements, rule.order)
                for shard in rule.shards.shards if rule.shards else ():
                    if shard.rank is not None and mesh.coordinate(shard.rank) is None:
                        raise InvalidError(f"{shard.placement} is not in the mesh {mesh}. Use one of its ranks.")

    @property
    def mesh(self) -> Mesh:
        """A layout of nothing but listed shards needs no mesh: its ranks are those up to the last that it names."""
        if self._mesh is not None:
            return self._mesh
        listed = [rule.shards for rule in self.rules if rule.shards]
        if not listed or len(listed) < len(self.rules) or self.deals or self.defaults or self._arranges:
            raise InvalidError(f"{self.source} has no mesh. Add a [mesh] table with sizes like tp = 4, or give --mesh.")
        return _limited(Mesh({"rank": 1 + max(shard.rank or 0 for spec in listed for shard in spec.shards)}))

    def specs(
        self, shapes: Mapping[str, Sequence[int]], config: Mapping[str, Any] | None = None
    ) -> dict[str, ShardingSpec]:
        """The spec of each tensor of a model. From its Hugging Face ``config``, ``tp`` takes the number of heads."""
        assigned = self.assign({name: tuple(shape) for name, shape in shapes.items()}, config)
        return {name: assignment.spec for name, assignment in assigned.items()}

    def match(self, shapes: Mapping[str, Shape]) -> dict[str, Rule]:
        """The rule of each tensor that has one. Refuses a pattern that matches nothing."""
        followed = {name: leader.name for name, leader in leaders(shapes).items() if leader.same_shape}
        names = list(dict.fromkeys([*shapes, *followed.values()]))
        first: dict[str, Rule] = {}
        for rule in self.rules:
            for pattern in rule.match:
                found = list(filter(glob(pattern).fullmatch, names))
                if not found and not rule.optional:
                    raise InvalidError(
                        f"{rule.label}: {pattern!r} matches nothing.{suggest(pattern, shapes)} "
                        "A rule that may go unused needs optional = true."
                    )
                for name in found:
                    first.setdefault(name, rule)

        chosen = {}
        for name in shapes:
            own, parameter = first.get(name), followed.get(name, name)
            # State follows its parameter, unless a rule singles it out.
            if winner := own if own and not own.matches(parameter) else first.get(parameter):
                chosen[name] = winner
        used = set(chosen.values())
        for rule in self.rules:
            if rule not in used and not rule.optional and rule.match != ("*",):
                warn(f"{rule.label} is not used: earlier rules take all that it matches. Move it up, or remove it.")
        self._check_scalars(chosen, shapes)
        return chosen

    @staticmethod
    def _check_scalars(chosen: Mapping[str, Rule], shapes: Mapping[str, Shape]) -> None:
        """A cut passes over scalars that its pattern catches among other tensors, but is not for scalars alone."""
        cutting = {rule for name, rule in chosen.items() if shapes[name] or rule.match == ("*",)}
        for name, rule in chosen.items():
            if rule not in cutting and any(isinstance(placement, Cut) for placement in rule.placements.values()):
                raise InvalidError(f"{rule.label}: {name!r} is a scalar, and has no dim to cut. Use Replicate().")

    def assign(
        self,
        shapes: Mapping[str, Shape],
        config: Mapping[str, Any] | None = None,
        *,
        unpadded_shapes: Mapping[str, Shape] | None = None,
        tied: Collection[str] = (),
    ) -> dict[str, Assignment]:
        """Where a target puts each tensor, and how it pads it."""
        mesh, rules, followed = self.mesh, self.match(shapes), leaders(shapes)
        unpadded = {**shapes, **(unpadded_shapes or {})}
        defaults = DefaultLayout(mesh, unpadded, config, tied) if self.defaults else None
        holders = self._holders(list(shapes))
        fallback = Rule(self.source, ("*",), even=self._even)
        assigned, target_shapes = {}, cache(_target_shapes)
        for name, shape in shapes.items():
            rule = rules.get(name, fallback)
            parameter_rule = rules.get(followed.get(name, Leader(name, True)).name, rule)
            with blaming(f"{rule.label}, tensor {name!r}"):
                part = self.part_for(rule if name in rules else parameter_rule, holders.get(name, {}))
            by_default = defaults.spec(name, part) if defaults and name not in rules else None
            with blaming(f"{rule.label}, tensor {name!r}"):
                spec = by_default or rule.spec(part, shape)
                named = name in rules or (by_default is not None and _is_particular(by_default, mesh))
                assigned[name] = Assignment(spec, *target_shapes(rule, spec, shape, unpadded[name]), named)
        if defaults and len(rules) < len(shapes):
            defaults.report()
        return assigned

    def _holders(self, names: Sequence[str]) -> dict[str, dict[str, int]]:
        """For each dealt tensor, its index along each mesh dimension that deals it."""
        holders: dict[str, dict[str, int]] = {}
        for deal in self.deals:
            with blaming(deal.label):
                counts = deal.counts_for(deal.total(names), self.mesh)
            for name in names:
                if match := deal.find(name):
                    holders.setdefault(name, {}).setdefault(deal.over, holder_of(int(match[1]), counts))
        return holders

    def part_for(self, rule: Rule, dealt: Mapping[str, int]) -> Mesh:
        """The part of the mesh for a tensor of this rule, which deals have given to these indices."""
        part = rule.part_of(self.mesh)
        for name, index in dealt.items():
            if name in rule.at or (name in rule.placements and not rule.placements[name].is_replicate()):
                raise InvalidError(
                    f"A deal gives the whole tensor to one index of {name}. Leave {name} out of the rule."
                )
            part = part.select(name, range(index, index + 1))
        return part

    def __repr__(self) -> str:
        mesh = self._mesh and self._mesh.to_json()
        return f"Layout({ {**self._document, 'mesh': mesh} })"


def _limited(mesh: Mesh) -> Mesh:
    if mesh.size > MAX_RANKS:
        raise InvalidError(f"The mesh {mesh} has {mesh.size:,} ranks, and the limit is {MAX_RANKS:,}. Check its sizes.")
    return mesh


def _arranged(settings: Mapping[str, Any], other: Mesh | None) -> Mesh | None:
    """The mesh, with its ranks numbered as the settings say."""
    mesh: Mesh | None = settings.get("mesh", other)
    if mesh is None:
        return None
    if other is not None and list(other.sizes.items()) != list(mesh.sizes.items()):
        raise InvalidError(f"Its mesh is {mesh}, but --mesh is {other}. Leave one of the two out.")
    options = {key: settings[key] for key in ("rank_order", "ranks", "device") if key in settings}
    return Mesh(_limited(mesh).sizes, **options) if options else _limited(other or mesh)


def _is_particular(spec: MeshShardingSpec, whole: Mesh) -> bool:
    """Whether a default spec depends on the tensor's name."""
    by_name = dict(zip(spec.mesh.names, spec.placements, strict=True))
    return spec.mesh != whole or any(by_name[name].is_shard() for name in ("tp", "ep") if name in by_name)


def _target_shapes(rule: Rule, spec: ShardingSpec, shape: Shape, unpadded: Shape) -> tuple[Shape, Shape]:
    """A tensor's shape in the target, with and without padding."""
    if isinstance(spec, MeshShardingSpec) and any(placement.is_partial() for placement in spec.placements):
        raise InvalidError("Partial describes a source: a value cannot be taken apart again. Use Replicate() or Shard.")
    if rule.shape is not None and shape and filled("shape", rule.shape, shape) not in (shape, unpadded):
        raise InvalidError(f"The rule says shape = {list(rule.shape)}, but it is {list(unpadded)}. Correct the rule.")
    unpadded = rule.unpadded(shape) or unpadded
    padded = rule.padded(unpadded, spec)
    if rule.pad is None and isinstance(spec, MeshShardingSpec) and "tp" in spec.mesh.names:
        # What was padded for one tp is padded for the next.
        cut = spec.placements[spec.mesh.index("tp")]
        if isinstance(cut, Cut) and not isinstance(cut, Fused) and shape[cut.dim] > unpadded[cut.dim]:
            padded = rounded_up(unpadded, cut.dim % len(shape), spec.mesh.sizes["tp"])
    rule.check(padded, spec)
    return padded, unpadded
