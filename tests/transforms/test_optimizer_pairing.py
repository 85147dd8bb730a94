"""Optimizer state stays with its own parameter, whatever else the checkpoint holds and wherever it has been."""

import pytest
import torch

import reshard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SETTINGS = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0}


def matrix(start):
    return torch.arange(4.0).reshape(2, 2) + start


def model(start):
    return {"fc.weight": matrix(start)}


def adam(start):
    state = {"exp_avg": matrix(start), "exp_avg_sq": matrix(start + 10), "step": torch.tensor(3.0)}
    return {"state": {"fc.weight": state}, "param_groups": [SETTINGS | {"params": ["fc.weight"]}]}


@pytest.fixture
def convert(tmp_path):
    def run(state, *, step=None, **options):
        torch.save(state, tmp_path / "in.pt")
        recipe = reshard.Recipe([step, {"keep": "*"}]) if step else None
        target = tmp_path / options.get("to", "out.pt")
        reshard.convert(tmp_path / "in.pt", target, recipe=recipe, **options)
        return target if target.is_dir() else torch.load(target)

    return run


@pytest.mark.parametrize("keys", [("ema", "state_dict", "optimizer"), ("ema_model", "model_state_dict", "opt")])
def test_an_average_is_not_the_master(keys, convert):
    folder = convert(dict(zip(keys, [model(100), model(0), adam(20)], strict=True)), to="deepspeed")
    assert torch.equal(torch.load(folder / "global_step3_universal/zero/fc.weight/fp32.pt")["param"], matrix(0))


@pytest.mark.parametrize(
    ("options", "moments"),
    [
        ({"step": {"transpose": "actor.fc.weight"}}, {"fc.weight": matrix(20).T.tolist()}),
        ({"step": {"drop": "actor.*"}}, {}),
        ({"rename": "actor.fc.*=actor.head.*"}, {"head.weight": matrix(20).tolist()}),
    ],
)
def test_each_optimizer_follows_its_own_model(options, moments, convert):
    state = {"critic": model(100), "actor": model(0), "actor_optimizer": adam(20), "critic_optimizer": adam(40)}
    result = convert(state, **options)
    actor, critic = result["actor_optimizer"], result["critic_optimizer"]
    assert {name: own["exp_avg"].tolist() for name, own in actor.get("state", {}).items()} == moments
    assert actor["param_groups"][0]["params"] == list(moments)
    assert torch.equal(critic["state"]["fc.weight"]["exp_avg"], matrix(40))
    assert critic["param_groups"][0]["params"] == ["fc.weight"]


@pytest.mark.parametrize(
    "options", [{"step": {"transpose": "a.fc.weight"}}, {"rename": "a.fc.*=a.head.*"}, {"to": "deepspeed"}]
)
def test_the_model_is_never_guessed(options, convert):
    with pytest.raises(reshard.ReshardError, match=r"could belong to any of 'a.fc.weight', 'b.fc.weight'"):
        convert({"a": model(0), "b": model(100), "optimizer": adam(20)}, **options)


def test_a_rename_settles_which_model_is_trained(convert):
    result = convert({"a": model(0), "b": model(100), "optimizer": adam(20)}, rename=["b=model", "model.fc=model.x"])
    assert list(result["optimizer"]["state"]) == result["optimizer"]["param_groups"][0]["params"] == ["x.weight"]


def test_an_optimizer_under_any_key_follows(convert):
    result = convert({"model": model(0), "opt": adam(20)}, step={"transpose": "model.fc.weight"})
    assert torch.equal(result["opt"]["state"]["fc.weight"]["exp_avg"], matrix(20).T)


def test_settings_for_each_parameter_become_groups_for_deepspeed(convert):
    rates, optimizer = {"a": 0.1, "b": 0.2, "c": 0.1}, {}
    for name, rate in rates.items():
        optimizer |= {f"state.{name}.exp_avg": matrix(1), f"state.{name}.step": 3, f"param_groups.{name}.lr": rate}
    folder = convert({name: matrix(0) for name in rates} | {"optimizer": optimizer}, to="deepspeed")
    groups = torch.load(folder / "global_step3_universal/zero/optimizer_state.pt")["param_groups"]
    assert groups == [{"lr": 0.1, "params": ["a", "c"]}, {"lr": 0.2, "params": ["b"]}]


@pytest.mark.parametrize("stop", ["dcp", "orbax"])
def test_numbered_state_loads_after_a_format_with_text_keys(stop, convert, tmp_path):
    net = torch.nn.Linear(2, 2)
    trained, fresh = torch.optim.AdamW(net.parameters()), torch.optim.AdamW(net.parameters())
    net(torch.ones(2)).sum().backward()
    trained.step()
    folder = convert({"model": net.state_dict(), "optimizer": trained.state_dict()}, to=stop)
    reshard.convert(folder, tmp_path / "back.pt")
    fresh.load_state_dict(torch.load(tmp_path / "back.pt")["optimizer"])
    assert all(torch.equal(fresh.state[p]["exp_avg"], trained.state[p]["exp_avg"]) for p in net.parameters())
    fresh.step()
    if torch.__version__ < "2.13":
        pytest.skip("this torch's meshes have other fields than those written for verl")
    reshard.convert(folder, tmp_path / "verl", to="verl", mesh={"fsdp": 1})
    assert set(torch.load(tmp_path / "verl/optim_world_size_1_rank_0.pt", weights_only=False)["state"]) == {0, 1}
