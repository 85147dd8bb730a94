"""Any optimizer gets its state, its settings and its schedule back."""

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import reshard
from reshard import ReshardError, ReshardWarning
from tests.support.resuming import FORMATS, assert_resumes_as_by_torch, exactly, said, step

GRADIENTS = {"a": 1.0, "b": 5.0}


def build(order, *, named):
    model = torch.nn.ParameterDict([(key, torch.nn.Parameter(torch.zeros(2))) for key in order])
    return model, torch.optim.SGD(model.named_parameters() if named else model.parameters(), momentum=0.9)


@pytest.mark.parametrize(
    ("stored_by", "with_model", "named"),
    [("number", True, True), ("number", True, False), ("number", False, True), ("name", False, True)],
)
def test_state_follows_its_name_when_the_parameters_are_in_another_order(stored_by, with_model, named, tmp_path):
    model, optimizer = build("ab", named=stored_by == "number")
    for key, gradient in GRADIENTS.items():
        model[key].grad = torch.full((2,), gradient)
    optimizer.step()
    if stored_by == "number":
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "saved.pt")
    else:
        reshard.save({"model": model, "optimizer": optimizer}, tmp_path / "saved.pt")

    model, optimizer = build("ba", named=named)
    reshard.load({"optimizer": optimizer} | ({"model": model} if with_model else {}), tmp_path / "saved.pt")
    assert {key: optimizer.state[model[key]]["momentum_buffer"][0].item() for key in "ab"} == GRADIENTS


class Custom(optim.Optimizer):
    """Subclasses say how one parameter steps."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                self.update(parameter, self.state[parameter], group)


class Masters(Custom):
    def update(self, parameter, state, group):
        parameter.copy_(state.setdefault("master", parameter.float().clone()).sub_(parameter.grad, alpha=1e-4))

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            self.state[parameter]["master"] = saved["state"][number]["master"].float().clone()


class MastersByHooks(Custom):
    update = Masters.update

    def __init__(self, parameters):
        super().__init__(parameters)
        kept = []
        self.register_state_dict_post_hook(lambda _, saved: saved | {"version": 2})
        self.register_load_state_dict_pre_hook(lambda _, saved: kept.extend(saved["state"].values()))
        self.register_load_state_dict_post_hook(lambda _: self.state.update(zip(list(self.state), kept, strict=True)))


class Preconditioned(Custom):
    """As in SOAP and Shampoo: lists with gaps, of tensors in other shapes, and plain numbers."""

    def update(self, parameter, state, group):
        sides = state.setdefault(
            "sides", [torch.eye(n, dtype=parameter.dtype) if n > 2 else [] for n in parameter.shape]
        )
        state |= {"step": state.get("step", 0) + 1, "basis": None, "blocks": {0: {"shape": parameter.shape}}}
        parameter -= sum(side.mul_(1.5).sum() for side in sides if len(side)) * parameter.grad / 100 / state["step"]


class Adaptive(Custom):
    """As in Prodigy and MADGRAD: state in the groups, and state of no parameter."""

    def update(self, parameter, state, group):
        group["d"] = group.get("d", 0) + parameter.grad.abs().sum().float()
        self.state.setdefault("k", torch.zeros(1, dtype=torch.long)).add_(1)
        parameter -= parameter.grad / group["d"] / self.state["k"].item()


class Bytes(Custom):
    """As in bitsandbytes: codes, and a table that all parameters share, hidden from torch's cast."""

    def update(self, parameter, state, group):
        self.table = state.setdefault("table", getattr(self, "table", torch.linspace(0, 1, 256)))
        codes = state.setdefault("exp_avg", torch.zeros(parameter.numel() + 3, dtype=torch.uint8)).add_(7)
        parameter -= state["table"][codes[3:].long()].view_as(parameter)

    def state_dict(self):
        saved = super().state_dict()
        return saved | {"state": {number: {"hidden": state} for number, state in saved["state"].items()}}

    def load_state_dict(self, saved):
        super().load_state_dict(saved | {"state": {}})
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            self.state[parameter] = saved["state"][number]["hidden"]


class Lookahead(optim.Optimizer):
    """A wrapper with a form of its own."""

    def __init__(self, parameters):
        self.inner, self.slow = optim.Adam(parameters), {}
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults

    def step(self):
        self.inner.step()
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            parameter.data.copy_(self.slow.setdefault(number, parameter.data.clone()).lerp_(parameter.data, 0.5))

    def state_dict(self):
        return {"fast": self.inner.state_dict(), "slow": self.slow}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["fast"])
        self.slow, self.param_groups = saved["slow"], self.inner.param_groups


class Flattened(Lookahead):
    """A wrapper that adds to torch's form."""

    def state_dict(self):
        return self.inner.state_dict() | ({"slow": self.slow} if self.slow else {})

    def load_state_dict(self, saved):
        super().load_state_dict({"slow": saved.pop("slow"), "fast": saved})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [Masters, MastersByHooks, Preconditioned, Adaptive, Bytes, Lookahead, Flattened])
def test_an_optimizer_of_any_form_resumes_as_by_torch(kind, dtype, tmp_path):
    def job():
        model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 4)).to(dtype)
        return {"model": model, "optimizer": kind(model.parameters())}

    assert_resumes_as_by_torch(tmp_path, job)


def test_the_adafactor_of_transformers_resumes_as_by_torch(tmp_path):
    from transformers.optimization import Adafactor

    def job():
        model = nn.Linear(3, 2)
        return {"model": model, "optimizer": Adafactor(model.parameters())}

    assert_resumes_as_by_torch(tmp_path, job)


def test_state_keeps_the_dtypes_that_torch_would_spoil(tmp_path):
    class Masking(Custom):
        def update(self, parameter, state, group):
            state |= {"mask": parameter > 0, "seen": torch.tensor([257, 1]), "product": torch.tensor(0.123)}

    def job():
        return {"model": (model := nn.Linear(2, 2).bfloat16()), "optimizer": Masking(model.parameters())}

    step(first := job())
    reshard.save(first, tmp_path / "saved")
    reshard.load(resumed := job(), tmp_path / "saved")
    assert exactly(resumed) == exactly(first)


@pytest.mark.skipif(not hasattr(optim, "preserve_state_dtype_on_load"), reason="this torch always casts the state")
def test_moments_keep_their_dtype_where_torch_is_told_to_keep_it(tmp_path):
    def job(dtype):
        return {"model": (model := nn.Linear(2, 2, dtype=dtype)), "optimizer": optim.Adam(model.parameters())}

    step(first := job(torch.float32))
    reshard.save(first, tmp_path / "saved")
    with optim.preserve_state_dtype_on_load():
        _, warned = said(reshard.load, resumed := job(torch.bfloat16), tmp_path / "saved")
    assert (exactly(resumed["optimizer"]), warned) == (exactly(first["optimizer"]), "")


def test_loading_takes_an_optimizer_back_to_before_its_first_step(tmp_path):
    model = nn.Linear(2, 2)
    state = {"model": model, "optimizer": optim.Adam(model.parameters())}
    before = exactly(state)
    for to in FORMATS:
        said(reshard.save, state, tmp_path / to, to=to)
        step(state)
        assert reshard.load(state, tmp_path / to).unused == []
        assert exactly(state) == before


RATES = {"a": 0.1, "b": 0.01, "c": 0.01}


def grouped(groups, schedule=lambda o: lr_scheduler.OneCycleLR(o, [g["lr"] for g in o.param_groups], 20)):
    torch.manual_seed(0)
    model = nn.ParameterDict({key: torch.rand(2) for key in RATES})
    optimizer = optim.AdamW([{"params": [model[key] for key in keys], "lr": RATES[keys[0]]} for keys in groups])
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize(("before", "after"), [("a bc", "cb a"), ("a bc", "c a b"), ("b a c", "a bc")])
def test_each_parameter_keeps_its_schedule_in_other_groups(before, after, to, tmp_path):
    first, resumed = grouped(before.split()), grouped(after.split())
    step(first)
    reshard.save(first, tmp_path / "saved", to=to)
    assert said(reshard.load, resumed, tmp_path / "saved")[1] == ""
    for _ in range(3):
        step(first), step(resumed)
    assert exactly(resumed["model"]) == exactly(first["model"])


def test_groups_with_different_schedules_are_not_joined(tmp_path):
    first = grouped(["a", "b", "c"], lambda o: lr_scheduler.ReduceLROnPlateau(o, min_lr=[0, 0, 0.001]))
    reshard.save(first, tmp_path / "saved")
    with pytest.raises(ReshardError, match=r"group 1 joins groups whose scheduler\.min_lrs"):
        reshard.load(grouped(["a", "bc"], lr_scheduler.ReduceLROnPlateau), tmp_path / "saved")


def test_an_unknown_list_that_may_follow_the_groups_is_named(tmp_path):
    def schedule(optimizer):
        scheduler = lr_scheduler.ConstantLR(optimizer)
        scheduler.floors = [group["lr"] / 10 for group in optimizer.param_groups]
        return scheduler

    reshard.save(grouped(["a", "bc"], schedule), tmp_path / "saved")
    with pytest.warns(ReshardWarning, match=r"scheduler\.floors keeps the saved order"):
        reshard.load(grouped(["bc", "a"], schedule), tmp_path / "saved")


def test_a_group_that_was_added_during_training_is_named(tmp_path):
    step(first := grouped(["a", "bc"]))
    reshard.save(first, tmp_path / "saved")
    with pytest.warns(ReshardWarning, match=r"no place for .*optimizer\.state\.b\.exp_avg"):
        reshard.load(grouped(["a"]), tmp_path / "saved")


STRANGERS = {
    "a temperature": lambda model: [model.weight, nn.Parameter(torch.ones(())), model.bias],
    "master copies": lambda model: [nn.Parameter(torch.ones(p.shape, dtype=torch.float64)) for p in model.parameters()],
}


@pytest.mark.parametrize("parameters", STRANGERS.values(), ids=STRANGERS)
def test_parameters_outside_the_state_get_their_moments_and_are_named(parameters, tmp_path):
    def job():
        return {"model": (model := nn.Linear(2, 2)), "optimizer": optim.Adam(parameters(model))}

    resumed = assert_resumes_as_by_torch(tmp_path, job)
    assert "that nothing in the state holds" in said(reshard.load, resumed, tmp_path / "zarr")[1]


def test_an_optimizer_from_before_to_empty_is_refused(tmp_path):
    model = nn.Linear(2, 2, device="meta")
    state = {"optimizer": optim.Adam(model.parameters()), "model": model.to_empty(device="cpu")}
    with pytest.raises(ReshardError, match="make the optimizer again"):
        reshard.save(state, tmp_path / "saved")


def test_state_of_no_parameter_goes_back_to_before_the_first_step(tmp_path):
    state = {"model": (model := nn.Linear(2, 2)), "optimizer": Adaptive(model.parameters())}
    reshard.save(state, tmp_path / "saved")
    step(state)
    reshard.load(state, tmp_path / "saved")
    assert not state["optimizer"].state
