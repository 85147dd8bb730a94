"""Rank files that record nothing, made by hand as their frameworks make them."""

import functools

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from reshard import Fused, Layout, Partial, ReshardError, ReshardWarning, Shard
from tests.support.sharding import documented_layout, load_ranks, numbered_model, numbers
from tests.support.tensors import assert_same_tensors

WHOLE = {"match": "*", "placements": {}}
ROWS = {"match": "w", "placements": {"tp": Shard(0)}}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "in"


def save(folder, ranks, name="rank{}.pt"):
    for rank, state in enumerate(ranks):
        path = folder / name.format(rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            save_file({key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state.items()}, path)
        else:
            torch.save(state, path)
    return folder


def read(folder, mesh, *rules, **settings):
    found = reshard.open(folder, from_layout=Layout(mesh, rules, **settings))
    return {name: tensor[...] for name, tensor in found.items()}


def test_metas_files_with_the_documented_layout(cli, folder, tmp_path):
    dims = {"attention.wq": 0, "attention.wk": 0, "attention.wv": 0, "attention.wo": 1, "attention_norm": None}
    dims |= {"feed_forward.w1": 0, "feed_forward.w2": 1, "feed_forward.w3": 0, "ffn_norm": None}
    dims = {f"layers.0.{name}": dim for name, dim in dims.items()} | {"tok_embeddings": 0, "output": 0, "norm": None}
    model = numbered_model({f"{name}.weight": (8,) if dim is None else (16, 8) for name, dim in dims.items()})
    ranks = [
        {n: t if dim is None else t.chunk(8, dim)[r] for (n, t), dim in zip(model.items(), dims.values(), strict=True)}
        for r in range(8)
    ]
    save(folder, ranks, "consolidated.{:02}.pth")
    (folder / "params.json").write_text("{}")
    layout = documented_layout("meta.toml", tmp_path)
    assert cli("convert", folder, tmp_path / "out.safetensors", "--from-layout", layout).status == 0
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), model)

    (folder / "consolidated.03.pth").unlink()
    with pytest.raises(ReshardError, match=r"consolidated.03.pth is missing. No file holds \[6:8, 0:8\] of tensor"):
        reshard.open(folder, from_layout=layout)


def test_vllms_files_with_the_documented_layout(folder, tmp_path):
    layer = {
        "self_attn.qkv_proj.weight": (1152, 2),
        "self_attn.qkv_proj.bias": (1152,),
        "self_attn.o_proj.weight": (2, 896),
    }
    layer |= {"mlp.gate_up_proj.weight": (9728, 2), "mlp.down_proj.weight": (2, 4864), "input_layernorm.weight": (2,)}
    model = numbered_model({f"model.layers.0.{n}": s for n, s in layer.items()} | {"lm_head.weight": (151936, 2)})

    def local(name, tensor, r):
        sections = [896, 128, 128] if "qkv" in name else [4864, 4864] if "gate_up" in name else len(tensor)
        dim = 1 if "o_proj" in name or "down_proj" in name else 0
        return tensor if "norm" in name else torch.cat([part.chunk(2, dim)[r] for part in tensor.split(sections)])

    for part, names in enumerate([list(model)[:3], list(model)[3:]]):
        ranks = [{name: local(name, model[name], r) for name in names} for r in range(2)]
        save(folder, ranks, f"model-rank-{{}}-part-{part}.safetensors")
    layout = documented_layout("vllm.toml", tmp_path)
    assert_same_tensors(reshard.open(folder, from_layout=layout), model)

    (folder / "model-rank-1-part-1.safetensors").unlink()
    with pytest.raises(ReshardError, match=r"No file holds \[.*not in .*model-rank-1-part-0"):
        reshard.open(folder, from_layout=layout)
    (folder / "model-rank-0-part-0.safetensors").unlink()
    with pytest.raises(ReshardError, match=r"model-rank-0-part-0.safetensors is missing"):
        reshard.open(folder, from_layout=layout)


def test_repeated_kv_heads_are_compared_when_merged(folder):
    whole = numbers(24, 3)
    q, k, v = whole.split([16, 4, 4])
    ranks = [{"w": torch.cat([q.chunk(8)[r], k.chunk(2)[r // 4], v.chunk(2)[r // 4]])} for r in range(8)]
    rule = {"match": "w", "placements": {"tp": Fused(0, [16, 4, 4], 2)}}
    assert_same_tensors(read(save(folder, ranks), "tp=8", rule), {"w": whole})
    ranks[6]["w"][2, 1] += 1
    with pytest.raises(ReshardError, match=r"'w' differs at \[18, 1\] between rank 4 and rank 6"):
        read(save(folder, ranks), "tp=8", rule)


@pytest.mark.parametrize(
    ("name", "files"),
    [("shard_{}.pt", None), ("model-rank-{}-part-0.safetensors", None), ("v2_{}/w.bin", "*{tp}/w.bin")],
)
def test_ranks_are_sorted_as_numbers(folder, name, files):
    model = numbered_model({"w": (12, 2), "late": (3, 2)})
    ranks = [{"w": model["w"][[r]]} | ({"late": model["late"][[r - 9]]} if r >= 9 else {}) for r in range(12)]
    late = ROWS | {"match": "late", "at": {"tp": [9, 10, 11]}}
    assert_same_tensors(read(save(folder, ranks, name), "tp=12", ROWS, late, files=files), model)


def test_the_right_count_in_the_wrong_shape_is_never_reshaped(folder):
    save(folder, [{"w": numbers(2, 6), "b": numbers(1)}, {"w": numbers(6, 2), "b": numbers(1)}])
    with pytest.raises(ReshardError, match=r"\[2, 6\] on rank 0 and \[6, 2\] on rank 1"):
        read(folder, "tp=2", ROWS, WHOLE)
    layout = Layout("tp=2", [ROWS | {"shape": [4, 6]}, WHOLE])
    with pytest.raises(ReshardError, match=r"rank1.pt holds tensor 'w' as float32 of shape \[6, 2\].*\[2, 6\]"):
        reshard.open(folder, from_layout=layout)
    assert list(reshard.open(folder, from_layout=layout, exclude="w")) == ["b"]


def test_an_uneven_split_needs_the_shape(folder):
    whole = numbers(5, 2)
    save(folder, [{"w": part} for part in whole.split([2, 2, 1, 0])])
    with pytest.raises(ReshardError, match=r"no even split.*give the whole tensor's shape"):
        read(folder, "tp=4", ROWS)
    assert_same_tensors(read(folder, "tp=4", ROWS | {"shape": [5, -1]}), {"w": whole})
    boxes = [
        reshard.ShardMetadata([at, 0], [n, 2], f"rank:{r}")
        for r, (at, n) in enumerate([(0, 2), (2, 2), (4, 1), (4, 0)])
    ]
    assert_same_tensors(read(folder, None, {"match": "w", "shards": boxes}), {"w": whole})


def test_buffers_keep_their_shapes_and_values_are_kept(folder):
    tied = [numbers(2, 2, start=1 + 4 * r) for r in range(2)]
    state = {"count": torch.tensor([7]), "scale": torch.tensor(0.5), "step": 3}
    save(folder, [{"model": {"w": tied[r], "head": tied[r]}, **state} for r in range(2)])
    found = reshard.open(folder, from_layout=Layout("tp=2", [ROWS | {"match": "model.*"}, WHOLE]))
    expected = {"model.w": numbers(4, 2), "model.head": numbers(4, 2), "count": state["count"], "scale": state["scale"]}
    assert_same_tensors(found, expected)
    assert (dict(found.objects), found.aliases) == ({"step": 3}, {"model.head": "model.w"})


def test_values_that_differ_are_kept_for_each_rank(folder):
    save(folder, [{"w": numbers(1), "seed": 10 + r} for r in range(2)])
    assert list(reshard.open(folder, from_layout=Layout("tp=2", [ROWS])).objects["seed"].values) == [10, 11]


def test_experts_numbered_by_each_rank(folder):
    model = numbered_model({f"mlp.experts.{e}.w": (2,) for e in range(4)} | {"router": (4,)})
    ranks = [{f"mlp.experts.{e}.w": model[f"mlp.experts.{2 * r + e}.w"] for e in range(2)} for r in range(2)]
    save(folder, [rank | {"router": model["router"]} for rank in ranks])
    deal = {"name": "experts", "over": "ep"}
    assert_same_tensors(read(folder, "ep=2", WHOLE, deals=[deal | {"local": True}]), model)
    with pytest.raises(ReshardError, match=r"'mlp.experts.0.w' differs .* rank 0 and rank 1.*local = true"):
        read(folder, "ep=2", WHOLE)
    with pytest.raises(ReshardError, match=r"ep=1 hold the experts 0, 1, not 2 to 3.*add local = true"):
        read(folder, "ep=2", WHOLE, deals=[deal])


@pytest.mark.parametrize("counts", [None, [3, 2]])
def test_five_layers_on_stages_of_three_and_two(folder, tmp_path, counts):
    kinds = ["model.layers.{}.w", "optimizer.state.layers.{}.w.exp_avg"]
    model = numbered_model({kind.format(i): (4, 2) for kind in kinds for i in range(5)} | {"embed": (4, 2)})
    for tp in range(2):
        stages = [
            {kind.format(n): model[kind.format(i)].chunk(2, 1)[tp] for kind in kinds for n, i in enumerate(layers)}
            for layers in ([0, 1, 2], [3, 4])
        ]
        stages[0]["embed"] = model["embed"].chunk(2)[tp]
        save(folder, stages, f"mp_rank_{tp:02}_{{:03}}/model.pt")
    layout = documented_layout("stages.toml", tmp_path)
    layout.write_text(layout.read_text() + (f"counts = {counts}\n" if counts else ""))
    found = reshard.open(folder, from_layout=layout)
    assert_same_tensors(found, model)
    assert [shard.rank for shard in found["model.layers.3.w"].shards] == [2, 3]
    if counts:
        layout.write_text(layout.read_text().replace("[3, 2]", "[2, 3]"))
        with pytest.raises(ReshardError, match="pp=0 hold the layers 0, 1, 2, not 0 to 1"):
            reshard.open(folder, from_layout=layout)


def test_one_deal_for_lists_of_two_lengths_is_refused(folder):
    names = ["encoder.layers.0.w", "decoder.layers.0.w", "decoder.layers.1.w"]
    save(folder, [dict.fromkeys(names, numbers(1))] * 2)
    with pytest.raises(ReshardError, match=r"encoder.layers as 0, 2, with a gap"):
        read(folder, "pp=2", WHOLE, deals=[{"name": "layers", "over": "pp", "local": True}])
    deals = [{"name": f"{stack}.layers", "over": "pp", "local": True} for stack in ("encoder", "decoder")]
    assert len(read(folder, "pp=2", WHOLE, deals=deals)) == 6


@pytest.mark.parametrize(
    ("op", "reduce"),
    [("sum", torch.add), ("avg", torch.add), ("max", torch.maximum), ("min", torch.minimum), ("product", torch.mul)],
)
def test_partial_values_are_reduced_in_rank_order(folder, tmp_path, op, reduce):
    parts = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    expected = functools.reduce(reduce, parts) / (3 if op == "avg" else 1)
    save(folder, [{"w": half.clone()} for part in parts for half in part.chunk(2)])
    layout = Layout("dp=3,tp=2", [{"match": "w", "placements": {"dp": Partial(op), "tp": Shard(0)}}])
    reshard.convert(folder, tmp_path / "out", to="ranks", from_layout=layout)
    assert_same_tensors(reshard.open(tmp_path / "out"), {"w": expected})
    assert torch.equal(load_ranks(tmp_path / "out")[5]["w"], expected[32:])
    torch.save({}, folder / "rank2.pt")
    with pytest.raises(ReshardError, match="puts it on rank 2"):
        reshard.open(folder, from_layout=layout)


@pytest.mark.parametrize("keys", [{"unpadded_shape": [13, -1]}, {"shape": [13, 2], "pad": True}])
def test_a_padded_source_is_padded_anew(folder, tmp_path, keys):
    whole = numbers(16, 2)
    save(folder, [{"lm_head.weight": part} for part in whole.chunk(4)])
    with pytest.warns(ReshardWarning, match="padding"):
        layout = Layout("tp=4", [ROWS | {"match": "*"} | keys])
        reshard.convert(folder, tmp_path / "out.zarr", mesh="tp=3", from_layout=layout)
    assert torch.equal(
        reshard.open(tmp_path / "out.zarr")["lm_head.weight"][...], torch.cat([whole[:13], torch.zeros(2, 2)])
    )


@pytest.mark.parametrize(
    ("mesh", "rules", "settings", "message"),
    [
        ("tp=4", [ROWS], {}, "no rule for 1 tensor: b.*placements = {}"),
        ("tp=2", [ROWS, WHOLE], {}, "rank2.pt is the file of a rank outside the mesh tp=2"),
        ("tp=5", [ROWS, WHOLE], {}, "rank4.pt is missing"),
        ("tp=4", [WHOLE], {}, "'w' differs"),
        ("tp=4", [ROWS | {"pad": True}, WHOLE], {}, "Add unpadded_shape"),
        ("tp=4", [ROWS | {"shape": [4]}, WHOLE], {}, "has 2 dims"),
        ("tp=4", [ROWS, WHOLE | {"at": {"tp": 0}}], {}, "puts none of it on rank 1"),
        ("tp=4", [], {"defaults": True}, "cannot be guessed"),
        ("tp=4", [ROWS, WHOLE], {"files": "rank{rnak}.pt"}, "Did you mean 'rank'"),
        ("tp=4", [ROWS, WHOLE], {"files": "rank*.pt"}, "does not say whose"),
        ("tp=4", [ROWS, WHOLE], {"files": "model{rank}.pt"}, "matches nothing.*rank0.pt"),
    ],
)
def test_a_layout_that_does_not_fit_the_files(folder, mesh, rules, settings, message):
    save(folder, [{"w": numbers(1, 2, start=r), "b": numbers(1)} for r in range(4)])
    with pytest.raises(ReshardError, match=message):
        read(folder, mesh, *rules, **settings)


def test_files_that_cannot_be_told_apart(folder):
    save(save(folder, [{"w": numbers(1)}] * 2, "model_{}.pt"), [{"w": numbers(1)}] * 2, "ema_{}.pt")
    with pytest.raises(ReshardError, match="Add a line like files ="):
        read(folder, "tp=2", ROWS)
    with pytest.raises(ReshardError, match="both are the file of rank 0"):
        read(folder, "tp=2", ROWS, files="*_{rank}.pt")
    with pytest.raises(ReshardError, match="reads the files of all ranks"):
        read(folder / "ema_0.pt", "tp=2", ROWS)
