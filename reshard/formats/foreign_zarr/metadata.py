"""What a ``.zarray`` (v2) or ``zarr.json`` (v3) says about where an array's bytes lie and how they are encoded."""

from __future__ import annotations

import json
from dataclasses import dataclass
from math import prod
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from reshard.checkpoint.dtypes import DTYPES, DType
from reshard.errors import parsing
from reshard.formats.downloads import refuse_placeholder
from reshard.formats.unsupported import UnsupportedError
from reshard.sharding.box import Shape
from reshard.storage.blob import Extent, Memory
from reshard.storage.folder import Folder

V2_ARRAY = ".zarray"
V3_NODE = "zarr.json"

# Listed, not looked up: zarr would also run numcodecs' "pickle", and any codec that an installed package registers.
_SAFE_CODECS = {
    *("bytes", "transpose"),
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
}


class _Named(msgspec.Struct):
    name: str
    configuration: dict[str, Any] = {}


class _V2(msgspec.Struct):
    zarr_format: Literal[2]
    shape: Shape
    chunks: Shape
    dtype: Any
    compressor: dict[str, Any] | None
    fill_value: Any
    order: Literal["C", "F"]
    filters: list[dict[str, Any]] | None = None
    dimension_separator: Literal[".", "/"] | None = None


class _V3(msgspec.Struct):
    zarr_format: Literal[3]
    node_type: Literal["array"]
    shape: Shape
    data_type: Any
    chunk_grid: _Named
    chunk_key_encoding: _Named | str
    fill_value: Any
    codecs: list[_Named | str]
    storage_transformers: list[Any] = []
    attributes: Any = None
    dimension_names: Any = None


class _Sharding(msgspec.Struct):
    chunk_shape: Shape
    codecs: list[_Named | str]
    index_codecs: list[_Named | str]
    index_location: Literal["start", "end"] = "end"


class ChunkTable(NamedTuple):
    """A shard holds inner chunks, and this table of the offset and size of each."""

    inner_shape: Shape
    order: Shape  # of the dims in the index, outermost first
    at_end: bool
    dtype: str
    has_crc: bool


@dataclass(frozen=True)
class ArrayMetadata:
    """Shapes are in the order of the array's own dims, however it is transposed in storage."""

    shape: Shape
    dtype: DType
    file_shape: Shape  # of what one file holds: a chunk or a shard
    key_prefix: tuple[str, ...]
    key_separator: str
    sharding: tuple[ChunkTable, ...]  # outermost first
    order: Shape  # of the dims in a chunk, outermost first
    codecs: tuple[str, ...]  # what lies between a chunk's little-endian elements and its stored bytes
    encoding: dict[str, Any]  # the fields of the metadata that zarr needs to decode one chunk

    @property
    def chunk_shape(self) -> Shape:
        return self.sharding[-1].inner_shape if self.sharding else self.file_shape

    @property
    def chunk_size(self) -> int:
        """In bytes, once decoded."""
        return prod(self.chunk_shape) * self.dtype.itemsize

    def key(self, position: Shape) -> str:
        return self.key_separator.join((*self.key_prefix, *map(str, position))) or "0"


class _FeatureError(Exception):
    """Names a feature of zarr that reshard does not read."""


def read_json(extent: Extent) -> Any:
    """Python's own parser, since zarr and Orbax write NaN and Infinity bare."""
    data = extent.read()
    refuse_placeholder(Memory(data, extent.blob.name))
    with parsing(extent.blob.name, "valid JSON"):
        return json.loads(data)


def load_json(folder: Folder, file: str) -> Any:
    return read_json(Extent.whole(folder.file(file)))


def array_metadata(document: Any, file: str) -> ArrayMetadata:
    try:
        with parsing(file, "the metadata of a zarr array"):
            metadata = _from_v2(document) if document["zarr_format"] == 2 else _from_v3(document)
            if len(metadata.file_shape) != len(metadata.shape) or min(metadata.file_shape, default=1) < 1:
                raise ValueError(f"chunks of {list(metadata.file_shape)} do not fit the shape {list(metadata.shape)}")
            return metadata
    except _FeatureError as feature:
        raise UnsupportedError(
            f"{file} uses {feature}, which reshard does not read. Leave the array out with --exclude.", file
        ) from None


def _dtype(name: object) -> DType:
    if not isinstance(name, str) or name not in DTYPES:
        raise _FeatureError(f"the data type {name}")
    return DTYPES[name]


def _checked(codec: str) -> str:
    name = codec.removeprefix("numcodecs.")
    if name not in _SAFE_CODECS:
        raise _FeatureError(f"the codec {codec}" + (" behind another codec" if name == "sharding_indexed" else ""))
    return name


def _from_v2(document: Any) -> ArrayMetadata:
    array = msgspec.convert(document, _V2)
    code = str(array.dtype)  # NumPy's, such as "<f4"; but tensorstore writes "bfloat16"
    dtype = _dtype(np.dtype(code).name if code.startswith(("<", ">", "|")) else code)
    codecs = [_checked(codec["id"]) for codec in (*(array.filters or ()), array.compressor) if codec]
    dims = tuple(range(len(array.shape)))
    return ArrayMetadata(
        array.shape,
        dtype,
        file_shape=tuple(max(length, 1) for length in array.chunks) if 0 in array.shape else array.chunks,
        key_prefix=(),
        key_separator=array.dimension_separator or ".",
        sharding=(),
        order=dims if array.order == "C" else dims[::-1],
        codecs=("bytes", *codecs) if code.startswith(">") else tuple(codecs),
        encoding={
            "zarr_format": 2,
            "dtype": code,
            "fill_value": array.fill_value,
            "order": "C",
            "filters": array.filters or None,
            "compressor": array.compressor,
        },
    )


def _named(item: _Named | str) -> _Named:
    return _Named(item) if isinstance(item, str) else item


def _from_v3(document: Any) -> ArrayMetadata:
    array = msgspec.convert(document, _V3)
    for field in sorted(document.keys() - set(_V3.__struct_fields__)):
        if not isinstance(document[field], dict) or document[field].get("must_understand", True):
            raise _FeatureError(f"the extension {field}")
    dtype, keys = _dtype(array.data_type), _named(array.chunk_key_encoding)
    if array.storage_transformers:
        raise _FeatureError("a storage transformer")
    if array.chunk_grid.name != "regular":
        raise _FeatureError(f"the chunk grid {array.chunk_grid.name}")
    if keys.name not in ("default", "v2"):
        raise _FeatureError(f"the chunk key encoding {keys.name}")
    separator = keys.configuration.get("separator", "/" if keys.name == "default" else ".")
    if separator not in ("/", "."):
        raise _FeatureError(f"the key separator {separator!r}")

    file_shape = msgspec.convert(array.chunk_grid.configuration["chunk_shape"], Shape)
    sharding, order, codecs = _geometry(file_shape, array.codecs)
    if not codecs:
        raise ValueError("it has no codec that turns elements into bytes")
    plain = codecs[0].name == "bytes" and (dtype.itemsize == 1 or codecs[0].configuration.get("endian") == "little")
    return ArrayMetadata(
        array.shape,
        dtype,
        file_shape=tuple(max(length, 1) for length in file_shape) if 0 in array.shape else file_shape,
        key_prefix=("c",) if keys.name == "default" else (),
        key_separator=separator,
        sharding=sharding,
        order=order,
        codecs=tuple(_checked(codec.name) for codec in (codecs[1:] if plain else codecs)),
        encoding={
            "zarr_format": 3,
            "node_type": "array",
            "data_type": dtype.name,
            "fill_value": array.fill_value,
            "codecs": msgspec.to_builtins(codecs),
        },
    )


def _geometry(shape: Shape, listed: list[_Named | str]) -> tuple[tuple[ChunkTable, ...], Shape, list[_Named]]:
    """Take the leading transposes and shardings out of a list of codecs: they only say where bytes lie."""
    dims = tuple(range(len(shape)))
    sharding, order, codecs = [], dims, list(map(_named, listed))
    while codecs and codecs[0].name in ("transpose", "sharding_indexed"):
        codec = codecs.pop(0)
        if codec.name == "transpose":
            if tuple(sorted(codec.configuration["order"])) != dims:
                raise ValueError(f"{codec.configuration['order']} is no order of {len(dims)} dims")
            order = tuple(order[dim] for dim in codec.configuration["order"])
            continue
        if codecs:
            raise _FeatureError(f"the codec {codecs[0].name} on whole shards")
        shard = msgspec.convert(codec.configuration, _Sharding)
        inner_shape = tuple(length for _, length in sorted(zip(order, shard.chunk_shape, strict=True)))
        if any(inner < 1 or outer % inner for outer, inner in zip(shape, inner_shape, strict=True)):
            raise ValueError(f"chunks of {list(inner_shape)} do not divide shards of {list(shape)}")
        sharding.append(_chunk_table(shard, inner_shape, order))
        shape, codecs = inner_shape, list(map(_named, shard.codecs))
    return tuple(sharding), order, codecs


def _chunk_table(shard: _Sharding, inner_shape: Shape, order: Shape) -> ChunkTable:
    codecs = list(map(_named, shard.index_codecs))
    names = [codec.name for codec in codecs]
    if names not in (["bytes"], ["bytes", "crc32c"]):
        raise _FeatureError(f"a shard index with the codecs {names}")
    index_dtype = ">u8" if codecs[0].configuration.get("endian") == "big" else "<u8"
    return ChunkTable(inner_shape, order, shard.index_location == "end", index_dtype, "crc32c" in names)
