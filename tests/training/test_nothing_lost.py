"""What a save or a load cannot carry over is refused or pointed out."""

import multiprocessing
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import reshard
from reshard.training.ranks import background
from reshard.training.ranks.teams import team_of_ranks


def linear():
    model = torch.nn.Linear(2, 2)
    model.config = SimpleNamespace(to_json_string=lambda: '{"model_type": "linear"}')
    return model


def stepped(model):
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("state", "options", "names", "has_config"),
    [
        ({"model": linear()}, {"exclude": "*.bias"}, ["weight"], True),
        ({"model": linear(), "ema": linear()}, {"include": "ema.*"}, ["bias", "weight"], True),
        ({"model": linear()}, {"strip_prefix": "model"}, ["bias", "weight"], True),
        ({"model": linear().state_dict()}, {}, ["bias", "weight"], False),
        ({"model.weight": torch.ones(1)}, {}, ["model.weight"], False),
    ],
)
def test_an_export_has_the_models_own_names_and_config(tmp_path, state, options, names, has_config):
    reshard.save(state, tmp_path / "hf", to="hf", **options)
    assert sorted(reshard.open(tmp_path / "hf")) == names
    assert (tmp_path / "hf" / "config.json").exists() == has_config


def test_keys_that_stay_in_an_export_are_pointed_out(tmp_path):
    with pytest.warns(reshard.ReshardWarning, match="keys stay in the names"):
        reshard.save({"model": linear(), "ema": linear()}, tmp_path / "hf", to="hf")


class Counting(torch.optim.SGD):
    extra = None

    def state_dict(self):
        return super().state_dict() | self.extra

    def load_state_dict(self, state):
        self.extra = {key: state[key] for key in self.extra}
        super().load_state_dict(state)


def test_an_optimizers_own_keys_are_restored(tmp_path):
    saved, fresh = (Counting(linear().parameters()) for _ in range(2))
    saved.extra, fresh.extra = {"n": 77, "scale": torch.tensor(3.0)}, {"n": 0, "scale": torch.tensor(0.0)}
    reshard.save({"o": saved}, tmp_path / "a")
    reshard.load({"o": fresh}, tmp_path / "a")
    assert fresh.extra == {"n": 77, "scale": 3.0}


def test_another_algorithms_state_is_refused(tmp_path):
    model = linear()
    reshard.save({"m": model, "o": stepped(model)}, tmp_path / "a")
    with pytest.raises(reshard.ReshardError, match=r"SGD with dampening, momentum.* has betas, eps"):
        reshard.load({"m": model, "o": torch.optim.SGD(model.parameters())}, tmp_path / "a")


def test_a_step_saved_in_bfloat16_counts_on(tmp_path):
    model = linear()
    saved, fresh = stepped(model), torch.optim.AdamW(model.parameters())
    saved.state[model.weight]["step"].fill_(1024)
    reshard.save({"m": model, "o": saved}, tmp_path / "a", dtype="bf16")
    reshard.load({"m": model, "o": fresh}, tmp_path / "a")
    fresh.step()
    assert fresh.state[model.weight]["step"].item() == 1025


@pytest.mark.parametrize(
    ("state", "skipped"),
    [
        ({"best": {"loss": 9.0}}, "best.accuracy"),
        ({"history": [{"a": 0}]}, "history.1.a"),
        ({"loader": SimpleNamespace(state_dict=dict, load_state_dict=len)}, "nothing for the empty loader"),
    ],
)
def test_stored_state_that_is_skipped_is_pointed_out(tmp_path, state, skipped):
    reshard.save({"best": {"loss": 1.0, "accuracy": 0.5}, "history": [{"a": 1}, {"a": 2}]}, tmp_path / "a")
    with pytest.warns(reshard.ReshardWarning, match=skipped):
        reshard.load(state, tmp_path / "a")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_background_save_can_exit():
    release = threading.Event()
    outcome = background.start(team_of_ranks((0,), "main"), "held", release.wait, nullcontext())
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    release.set()
    outcome.result()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0
