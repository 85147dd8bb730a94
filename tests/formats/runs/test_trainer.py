"""Steps that a real Trainer has saved in this process. Those of other strategies are in test_real_trainer.py."""

import json
import shutil
import tracemalloc
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from transformers import AutoModelForCausalLM

import reshard
from tests.formats.runs.trainer_job import build, losses_of, trainer_for
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning", "ignore::UserWarning")
ALL_LINEAR = {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["input_layernorm"]}


@pytest.fixture(scope="module", autouse=True)
def without_collections():
    """Each training starts with a full collection. Late in the suite, that takes far longer than its steps."""
    with mock.patch("gc.collect"):
        yield


def trained(out, model, **options):
    trainer = trainer_for(model, out, max_steps=2, **options)
    trainer.train()
    return trainer


def live_optimizer(trainer):
    return {
        f"optimizer.state.{name}.{kind}": value
        for name, parameter in trainer.model.named_parameters()
        for kind, value in trainer.optimizer.state.get(parameter, {}).items()
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """With dropout, so that the losses depend on the random state too."""
    trainer = trainer_for(build("gpt2"), tmp_path_factory.mktemp("run"))
    trainer.train()
    return trainer


@pytest.fixture
def step(unbroken, tmp_path):
    return shutil.copytree(f"{unbroken.args.output_dir}/checkpoint-2", tmp_path / "run/checkpoint-2")


@pytest.mark.parametrize(
    "model",
    [
        {"model": "llama"},
        {"model": "gpt2"},
        {"model": "mixtral"},
        {"frozen": ["embed_tokens", "k_proj", "v_proj"]},
        {"lora": {"target_modules": ["v_proj", "q_proj", "up_proj"]}},
    ],
    ids=str,
)
def test_numbers_become_the_names_of_the_live_parameters(model, tmp_path):
    trainer = trained(tmp_path, build(**model))
    weights = {f"model.{n}": t for n, t in trainer.model.state_dict().items() if "lora" not in model or "lora" in n}
    opened = reshard.open(tmp_path / "checkpoint-2", from_format="trainer")
    assert_same_tensors(opened, weights | live_optimizer(trainer))
    for number, group in enumerate(
        get_optimizer_state_dict(trainer.model, trainer.optimizer.optimizer)["param_groups"]
    ):
        assert opened.objects[f"optimizer.param_groups.{number}.params"] == group["params"]


def test_an_adapter_with_like_modules_needs_its_base(tmp_path):
    build().save_pretrained(tmp_path / "base")
    trainer = trained(tmp_path, build(lora=ALL_LINEAR))
    with pytest.raises(reshard.ReshardError, match=r"not certain.*--assets-from"):
        reshard.convert(tmp_path / "checkpoint-2", tmp_path / "out", to="trainer-fsdp")
    reshard.convert(tmp_path / "checkpoint-2", tmp_path / "out", to="trainer-fsdp", assets_from=tmp_path / "base")
    assert_same_tensors(reshard.open(tmp_path / "out/optimizer_0"), live_optimizer(trainer))
    reshard.convert(tmp_path / "out", tmp_path / "back", to="trainer")
    assert_same_tensors(
        *(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("back", "checkpoint-2"))
    )


def test_a_learned_prompt_and_a_named_adapter_are_refused(tmp_path):
    trained(tmp_path, get_peft_model(build(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)))
    with pytest.raises(reshard.ReshardError, match="learned prompt"):
        reshard.convert(tmp_path / "checkpoint-2", tmp_path / "out", to="trainer")
    named = get_peft_model(build(), LoraConfig(target_modules=["q_proj"]), "policy").state_dict()
    dcp.save({"model": named}, checkpoint_id=tmp_path / "checkpoint-2/pytorch_model_fsdp_0")
    with pytest.raises(reshard.ReshardError, match=r"lora_A\.policy.*not called 'default'"):
        reshard.convert(tmp_path / "checkpoint-2", tmp_path / "out", to="trainer", exclude="optimizer")


def test_which_of_two_layers_is_frozen_is_not_guessed(tmp_path):
    trained(tmp_path, build(frozen=["layers.0"]))
    with pytest.raises(reshard.ReshardError, match=r"number 1 could be '.*layers\.0.*' as well as '.*layers\.1"):
        reshard.convert(tmp_path / "checkpoint-2", tmp_path / "out", to="trainer-fsdp")
    reshard.convert(tmp_path / "checkpoint-2", tmp_path / "out", to="trainer")
    before, after = (torch.load(tmp_path / name / "optimizer.pt") for name in ("checkpoint-2", "out"))
    torch.testing.assert_close(after["state"], before["state"], rtol=0, atol=0)
    assert after["param_groups"] == before["param_groups"]


@pytest.mark.parametrize("with_names", [False, True])
def test_a_scripts_own_optimizer_must_record_its_names(with_names, tmp_path):
    model = build()
    optimizer = torch.optim.AdamW(list(model.named_parameters() if with_names else model.parameters())[::-1])
    trainer = trained(tmp_path, model, trainer_options={"optimizers": (optimizer, None)})
    if with_names:
        reshard.convert(tmp_path / "checkpoint-2", tmp_path / "out", to="trainer-fsdp")
        assert_same_tensors(reshard.open(tmp_path / "out/optimizer_0"), live_optimizer(trainer))
    else:
        with pytest.raises(reshard.ReshardError, match="the training script's own"):
            reshard.convert(tmp_path / "checkpoint-2", tmp_path / "out", to="trainer-deepspeed")


def test_an_optimizer_in_another_order_is_refused(step, tmp_path):
    saved = torch.load(step / "optimizer.pt")
    saved["state"][0], saved["state"][1] = saved["state"][1], saved["state"][0]
    torch.save(saved, step / "optimizer.pt")
    with pytest.raises(reshard.ReshardError, match="are not those of the model's parameters in their order"):
        reshard.convert(step, tmp_path / "out", to="trainer-fsdp")


@pytest.mark.parametrize("stops", [["trainer-fsdp"], ["trainer-deepspeed"], ["zarr", "trainer-fsdp", "dcp"]], ids=str)
def test_the_run_goes_on_after_a_round_trip(stops, unbroken, step, tmp_path):
    (step / "notes").mkdir()
    (step / "notes/ema.bin").write_bytes(b"\0a callback's own")
    moved = step
    for to in [*stops, "trainer"]:
        reading = {"from_format": "trainer"} if reshard.open(moved).format in ("hf", "accelerate") else {}
        mesh = None if to == "trainer" else "dp=3"
        moved = reshard.convert(moved, tmp_path / to, to=to, mesh=mesh, **reading).target
    trainer = trainer_for(build("gpt2"), tmp_path / "resumed", save_strategy="no")
    trainer.train(moved)
    assert losses_of(trainer) == losses_of(unbroken)
    assert_same_tensors(*(AutoModelForCausalLM.from_pretrained(each).state_dict() for each in (moved, step)))
    for name in ["trainer_state.json", *([] if "dcp" in stops else ["training_args.bin", "notes/ema.bin"])]:
        assert (tmp_path / "trainer" / name).read_bytes() == (step / name).read_bytes()


def test_a_parameter_without_state_gets_that_of_a_fresh_optimizer(step, tmp_path):
    saved = torch.load(step / "optimizer.pt")
    del saved["state"][1]
    torch.save(saved, step / "optimizer.pt")
    reshard.convert(step, tmp_path / "out", to="trainer-fsdp", mesh="dp=2")
    model = build("gpt2")
    trainer = trainer_for(model, tmp_path / "new")
    state = {"optimizer": get_optimizer_state_dict(model, trainer.create_optimizer())}
    dcp.load(state, checkpoint_id=tmp_path / "out/optimizer_0")
    assert not any(value.any() for value in state["optimizer"]["state"]["transformer.wpe.weight"].values())
    assert state["optimizer"]["state"]["transformer.wte.weight"]["step"] == 2


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2), (2, 2), (2, 1), (1, 2)])
def test_random_states_for_another_number_of_ranks(before, after, step, tmp_path):
    def file(rank, ranks):
        return f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"

    def on_devices(rank, ranks):  # as torch.cuda gives them: for all of the node, or for the only one
        return [torch.tensor([rank, device]) for device in range(ranks)] if ranks > 1 else torch.tensor([0, 0])

    (step / "rng_state.pth").unlink()
    for rank in range(before):
        torch.save({"cpu": torch.tensor([rank]), "cuda": on_devices(rank, before)}, step / file(rank, before))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        reshard.convert(step, tmp_path / "out", to="trainer", mesh={"dp": after})
    assert any("place in the data" in str(each.message) for each in said) == (before != after)
    assert sorted(path.name for path in tmp_path.glob("out/rng*")) == [file(rank, after) for rank in range(after)]
    for rank in range(after):
        state = torch.load(tmp_path / "out" / file(rank, after))
        assert state["cpu"].item() == rank % before
        assert (state["cuda"][rank] if after > 1 else state["cuda"]).tolist() == [rank % before] * 2


@pytest.mark.parametrize("to", ["trainer", "trainer-fsdp", "trainer-deepspeed"])
def test_the_last_ranks_random_state_is_missed(to, step, tmp_path):
    torch.save(SimpleNamespace(distributed_state=SimpleNamespace(num_processes=4)), step / "training_args.bin")
    for rank in range(4):
        shutil.copy(step / "rng_state.pth", step / f"rng_state_{rank}.pth")
    (step / "rng_state.pth").unlink()
    steps = {4: step}
    for ranks in (2, 3, 1, 5):  # the arguments go on saying 4
        reshard.convert([*steps.values()][-1], out := tmp_path / f"on-{ranks}", to=to, mesh={"dp": ranks})
        steps[ranks] = out
    for ranks in (2, 3, 4):
        (steps[ranks] / f"rng_state_{ranks - 1}.pth").unlink()
        with pytest.raises(reshard.ReshardError, match=f"has no rng_state_{ranks - 1}.pth"):
            reshard.convert(steps[ranks], tmp_path / "out", to=to)


def test_a_job_that_renames_gets_the_names_of_the_model(step, tmp_path):
    model = build("gpt2")
    state = {"net": model, "optimizer": torch.optim.AdamW(model.parameters())}
    reshard.load(state, step, rename={"transformer.*": "net.transformer.*"}, strict=False)
    assert torch.equal(model.transformer.wpe.weight, load_file(step / "model.safetensors")["transformer.wpe.weight"])


def test_the_scaler_is_carried(step, tmp_path):
    torch.save(scaler := torch.amp.GradScaler("cpu", 512).state_dict(), step / "scaler.pt")
    reshard.convert(step, tmp_path / "zero", to="trainer-deepspeed")
    reshard.convert(tmp_path / "zero", tmp_path / "out", to="trainer-fsdp")
    assert not (tmp_path / "zero/scaler.pt").exists()  # the Trainer would load it into a scaler that it has not
    assert torch.load(tmp_path / "out/scaler.pt") == scaler


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"])
@pytest.mark.parametrize("torn", [False, True])
def test_a_half_written_step_is_refused_by_name(name, torn, step, cli, tmp_path):
    content = (step / name).read_bytes()
    (step / name).unlink()
    if torn:
        (step / name).write_bytes(content[: len(content) // 2])
    status, _, said = cli("convert", step.parent, tmp_path / "out", "--to", "trainer-fsdp")
    assert status and name.partition(".")[0] in said
    assert not (tmp_path / "out").exists()


def test_a_step_with_only_the_model_is_whole(step, tmp_path):
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (step / name).unlink()
    reshard.convert(step, tmp_path / "out", to="trainer-fsdp")
    assert [path.name for path in (tmp_path / "out").iterdir() if path.is_dir()] == ["pytorch_model_fsdp_0"]
    with pytest.raises(reshard.ReshardError, match="no optimizer state"):
        reshard.convert(step, tmp_path / "zero", to="trainer-deepspeed")


def test_the_folder_still_opens_as_a_model(step, cli, tmp_path):
    assert reshard.open(step).format == "hf"
    assert "run: Trainer (plain), step 2" in cli("inspect", step).out
    assert json.loads(cli("inspect", step, "--json").out)["run"] == {
        "trainer": "Trainer",
        "strategy": "plain",
        "step": 2,
    }
    said = cli("convert", step, tmp_path / "out.zarr").err
    assert all(word in said for word in ("optimizer.pt", "rng_state.pth", "training_args.bin", "--from trainer"))


def test_the_output_folder_stands_for_its_last_step(step, cli, tmp_path):
    assert reshard.convert(step.parent, tmp_path / "out", to="trainer").source == str(step)
    for name in ("config.json", "model.safetensors", "training_args.bin", "trainer_state.json"):
        shutil.copy(step / name, step.parent)  # as when the run has ended
    assert "Give a checkpoint-N" in cli("convert", step.parent, tmp_path / "new", "--to", "trainer").err
    assert reshard.convert(step.parent, tmp_path / "new", to="trainer", from_format="trainer").source == str(step)
    assert cli("convert", step, tmp_path / "out", "--to", "trainer-fsdp", "--overwrite").status == 0
    (tmp_path / "new/logs").mkdir()
    for taken in (step.parent, tmp_path / "new"):
        assert "will not delete" in cli("convert", tmp_path / "out", taken, "--to", "trainer", "--overwrite").err


def test_a_job_with_an_optimizer_loads_the_whole_step(unbroken, tmp_path):
    fresh = trainer_for(build("gpt2"), tmp_path)
    fresh.create_optimizer_and_scheduler(5)
    state = {"model": fresh.model, "optimizer": fresh.optimizer, "scheduler": fresh.lr_scheduler}
    reshard.load(state, f"{unbroken.args.output_dir}/checkpoint-5")
    assert_same_tensors(fresh.model.state_dict(), unbroken.model.state_dict())
    assert_same_tensors(live_optimizer(fresh), live_optimizer(unbroken))
    assert fresh.lr_scheduler.last_epoch == 5


@pytest.mark.parametrize("to", ["trainer", "trainer-fsdp"])
def test_an_adapters_step_loads_into_its_model(to, tmp_path):
    lora = {"target_modules": ["q_proj", "v_proj"]}
    trainer, alone, model = trained(tmp_path, build(lora=lora)), build(lora=lora), build(lora=lora)
    reshard.convert(tmp_path / "checkpoint-2", tmp_path / "out", to=to)
    fresh = trainer_for(model, tmp_path / "new")
    reshard.load({"model": model, "optimizer": fresh.create_optimizer()}, tmp_path / "out", strict=False)
    reshard.load({"model": alone}, tmp_path / "out", strict=False)
    assert_same_tensors(live_optimizer(fresh), live_optimizer(trainer))
    for each in (model, alone):
        assert_same_tensors(each.state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize("reading", [{}, {"from_format": "trainer"}])
def test_an_export_has_the_model_and_lists_the_rest(reading, unbroken, tmp_path):
    result = reshard.export(f"{unbroken.args.output_dir}/checkpoint-5", tmp_path / "out", **reading)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_tensors(loaded.state_dict(), unbroken.model.state_dict())
    assert {"optimizer", "scheduler", "training_args"} <= {name.partition(".")[0] for name in result.left_out}
    assert not (tmp_path / "out/training_args.bin").exists()


def test_the_last_steps_are_averaged(unbroken, tmp_path):
    reshard.average(run := unbroken.args.output_dir, tmp_path / "mean.safetensors", last=2)
    a, b = (load_file(f"{run}/checkpoint-{step}/model.safetensors") for step in (4, 5))
    assert_same_tensors(load_file(tmp_path / "mean.safetensors"), {name: (a[name] + b[name]) / 2 for name in a})


@pytest.mark.parametrize("to", ["trainer", "trainer-fsdp", "trainer-deepspeed"])
def test_a_large_optimizer_file_is_never_held_whole(to, step, tmp_path):
    reshard.convert(step, tmp_path / "first", to=to)  # which imports all that it needs
    table, config = torch.ones(1 << 19, 16), json.loads((step / "config.json").read_text())
    saved, weights = torch.load(step / "optimizer.pt"), load_file(step / "model.safetensors")
    saved["state"][0] |= {"exp_avg": table, "exp_avg_sq": table + 1}
    torch.save(saved, step / "optimizer.pt")
    (step / "config.json").write_text(json.dumps(config | {"vocab_size": len(table)}))
    save_file(weights | {"transformer.wte.weight": table}, step / "new")
    (step / "new").replace(step / "model.safetensors")
    tracemalloc.start()
    try:
        reshard.convert(step, tmp_path / "out", to=to, mesh="dp=3", max_memory="8MiB")
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 2
    finally:
        tracemalloc.stop()
    opened = reshard.open(tmp_path / "out", from_format="trainer")
    assert torch.equal(opened["optimizer.state.transformer.wte.weight.exp_avg_sq"][...], table + 1)


def test_no_pickle_is_run(step, tmp_path):
    class Marker:
        def __reduce__(self):
            return shutil.copy, (str(step / "config.json"), str(tmp_path / "ran"))

    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        torch.save(torch.load(step / name, weights_only=False) | {"extra": Marker()}, step / name)
    torch.save(Marker(), step / "training_args.bin")
    reshard.convert(step, tmp_path / "out", to="trainer-fsdp")
    assert not (tmp_path / "ran").exists()
    torch.load(tmp_path / "out/scheduler.pt", weights_only=False)
    assert (tmp_path / "ran").exists()


def test_a_model_alone_makes_no_step(step, cli, tmp_path):
    build().save_pretrained(tmp_path / "model")
    assert "no trainer_state.json" in cli("convert", tmp_path / "model", tmp_path / "out", "--to", "trainer").err
    assert "to read it as hf" in cli("inspect", tmp_path / "model", "--from", "trainer").err
    assert "Use --from with one of" in cli("inspect", step, "--from", "trainor").err
