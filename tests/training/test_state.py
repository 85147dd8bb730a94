"""What a state may hold, and how it is matched with a checkpoint, in one process."""

import argparse
import collections
import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import reshard
from reshard import PerRank, ReshardError, ReshardWarning
from reshard.training.live import memory
from reshard.training.saving import steps
from tests.support.corpus import checkpoint_of, expected_objects, expected_tensors
from tests.support.tensors import assert_same_tensors, raw
from tests.support.training import Job, Model

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def blank(tensors):
    return {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in tensors.items()}


@pytest.mark.parametrize("case", ["dcp-zoo", "dcp-fsdp2-tp", "hf-llama", "torch-save-zoo"])
def test_real_checkpoints_load_and_save_bit_for_bit(case, tmp_path):
    if case.endswith("zoo") and not hasattr(torch, "float8_e8m0fnu"):
        pytest.skip("this torch has no float8_e8m0fnu")
    expected = expected_tensors(case)
    state = blank(expected)
    reshard.load(state, checkpoint_of(case))
    assert_same_tensors(state, expected)
    reshard.async_save(state, tmp_path / "again").result()
    assert_same_tensors(reshard.open(tmp_path / "again"), expected)


def odd_tensors():
    base = torch.arange(24.0).reshape(4, 6)
    wave = torch.complex(base, -base)
    return {
        "transposed": base.clone().T,
        "stepped": base.clone()[1:, ::2],
        "conjugated": wave.clone().conj(),
        "negated": wave.clone().conj().imag,
        "scalar": torch.tensor(2.5, dtype=torch.bfloat16),
        "empty": torch.zeros(0, 3),
        "several bands": torch.arange(3_000_000).reshape(3, -1),
    }


@pytest.mark.parametrize("save", [reshard.save, lambda *a: reshard.async_save(*a).result()], ids=["sync", "async"])
@pytest.mark.parametrize("through_buffers", [False, True])
def test_any_memory_layout_is_saved_and_filled_in_place(tmp_path, monkeypatch, save, through_buffers):
    if through_buffers:  # the way that a GPU's tensors take
        monkeypatch.setattr(memory, "in_reach", lambda tensor: False)
    expected, state = odd_tensors(), odd_tensors()
    save(state, tmp_path / "odd")
    assert_same_tensors(reshard.open(tmp_path / "odd"), expected)
    targets = {name: tensor.zero_() for name, tensor in state.items()}
    reshard.load(state, tmp_path / "odd")
    assert_same_tensors(targets, expected)
    state["several bands"].untyped_storage().resize_(0)  # as offloading does; Tensor.numpy() would have forbidden it


def test_plain_values_come_back_as_they_were(tmp_path):
    values = {
        "python": random.Random(1).getstate(),
        "numpy": np.random.default_rng(1).bit_generator.state,
        "odd": [math.inf, b"\0", {1, 2}, None, torch.bfloat16, torch.Size([2]), torch.device("cpu")],
        "by step": {10: 0.5, 20: 0.25},
        "nothing": {},
    }
    reshard.save({"values": values, "pair": (torch.ones(2), 3)}, tmp_path / "values")
    state = {"values": None, "pair": None}
    reshard.load(state, tmp_path / "values")
    assert state["values"] == values
    assert state["pair"][0].tolist() == [1, 1] and state["pair"][1] == 3


def test_an_unknown_class_is_unpickled_only_on_request(tmp_path):
    with pytest.warns(ReshardWarning, match="allow_pickle"):
        reshard.save({"args": argparse.Namespace(lr=0.1)}, tmp_path / "args")
    state = {"args": None}
    with pytest.raises(ReshardError, match="allow_pickle=True"):
        reshard.load(state, tmp_path / "args")
    with pytest.raises(dcp.CheckpointException, match="allow_pickle=True"):
        dcp.load(state, storage_reader=reshard.StorageReader(tmp_path / "args"))
    reshard.load(state, tmp_path / "args", allow_pickle=True)
    assert state["args"].lr == 0.1


def test_numbers_and_scalar_tensors_stand_in_for_each_other(tmp_path):
    reshard.save({"step": torch.tensor(7), "lr": 0.5}, tmp_path / "numbers")
    state = {"step": 0, "lr": (lr := torch.tensor(0.0))}
    reshard.load(state, tmp_path / "numbers")
    assert (type(state["step"]), state["step"], lr.item()) == (int, 7, 0.5)


@pytest.mark.parametrize(
    ("number", "dtype"), [(2, torch.bool), (-1, torch.uint8), (300, torch.int8), (2**70, torch.int64)]
)
def test_a_scalar_tensor_refuses_a_number_that_it_would_change(tmp_path, number, dtype):
    reshard.save({"n": number}, tmp_path / "number")
    with pytest.raises(ReshardError, match=f"'n' is .* cannot hold the stored value {number}"):
        reshard.load({"n": torch.zeros((), dtype=dtype)}, tmp_path / "number")


@pytest.mark.parametrize("start", [0, 4])
def test_a_tensor_whose_storage_was_freed_is_refused_by_name(tmp_path, start):
    reshard.save({"w": torch.ones(8 - start)}, tmp_path / "good")
    freed = torch.ones(8)[start:]
    freed.untyped_storage().resize_(0)
    for call, value, name in [
        (reshard.save, freed, "no"),
        (reshard.async_save, freed, "no"),
        (reshard.save, PerRank(freed), "no"),
        (reshard.load, freed, "good"),
    ]:
        with pytest.raises(ReshardError, match="The storage of 'w' has been freed"):
            call({"w": value}, tmp_path / name)


@pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
@pytest.mark.parametrize("to", ["zarr", "dcp"])
def test_a_save_takes_in_an_adapter_and_what_its_state_lacks(tmp_path, to):
    base, a, b = torch.arange(6.0).view(2, 3), torch.ones(1, 3), torch.tensor([[1.0], [2.0]])
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 2}')
    factors = {"base_model.model.up.lora_A.weight": a, "base_model.model.up.lora_B.weight": b}
    save_file(factors, adapter / "adapter_model.safetensors")
    save_file({"frozen": a}, tmp_path / "rest.safetensors")
    reshard.save({"up.weight": base}, tmp_path / "merged", to=to, merge_lora=adapter)
    reshard.save({"up.weight": base}, tmp_path / "filled", to=to, fill_from=tmp_path / "rest.safetensors")
    assert_same_tensors(reshard.open(tmp_path / "merged"), {"up.weight": base + 2 * b @ a})
    assert_same_tensors(reshard.open(tmp_path / "filled"), {"up.weight": base, "frozen": a})


def wrapped(seed):
    model = Model(seed)
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    model.blocks[1] = torch.compile(checkpoint_wrapper(model.blocks[1]))
    model = torch.compile(model)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = parameter.detach().sin()
    optimizer.step()


def test_wrappers_leave_no_trace_in_the_names(tmp_path):
    model, optimizer = wrapped(0)
    step(model, optimizer)
    reshard.save({"model": model, "optimizer": optimizer}, tmp_path / "wrapped")
    plain = Model()
    names = [f"model.{name}" for name in plain.state_dict()]
    names += [f"optimizer.state.{name}.momentum_buffer" for name, _ in plain.named_parameters()]
    assert sorted(reshard.open(tmp_path / "wrapped")) == sorted(names)

    other, other_optimizer = wrapped(1)
    reshard.load({"model": other, "optimizer": other_optimizer}, tmp_path / "wrapped")
    step(model, optimizer), step(other, other_optimizer)
    assert_same_tensors(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", ["Adam", "NAdam", "RMSprop", "Adagrad", "Adafactor", "ASGD", "Rprop", "SGD"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_fresh_optimizer_takes_the_same_next_step(tmp_path, kind, dtype):
    def job(seed):
        model = Model(seed).to(dtype)
        model.gain = nn.Parameter(torch.tensor(1.0, dtype=dtype))
        return model, getattr(torch.optim, kind)(model.parameters(), lr=0.01 * (seed + 1))

    (model, optimizer), (other, other_optimizer) = job(0), job(1)
    step(model, optimizer), step(model, optimizer)
    reshard.save({"model": model, "optimizer": optimizer}, tmp_path / "state")
    reshard.load({"optimizer": other_optimizer, "model": other}, tmp_path / "state")
    step(model, optimizer), step(other, other_optimizer)
    assert_same_tensors(other.state_dict(), model.state_dict())


def test_optimizer_state_follows_names_not_positions(tmp_path):
    job = Job().train(2)
    reshard.save(job.state, tmp_path / "state")
    other = Job(seed=1)
    groups = [{"params": group["params"][::-1]} for group in reversed(other.optimizer.param_groups)]
    other.optimizer = torch.optim.AdamW(groups)
    reshard.load({"model": other.model, "optimizer": other.optimizer}, tmp_path / "state")
    assert_same_tensors(other.tensors(), job.tensors())
    assert [group["weight_decay"] for group in other.optimizer.param_groups] == [0.0, 0.1]

    merged = torch.optim.AdamW(other.model.parameters())
    with pytest.raises(ReshardError, match="in one group, but they were saved with"):
        reshard.load({"model": other.model, "optimizer": merged}, tmp_path / "state")
    with pytest.raises(ReshardError, match="nothing in the state holds"):
        reshard.save({"model": job.model, "optimizer": merged}, tmp_path / "strangers")


def test_optimizer_state_that_torch_saved_by_position(tmp_path):
    job, other = Job().train(2), Job(seed=1, lr=1.0)
    plain = {name: value if name == "step" else value.state_dict() for name, value in job.state.items()}
    torch.save(plain, tmp_path / "plain.pt")
    reshard.load(other.state, tmp_path / "plain.pt")
    assert_same_tensors(other.train(1).tensors(), job.train(1).tensors())


def test_optimizer_state_that_torch_flattened(tmp_path):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    job, other = Job().train(2), Job(seed=1, lr=1.0)
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model, optimizer = get_state_dict(job.model, job.optimizer, options=options)
    dcp.save(job.state | {"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path / "flat")
    reshard.load(other.state, tmp_path / "flat")
    assert_same_tensors(other.train(1).tensors(), job.train(1).tensors())


def test_one_optimizer_over_several_modules(tmp_path):
    def job(seed):
        torch.manual_seed(seed)
        parts = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
        optimizer = torch.optim.Adam(parts.parameters())
        return parts, optimizer, {"encoder": parts[0], "decoder": parts[1], "optimizer": optimizer}

    (model, optimizer, state), (other, other_optimizer, other_state) = job(0), job(1)
    step(model, optimizer)
    reshard.save(state, tmp_path / "two")
    assert "optimizer.state.decoder.bias.exp_avg" in reshard.open(tmp_path / "two")
    reshard.load(other_state, tmp_path / "two")
    step(model, optimizer), step(other, other_optimizer)
    assert_same_tensors(other.state_dict(), model.state_dict())


def test_a_checkpoint_without_an_optimizer_does_not_pass_for_one_with(tmp_path):
    job = Job()
    reshard.save({"model": job.model}, tmp_path / "weights")
    with pytest.raises(ReshardError, match=r"optimizer\.param_groups\.0"):
        reshard.load({"model": job.model, "optimizer": job.optimizer}, tmp_path / "weights")


def test_the_plug_in_refuses_to_restore_nothing_into_a_fresh_optimizer(tmp_path):
    job = Job().train(1)
    dcp.save({"optimizer": job.optimizer}, storage_writer=reshard.StorageWriter(tmp_path / "state"))
    with pytest.raises(dcp.CheckpointException, match="would restore nothing"):
        dcp.load({"optimizer": Job().optimizer}, storage_reader=reshard.StorageReader(tmp_path / "state"))


class Meter:
    def __init__(self, **state):
        self.state = {"counts": collections.defaultdict(int), "seen": {"a": 0}, "history": [], "best": None} | state

    def state_dict(self):
        return copy.deepcopy(self.state)

    def load_state_dict(self, state):
        self.state = state


def test_an_objects_state_may_have_grown_since_it_was_fresh(tmp_path):
    grown = Meter(counts={3: 1}, seen={"a": 1, "b.c": 2}, history=[{"loss": 1.5}], best=torch.ones(2))
    reshard.save({"meters": [grown]}, tmp_path / "meter")
    report = reshard.load({"meters": [fresh := Meter()]}, tmp_path / "meter")
    assert fresh.state.pop("best").tolist() == [1, 1]
    assert fresh.state == {"counts": {3: 1}, "seen": {"a": 1, "b.c": 2}, "history": [{"loss": 1.5}]}
    assert (fresh.state["counts"]["new"], report.unused) == (0, [])


class Remembering(nn.Linear):
    memory = torch.zeros(0, dtype=torch.uint8)

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


def test_a_modules_extra_state_may_change_in_size(tmp_path):
    module, fresh = Remembering(1, 1), Remembering(1, 1)
    module.memory = torch.tensor([1, 2], dtype=torch.uint8)
    reshard.save(module, tmp_path / "extra")
    reshard.load(fresh, tmp_path / "extra")
    assert fresh.memory.tolist() == [1, 2]


def test_a_dict_that_is_stored_as_one_value_fills_its_entries(tmp_path):
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save({"progress": {"epoch": 3, "data": {"seen": 9}}}, checkpoint_id=tmp_path / "whole", planner=planner)
    state = {"progress": {"epoch": 0, "data": {"seen": 0}}}
    assert reshard.load(state, tmp_path / "whole").unused == []
    assert state == {"progress": {"epoch": 3, "data": {"seen": 9}}}


def test_reading_options_and_the_report():
    expected, embedding = expected_tensors("dcp-fsdp2"), "model.embed.weight"
    state = {"table": torch.zeros_like(expected[embedding], dtype=torch.float64), "step": 0, "new": torch.ones(1)}
    options = {"include": [embedding, "step", "rng.*"], "rename": {embedding: "table"}}
    with pytest.raises(ReshardError, match=r"lacks 1 entry of the state: new\..*strict=False"):
        reshard.load(state, checkpoint_of("dcp-fsdp2"), **options)
    assert not state["table"].any()
    with pytest.warns(ReshardWarning, match="keep their values: new"):
        report = reshard.load(state, checkpoint_of("dcp-fsdp2"), strict=False, **options)
    assert (report.format, report.missing, report.unused) == ("dcp", ["new"], ["rng.python", "rng.torch"])
    assert raw(state["table"]) == raw(expected[embedding].double())
    assert state["step"] == expected_objects("dcp-fsdp2")["step"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (torch.zeros(3, 2), r"shape \[2, 3\] in the checkpoint, and \[3, 2\]"),
        (torch.zeros(2, 3, dtype=torch.int32), "float32 in the checkpoint, and int32"),
        (torch.zeros(2, 3, device="meta"), "to_empty"),
        (torch.zeros(3).expand(2, 3), "share memory"),
        (torch.zeros(2, 3).to_sparse(), "sparse"),
        (reshard.LocalShard(torch.zeros(2, 3), reshard.ShardMetadata((1, 0), (2, 3))), "lies outside"),
    ],
)
def test_a_target_that_does_not_fit_is_refused_before_any_is_touched(tmp_path, target, message):
    reshard.save({"first": torch.ones(2), "w": torch.ones(2, 3)}, tmp_path / "w")
    state = {"first": torch.zeros(2), "w": target}
    with pytest.raises(ReshardError, match=message):
        reshard.load(state, tmp_path / "w")
    assert not state["first"].any()


def test_a_state_that_nothing_fits_is_refused_even_if_not_strict(tmp_path):
    reshard.save({"weights": torch.ones(2)}, tmp_path / "w")
    with pytest.raises(ReshardError, match=r"Did you mean 'weights'\? Nothing in it fits"):
        reshard.load({"weight": torch.ones(2)}, tmp_path / "w", strict=False)


def test_tied_weights_are_filled_from_whichever_name_is_stored(tmp_path):
    tensors, model = {name: tensor.clone() for name, tensor in Model().state_dict().items()}, Model(1)
    save_file({name: t for name, t in tensors.items() if name != "embed.weight"}, tmp_path / "head.safetensors")
    reshard.load({"model": model}, tmp_path / "head.safetensors")
    assert_same_tensors(model.state_dict(), tensors)

    tensors["head.weight"][3, 2] += 1
    save_file(tensors, tmp_path / "untied.safetensors")
    with pytest.raises(ReshardError, match="They are tied in this job"):
        reshard.load(model, tmp_path / "untied.safetensors")


def test_entries_that_a_module_has_no_place_for_are_pointed_out(tmp_path):
    reshard.save({"model": Model(), "step": 1}, tmp_path / "two blocks")
    model = Model()
    del model.blocks[1]
    with pytest.warns(ReshardWarning, match=r"no place for .*: model\.blocks\.1\.down\.bias.* and 1 more\.$"):
        reshard.load({"model": model}, tmp_path / "two blocks")


def test_repeated_saves_reuse_their_plan_and_buffers_until_the_state_changes(tmp_path, monkeypatch):
    made = collections.Counter()
    for module, name in ((steps, "distribution_of"), (memory, "_allocate")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=original, **k: made.update([f.__name__]) or f(*a, **k))
    for number, length in enumerate([5, 5, 5, 6]):
        state = {"reused": torch.full((length,), number)}
        reshard.async_save(state, tmp_path / str(number)).result()
        assert_same_tensors(reshard.open(tmp_path / str(number)), state)
    assert made == {"distribution_of": 2, "_allocate": 2}


def test_a_save_casts_floats_only(tmp_path):
    state = {"w": torch.rand(5), "router": torch.rand(5), "count": torch.arange(5)}
    reshard.save(state, tmp_path / "cast", dtype=torch.bfloat16, keep_dtype="router")
    assert_same_tensors(reshard.open(tmp_path / "cast"), state | {"w": state["w"].bfloat16()})


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ([torch.ones(1)], {}, "must be a dict"),
        ({"a.b": 1, "a": {"b": 2}}, {}, "both called 'a.b'"),
        ({"rng": (PerRank(1),)}, {}, "no name of its own"),
        ({}, {"dtpye": "bf16"}, "Did you mean 'dtype'"),
        ({}, {"overwirte": True}, "Did you mean 'overwrite'"),
        ({}, {"to": "hf", "packed": True}, "does not apply to hf"),
        ({}, {"keep_last": 2}, "names none"),
        ({}, {"from_format": "dcp"}, "from_format is an option for reading files"),
        ({}, {"also": "a"}, "reading files"),
    ],
)
def test_a_save_that_makes_no_sense_is_refused(tmp_path, state, options, message):
    with pytest.raises(ReshardError, match=message):
        reshard.save(state, tmp_path / "no", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_are_copied_after_the_kernels_queued_before(tmp_path):
    expected = odd_tensors()
    state = {name: tensor.cuda() for name, tensor in expected.items()}
    for name, save in (("sync", reshard.save), ("async", reshard.async_save)):
        state["several bands"].zero_()
        torch.cuda._sleep(200_000_000)
        state["several bands"] += torch.arange(3_000_000, device="cuda").reshape(3, -1)
        future = save(state, tmp_path / name)
        for tensor in state.values():
            tensor.zero_()
        assert future is None or future.result() is None
        assert_same_tensors(reshard.open(tmp_path / name), expected)
        reshard.load(state, tmp_path / name)
        assert_same_tensors({name: tensor.cpu() for name, tensor in state.items()}, expected)


@pytest.mark.parametrize(("count", "packed", "arrays"), [(2000, None, 2000), (2100, None, 0), (2100, False, 2100)])
def test_many_small_tensors_are_packed_unless_the_user_says_otherwise(count, packed, arrays, tmp_path):
    state = {f"w{number}": torch.full((2,), number) for number in range(count)}
    reshard.save(state, tmp_path / "out", packed=packed)
    assert len(list(tmp_path.glob("out/w*/zarr.json"))) == arrays
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    reshard.load(loaded, tmp_path / "out")
    assert all(torch.equal(loaded[name], state[name]) for name in state)
