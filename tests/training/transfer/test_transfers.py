"""Weights go from one job to others. What each rank should hold is cut from the whole by torch."""

import gc
import pickle
import random
import weakref
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import reshard
from reshard.distributed.exchange import Exchange
from tests.support.jobs import Ranks, assert_holds, cut, fill, in_threads, local, loopback_store, run_jobs, weights
from tests.support.ranks import needs_fsdp2_on_the_cpu, run_pythons
from tests.support.tensors import assert_same_tensors
from tests.support.training import Job

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
OTHERS = [torch.int64, torch.uint8, torch.bool, torch.float8_e4m3fn, torch.complex64]
VERSIONS = (1, 2, 3)


def zoo():
    """Shapes and dtypes: empty, 0-d, with fewer rows than ranks, and of several messages."""
    choose = random.Random(0)
    shapes = [tuple(choose.choice([0, 1, 2, 3, 5, 8, 13, 13]) for _ in range(choose.randrange(4))) for _ in range(60)]
    tensors = {f"t{n}": (shape, choose.choice(FLOATS + OTHERS)) for n, shape in enumerate(shapes)}
    return tensors | {"large": ((1301, 2053), torch.float32), "long": ((1, 2_200_001), torch.float32)}


@cache
def zoo_values(version):
    return {name: weights(name, shape, version, dtype) for name, (shape, dtype) in zoo().items()}


def placed_zoo(mesh_shape, seed, casts):
    mesh, choose, state = init_device_mesh("cpu", mesh_shape), random.Random(seed), {}
    for name, (shape, dtype) in zoo().items():
        dtype = choose.choice(FLOATS) if casts and dtype in FLOATS else dtype
        whole = torch.zeros(shape, dtype=dtype)
        if choose.random() < 0.2:
            state[name] = torch.zeros(shape[::-1], dtype=dtype).permute(list(range(len(shape)))[::-1])
        else:
            options = [Replicate(), *map(Shard, range(len(shape)))]
            state[name] = cut(whole, mesh, [choose.choice(options) for _ in mesh_shape])
    return state


def forbid_unpickling():
    def refuse(*_, **__):
        raise AssertionError("Something was unpickled.")

    pickle.loads = pickle.load = pickle.Unpickler = torch.load = refuse


def send_zoo(store, delta):
    state, sent = placed_zoo((2, 2), 1, casts=False), []
    forbid_unpickling()
    with reshard.Sender(state, store, receivers=2, delta=delta) as sender:
        for version in VERSIONS:
            fill(state, zoo_values(min(version, 2)))
            sent.append(sender.send().nbytes)
    return sent


def receive_zoo(store, mesh_shape, casts):
    state, received = placed_zoo(mesh_shape, 2 + casts, casts), []
    addresses = [local(tensor).data_ptr() for tensor in state.values()]
    forbid_unpickling()
    with reshard.Receiver(state, store) as receiver:
        for version in VERSIONS:
            report = receiver.receive()
            assert report.version == version
            assert_holds(state, {name: t.to(state[name].dtype) for name, t in zoo_values(min(version, 2)).items()})
            received.append(report.nbytes)
    assert addresses == [local(tensor).data_ptr() for tensor in state.values()]
    narrower = {name: min(dtype.itemsize, state[name].dtype.itemsize) for name, (_, dtype) in zoo().items()}
    assert received[0] == sum(local(tensor).numel() * narrower[name] for name, tensor in state.items())
    return received


@pytest.mark.parametrize("delta", [False, True])
def test_any_placements_and_dtypes_into_two_jobs(tmp_path, delta):
    receivers = Ranks(3, receive_zoo, ((3,), False)), Ranks(2, receive_zoo, ((2, 1), True))
    sent, *received = (torch.tensor(job).sum(0) for job in run_jobs(tmp_path, Ranks(4, send_zoo, (delta,)), *receivers))
    assert sent.tolist() == sum(received).tolist()
    assert sent[1] <= sent[0]
    assert sent[2] == (0 if delta else sent[0])


def send_training(store):
    job = Job({"dp": 2, "tp": 2})
    with reshard.Sender(job.train(1).state, store) as sender:
        for _ in range(2):
            job.train(1)
            sender.send()
    return job.train(2).tensors()


def receive_training(store):
    job = Job({"dp": 3}, seed=1, lr=1.0)
    with reshard.Receiver(job.state, store) as receiver:
        for step in (2, 3):
            receiver.receive()
            assert job.state["step"] == step
    assert job.model.head.weight is job.model.embed.weight
    return job.train(2).tensors()


def test_a_whole_training_state_goes_on_in_another_job(tmp_path):
    [expected, *_], [found, *_] = run_jobs(tmp_path, Ranks(4, send_training), Ranks(3, receive_training))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


STORED = {"q": (32, 48), "k": (16, 48), "v": (16, 48), "gate_up": (20, 48), "down": (48, 10), "embed": (13, 48)}
STORED |= {f"experts.{n}": (6, 48) for n in range(3)} | {"pairs": (6, 10)}
STRAIGHT = [
    {"fuse": ["q", "k", "v"], "into": "qkv", "sizes": [32, 16, 16], "groups": 2},
    {"split": "gate_up", "into": ["gate", "up"]},
    {"transpose": "down"},
    {"stack": "experts.{n}", "into": "experts"},
    {"keep": "*"},
]
TANGLED = [
    {"rotary": "q", "heads": 2, "head_dim": 16},
    {"pad": "embed", "length": 16},
    {"split": "pairs", "into": ["even", "odd"], "dim": 1, "groups": 5},
    *STRAIGHT,
]


def stored(version):
    return {name: weights(name, shape, version) for name, shape in STORED.items()}


def reshaped(version, tangled):
    t = stored(version)
    if tangled:
        t["q"] = t["q"].view(2, 8, 2, 48).transpose(1, 2).reshape(32, 48)
        t["embed"] = torch.cat([t["embed"], torch.zeros(3, 48)])
        t["even"], t["odd"] = t["pairs"][:, ::2], t.pop("pairs")[:, 1::2]
    t["qkv"] = torch.cat([t.pop(name).view(2, -1, 48) for name in "qkv"], 1).view(64, 48)
    t["gate"], t["up"] = t.pop("gate_up").chunk(2)
    t["experts"] = torch.stack([t.pop(f"experts.{n}") for n in range(3)])
    return t | {"down": t["down"].T}


RECIPE_CASES = [(tangled, side, delta) for tangled in (0, 1) for side in ("sender", "receiver") for delta in (0, 1)]


def reading_of(tangled):
    return {"recipe": reshard.Recipe(TANGLED if tangled else STRAIGHT), "dtype": "bf16"}


def send_through_recipes(store):
    mesh, ask, asked = init_device_mesh("cpu", (3,)), Exchange.ask, set()
    Exchange.ask = lambda *arguments: (asked.add((tangled, side)), ask(*arguments))
    for tangled, side, delta in RECIPE_CASES:
        state = {name: cut(tensor, mesh, [Shard(int(name == "v"))]) for name, tensor in stored(0).items()}
        with reshard.Sender(state, store, delta=delta, **reading_of(tangled) if side == "sender" else {}) as sender:
            for version in (1, 2):
                fill(state, stored(version))
                sender.send()
    return asked


def receive_through_recipes(store):
    mesh = init_device_mesh("cpu", (2,))
    for tangled, side, delta in RECIPE_CASES:
        dtype = torch.float32 if tangled and delta else torch.bfloat16
        wholes = reshaped(0, tangled).items()
        state = {name: cut(t.to(dtype), mesh, [Shard(len(name) % 2)]) for name, t in wholes}
        with reshard.Receiver(state, store, **reading_of(tangled) if side == "receiver" else {}) as receiver:
            for version in (1, 2):
                receiver.receive()
                assert_holds(state, {name: t.bfloat16().to(dtype) for name, t in reshaped(version, tangled).items()})


def test_recipes_and_casts_on_either_side(tmp_path):
    asked, _ = run_jobs(tmp_path, Ranks(3, send_through_recipes), Ranks(2, receive_through_recipes))
    # Only the split of single columns is more than a copy, and needs nothing from another sender.
    assert not any(asked)


QUANTISED = [(scheme, side) for scheme in ("fp8-block", "nvfp4") for side in ("sender", "receiver")]


def projections(version):
    """Their blocks straddle the ranks of both sides, and their largest value differs between versions."""
    return {f"mlp.{name}_proj.weight": version * weights(name, (400, 256), version) for name in ("gate", "up", "down")}


def quantising(store, sends):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for scheme, side in QUANTISED:
        wanted = [projections(n) if sends else dict(reshard.stream(projections(n), quantize=scheme)) for n in (1, 2)]
        placed = {name: [Shard(0) if tensor.ndim else Replicate()] for name, tensor in wanted[0].items()}
        state = {name: cut(torch.zeros_like(tensor), mesh, placed[name]) for name, tensor in wanted[0].items()}
        options = {"quantize": scheme} if sends == (side == "sender") else {}
        with (reshard.Sender if sends else reshard.Receiver)(state, store, **options) as end:
            for wholes in wanted:
                fill(state, wholes) if sends else end.receive()
                end.send() if sends else assert_holds(state, wholes)


def test_quantising_on_either_side_gives_what_it_gives_for_whole_tensors(tmp_path):
    run_jobs(tmp_path, Ranks(3, quantising, (True,)), Ranks(2, quantising, (False,)))


def own_box(whole, start, stop):
    return reshard.LocalShard(whole[start:stop].clone(), reshard.ShardMetadata([start, 0], [stop - start, 4]))


def send_unusual(store):
    mesh, rank, rows = init_device_mesh("cpu", (2,)), dist.get_rank(), weights("rows", (9, 4))
    state = {
        f"stage{rank}": weights(f"stage{rank}", (3,)),
        "sum": DTensor.from_local(torch.full((4,), rank + 1.0), mesh, [Partial()]),
        "rows": [own_box(rows, 0, 2), own_box(rows, 7, 9)] if rank else own_box(rows, 2, 7),
    }
    with reshard.Sender(state, store) as sender:
        sender.send()
    with reshard.Sender({"own": torch.full((5,), rank + 7)}, store, replicas="first") as sender:
        sender.send()
    copies = {f"w{n}": weights(f"w{n}", (64, 64)) for n in range(8)} | {"large": weights("large", (4096, 1024))}
    with reshard.Sender(copies, store) as sender:
        return sender.send().nbytes


def receive_unusual(store):
    rank, stage = dist.get_rank(), f"stage{1 - dist.get_rank()}"
    state = {stage: torch.zeros(3), "sum": torch.zeros(4), "rows": own_box(torch.zeros(9, 4), rank, 8 + rank)}
    with reshard.Receiver(state, store) as receiver:
        receiver.receive()
    expected = {stage: weights(stage, (3,)), "sum": torch.full((4,), 3.0), "rows": weights("rows", (9, 4))[rank:][:8]}
    assert_same_tensors(state | {"rows": state["rows"].tensor}, expected)
    with reshard.Receiver(state := {"own": torch.zeros(5, dtype=torch.int64)}, store) as receiver:
        receiver.receive()
    assert state["own"].tolist() == [7] * 5
    copies = {f"w{n}": torch.zeros(64, 64) for n in range(8)} | {"large": torch.zeros(4096, 1024)}
    with reshard.Receiver(copies, store) as receiver:
        receiver.receive()
    assert_holds(copies, {name: weights(name, tensor.shape) for name, tensor in copies.items()})


def test_stages_partial_sums_local_shards_and_replicas_that_share_the_sending(tmp_path):
    sent, _ = run_jobs(tmp_path, Ranks(2, send_unusual), Ranks(2, receive_unusual))
    assert sent == [(8 * 64 * 64 + 4096 * 1024) * 4] * 2


def in_one_world(store):
    """Ranks 1 and 3 send to ranks 0 and 2."""
    groups, rank = [dist.new_group([0, 2]), dist.new_group([1, 3])], dist.get_rank()
    whole = weights("w", (8, 4))
    if rank % 2:
        with reshard.Sender({"w": own_box(whole, *[(0, 3), (3, 8)][rank // 2])}, store, process_group=groups[1]) as end:
            return end.send().nbytes
    with reshard.Receiver(state := {"w": torch.zeros(8, 4)}, store, process_group=groups[0]) as end:
        end.receive()
    return torch.equal(state["w"], whole)


def test_two_groups_of_one_job(tmp_path):
    assert run_jobs(tmp_path, Ranks(4, in_one_world)) == [[True, 2 * 3 * 16, True, 2 * 5 * 16]]


def test_tensors_may_be_replaced_or_reshaped_between_versions_and_are_not_held():
    def versions(make):
        yield {"a": make("a", (4, 6), 1)}
        yield {"a": make("a", (4, 6), 2)}
        yield {"a": make("a", (4, 6), 3).T.contiguous().T}
        yield {"a": make("a", (5, 6), 4), "b": make("b", (2,), 4)}

    def run(end, move, make, **options):
        def job(store):
            state, found = next(versions(make)), []
            with end(state, store, timeout=60, rename="a=c" if end is reshard.Sender else "c=a", **options) as own:
                for new in versions(make):
                    state.update(new)
                    move(own)
                    found.append({name: tensor.clone() for name, tensor in state.items()})
                    gone, new["a"], state["a"] = weakref.ref(state["a"].untyped_storage()), None, None
                    gc.collect(0)
                    assert gone() is None
            return found

        return job

    sent, received = in_threads(
        run(reshard.Sender, reshard.Sender.send, weights, delta=True),
        run(reshard.Receiver, reshard.Receiver.receive, lambda _, shape, __: torch.zeros(shape)),
    )
    torch.testing.assert_close(received, sent, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_options_that_read_files(side, tmp_path):
    a, b, base, frozen = (weights(n, shape).round() for n, shape in enumerate([(2, 6), (5, 2), (5, 6), (3,)]))
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 4}')
    factors = {"base_model.model.up.lora_A.weight": a, "base_model.model.up.lora_B.weight": b}
    save_file(factors, adapter / "adapter_model.safetensors")
    save_file({"frozen": frozen}, tmp_path / "rest.safetensors")
    options = {side: {"merge_lora": adapter, "fill_from": tmp_path / "rest.safetensors"}}
    state = {"up.weight": torch.zeros(5, 6), "frozen": torch.zeros(3)}
    in_threads(
        lambda store: reshard.Sender({"up.weight": base}, store, timeout=60, **options.get("sender", {})).send(),
        lambda store: reshard.Receiver(state, store, timeout=60, **options.get("receiver", {})).receive(),
    )
    torch.testing.assert_close(state, {"up.weight": base + 2 * b @ a, "frozen": frozen}, rtol=0, atol=0)


def test_a_tie_that_is_undone_between_versions():
    def send(store):
        with reshard.Sender(state := dict.fromkeys("ab", torch.ones(3)), store, timeout=60) as sender:
            sender.send()
            state["b"] = torch.full((3,), 2.0)
            sender.send()

    def receive(store):
        with reshard.Receiver(state := {"a": torch.zeros(3), "b": torch.zeros(3)}, store, timeout=60) as receiver:
            return [(receiver.receive().version, int(state["a"][0]), int(state["b"][0])) for _ in range(2)]

    assert in_threads(send, receive)[1] == [(1, 1, 1), (2, 1, 2)]


def test_over_a_tcp_store_into_inference_tensors_with_every_bit_pattern():
    patterns = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16).view(256, 256)
    server = loopback_store()
    with torch.inference_mode():
        state = {"w": torch.zeros(256, 256, dtype=torch.bfloat16).T}
    in_threads(
        lambda _: reshard.Sender({"w": patterns}, server, timeout=60).send(),
        lambda _: reshard.Receiver(state, dist.TCPStore("127.0.0.1", server.port), timeout=60).receive(),
    )
    assert_same_tensors(state, {"w": patterns})


@needs_fsdp2_on_the_cpu
def test_the_example_updates_a_generating_model(tmp_path):
    script = Path(__file__).parents[3] / "scripts" / "transfer_example.py"
    [(out, errors, status)] = run_pythons(tmp_path, [([script], {})])
    assert status == 0, errors
    assert out.count("the trainer's logits") == 4


def between_gpus(store, sends):
    torch.cuda.set_device(int(sends))
    wholes = zoo_values(1)
    state = {name: (tensor if sends else torch.zeros_like(tensor)).cuda() for name, tensor in wholes.items()}
    with (reshard.Sender if sends else reshard.Receiver)(state, store, timeout=60) as end:
        end.send() if sends else end.receive()
        assert [line.device.type for line in end._lines] == ["cuda"]
    assert_same_tensors({name: tensor.cpu() for name, tensor in state.items()}, wholes)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_between_two_gpus(tmp_path):
    run_jobs(tmp_path, Ranks(1, between_gpus, (True,)), Ranks(1, between_gpus, (False,)))
