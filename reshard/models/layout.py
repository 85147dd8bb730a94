"""A layout is a mesh, and rules that give each tensor name its spec."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint, as_entries
from reshard.checkpoint.dtypes import DTYPES
from reshard.checkpoint.tensor import Tensor
from reshard.documents import read_document
from reshard.errors import InvalidError
from reshard.models.assign import assign
from reshard.sharding.layout_file import read_layout, read_mesh
from reshard.sharding.mesh import Mesh
from reshard.sharding.rulebook import Rulebook
from reshard.sharding.specs import ShardingSpec
from reshard.text import brief, suggest

MeshLike = Mesh | Mapping[str, int] | str


class _Settings(TypedDict, total=False):
    rank_order: Sequence[str]
    ranks: Sequence[int]
    device: str
    defaults: bool
    even: bool
    files: str
    prefix: str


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
        **settings: Unpack[_Settings],
    ) -> None:
        known = ["rules", "deals", *_Settings.__annotations__]
        for key in sorted(settings.keys() - known):
            raise InvalidError(f"A Layout has no keyword {key!r}.{suggest(key, known)}")
        self._read({"mesh": mesh, "rule": list(rules), "deal": list(deals), **settings}, "The layout", None)

    @staticmethod
    def load(path: str | os.PathLike[str], mesh: MeshLike | None = None) -> Layout:
        """Read a TOML or JSON file. ``mesh`` is for a file that has none."""
        source = os.fspath(path)
        document = read_document(source, "A mesh goes with --mesh.") if "=" in source else read_document(source)
        layout = object.__new__(Layout)
        layout._read(document, source, mesh)
        return layout

    def _read(self, document: Mapping[str, Any], source: str, mesh: MeshLike | None) -> None:
        self._document, self._file = document, read_layout(document, source)
        self._given_mesh = None if mesh is None else read_mesh(mesh)
        if self._given_mesh or self._file.mesh:  # or its mesh comes later, and the rules are checked against that
            rulebook_of(self)

    @property
    def mesh(self) -> Mesh:
        return rulebook_of(self).mesh

    def specs(
        self, shapes: Mapping[str, Sequence[int]], config: Mapping[str, Any] | None = None
    ) -> dict[str, ShardingSpec]:
        """The spec of each tensor of a model. Its Hugging Face ``config`` tells ``tp`` the family and its sizes."""
        assigned = assign(rulebook_of(self), _blank_checkpoint(shapes, config or {}), computes=True)
        return {name: assignment.spec for name, assignment in assigned.items()}

    def __repr__(self) -> str:
        return f"Layout({ {**self._document, 'mesh': self._given_mesh or self._file.mesh} })"


class _Blank(Tensor):
    def __init__(self, shape: Sequence[int], *, is_scaled: bool) -> None:
        self.shape, self.dtype = tuple(shape), DTYPES["float8_e4m3fn" if is_scaled else "float32"]


def _blank_checkpoint(shapes: Mapping[str, Sequence[int]], config: Mapping[str, Any]) -> Checkpoint:
    """Shapes come without dtypes, so a weight that has scales is taken for FP8."""
    stems = (name.rpartition("scale")[0] for name in shapes if name.endswith(("_scale_inv", "_scale", ".scale")))
    scaled = {f"{stem}weight" if stem.endswith(".") else stem.removesuffix("_") for stem in stems}
    blanks = {name: _Blank(shape, is_scaled=name in scaled) for name, shape in shapes.items()}
    text = json.dumps(dict(config), default=str, skipkeys=True)
    return Checkpoint("", "", as_entries(blanks)).with_asset(CONFIG, text.encode())


LayoutLike = Layout | str | os.PathLike[str]


def rulebook_of(layout: LayoutLike | None, mesh: MeshLike | None = None) -> Rulebook:
    """What ``--layout`` and ``--mesh`` come to. Without a layout, it is the default one of the mesh."""
    given = None if mesh is None else read_mesh(mesh)
    if layout is None:
        layout = Layout(given, defaults=True)
    elif isinstance(layout, str | os.PathLike):
        layout = Layout.load(layout, given)
    elif not isinstance(layout, Layout):
        raise InvalidError(f"A layout is a reshard.Layout or the path of a file, not {brief(layout)}.")
    return layout._file.on(given or layout._given_mesh)
