"""State that ranks own, tensor subclasses, late state and data loaders: saved on 2 ranks, and resumed on 3."""

import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torch.utils.data import DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import reshard
from tests.support.jobs import cut
from tests.support.ranks import run_ranks
from tests.support.resuming import FORMATS, exactly, said, seeded, step
from tests.support.training import error_of, whole

SITUATIONS = []


def situation(function):
    """It is called on 2 ranks and then on 3, with the same folder. It asserts only after its last collective."""
    SITUATIONS.append(function)
    return function


def saving():
    return dist.get_world_size() == 2


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def job(optimizer, steps=0, *, sharded=False, shape=(4, 4), layers=4):
    model = seeded(lambda: nn.Sequential(*(nn.Linear(*shape, bias=False) for _ in range(layers))), 0)
    if sharded:
        fully_shard(model, mesh=mesh())
    return trained({"model": model, "optimizer": optimizer(model.parameters())}, steps)


def trained(state, steps):
    for _ in range(steps):
        step(state)
    return state


def weights(state):
    return exactly([whole(parameter) for parameter in state["model"].parameters()])


@situation
def zero_redundancy(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def zero(parameters):
        return ZeroRedundancyOptimizer(parameters, optim.AdamW, lr=0.1)

    def plain(parameters):
        return optim.AdamW(parameters, lr=0.1)

    if saving():
        for to in FORMATS:
            reshard.save(job(zero, 2), folder / to, to=to)
        reshard.save(job(plain, 2), folder / "plain")
        return
    found = []
    for source in (*FORMATS, "plain"):
        reshard.load(state := job(zero), folder / source)
        local = state["optimizer"].optim
        found.append(len(local.state) == len(local.param_groups[0]["params"]) < 4)
        reshard.save(trained(state, 1), folder / f"{source} again")
        reshard.load(state := job(plain), folder / f"{source} again")
        found.append(weights(trained(state, 1)))
    assert found == [True, weights(job(plain, 4))] * 4


class SharedOut(optim.Optimizer):
    """As in data-parallel Muon, each rank steps some of the parameters."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5})

    @torch.no_grad()
    def step(self):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            if (owner := number % dist.get_world_size()) == dist.get_rank():
                momentum = self.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
                parameter.sub_(momentum.lerp_(parameter.grad, 0.1), alpha=self.param_groups[0]["lr"])
            dist.broadcast(parameter.data, owner)


@situation
def momentum_on_one_rank(folder):
    found, right = [], []
    for to in FORMATS:
        if saving():
            reshard.save(job(SharedOut, 1), folder / to, to=to)
        reshard.load(state := job(SharedOut), folder / to)
        owned = len(state["optimizer"].state)
        reshard.save(trained(state, 1), again := folder / f"{to} on {dist.get_world_size()}", to=to)
        reshard.load(state := job(SharedOut), again)
        found.append((owned, weights(trained(state, 1))))
        right.append((2 if saving() else 4, weights(job(SharedOut, 3))))
        found.append(len(state["optimizer"].state))
        right.append(len(job(SharedOut, 1)["optimizer"].state))
    assert found == right


@situation
def owners_that_the_live_optimizer_shows(folder):
    """The last parameter has no state on any rank yet, so all get it."""
    if saving():
        reshard.save(job(SharedOut, 2), folder / "saved")
        return
    state = job(SharedOut, 1)
    state["optimizer"].state.pop(state["model"][3].weight, None)
    report = reshard.load(state, folder / "saved")
    owned = sorted(state["optimizer"].state_dict()["state"])
    found = weights(trained(state, 1))
    assert (found, owned, report.unused) == (weights(job(SharedOut, 3)), [dist.get_rank(), 3], [])


@situation
def a_save_before_any_step_loses_no_owned_state(folder):
    if saving():
        reshard.save(job(SharedOut, 1), folder / "first")
        return
    for source, target in (("first", "second"), ("second", "third")):
        reshard.load(state := job(SharedOut), folder / source)
        reshard.save(state, folder / target)
    assert weights(trained(state, 1)) == weights(job(SharedOut, 2))


class Gathering(SharedOut):
    """The owner has the whole momentum of a sharded parameter."""

    @torch.no_grad()
    def step(self):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            update = parameter.grad.full_tensor()
            if (owner := number % dist.get_world_size()) == dist.get_rank():
                update = self.state[parameter].setdefault("momentum_buffer", torch.zeros(4, 4)).lerp_(update, 0.1)
            dist.broadcast(update := update.clone(), owner)
            parameter -= cut(update, parameter.device_mesh, parameter.placements)


@situation
def whole_momentum_beside_shards(folder):
    if saving():
        reshard.save(job(Gathering, 1, sharded=True), folder / "first")
        return
    for source, target in (("first", "second"), ("second", "third")):
        reshard.load(state := job(Gathering, sharded=True), folder / source)
        reshard.save(trained(state, 1), folder / target)
    assert weights(state) == weights(job(Gathering, 3, sharded=True))


TABLE = torch.arange(72.0).view(6, 12)


def table(values):
    """Each rank's rows, in two blocks of columns."""
    rows = values.chunk(dist.get_world_size())[dist.get_rank()]
    blocks = [block.clone() for block in rows.chunk(2, dim=1)]
    local = LocalShardsWrapper(blocks, [(dist.get_rank() * len(rows), column) for column in (0, 6)])
    return {"table": DTensor.from_local(local, mesh(), [Shard(0)], shape=TABLE.shape, stride=TABLE.stride())}, blocks


@situation
def local_shards_wrapper(folder):
    if torch.__version__ < "2.8":  # whose DTensor.from_local takes no wrapper of several shards
        return
    if saving():
        dcp.save(table(TABLE)[0], checkpoint_id=folder / "by dcp")
        reshard.save(table(TABLE)[0], folder / "ours")
        assert torch.equal(reshard.open(folder / "ours")["table"][...], TABLE)
        return
    found = []
    for source in ("by dcp", "ours"):
        state, blocks = table(TABLE * 0)
        reshard.load(state, folder / source)
        found.append(torch.cat(blocks, dim=1))
    assert exactly(found) == exactly([TABLE.chunk(3)[dist.get_rank()]] * 2)


@situation
def low_bit_moments(folder):
    """As in the reports pytorch/ao#1189 and #1217 on GitHub."""
    from torchao.optim import AdamW4bit, AdamW8bit, AdamWFp8

    size, found, right = {"shape": (256, 48), "layers": 1}, [], []
    for kind, to in zip((AdamW8bit, AdamW4bit, AdamWFp8), FORMATS, strict=True):
        if saving():
            reshard.save(state := job(kind, 2, sharded=True, **size), folder / to, to=to)
            dcp.save(state, checkpoint_id=folder / f"{to} by dcp")
            continue
        for source in (to, f"{to} by dcp"):
            state = job(kind, sharded=True, **size)
            warned = said(reshard.load, state, folder / source, allow_pickle=source != to)[1]
            found.append((source, warned, reshard.verify(folder / source).ok, weights(trained(state, 1))))
            right.append((source, "", True, weights(job(kind, 3, **size))))
    assert [own[:3] for own in found] == [own[:3] for own in right]
    assert [own[0] for own in found if own not in right] == []


@situation
def low_bit_moments_cut_within_a_block(folder):
    from torchao.optim import AdamW8bit

    size = {"shape": (128, 128), "layers": 1}
    if saving():
        reshard.save(job(AdamW8bit, 1, sharded=True, **size), folder / "saved")
        return
    warned = said(reshard.load, state := job(AdamW8bit, sharded=True, **size), folder / "saved")[1]
    [own], [right] = state["optimizer"].state.values(), job(AdamW8bit, 1, **size)["optimizer"].state.values()
    assert torch.equal(own["exp_avg"].to_local().dequantize(), right["exp_avg"].dequantize().chunk(3)[dist.get_rank()])
    assert ("now a tensor of plain numbers" in warned) == (dist.get_rank() < 2)  # the last rank has whole blocks


@situation
def float8_weights_with_cached_scales(folder):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training, precompute_float8_dynamic_scale_for_fsdp

    plain, model = (seeded(lambda: nn.Sequential(nn.Linear(16, 48)), seed) for seed in (0, not saving()))
    convert_to_float8_training(model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True))
    precompute_float8_dynamic_scale_for_fsdp(fully_shard(model, mesh=mesh()))
    (reshard.save if saving() else reshard.load)(model, folder / "saved")
    assert torch.equal(reshard.open(folder / "saved")["0.weight"][...], plain[0].weight)
    assert torch.equal(
        model[0].weight.to_local()._tensor, plain[0].weight.chunk(dist.get_world_size())[dist.get_rank()]
    )


@situation
def a_wrapper_that_never_ran_the_optimizers_constructor(folder):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    def averaging(parameters):
        return PostLocalSGDOptimizer(optim.Adam(parameters), PeriodicModelAverager(period=2, warmup_steps=9))

    if saving():
        reshard.save(job(averaging, 3), folder / "saved")
        return
    reshard.load(state := job(averaging), folder / "saved")
    assert exactly(trained(state, 1)) == exactly(job(averaging, 4))


@situation
def old_names_into_shards(folder):
    old = seeded(lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 5))), 0)
    if saving():
        reshard.save({"model": old}, folder / "old")
        return
    new = fully_shard(nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 5))), mesh=mesh())
    reshard.load({"model": new}, folder / "old")
    assert torch.equal(new(torch.eye(4)), old(torch.eye(4)))


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@situation
def late_state(folder):
    """Copies of the weights in a list lie where those do. Nothing shows where the other tensor should."""
    state = job(optim.SGD, sharded=True, layers=2)
    halves = [parameter.detach() / 2 for parameter in state["model"].parameters()]
    if saving():
        other = distribute_tensor(TABLE, mesh(), [Shard(1)])
        for to in FORMATS:
            reshard.save(state | {"average": Holder(halves), "other": Holder(other)}, folder / to, to=to)
        return
    found = []
    for to in FORMATS:
        warned = said(
            reshard.load, state | {"average": (average := Holder()), "other": (other := Holder())}, folder / to
        )[1]
        placed = exactly(average.value) == exactly(halves) or "average.value.0" in warned
        found.append((placed, "average" in warned, "other.value" in warned, torch.equal(other.value, TABLE)))
    # A torch file does not record how a tensor was cut.
    assert found == [(True, False, True, True), (True, False, True, True), (True, True, False, True)]


class RowScaled(optim.Optimizer):
    """Beside a sharded parameter: a sharded sum for each row, and a plain tensor."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["rows"] = state.get("rows", 0) + parameter.grad.abs().sum(1, keepdim=True)
            state["history"] = state.get("history", torch.ones(3)) * 2
            parameter -= parameter.grad / state["rows"] / state["history"].sum().item()


@situation
def a_late_average_in_pipeline_stages(folder):
    """The fresh one is None, empty, or has one key."""
    size, rank = dist.get_world_size(), dist.get_rank()
    stage = nn.ModuleDict({str(layer): nn.Linear(1, 1) for layer in range(6) if layer * size // 6 == rank})
    average = {name: torch.full((1,), float(name[0])) for name in stage.state_dict()}
    if saving():
        reshard.save({"model": stage, "average": Holder(average)}, folder / "saved")
        return
    fresh = Holder([None, {}, {"4.bias": torch.zeros(1)}][rank])
    report = reshard.load({"model": stage, "average": fresh}, folder / "saved")
    assert (exactly(fresh.value), report.unused) == (exactly(average), [])


@situation
def optimizer_state_of_other_shapes(folder):
    if saving():
        reshard.save(job(RowScaled, 2, sharded=True, shape=(4, 6)), folder / "saved")
        return
    reshard.load(state := job(RowScaled, sharded=True, shape=(4, 6)), folder / "saved")
    assert exactly(state) == exactly(job(RowScaled, 2, sharded=True, shape=(4, 6)))


@situation
def an_optimizer_for_each_parameter(folder):
    def each(steps):
        model = job(optim.SGD, sharded=True)["model"]
        own = {name: trained({"optimizer": optim.Adam([p])}, steps) for name, p in model.named_parameters()}
        return {"model": model, "optimizers": own}

    if saving():
        reshard.save(each(2), folder / "saved")
        return
    reshard.load(state := each(0), folder / "saved")
    assert exactly(state) == exactly(each(2))


SAMPLES = list(range(48))
LOADERS = {
    "stateful sampler": (StatefulDistributedSampler, {"batch_size": 2}, 3),
    "torch's sampler": (DistributedSampler, {"batch_size": 2}, 3),
    "workers": (StatefulDistributedSampler, {"batch_size": 2, "num_workers": 2, "multiprocessing_context": "fork"}, 3),
    "for each rank": (StatefulDistributedSampler, {"batch_size": 3}, 2),
    "uneven": (StatefulDistributedSampler, {"batch_size": 2}, 2),
    "at the end": (StatefulDistributedSampler, {"batch_size": 2}, 12),
}


@situation
def data_loaders(folder):
    order = torch.randperm(48, generator=torch.Generator().manual_seed(0)).tolist()
    found, right = {}, {}
    for name, (sampler, options, batches) in LOADERS.items():
        loader = StatefulDataLoader(SAMPLES, sampler=sampler(SAMPLES), **options)
        state = {"loader": reshard.PerRank(loader, on_resize="cycle") if name == "for each rank" else loader}
        if saving():
            list(zip(range(batches), loader, strict=False))
            reshard.save(state, folder / name)
            continue
        report, _ = said(reshard.load, state, folder / name)
        found[name] = [sample for batch in loader for sample in batch.tolist()], "repeats 2" in report.resized["loader"]
        seen = 2 * batches * options["batch_size"]
        right[name] = order[seen - seen % 3 + dist.get_rank() :: 3], name == "uneven"
    assert found == right


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES[dist.get_rank() :: dist.get_world_size()])


@situation
def a_loader_that_cannot_be_moved_is_named(folder):
    loader = StatefulDataLoader(Stream())
    if saving():
        next(iter(loader))
        reshard.save({"loader": loader}, folder / "shared")
        reshard.save({"loader": reshard.PerRank(loader)}, folder / "own")
        assert said(reshard.load, {"loader": loader}, folder / "shared")[1] == ""
        return
    warned = said(reshard.load, {"loader": loader}, folder / "shared")[1]
    assert "'loader' was saved by 2 ranks" in error_of(
        reshard.load, {"loader": reshard.PerRank(loader)}, folder / "own"
    )
    assert "'loader' was saved by 2 ranks, loaded by 3" in warned and "may skip or repeat samples" in warned


@situation
def a_loader_within_another_objects_state_is_named(folder):
    loader = StatefulDataLoader(SAMPLES, sampler=DistributedSampler(SAMPLES))
    if saving():
        next(iter(loader))
        reshard.save({"trainer": Holder(loader.state_dict())}, folder / "saved")
    warned = said(reshard.load, {"trainer": Holder(loader.state_dict())}, folder / "saved")[1]
    assert warned == "" if saving() else "'trainer.value' was saved by 2 ranks, loaded by 3" in warned


def run_all(root, situations):
    warnings.simplefilter("ignore")
    torch.compiler.set_stance("force_eager")  # torchao's optimizers would compile their steps
    failures = {}
    for each in situations:
        (folder := root / each.__name__).mkdir(exist_ok=True)
        try:
            each(folder)
        except (AssertionError, reshard.ReshardError):
            failures[each.__name__] = traceback.format_exc()
    return failures


def assert_all_pass(root, situations):
    found = [failures for size in (2, 3) for failures in run_ranks(size, run_all, root, situations, timeout=600)]
    if failures := {name: text for of_rank in reversed(found) for name, text in of_rank.items()}:
        pytest.fail("\n".join(failures.values()), pytrace=False)


WITH_TORCHAO = [low_bit_moments, low_bit_moments_cut_within_a_block, float8_weights_with_cached_scales]


def test_each_situation_on_another_number_of_ranks(tmp_path):
    assert_all_pass(tmp_path, [each for each in SITUATIONS if each not in WITH_TORCHAO])


@pytest.mark.frameworks
def test_torchaos_subclasses_on_another_number_of_ranks(tmp_path):
    assert_all_pass(tmp_path, WITH_TORCHAO)
