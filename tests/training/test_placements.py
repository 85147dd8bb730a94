"""Every kind of sharded tensor, saved from real ranks and loaded back into them."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import reshard
from reshard.storage.staging import LocalWriter
from tests.support.jobs import cut
from tests.support.ranks import run_ranks
from tests.support.tensors import assert_same_tensors
from tests.support.training import UNEVEN_OVER_TP, error_of

EXPECTED = {
    name: torch.arange(1.0, rows * 6 + 1).reshape(rows, 6) + number
    for number, (name, rows) in enumerate(
        {
            "rows": 5,
            "both": 7,
            "nested": 5,
            "runs": 8,
            "submesh": 7,
            "some ranks": 3,
            "reordered": 9,
            "transposed": 4,
            "empty": 0,
            "sharded tensor": 6,
            "local shard": 10,
            "local shards": 3,
            "plain": 2,
        }.items()
    )
}
FACTORS = {"sum": (4, 6), "max": (3, 4)} | ({"avg": (2, 3)} if torch.__version__ >= "2.9" else {})  # as gloo can reduce
MOSAIC = [((0, 0), (2, 6)), ((2, 0), (4, 1)), ((2, 1), (1, 5)), ((3, 1), (3, 5))]


def local_shard(tensor, offsets, lengths):
    part = tensor[tuple(slice(at, at + n) for at, n in zip(offsets, lengths, strict=True))].clone()
    return reshard.LocalShard(part, reshard.ShardMetadata(offsets, lengths))


def zoo(mesh, others, scale):
    rank, values = dist.get_rank(), {name: tensor * scale for name, tensor in EXPECTED.items()}

    def by_torch(name, on, *placements):
        return cut(values[name], on, placements)

    def by_hand(name, local, on, *placements):
        return DTensor.from_local(local, on, placements, shape=values[name].shape, stride=(6, 1))

    dp, tp = mesh.get_coordinate()
    own = local_shard(values["sharded tensor"], *MOSAIC[rank])
    torch_shard = sharded_tensor.Shard.from_tensor_and_offsets(own.tensor, list(MOSAIC[rank][0]), rank)
    runs = values["runs"][[2 * dp, 2 * dp + 1, 4 + 2 * dp, 5 + 2 * dp]]
    return {
        "rows": by_torch("rows", others["all"], Shard(0)),
        "both": by_torch("both", mesh, Shard(0), Shard(1)),
        "nested": by_torch("nested", mesh, Shard(0), Shard(0)),
        "runs": by_hand("runs", runs, mesh, _StridedShard(0, split_factor=2), Replicate()),
        "submesh": by_torch("submesh", mesh["tp"], Shard(0)),
        "some ranks": by_torch("some ranks", others["odd"], Shard(1)),
        "reordered": by_torch("reordered", others["backwards"], Shard(0)),
        "transposed": by_hand("transposed", values["transposed"].chunk(2)[tp].T.contiguous().T, mesh["tp"], Shard(0)),
        "empty": by_torch("empty", others["all"], Shard(1)),
        "sharded tensor": sharded_tensor.init_from_local_shards([torch_shard], 6, 6),
        "local shard": local_shard(values["local shard"], ((0, 1, 3, 6)[rank], 0), (rank + 1, 6)),
        "local shards": [local_shard(values["local shards"], (0, c), (3, 1)) for c in range(rank, 6, 4)],
        "plain": values["plain"],
    }


def locals_of(value):
    if isinstance(value, DTensor):
        return [value.to_local().tolist()]
    if isinstance(value, sharded_tensor.ShardedTensor):
        value = value.local_shards()
    if isinstance(value, torch.Tensor):
        return [value.tolist()]
    return [shard.tensor.tolist() for shard in (value if isinstance(value, list) else [value])]


def written_by(call):
    """The bytes of elements that this rank writes during the call, by file."""
    write, written = LocalWriter.write, {}

    def counting(self, key, offset, data):
        if "/c." in key and "table" not in key and "extras" not in key:
            written[key] = written.get(key, 0) + len(data)
        write(self, key, offset, data)

    LocalWriter.write = counting
    call()
    LocalWriter.write = write
    return written


def on_four_ranks(folder):
    rank, found = dist.get_rank(), {}
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    others = {"all": [0, 1, 2, 3], "odd": [1, 3], "backwards": [3, 2, 1, 0]}
    others = {name: DeviceMesh("cpu", ranks) for name, ranks in others.items()}
    state = zoo(mesh, others, 1)
    reshard.save(state, folder / "arrays")
    reshard.async_save(state, folder / "packs", packed=True).result()
    reshard.save(state, folder / "one.safetensors")
    reshard.save(state, folder / "files", to="hf", max_shard_size=400, dtype="bf16")
    reshard.save(state, folder / "renamed", rename={"*": "*"}, packed=True)
    found["saved"] = {name: locals_of(value) for name, value in state.items()}
    for name, options in (("arrays", {}), ("packs", {}), ("one.safetensors", {"share_reads": True})):
        fresh = zoo(mesh, others, 0)
        reshard.load(fresh, folder / name, **options)
        found[name] = {name: locals_of(value) for name, value in fresh.items()}

    parts = torch.arange(12.0).reshape(2, 6) * (rank + 1)
    partial = {op: DTensor.from_local(parts, mesh, [Partial(op), Shard(0)]) for op in FACTORS}
    reshard.save(partial, folder / "partial")
    assert torch.equal(partial["sum"].to_local(), torch.arange(12.0).reshape(2, 6) * (rank + 1))
    found["into partial"] = error_of(reshard.load, partial, folder / "partial")

    copies = {f"w{i}": torch.full((1000,), float(i)) for i in range(8)}
    copies |= {f"h{i}": cut(copies[f"w{i}"], mesh, [Replicate(), Shard(0)]) for i in range(8)}
    found["written"] = written_by(lambda: reshard.save(copies, folder / "copies"))
    found["read"] = [reshard.load(copies, folder / "copies", share_reads=on).bytes_read for on in (False, True)]

    large = torch.arange(2048.0 * 1024).reshape(2048, 1024)
    dcp.save({"w": large}, checkpoint_id=folder / "one entry")
    rows = cut(torch.zeros_like(large), others["all"], [Shard(0)])
    found["read of one entry"] = reshard.load({"w": rows}, folder / "one entry").bytes_read
    assert torch.equal(rows.to_local(), large.chunk(4)[rank])

    found["plug-in reads runs"] = error_of(
        dcp.load, {"runs": state["runs"]}, storage_reader=reshard.StorageReader(folder / "arrays")
    )
    found["different experts"] = error_of(
        reshard.save, {"expert": DTensor.from_local(parts, mesh["tp"], [Shard(0)])}, folder / "no"
    )
    found["false shape"] = error_of(
        reshard.save,
        {"w": DTensor.from_local(parts, mesh["tp"], [Shard(0)], shape=(9, 6), stride=(6, 1))},
        folder / "no",
    )
    found["hole"] = error_of(reshard.save, {"w": local_shard(large, (2 * rank, 0), (1, 4))}, folder / "no")

    pair = mesh["tp"].get_group()
    reshard.save({"w": state["submesh"], "dp": rank // 2}, folder / f"pair-{rank // 2}", process_group=pair)
    found["half a mesh"] = error_of(reshard.save, {"w": state["both"]}, folder / f"no-{rank // 2}", process_group=pair)
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("placements")
    return folder, run_ranks(4, on_four_ranks, folder)


@pytest.mark.parametrize("name", ["arrays", "packs", "one.safetensors", "renamed"])
def test_the_checkpoint_holds_the_whole_tensors(ranks, name):
    assert_same_tensors(reshard.open(ranks[0] / name), EXPECTED)


def test_an_export_casts_and_fills_several_files(ranks):
    from safetensors.torch import load_file

    files = list((ranks[0] / "files").glob("*.safetensors"))
    found = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert len(files) > 2
    assert_same_tensors(found, {name: tensor.bfloat16() for name, tensor in EXPECTED.items()})


@pytest.mark.parametrize("name", ["arrays", "packs", "one.safetensors"])
def test_each_rank_gets_its_shards_back(ranks, name):
    for found in ranks[1]:
        assert found[name] == found["saved"]


def test_only_shards_on_no_regular_grid_are_packed(ranks):
    arrays = {path.parent.name for path in (ranks[0] / "arrays").glob("*/zarr.json")} - {"_reshard"}
    assert EXPECTED.keys() - arrays == {"nested", "sharded tensor", "local shard"}


def test_a_partial_tensor_reads_back_reduced(ranks):
    base = torch.arange(12.0).reshape(2, 6)
    expected = {op: torch.cat([base * factor for factor in pair]) for op, pair in FACTORS.items()}
    assert_same_tensors(reshard.open(ranks[0] / "partial"), expected)


def test_replicated_data_is_written_once_in_equal_shares(ranks):
    written = [found["written"] for found in ranks[1]]
    assert [sum(files.values()) for files in written] == [16 * 4000 // 4] * 4
    assert sum(map(len, written)) == len(set().union(*written))


def test_shared_reads_read_each_byte_once(ranks):
    assert [found["read"] for found in ranks[1]] == [[8 * 4000 + 8 * 2000, 16 * 4000 // 4]] * 4


def test_ranks_check_one_checksum_together_without_reading_each_others_bytes(ranks):
    assert [found["read of one entry"] for found in ranks[1]] == [2 << 20] * 4


def test_each_process_group_saves_its_own_checkpoint(ranks):
    for pair in (0, 1):
        checkpoint = reshard.open(ranks[0] / f"pair-{pair}")
        assert_same_tensors(checkpoint, {"w": EXPECTED["submesh"]})
        assert checkpoint.objects["dp"] == pair


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("into partial", "Cannot load into the Partial tensor 'sum'"),
        ("plug-in reads runs", "torch's planner would misplace the values of 'runs'"),
        ("different experts", "different values under the same name: expert"),
        ("false shape", "Check the shape that DTensor.from_local was given"),
        ("hole", "has a hole"),
        ("half a mesh", "has a hole"),
    ],
)
def test_what_would_go_wrong_is_refused_on_every_rank(ranks, case, message):
    for found in ranks[1]:
        assert message in found[case]
    assert not list(ranks[0].glob("*no*"))


def uneven_fsdp_over_tp(folder):
    mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))

    def sharded(scale):
        model = nn.ParameterDict()
        for rows in (7, 12, 13):
            weight = torch.arange(rows * 2.0).reshape(rows, 2) * scale
            model[f"w{rows}"] = nn.Parameter(cut(weight, mesh["tp"], [Shard(0)]))
        holder = nn.Sequential(model)
        fully_shard(holder, mesh=mesh["dp"])
        return holder

    saved, loaded = sharded(1), sharded(0)
    reshard.save(saved, folder / "uneven")
    reshard.load(loaded, folder / "uneven")
    for a, b in zip(saved.parameters(), loaded.parameters(), strict=True):
        assert torch.equal(a.to_local(), b.to_local())


@pytest.mark.skipif(not UNEVEN_OVER_TP, reason="this torch's FSDP2 cuts tensor-parallel weights only evenly")
def test_fsdp2_over_tp_is_right_where_its_own_placements_are_not(tmp_path):
    run_ranks(6, uneven_fsdp_over_tp, tmp_path)
    expected = {f"0.w{rows}": torch.arange(rows * 2.0).reshape(rows, 2) for rows in (7, 12, 13)}
    assert_same_tensors(reshard.open(tmp_path / "uneven"), expected)
