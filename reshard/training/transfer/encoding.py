"""What ranks tell each other of their states, in forms that a joint team can carry, and that merge as they are."""

from __future__ import annotations

import msgspec
from msgspec.msgpack import decode, encode

from reshard.checkpoint.dtypes import dtype_named
from reshard.checkpoint.paths import EntryPath
from reshard.sharding.box import Box, Shape
from reshard.sharding.mesh_spec import MeshShardingSpec, spec_from_json
from reshard.training.live.tensors import Claim, Describer
from reshard.training.ranks.distribution import Listing, Roster, Schema

EncodedRoster = dict[bytes, list[dict[bytes, list[int]]]]
EncodedCandidates = dict[str, list[bytes]]


def _encode_spec(spec: MeshShardingSpec) -> bytes:
    return msgspec.json.encode(spec.to_json())


def _encode_claim(claim: Claim) -> bytes:
    return encode((claim.shape, claim.spec and _encode_spec(claim.spec), claim.boxes))


def _decode_claim(data: bytes) -> Claim:
    shape, document, boxes = decode(data, type=tuple[Shape | None, bytes | None, tuple[Box, ...] | None])
    spec = spec_from_json(msgspec.json.decode(document)) if document else None
    assert isinstance(spec, MeshShardingSpec | None)
    return Claim(shape, spec, boxes)


def _encode_schema(schema: Schema) -> bytes:
    return encode([(name, path, dtype.name, *rest) for name, path, dtype, *rest in schema])


def _decode_schema(data: bytes) -> Schema:
    rows = decode(data, type=list[tuple[str, EntryPath, str, int, str, bool]])
    return tuple(Listing(name, path, dtype_named(dtype), *rest) for name, path, dtype, *rest in rows)  # type: ignore[arg-type]


def encode_roster(roster: Roster) -> EncodedRoster:
    return {
        _encode_schema(schema): [{_encode_claim(claim): ranks for claim, ranks in each.items()} for each in claims]
        for schema, claims in roster.items()
    }


def decode_roster(encoded: EncodedRoster) -> Roster:
    return {
        _decode_schema(schema): [{_decode_claim(claim): ranks for claim, ranks in each.items()} for each in claims]
        for schema, claims in encoded.items()
    }


def encode_candidates(describer: Describer) -> EncodedCandidates:
    return {repr(key): list(map(_encode_spec, specs)) for key, specs in describer.candidates.items()}


def common_candidates(a: EncodedCandidates, b: EncodedCandidates) -> EncodedCandidates:
    return a | {key: [spec for spec in specs if spec in a.get(key, specs)] for key, specs in b.items()}


def settle(describer: Describer, agreed: EncodedCandidates) -> None:
    own = describer.candidates.items()
    describer.settle({key: tuple(s for s in specs if _encode_spec(s) in agreed[repr(key)]) for key, specs in own})
