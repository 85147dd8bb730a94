"""Situations in which people report that resuming fails. Each names the report on GitHub that suggested it."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler, swa_utils
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import reshard
from reshard import ReshardError
from tests.support.resuming import FORMATS, SWALR_NEEDS_PICKLE, assert_resumes_as_by_torch, exactly, said, seeded, step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def job(optimizer=optim.AdamW, scheduler=None, model=None, **options):
    model = model or nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    state = {"model": model, "optimizer": optimizer(model.parameters(), **{"lr": torch.rand(()).item()} | options)}
    return state | ({"scheduler": scheduler(state["optimizer"])} if scheduler else {})


def trained(state, steps=3):
    for _ in range(steps):
        step(state)
    return state


def test_a_scheduler_can_be_made_after_its_optimizer_is_loaded(tmp_path):
    """pytorch/pytorch#140900"""
    first, resumed = trained(job(scheduler=lambda o: lr_scheduler.StepLR(o, 2))), job()
    reshard.save(first, tmp_path / "saved")
    reshard.load(resumed, tmp_path / "saved")
    assert lr_scheduler.StepLR(resumed["optimizer"], 2, last_epoch=2).base_lrs == first["scheduler"].base_lrs


def test_milestones_stay_numbers_through_torchs_dcp(tmp_path):
    """pytorch/pytorch#153842, and #129079 and #125528 for the rate and the epoch"""
    first = trained(job(scheduler=lambda o: lr_scheduler.MultiStepLR(o, [2, 5])) | {"epoch": 20})
    resumed = job(scheduler=lambda o: lr_scheduler.MultiStepLR(o, [2, 7])) | {"epoch": 0}
    dcp.save(first, checkpoint_id=tmp_path / "dcp")
    reshard.load(resumed, tmp_path / "dcp")
    assert exactly(trained(resumed)) == exactly(trained(first))


def test_a_parameter_gets_its_first_gradient_after_the_resume(tmp_path):
    """pytorch/pytorch#1488, and pytorch/torchtitan#848 for a state that is an empty dict"""

    def train(state):
        state["model"][1].requires_grad_(state["step"] >= 3)
        state["optimizer"].state[state["model"][1].bias]
        step(state)
        state["step"] += 1

    assert_resumes_as_by_torch(tmp_path, lambda: job() | {"step": 0}, train)


def test_sequential_schedules_resume_in_any_order_of_the_state(tmp_path):
    """pytorch/pytorch#119168"""

    def schedule(optimizer):
        phases = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 8)]
        return lr_scheduler.SequentialLR(optimizer, phases, [2])

    assert_resumes_as_by_torch(tmp_path, lambda: dict(reversed(job(scheduler=schedule).items())))


def test_a_cyclic_schedule_takes_the_stored_decay(tmp_path):
    """pytorch/pytorch#52911"""

    def build(gamma):
        return lambda: job(scheduler=lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", gamma=gamma))

    assert_resumes_as_by_torch(tmp_path, build(0.9), fresh=build(1.0))


def test_a_rate_that_is_a_tensor_stays_one(tmp_path):
    """pytorch/pytorch#139575"""
    assert_resumes_as_by_torch(tmp_path, lambda: job(scheduler=lr_scheduler.LinearLR, lr=torch.rand(())))


def test_a_fused_optimizer_gets_its_steps(tmp_path):
    """pytorch/pytorch#102619"""
    assert_resumes_as_by_torch(tmp_path, lambda: job(fused=True))


def test_optimizers_that_share_their_state_by_accident_part_on_loading(tmp_path):
    """pytorch/pytorch#196083"""

    def pair():
        student, teacher = trained(job(), 1), job()
        teacher["optimizer"].load_state_dict(student["optimizer"].state_dict())
        return {"student": student, "teacher": teacher}

    first, resumed = {"student": trained(job()), "teacher": trained(job())}, pair()
    reshard.save(first, tmp_path / "saved")
    reshard.load(resumed, tmp_path / "saved")
    assert exactly(resumed) == exactly(first)


def test_a_lazy_layer_and_its_optimizer_resume_before_any_forward_pass(tmp_path):
    """pytorch/pytorch#147389"""

    def train(state):
        state["model"](torch.ones(3))
        step(state)

    assert_resumes_as_by_torch(tmp_path, lambda: job(model=nn.LazyLinear(2)), train)


def test_spectral_norm_loads_a_checkpoint_without_it_if_not_strict(tmp_path):
    """pytorch/pytorch#22545"""
    reshard.save(plain := nn.Linear(2, 2), tmp_path / "plain")
    normed = nn.utils.spectral_norm(nn.Linear(2, 2))
    with pytest.raises(ReshardError, match="weight_orig"):
        reshard.load(normed, tmp_path / "plain")
    report, _ = said(reshard.load, normed, tmp_path / "plain", strict=False)
    assert {"weight_orig", "weight_u"} <= set(report.missing)
    assert torch.equal(normed.bias, plain.bias)


def test_state_behind_torchs_state_dict_helpers_resumes(tmp_path):
    """pytorch/pytorch#129079"""

    class AppState:
        def __init__(self):
            self.model, self.optimizer = job().values()

        def state_dict(self):
            return dict(zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True))

        def load_state_dict(self, state):
            set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])

    def train(state):
        step(vars(state["app"]))
        state["app"].optimizer.zero_grad()

    assert_resumes_as_by_torch(tmp_path, lambda: {"app": AppState()}, train)


def test_accelerates_wrappers_and_a_scaler_resume(tmp_path):
    """huggingface/accelerate#4289 and #137"""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def build():
        state = job(scheduler=lr_scheduler.LinearLR)
        prepared = dict(zip(state, Accelerator(cpu=True).prepare(*state.values()), strict=True))
        return prepared | {"scaler": torch.amp.GradScaler("cpu", growth_interval=2)}

    def train(state):
        state["optimizer"].zero_grad()
        state["scaler"].scale(state["model"](torch.ones(4)).sum()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["scheduler"].step()

    try:
        assert_resumes_as_by_torch(tmp_path, build, train)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def test_weight_averaging_resumes(tmp_path):
    """Lightning-AI/pytorch-lightning#9938"""

    def build():
        state = job(scheduler=lambda o: swa_utils.SWALR(o, 0.05))
        return state | {"averaged": swa_utils.AveragedModel(state["model"])}

    def train(state):
        step(state)
        state["averaged"].update_parameters(state["model"])

    assert_resumes_as_by_torch(tmp_path, build, train, allow_pickle=SWALR_NEEDS_PICKLE)


def test_the_state_of_another_scheduler_is_refused_by_name(tmp_path):
    """Lightning-AI/pytorch-lightning#11665"""
    reshard.save(trained(job(scheduler=lambda o: swa_utils.SWALR(o, 0.05))), tmp_path / "saved")
    with pytest.raises(ReshardError, match=r"scheduler.*lr_lambdas"):
        reshard.load(
            job(scheduler=lambda o: lr_scheduler.LambdaLR(o, lambda _: 1)),
            tmp_path / "saved",
            allow_pickle=SWALR_NEEDS_PICKLE,
        )


def test_a_plateau_is_counted_on(tmp_path):
    """Lightning-AI/pytorch-lightning#14699"""

    def build():
        state = job()
        return state | {"plateau": lr_scheduler.ReduceLROnPlateau(state["optimizer"], patience=3)}

    def train(state):
        step(state)
        state["plateau"].step(torch.tensor(1.0))

    assert_resumes_as_by_torch(tmp_path, build, train)


class Warmup(lr_scheduler.LRScheduler):
    """Its state dict holds the next scheduler itself."""

    def __init__(self, optimizer):
        self.after = lr_scheduler.ExponentialLR(optimizer, 0.5)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 1:
            self.after.step()


@pytest.mark.parametrize("to", FORMATS)
def test_a_scheduler_within_another_goes_on_with_the_live_optimizer(to, tmp_path):
    """ildoonet/pytorch-gradual-warmup-lr#27"""
    first, resumed = trained(job(scheduler=Warmup)), job(scheduler=Warmup)
    reshard.save(first, tmp_path / "saved", to=to)
    reshard.load(resumed, tmp_path / "saved")
    assert exactly(trained(resumed)) == exactly(trained(first))


def test_a_scheduler_that_sets_the_rate_on_loading_has_the_last_word(tmp_path):
    """NVIDIA-NeMo/Automodel#3882"""

    class Overriding(lr_scheduler.ConstantLR):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.optimizer.param_groups[0]["lr"] = 0.125

    resumed = dict(reversed(job(scheduler=Overriding).items()))
    reshard.save(trained(job(scheduler=Overriding)), tmp_path / "saved")
    reshard.load(resumed, tmp_path / "saved")
    assert resumed["optimizer"].param_groups[0]["lr"] == 0.125


def test_float32_moments_beside_bfloat16_weights_are_what_the_optimizer_makes_them(tmp_path):
    """Nerogar/OneTrainer#1344"""

    class Widening(optim.SGD):
        def load_state_dict(self, saved):
            super().load_state_dict(saved)
            for state in self.state.values():
                state["momentum_buffer"] = state["momentum_buffer"].float()

    assert_resumes_as_by_torch(tmp_path, lambda: job(Widening, model=nn.Linear(4, 4).bfloat16(), momentum=0.9))


@pytest.mark.parametrize("batches", [2, 5], ids=["within an epoch", "at its end"])
def test_a_shuffling_loader_goes_on(batches, tmp_path):
    """meta-pytorch/data#1437"""

    def loader():
        return StatefulDataLoader(list(range(10)), batch_size=2, shuffle=True)

    def two_epochs(loader):
        return [batch.tolist() for _ in range(2) for batch in loader]

    first, by_torch = seeded(loader, 0), seeded(loader, 1)
    list(zip(range(batches), first, strict=False))
    by_torch.load_state_dict(copy.deepcopy(first.state_dict()))
    expected = seeded(two_epochs, 2, by_torch)
    for to in FORMATS:
        said(reshard.save, {"loader": first}, tmp_path / to, to=to)
        _, warned = said(reshard.load, {"loader": (resumed := seeded(loader, 1))}, tmp_path / to)
        assert (seeded(two_epochs, 2, resumed), warned) == (expected, "")


def test_a_loader_of_nodes_goes_on(tmp_path):
    """It has no report: asking a fresh one for its state makes it ignore the state that it then gets."""
    first, resumed = (nodes.Loader(nodes.IterableWrapper(range(4))) for _ in range(2))
    next(iter(first))
    reshard.save({"loader": first}, tmp_path / "saved")
    reshard.load({"loader": resumed}, tmp_path / "saved")
    assert list(resumed) == [1, 2, 3]


class LoaderOfRank:
    """As in torchtitan, each data-parallel rank has a key of its own."""

    def __init__(self, rank, size, position=0):
        self.key, self.size, self.position = f"dp_rank_{rank}", size, position

    def __iter__(self):
        return iter(())

    def state_dict(self):
        return {self.key: pickle.dumps(self.position), "world_size": self.size}

    def load_state_dict(self, state):
        if self.key in state:
            assert state["world_size"] == self.size, "dp_degree is inconsistent"
            self.position = pickle.loads(state[self.key])


def test_a_loader_without_a_position_for_this_rank_is_named(tmp_path):
    """pytorch/torchtitan#409"""
    reshard.save({"loader": LoaderOfRank(0, 2, position=7)}, tmp_path / "saved")
    assert "loader.dp_rank_1" in said(reshard.load, {"loader": LoaderOfRank(1, 2)}, tmp_path / "saved")[1]


def test_a_loaders_own_refusal_of_other_ranks_is_passed_on(tmp_path):
    """pytorch/torchtitan#816"""
    reshard.save({"loader": LoaderOfRank(0, 4, position=7)}, tmp_path / "saved")
    with pytest.raises(ReshardError, match=r"'loader' refuses .*dp_degree is inconsistent"):
        reshard.load({"loader": LoaderOfRank(0, 2)}, tmp_path / "saved")
