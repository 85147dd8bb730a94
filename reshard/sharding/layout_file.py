"""From the tables of a layout file to checked values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from reshard.documents import blaming, without_repeats
from reshard.errors import InvalidError
from reshard.sharding.box import Shape
from reshard.sharding.mesh import MAX_RANKS, Mesh
from reshard.sharding.metadata import ShardMetadata
from reshard.sharding.placements import Placement, parse_placement
from reshard.sharding.rulebook import Rulebook
from reshard.sharding.rules import ANY_LENGTH, Deal, Rule
from reshard.sharding.specs import EnumerableShardingSpec
from reshard.text import brief, suggest

Reader = Callable[[str, Any], Any]  # checks the value of a key, and gives it its type


def _wrong(key: str, expected: str, value: object) -> InvalidError:
    return InvalidError(f"{key} must be {expected}, not {brief(value)}.")


def _table(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise _wrong(key, "a table of keys and values", value)
    return without_repeats(value.items())


def _fields(table: Mapping[str, Any], readers: Mapping[str, Reader], required: tuple[str, ...] = ()) -> dict[str, Any]:
    for key in table:
        if key not in readers:
            misplaced = " Move it to the top of the file, above every [table]." if key in _SETTINGS else ""
            raise InvalidError(f"There is no key {key!r} here.{misplaced or suggest(key.lower(), readers)}")
    for key in required:
        if table.get(key) is None:
            raise InvalidError(f"The key {key!r} is missing. Add it.")
    return {key: readers[key](key, value) for key, value in table.items() if value is not None}


def _list(key: str, value: Any) -> list[Any]:
    """One item may stand for a list of one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _wrong(key, "true or false", value)
    return value


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise _wrong(key, "some text in quotes", value)
    return value.strip()


def _texts(key: str, value: Any) -> tuple[str, ...]:
    return tuple(_text(key, item) for item in _list(key, value))


def _numbers(least: int) -> Reader:
    def read(key: str, value: Any) -> Shape:
        if not isinstance(value, list | tuple | range) or not all(
            type(n) is int and least <= n < 1 << 63 for n in value
        ):
            raise _wrong(key, f"a list of whole numbers, each {least} or more", value)
        return tuple(value)

    return read


def _multiples(least: int) -> Reader:
    def read(key: str, value: Any) -> int | Shape:
        if isinstance(value, int) and least <= value < 1 << 63:
            return int(value)
        if not isinstance(value, list | tuple):
            raise _wrong(key, f"a whole number of {least} or more, or a list of one for each dim", value)
        return tuple(_numbers(least)(key, value))

    return read


def _placements(key: str, value: Any) -> dict[str, Placement]:
    if not isinstance(value, Mapping):
        raise _wrong(key, 'a table by mesh dimension, like { tp = "Shard(0)" }', value)
    return {
        name: given if isinstance(given, Placement) else parse_placement(_text(f"The placement of {name}", given))
        for name, given in _table(key, value).items()
    }


def _indices(key: str, value: Any) -> dict[str, Shape]:
    indices = {name: tuple(_list(key, given)) for name, given in _table(key, value).items()}
    if not all(given and all(type(index) is int for index in given) for given in indices.values()):
        raise _wrong(key, "a table of mesh indices, like { pp = 0 } or { pp = [0, -1] }", value)
    return indices


def _shards(key: str, value: Any) -> EnumerableShardingSpec:
    readers: dict[str, Reader] = dict.fromkeys(("shard_offsets", "shard_lengths", "shard_sizes"), _numbers(0))
    readers["placement"] = lambda key, text: "".join(_text(key, text).split())
    return EnumerableShardingSpec(
        shard
        if isinstance(shard, ShardMetadata)
        else ShardMetadata(**_fields(_table("Each shard", shard), readers, ("shard_offsets", "placement")))
        for shard in _list(key, value)
    )


def read_mesh(value: Any) -> Mesh:
    if isinstance(value, Mesh):
        return value
    if isinstance(value, Mapping):
        return Mesh(without_repeats(value.items()))
    if not isinstance(value, str):
        raise _wrong("mesh", 'a table of sizes by name, or text like "dp=2,tp=4"', value)
    if value.endswith((".toml", ".json")):
        raise InvalidError(f"The mesh {value!r} is the name of a file. Give that with --layout.")
    return Mesh.parse(value)


_SETTINGS: dict[str, Reader] = {
    "mesh": lambda _, value: read_mesh(value),
    "rank_order": _texts,
    "ranks": _numbers(0),
    "device": _text,
    "files": _text,
    "prefix": _text,
    "even": _flag,
    "defaults": _flag,
    "rule": _list,
    "deal": _list,
}
_RULE: dict[str, Reader] = {
    "match": _texts,
    "placements": _placements,
    "order": _texts,
    "shards": _shards,
    "at": _indices,
    "shape": _numbers(ANY_LENGTH),
    "unpadded_shape": _numbers(ANY_LENGTH),
    "multiple_of": _multiples(1),
    "pad": _multiples(0),
    "even": _flag,
    "optional": _flag,
}
_DEAL: dict[str, Reader] = {"name": _text, "over": _text, "counts": _numbers(0), "local": _flag}


class LayoutFile(NamedTuple):
    """What a layout says, which need not include its mesh."""

    source: str
    settings: Mapping[str, Any]
    rules: list[Rule]
    deals: list[Deal]

    @property
    def mesh(self) -> Mesh | None:
        return self.settings.get("mesh")

    def on(self, given: Mesh | None) -> Rulebook:
        """``given`` is a mesh from outside the layout."""
        settings = self.settings
        numbering = {key: settings[key] for key in ("rank_order", "ranks", "device") if key in settings}
        defaults, listed = settings.get("defaults", False), [rule.shards for rule in self.rules if rule.shards]
        meshes = list(filter(None, (self.mesh, given)))
        if not meshes and (not listed or len(listed) < len(self.rules) or self.deals or defaults or numbering):
            raise InvalidError(f"{self.source} has no mesh. Add a [mesh] table with sizes like tp = 4, or give --mesh.")
        if not meshes:  # listed shards need none: their ranks are those up to the last that they name
            meshes = [Mesh({"rank": 1 + max(shard.rank or 0 for spec in listed for shard in spec.shards)})]
        with blaming(self.source):
            mesh = _agreed_mesh(meshes, numbering)
        even, files, prefix = settings.get("even", False), settings.get("files"), settings.get("prefix")
        return Rulebook(self.source, mesh, self.rules, self.deals, defaults, even, files, prefix)


def _agreed_mesh(meshes: list[Mesh], numbering: Mapping[str, Any]) -> Mesh:
    """Plain sizes give way to a mesh, or to keys, that number the ranks. Two numberings must be the same."""
    plain = Mesh(meshes[0].sizes)
    if Mesh(meshes[-1].sizes) != plain:
        raise InvalidError(f"Its mesh is {plain}, but --mesh is {meshes[-1]}. Leave one of the two out.")
    if plain.size > MAX_RANKS:
        raise InvalidError(
            f"The mesh {plain} has {plain.size:,} ranks, and the limit is {MAX_RANKS:,}. Check its sizes."
        )
    stated = {mesh for mesh in meshes if mesh != plain} | ({Mesh(plain.sizes, **numbering)} if numbering else set())
    if len(stated) > 1:
        raise InvalidError(
            "The order of its ranks, or their device, is given twice and differs. "
            "Give rank_order, ranks and device in one place: all to the Mesh, or all to the layout."
        )
    return stated.pop() if stated else plain


def read_layout(document: Mapping[str, Any], source: str) -> LayoutFile:
    with blaming(source):
        settings = _read_settings(document)
    even = settings.get("even", False)
    rules = [_read_rule(source, n, rule, even=even) for n, rule in enumerate(settings.get("rule", ()), 1)]
    deals = [_read_deal(source, n, deal) for n, deal in enumerate(settings.get("deal", ()), 1)]
    return LayoutFile(source, settings, rules, deals)


def _read_settings(document: Mapping[str, Any]) -> dict[str, Any]:
    """The keys at the top of a file. TOML puts those written below ``[mesh]`` into it, so they are taken from there."""
    settings = list(_table("A layout", document).items())
    for key, mesh in settings:
        if key == "mesh" and isinstance(mesh, Mapping):
            inner = {name: value for name, value in mesh.items() if name in _SETTINGS and type(value) is not int}
            for name, value in mesh.items():
                if name not in inner and isinstance(value, list | bool):
                    raise InvalidError(f"There is no key {name!r}.{suggest(str(name), _SETTINGS)}")
            sizes = {name: value for name, value in mesh.items() if name not in inner}
            settings = [*(item for item in settings if item[0] != key), (key, sizes or None), *inner.items()]
            break
    return _fields(without_repeats(settings), _SETTINGS)


def _read_rule(source: str, number: int, given: Any, *, even: bool) -> Rule:
    patterns = given.get("match") if isinstance(given, Mapping) else None
    label = f"{source}, rule {number}" + (f" (match = {brief(patterns)})" if patterns else "")
    with blaming(label):
        fields = _fields(_table("A rule", given), _RULE, ("match",))
        if not fields["match"]:
            raise InvalidError("match lists no pattern. Add one.")
        if ("placements" in fields) == ("shards" in fields):
            raise InvalidError("Give either placements or shards. To replicate, write placements = {}.")
        if "shards" in fields and (others := [key for key in ("order", "at", "pad", "even") if key in fields]):
            raise InvalidError(f"{others[0]} goes with placements, not with shards. Leave it out.")
        return Rule(label, **{"even": even, **fields})


def _read_deal(source: str, number: int, given: Any) -> Deal:
    label = f"{source}, deal {number}"
    with blaming(label):
        return Deal(label, **_fields(_table("A deal", given), _DEAL, ("name", "over")))
