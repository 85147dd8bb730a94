"""What rank files say of the whole checkpoint, in their safetensors metadata.

Several files have all of it, so that those which are left can tell what a lost one held.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from zlib_ng.zlib_ng import crc32

from reshard.checkpoint.paths import EntryPath
from reshard.errors import ReshardError, damaged
from reshard.sharding.box import Shape, ceil_div

VERSION = 1
FILE_NAME = re.compile(r"rank-(?P<rank>\d{5,7})-of-(?P<world_size>\d{5,7})\.safetensors")
INDEX, OBJECTS = "reshard.index", "reshard.objects"  # the objects are in rank 0's file only
RANK, ID = "reshard.rank", "reshard.id"
_VERSION = "reshard.version"
_MAX_COPIED_BYTES = 16 << 20


class TensorRecord(msgspec.Struct, omit_defaults=True):
    shape: Shape
    dtype: str
    spec: int  # in Index.specs
    unpadded_shape: Shape | None = None


class Index(msgspec.Struct, omit_defaults=True):
    world_size: int
    tensors: dict[str, TensorRecord]
    specs: list[dict[str, Any]]
    aliases: dict[str, str] = {}
    objects: list[str] = []
    paths: dict[str, EntryPath] = {}


def file_name(rank: int, world_size: int) -> str:
    return f"rank-{rank:05}-of-{world_size:05}.safetensors"


def index_holders(index_size: int, world_size: int) -> set[int]:
    """All ranks, unless the copies would be large: they grow with tensors times ranks. Always the first and last."""
    return {*range(0, world_size, ceil_div(index_size * world_size, _MAX_COPIED_BYTES)), world_size - 1}


def label(rank: int, checkpoint_id: str) -> dict[str, str]:
    """What the metadata of every file starts with."""
    return {_VERSION: str(VERSION), RANK: str(rank), ID: checkpoint_id}


def sealed(key: str, value: object) -> dict[str, str]:
    """A value as metadata, with a checksum: one flipped digit in a spec would put every shard in another place."""
    text = msgspec.json.encode(value)
    return {key: text.decode(), f"{key}.crc32": str(crc32(text))}


def unsealed(key: str, metadata: Mapping[str, str], file: str) -> str:
    if key not in metadata:
        raise damaged(file, f"lacks the metadata {key!r} that a rank file has")
    if int(metadata[_VERSION]) > VERSION:
        raise ReshardError(
            f"{file} has format version {metadata[_VERSION]}, and this reshard reads up to {VERSION}. Upgrade reshard."
        )
    if metadata[f"{key}.crc32"] != str(crc32(metadata[key].encode())):
        raise damaged(file, "fails the checksum of its metadata")
    return metadata[key]
