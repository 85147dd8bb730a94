"""Arrays that zarr-python and tensorstore wrote come out bit for bit, or are refused."""

import json
import shutil
from importlib.metadata import version

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version
from safetensors.numpy import load_file
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, TransposeCodec, ZstdCodec

import reshard
from tests.support.tensors import boxes_in, numbered, part

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr")
VALUES = numbered(7, 10, 3)
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
NESTED = ShardingCodec(chunk_shape=(4, 8, 3), codecs=[ShardingCodec(chunk_shape=(2, 4, 3))])


def same(found, expected):
    return (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def write(path, values=VALUES, **options):
    zarr.create_array(path, shape=values.shape, **{"dtype": values.dtype, "chunks": (2, 4, 3), **options})[...] = values
    return path


def write_with_tensorstore(path, values, driver, metadata):
    spec = {"driver": driver, "kvstore": f"file://{path}/", "metadata": metadata}
    store = tensorstore.open(spec, create=True, shape=values.shape, dtype=values.dtype).result()
    store.write(values).result()
    return path


def grid(*chunk_shape):
    return {"name": "regular", "configuration": {"chunk_shape": chunk_shape}}


def sharding(chunk_shape, *codecs, **more):
    return {"name": "sharding_indexed", "configuration": {"chunk_shape": chunk_shape, "codecs": codecs, **more}}


def transpose(*order):
    return {"name": "transpose", "configuration": {"order": order}}


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


ENCODINGS = {
    "plain": {"compressors": None},
    "zstd": {},
    "gzip and crc32c": {"compressors": [GzipCodec(), Crc32cCodec()]},
    "blosc": {"compressors": BloscCodec()},
    "big-endian": {"serializer": BytesCodec(endian="big"), "compressors": None},
    "transposed": {"filters": [TransposeCodec(order=(1, 2, 0))], "compressors": None},
    "transposed gzip": {"filters": [TransposeCodec(order=(2, 0, 1))], "compressors": GzipCodec()},
    "numcodecs": {"filters": [{"name": "numcodecs.delta", "configuration": {"dtype": "<i4"}}]},
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "v2 keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "sharded": {"shards": (4, 8, 3)},
    "sharded plain": {"shards": {"shape": (6, 4, 3), "index_location": "start"}, "compressors": None},
    "v2": {"zarr_format": 2},
    "v2 plain": {"zarr_format": 2, "compressors": None, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "v2 big-endian": {"zarr_format": 2, "dtype": ">i4"},
    "v2 Fortran": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Zstd()},
    "v2 filters": {"zarr_format": 2, "order": "F", "filters": [numcodecs.Delta("<i4")], "compressors": numcodecs.LZ4()},
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings(encoding, tmp_path):
    if encoding == "numcodecs":
        pytest.importorskip("zarr.codecs.numcodecs", reason="this zarr has none of numcodecs' codecs for v3")
    write(tmp_path / "w.zarr", **ENCODINGS[encoding])
    reshard.convert(tmp_path / "w.zarr", tmp_path / "out.safetensors")
    assert same(load_file(tmp_path / "out.safetensors")["w"], VALUES)
    assert same(reshard.open(tmp_path / "w.zarr")["w"].numpy(np.s_[3:6, 5:9, 1]), VALUES[3:6, 5:9, 1])


@pytest.mark.parametrize(
    "codec",
    [
        *({"id": name} for name in ("bz2", "gzip", "lz4", "lzma", "zlib", "shuffle")),
        *({"id": name} for name in ("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3")),
        {"id": "astype", "encode_dtype": "<i2", "decode_dtype": "<f4"},
        {"id": "bitround", "keepbits": 10},
        {"id": "fixedscaleoffset", "offset": 1, "scale": 1, "dtype": "<f4", "astype": "u1"},
        {"id": "packbits"},
        {"id": "quantize", "digits": 1, "dtype": "<f4"},
    ],
    ids=lambda codec: codec["id"],
)
def test_each_listed_codec(codec, tmp_path):
    values = VALUES % 3 == 0 if codec["id"] == "packbits" else VALUES.astype(np.float32)
    write(tmp_path / "w", values, zarr_format=2, filters=[numcodecs.get_codec(codec)], compressors=None)
    assert same(reshard.open(tmp_path / "w")["w"].numpy(), values)


@pytest.mark.skipif(Version(version("tensorstore")) < Version("0.1.87"), reason="it may fail to write nested shards")
@given(st.data())
@settings(max_examples=40)
def test_any_nesting_of_shards_and_transposes(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    factors = st.lists(st.integers(1, 3), min_size=len(shape), max_size=len(shape))
    chunk, codecs = np.array(data.draw(factors)), [BYTES, *data.draw(st.sampled_from([[], ["zstd"], ["gzip"]]))]
    for level in range(data.draw(st.integers(1, 3))):  # from the inside out
        if level:
            location = data.draw(st.sampled_from(["start", "end"]))
            codecs = [sharding(chunk.tolist(), *codecs, index_location=location)]
            chunk = chunk * data.draw(factors)
        order = data.draw(st.permutations(range(len(shape))))
        codecs, chunk = [transpose(*order), *codecs], chunk[np.argsort(order)]
    values, metadata = numbered(*shape), {"chunk_grid": grid(*chunk.tolist()), "codecs": codecs}
    tensor = reshard.open(write_with_tensorstore(tmp_path_factory.mktemp("any") / "w", values, "zarr3", metadata))["w"]
    assert same(tensor.numpy(), values)
    offsets, lengths = data.draw(boxes_in(shape))
    index = tuple(slice(offset, offset + length) for offset, length in zip(offsets, lengths, strict=True))
    assert same(tensor.numpy(index), part(values, offsets, lengths))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize(
    ("driver", "metadata"),
    [
        ("zarr", {"compressor": {"id": "blosc"}, "chunks": [200]}),
        ("zarr3", {"codecs": [BYTES, "gzip"], "chunk_grid": grid(200)}),
        ("zarr3", {"codecs": [BYTES, "zstd"]}),
    ],
)
def test_bit_patterns_of_small_floats(dtype, driver, metadata, tmp_path):
    size = np.dtype(dtype).itemsize
    values = (np.arange(256) * (257 if size == 2 else 1)).astype(f"u{size}").view(dtype)
    assert same(reshard.open(write_with_tensorstore(tmp_path / "w", values, driver, metadata))["w"].numpy(), values)


@pytest.mark.parametrize("version", [2, 3])
def test_a_group_with_subgroups_attributes_and_odd_shapes(version, tmp_path):
    root = zarr.open_group(tmp_path / "g", mode="w", zarr_format=version, attributes={"step": 3})
    expected = {
        "model.layers.0.w": VALUES,
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), np.float16),
        "mask": np.array([True, False]),
        "c": np.array([1 + 2j], np.complex64),
    }
    for name, values in expected.items():
        root.create_array(name.replace(".", "/"), data=values, compressors="auto" if version == 2 else GzipCodec())
    root["mask"].attrs["unit"] = "none"
    reshard.convert(tmp_path / "g", tmp_path / "out.zarr")
    for path in ("g", "out.zarr"):
        opened = reshard.open(tmp_path / path)
        assert opened.keys() == expected.keys()
        assert all(same(opened[name].numpy(), values) for name, values in expected.items())
        assert dict(opened.objects) == {"attrs": {"step": 3}, "mask.attrs": {"unit": "none"}}


def test_arrays_without_a_group_around_them(tmp_path):
    for name in "ab":
        write_with_tensorstore(tmp_path / name, VALUES, "zarr3", {})
    assert list(reshard.open(tmp_path)) == ["a", "b"]


def test_shards_are_the_stored_files(tmp_path):
    shards = reshard.open(write(tmp_path / "w", shards=(4, 12, 3)))["w"].shards
    assert [(s.shard_offsets, s.shard_lengths) for s in shards] == [((0, 0, 0), (4, 10, 3)), ((4, 0, 0), (3, 10, 3))]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({}, "w/c/1/1/0 is missing"),
        ({"zarr_format": 2}, "w/1.1.0 is missing"),
        ({"shards": (4, 8, 3)}, "w/c/0/0/0 lacks its inner chunk [1, 1, 0]"),
        ({"chunks": (8, 8, 3), "compressors": None, "serializer": NESTED}, "w/c/0/0/0 lacks its inner chunk [1, 1, 0]"),
    ],
)
def test_a_missing_chunk_is_the_fill_value_only_if_the_user_says_so(options, problem, cli, tmp_path):
    values = VALUES.copy()
    values[2:4, 4:8] = -5
    write(tmp_path / "w", values, fill_value=-5, **options)
    status, _, err = cli("convert", tmp_path / "w", tmp_path / "out.safetensors")
    assert status == 2
    assert problem in err and "[2:4, 4:8, 0:3]" in err and "--missing-chunks fill" in err
    assert cli("convert", tmp_path / "w", tmp_path / "out.safetensors", "--missing-chunks", "fill").status == 0
    assert same(load_file(tmp_path / "out.safetensors")["w"], values)


@pytest.mark.parametrize(
    ("driver", "fill", "bits"),
    [("zarr3", "0x7fc1", 0x7FC1), ("zarr3", -0.0, 0x8000), ("zarr", "Infinity", 0x7F80), ("zarr", None, 0)],
)
def test_fill_values_keep_their_bits(driver, fill, bits, tmp_path):
    metadata = {"fill_value": fill, "dtype" if driver == "zarr" else "data_type": "bfloat16"}
    spec = {"driver": driver, "kvstore": f"file://{tmp_path}/w/", "metadata": metadata}
    tensorstore.open(spec, create=True, shape=(2, 2)).result()
    found = reshard.open(tmp_path / "w", missing_chunks="fill")["w"].numpy()
    assert found.view(np.uint16).tolist() == [[bits] * 2] * 2


@pytest.mark.parametrize("encoding", ["plain", "zstd", "blosc", "gzip and crc32c", "sharded", "sharded plain", "v2"])
@pytest.mark.parametrize("kept", [0, -9])
def test_a_chunk_that_is_cut_short_is_never_filled(encoding, kept, tmp_path):
    write(tmp_path / "w", **ENCODINGS[encoding])
    file = tmp_path / "w" / ("0.0.0" if encoding == "v2" else "c/0/0/0")
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(reshard.ReshardError, match=str(file)):
        reshard.open(tmp_path / "w", missing_chunks="fill")["w"].numpy()


@pytest.mark.parametrize("encoding", ["plain", "zstd", "blosc"])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_chunk_of_another_shape_is_refused(encoding, rows, tmp_path):
    write(tmp_path / "w", **ENCODINGS[encoding])
    write(tmp_path / "other", chunks=(rows, 4, 3), **ENCODINGS[encoding])
    shutil.copy(tmp_path / "other/c/0/0/0", tmp_path / "w/c/0/0/0")
    with pytest.raises(reshard.ReshardError, match="c/0/0/0 has"):
        reshard.open(tmp_path / "w")["w"].numpy()


@pytest.mark.parametrize(
    ("options", "position"),
    [
        ({"compressors": Crc32cCodec()}, 100),
        ({"compressors": ZstdCodec(checksum=True)}, -100),  # far from the slice that is read
        ({"shards": (3 << 20,), "compressors": None}, -12),
    ],
)
def test_checksums_are_checked(options, position, tmp_path):
    values = np.random.default_rng(0).integers(0, 256, 3 << 20, np.uint8)
    file = write(tmp_path / "w", values, chunks=values.shape, **options) / "c/0"
    assert same(reshard.open(tmp_path / "w")["w"].numpy(slice(10)), values[:10])
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)
    with pytest.raises(reshard.ReshardError, match="checksum"):
        reshard.open(tmp_path / "w")["w"].numpy(slice(10))


@pytest.mark.parametrize(
    ("file", "fields", "problem"),
    [
        (".zarray", {"filters": [{"id": "pickle"}]}, "the codec pickle"),
        (".zarray", {"dtype": "<U4"}, "the data type str"),
        (".zarray", {"dtype": [["a", "<i4"]]}, "the data type"),
        (".zarray", {"chunks": [2, 0, 3]}, "do not fit"),
        (".zarray", {"shape": [1 << 40, 10, 3]}, "more than 4,194,304 chunks"),
        ("zarr.json", {"data_type": "int4"}, "the data type int4"),
        ("zarr.json", {"chunk_grid": {"name": "rectilinear"}}, "the chunk grid rectilinear"),
        ("zarr.json", {"storage_transformers": [{"name": "x"}]}, "a storage transformer"),
        ("zarr.json", {"offset": {"must_understand": True}}, "the extension offset"),
        ("zarr.json", {"codecs": [sharding([1, 1, 1], BYTES), "gzip"]}, "gzip on whole shards"),
        ("zarr.json", {"codecs": [sharding([2, 3, 3], BYTES, index_codecs=[BYTES])]}, "do not divide"),
        ("zarr.json", {"shape": "7"}, "is not the metadata of a zarr array"),
    ],
)
def test_an_array_that_cannot_be_read_is_named_and_can_be_left_out(file, fields, problem, tmp_path):
    version = 2 if file == ".zarray" else 3
    zarr.open_group(tmp_path, mode="w", zarr_format=version)
    for name in ("good", "odd"):
        write(tmp_path / name, zarr_format=version)
    edit(tmp_path / "odd" / file, **fields)
    with pytest.raises(reshard.ReshardError, match=f"'odd'.*{problem}"):
        reshard.open(tmp_path)
    assert list(reshard.open(tmp_path, exclude="odd")) == ["good"]


@pytest.mark.parametrize("version", [2, 3])
def test_a_lost_array_is_noticed(version, tmp_path):
    root = zarr.open_group(tmp_path, mode="w", zarr_format=version)
    for name in ("a", "b", "sub/gone"):
        root.create_array(name, data=VALUES)
    zarr.consolidate_metadata(tmp_path)
    assert list(reshard.open(tmp_path)) == ["a", "b", "sub.gone"]
    shutil.rmtree(tmp_path / "sub/gone")
    with pytest.raises(reshard.ReshardError, match="sub/gone is listed by its group, but is missing"):
        reshard.open(tmp_path)
    (tmp_path / "b" / (".zarray" if version == 2 else "zarr.json")).unlink()
    with pytest.raises(reshard.ReshardError, match="b holds chunks, but no"):
        reshard.open(tmp_path, exclude="sub.gone")


def test_two_arrays_with_one_flat_name_are_refused(tmp_path):
    root = zarr.open_group(tmp_path, mode="w")
    for name in ("a/b", "a.b"):
        root.create_array(name, data=VALUES)
    with pytest.raises(reshard.ReshardError, match=r"both called 'a\.b'"):
        reshard.open(tmp_path)


def test_an_array_of_an_unknown_type_is_no_damage(cli, tmp_path):
    root = zarr.open_group(tmp_path / "g", mode="w")
    root.create_array("w", data=np.ones(2))
    root.create_array("text", shape=(2,), dtype=str)
    assert cli("verify", tmp_path / "g").status == 2
    assert cli("verify", tmp_path / "g", "--exclude", "text").status == 0
