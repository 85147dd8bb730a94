"""Writing universal checkpoints. torch reads the files here; test_real_jobs.py has DeepSpeed do it."""

import pytest
import torch

import reshard
from tests.formats.deepspeed.expected import MATRICES, TRAINED, with_steps
from tests.formats.deepspeed.zero_files import write_zero
from tests.support.corpus import checkpoint_of, expected_tensors
from tests.support.tensors import assert_same_tensors, raw

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")


def written(source, tmp_path, **options):
    """The tag folder, found as DeepSpeed finds it."""
    reshard.convert(source, tmp_path / "out", to="deepspeed", **options)
    return tmp_path / "out" / (tmp_path / "out" / "latest_universal").read_text()


def training_state():
    moments = {
        name: {"step": torch.tensor(3.0), "exp_avg": torch.rand(2), "exp_avg_sq": torch.rand(2)} for name in "ab"
    }
    groups = [{"lr": 0.1, "params": ["a", "b"]}]
    return {"model": {name: torch.rand(2) for name in "ab"}, "optimizer": {"state": moments, "param_groups": groups}}


def saved(state, tmp_path):
    torch.save(state, tmp_path / "state.pt")
    return tmp_path / "state.pt"


@pytest.mark.parametrize("case", ["deepspeed-zero2-aligned", "deepspeed-zero3-bf16", "deepspeed-universal-from-zero3"])
def test_from_zero(case, tmp_path):
    with pytest.warns(reshard.ReshardWarning) as warnings:
        tag = written(checkpoint_of(case), tmp_path)
    messages = " ".join(str(warning.message) for warning in warnings)
    assert "frozen.weight" in messages and "differ in weight_decay, lr" in messages

    expected = expected_tensors(case)
    assert sorted(path.name for path in (tag / "zero").iterdir()) == sorted([*TRAINED, "optimizer_state.pt"])
    for name in TRAINED:
        assert raw(torch.load(tag / "zero" / name / "fp32.pt")["param"]) == raw(expected[f"model.{name}"])
        for key in ("exp_avg", "exp_avg_sq"):
            found = torch.load(tag / "zero" / name / f"{key}.pt")["param"]
            assert raw(found) == raw(expected[f"optimizer.state.{name}.{key}"])
        assert raw(torch.load(tag / "zero" / name / "step.pt")) == raw(torch.tensor(2.0))
    for file in ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"):
        model = torch.load(tag / file)
        assert_same_tensors(model["module"], {n: expected[f"model.{n}"] for n in ("shift", "counter", "frozen.weight")})
        assert model["global_steps"] == 2
    optimizer = torch.load(tag / "zero" / "optimizer_state.pt")
    assert [group["weight_decay"] for group in optimizer["param_groups"]] == [0.1, 0.0]
    assert optimizer["param_groups"][0]["params"] == MATRICES
    [for_stage_3] = optimizer["optimizer_state_dict"]["param_groups"]
    assert "weight_decay" not in for_stage_3 and for_stage_3["betas"] == (0.9, 0.999)

    assert_same_tensors(reshard.open(tmp_path / "out"), with_steps(expected))
    assert reshard.diff(checkpoint_of(case), tmp_path / "out").equal


def test_from_fsdp2(tmp_path):
    tag = written(checkpoint_of("dcp-fsdp2-tp"), tmp_path)
    assert_same_tensors(reshard.open(tag), expected_tensors("dcp-fsdp2-tp"))
    tag = written(checkpoint_of("dcp-fsdp2"), tmp_path, overwrite=True)
    assert_same_tensors(reshard.open(tag), expected_tensors("dcp-fsdp2"))
    model = torch.load(tag / "mp_rank_00_model_states.pt")
    assert (model["global_steps"], model["lr_scheduler"]["last_epoch"], model["rng"]["python"][0]) == (2, 2, 3)


def test_from_megatron_takes_the_masters(tmp_path):
    case = "megatron-torch-dist-optim"
    tag, expected = written(checkpoint_of(case), tmp_path), expected_tensors(case)
    name = "decoder.final_layernorm.weight"
    for file, key in {"fp32": "param", "exp_avg": "exp_avg"}.items():
        found = torch.load(tag / "zero" / name / f"{file}.pt")["param"]
        assert raw(found) == raw(expected[f"optimizer.state.{key}.{name}"])


def test_weights_alone_keep_their_names_and_config(tmp_path):
    with pytest.warns(reshard.ReshardWarning, match="load_optimizer_states=False"):
        tag = written(checkpoint_of("hf-llama"), tmp_path)
    expected = expected_tensors("hf-llama")
    assert_same_tensors(
        {path.name: torch.load(path / "fp32.pt")["param"] for path in (tag / "zero").iterdir()}, expected
    )
    assert_same_tensors(reshard.open(tmp_path / "out", strip_prefix="model"), expected)
    assert (tmp_path / "out" / "config.json").read_bytes() == (checkpoint_of("hf-llama") / "config.json").read_bytes()


def test_deepspeeds_own_optimizers_get_an_integer_step(tmp_path):
    write_zero(tmp_path / "tag", [{"a": (3,)}], 3, 2)
    tag = written(tmp_path / "tag", tmp_path)
    steps = torch.load(tag / "zero/a/step.pt"), torch.load(tag / "zero/optimizer_state.pt")["optimizer_state_dict"]
    assert repr((steps[0], steps[1]["state"])) == "(5, {0: {'step': 5}})"


def test_a_wrapped_state_with_a_scheduler(tmp_path):
    state = training_state()
    tag = written(
        saved({"app": {"model": state["model"], "optim": state["optimizer"]}, "scheduler": {"n": 1}}, tmp_path),
        tmp_path,
    )
    assert torch.equal(torch.load(tag / "zero/b/exp_avg.pt")["param"], state["optimizer"]["state"]["b"]["exp_avg"])
    assert torch.load(tag / "mp_rank_00_model_states.pt")["lr_scheduler"] == {"n": 1}


def test_a_group_gets_one_step_count(tmp_path):
    state = training_state()
    state["optimizer"]["state"]["b"]["step"] = torch.tensor(1.0)
    with pytest.warns(reshard.ReshardWarning, match="one step count .* to b"):
        tag = written(saved(state, tmp_path), tmp_path)
    assert torch.load(tag / "zero/b/step.pt") == 3


def numbered(state):
    state["optimizer"]["state"] = dict(enumerate(state["optimizer"]["state"].values()))


def without_steps(state):
    for moments in state["optimizer"]["state"].values():
        del moments["step"]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (numbered, "DeepSpeed needs its name"),
        (without_steps, "not the step count"),
        (lambda state: state["model"].pop("a"), "state of no parameter"),
        (lambda state: state["optimizer"].pop("param_groups"), "no param groups"),
        (lambda state: state["optimizer"]["state"]["a"].update(row_var=torch.ones(5)), "its parameter's shape"),
        (lambda state: state["optimizer"]["state"]["a"].update(step=-1.5), "should count steps"),
        (lambda state: state.update(other_optimizer=state["optimizer"]), "different optimizers"),
        (lambda state: state.update(dp_world_size=8), "keeps the name 'dp_world_size'"),
        (lambda state: state.update(model={"../up": torch.ones(1)}, optimizer=None), "no file name"),
    ],
)
def test_what_deepspeed_could_not_resume_from_is_refused(change, problem, tmp_path):
    state = training_state()
    change(state)
    with pytest.raises(reshard.ReshardError, match=problem):
        written(saved(state, tmp_path), tmp_path)
    assert not (tmp_path / "out").exists()


def test_overwrite_spares_a_run_with_several_checkpoints(tmp_path):
    source = saved(training_state(), tmp_path)
    written(source, tmp_path)
    write_zero(tmp_path / "out" / "global_step9", [{"a": (3,)}], 2, 1)
    with pytest.raises(reshard.ReshardError, match="will not delete"):
        written(source, tmp_path, overwrite=True)
