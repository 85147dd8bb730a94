"""Saves that stopped part of the way: every prefix of the order in which each real writer makes its files.

The orders are those in the sources of torch 2.13, transformers 5.27, accelerate 1.15, PEFT 0.21, Lightning 2.6,
Megatron-Core 0.16, DeepSpeed 0.20, Orbax 0.12 and verl 0.9.
"""

import io
import json
import pickle
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save

import reshard
from tests.support.corpus import checkpoint_of

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning", "ignore:torch.distributed is")


def files_of(folder, *order, under=""):
    """The files of a folder with their bytes, by the first pattern that each matches."""
    found = {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
    return {under + name: found[name] for pattern in order for name in found if fnmatchcase(name, pattern)}


def case(name, *order, under=""):
    return files_of(checkpoint_of(name), *order, under=under)


def made(*names):
    saved = io.BytesIO()
    torch.save({"step": 2}, saved)
    return {name: b'{"step": 2}' if name.endswith(".json") else saved.getvalue() for name in names}


def model():
    return made("config.json") | {"model.safetensors": save({"w": torch.ones(2)})}


def adapter():
    return {"README.md": b"a card", "adapter_model.safetensors": model()["model.safetensors"]} | made(
        "adapter_config.json"
    )


def fsdp():
    return case("accelerate-fsdp2", "py*.distcp", "py*.metadata", "op*.distcp", "op*.metadata")


def zero(name, under=""):
    return files_of(checkpoint_of(name) / "global_step2", "*model_states.pt", "*optim_states.pt", under=under)


def verl(under=""):
    ranks = case("ranks-fsdp2", "model*", "optim*", "extra*", under=under)
    return ranks | made(f"{under}huggingface/config.json", f"{under}fsdp_config.json")


def orbax(name, step=""):
    """As in an object store, where the folder has its name from the start."""
    files = files_of(checkpoint_of(name) / step, "*")
    committed = files.pop("_CHECKPOINT_METADATA")
    begun = json.dumps(json.loads(committed) | {"commit_timestamp_nsecs": None}).encode()
    last = [("_CHECKPOINT_METADATA", committed), ("commit_success.txt", files.pop("commit_success.txt"))]
    return [("_CHECKPOINT_METADATA", begun), *files.items(), *last]


def lightning(scratch, key):
    dcp.save({key: {"w": torch.ones(2)}, "optimizer_0": {"state": {"w": torch.ones(2)}}}, checkpoint_id=scratch)
    return files_of(scratch, "*.distcp", ".metadata") | made("meta.pt")


def ours(scratch, to, *last, **options):
    """As a copy of it would arrive, or an upload."""
    reshard.convert(checkpoint_of("dcp-async"), scratch, to=to, **options)
    files, end = files_of(scratch, "*"), files_of(scratch, *last)
    return {name: data for name, data in files.items() if name not in end} | end


ENDS = 5
TRAINER_END = "scheduler.pt", "rng_state_0.pth", "rng_state_1.pth", "trainer_state.json"
TORCH_DIST = "common.pt", "*.distcp", ".metadata", "metadata.json"

# The name of a step, its writes, and the first file that shows a lone torn step for what it is ("" if all do).
WRITERS = {
    "zarr": ("step_{}", lambda s: ours(s, "zarr", "zarr.json"), ""),
    "ranks": ("step_{}", lambda s: ours(s, "ranks", mesh={"dp": 3}), ""),
    "dcp": ("step-{}", lambda _: case("dcp-async", "*.distcp", ".metadata"), ""),
    "dcp by rank": ("step_{}", lambda _: case("dcp-rank-metadata", "__0*.distcp", "__0.*", "*.distcp", "*"), ""),
    "megatron": ("iter_{:07}", lambda _: case("megatron-torch-dist", *TORCH_DIST), ""),
    "megatron 0.21": ("iter_{:07}", lambda _: case("megatron-torch-dist-optim-v0.21", *TORCH_DIST), ""),
    "megatron zarr": (
        "iter_{:07}",
        lambda _: case("megatron-zarr-v0.12", "common.pt", "*.pt", "*.zarray", "*/*", "metadata.json"),
        "",
    ),
    "megatron legacy": ("iter_{:07}", lambda _: files_of(checkpoint_of("megatron-legacy") / "iter_0000002", "*"), ""),
    "zero 2": ("global_step{}", lambda _: zero("deepspeed-zero2-bf16"), ""),
    "zero 3": ("global_step{}", lambda _: zero("deepspeed-zero3-fp32-subgroups"), ""),
    "orbax": ("{}", lambda _: orbax("orbax-ocdbt"), None),
    "orbax manager": ("{}", lambda _: orbax("orbax-manager", "6"), None),
    "hf": ("step_{}", lambda _: case("hf-moe", "*config.json", "*.safetensors", "*index.json"), ""),
    "peft": ("step_{}", lambda _: adapter(), ""),
    "trainer": (
        "checkpoint-{}",
        lambda _: model() | made("tokenizer.json", "training_args.bin", "optimizer.pt", *TRAINER_END),
        "training_args.bin",
    ),
    "trainer, model only": (
        "checkpoint-{}",
        lambda _: model() | made("training_args.bin", "trainer_state.json"),
        "training_args.bin",
    ),
    "trainer, peft": (
        "checkpoint-{}",
        lambda _: adapter() | made("training_args.bin", "optimizer.pt", *TRAINER_END),
        "training_args.bin",
    ),
    "trainer, fsdp": ("checkpoint-{}", lambda _: fsdp() | made(*TRAINER_END), ""),
    "trainer, fsdp full": (
        "checkpoint-{}",
        lambda _: model() | made("training_args.bin", "pytorch_model_fsdp.bin", "optimizer.bin", *TRAINER_END),
        "training_args.bin",
    ),
    "trainer, zero 2": (
        "checkpoint-{}",
        lambda _: (
            model()
            | made("training_args.bin")
            | zero("deepspeed-zero2-bf16", "global_step2/")
            | {"latest": b"global_step2"}
            | made(*TRAINER_END)
        ),
        "training_args.bin",
    ),
    "trainer, zero 3": (
        "checkpoint-{}",
        lambda _: (
            made("config.json", "training_args.bin")
            | zero("deepspeed-zero3-fp32-subgroups", "global_step2/")
            | {"latest": b"global_step2"}
            | made(*TRAINER_END)
        ),
        "",
    ),
    "accelerate": (
        "checkpoint_{}",
        lambda _: (
            {"model.safetensors": model()["model.safetensors"]}
            | made("optimizer.bin", "scheduler.bin", "random_states_0.pkl")
        ),
        "optimizer.bin",
    ),
    "accelerate, fsdp": ("step_{}", lambda _: fsdp() | made("scheduler.bin", "random_states_0.pkl"), "scheduler.bin"),
    "accelerate, custom": ("step_{}", lambda _: fsdp() | made("random_states_0.pkl", "custom_checkpoint_0.pkl"), None),
    "accelerate, deepspeed": (
        "step_{}",
        lambda _: (
            zero("deepspeed-zero2-bf16", "pytorch_model/") | {"latest": b"pytorch_model"} | made("random_states_0.pkl")
        ),
        None,
    ),
    "lightning": ("step_{}", lambda s: lightning(s, "state_dict"), ""),
    "lightning, fsdp": ("step_{}", lambda s: lightning(s, "model"), None),
    "verl": ("global_step_{}", lambda _: verl("actor/") | verl("critic/") | made("data.pt"), None),
    "verl, sft": ("global_step_{}", lambda _: verl() | made("data_0.pt"), None),
    "verl, rank by rank": (
        "global_step_{}",
        lambda _: case(
            "ranks-fsdp2", *(f"{kind}*_{rank}.pt" for rank in range(3) for kind in ("model", "optim", "extra"))
        ),
        None,
    ),
    "rank files": (
        "step_{}",
        lambda _: {name[-9:]: data for name, data in case("ranks-fsdp2", "model*").items()},
        "",
    ),
}


def writes_of(writer, scratch):
    writes = WRITERS[writer][1](scratch)
    return list(writes.items() if isinstance(writes, dict) else writes)


def write(folder, name, data):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)


def stops(folder, writes, stride=1):
    """Makes the writes, and pauses before and in the middle of each. ``stride`` thins out all but those at the ends."""
    folder.mkdir(parents=True)
    for number, (name, data) in enumerate(writes, 1):
        pauses = number % stride == 0 or not ENDS < number <= len(writes) - ENDS
        if pauses:
            yield f"before {name}"
        if pauses and name != "commit_success.txt":  # only its name counts
            write(folder, name, data[: len(data) // 2])
            yield f"within {name}"
        write(folder, name, data)


def finish(folder, writes):
    for name, data in writes:
        write(folder, name, data)


@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.frameworks)])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_torn_step_is_not_the_latest_and_pushes_out_no_whole_one(tmp_path, writer, stride):
    writes, run = writes_of(writer, tmp_path / "scratch"), tmp_path / "run"
    whole, torn = (run / WRITERS[writer][0].format(step) for step in (10, 20))
    finish(whole, writes)
    for stop in stops(torn, writes, stride):
        assert reshard.latest_checkpoint(run) == str(whole), stop
        assert reshard.prune_checkpoints(run, 1) == [], stop
    assert reshard.latest_checkpoint(run) == str(torn)
    holds_steps = (torn / "global_step2").exists()
    assert reshard.prune_checkpoints(run, 1) == ([] if holds_steps else [str(whole)])


@pytest.mark.parametrize("writer", [writer for writer, (_, _, sign) in WRITERS.items() if sign is not None])
def test_a_torn_first_step_is_known_once_it_shows_its_writer(tmp_path, writer):
    name, _, sign = WRITERS[writer]
    torn = tmp_path / "run" / name.format(20)
    for stop in stops(torn, writes_of(writer, tmp_path / "scratch")):
        if (torn / sign).exists():
            assert reshard.latest_checkpoint(torn.parent) is None, stop
    assert reshard.latest_checkpoint(torn.parent) == str(torn)


@pytest.mark.parametrize("writer", [writer for writer in WRITERS if writer.startswith("megatron")])
def test_a_torn_megatron_step_fails_verify(tmp_path, writer):
    torn = tmp_path / "iter_0000020"
    for stop in stops(torn, writes_of(writer, None)):
        if any(torn.iterdir()):
            assert not reshard.verify(torn).ok, stop
    assert reshard.verify(torn).ok


@pytest.mark.parametrize(("writer", "written"), [("trainer", 2), ("lightning, fsdp", -1), ("verl, sft", 3)])
def test_torn_steps_do_not_vouch_for_each_other(tmp_path, writer, written):
    writes, run = writes_of(writer, tmp_path / "scratch"), tmp_path / "run"
    whole, *torn = (run / WRITERS[writer][0].format(step) for step in (10, 20, 30, 40))
    finish(whole, writes)
    for folder in torn:
        finish(folder, writes[:written])
    with pytest.warns(reshard.ReshardWarning, match=f"lacks what {whole.name} has"):
        assert reshard.latest_checkpoint(run) == str(whole)
    assert str(whole) not in reshard.prune_checkpoints(run, 1)


@pytest.mark.parametrize("to", ["zarr", "dcp"])
def test_a_run_may_go_on_in_another_format(tmp_path, to):
    finish(tmp_path / "checkpoint-10", writes_of("trainer", None))
    reshard.save({"w": torch.ones(1)}, tmp_path / "checkpoint-20", to=to)
    assert reshard.latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-20")


def test_models_that_no_trainer_saved_are_whole(tmp_path):
    for step in (10, 20):
        finish(tmp_path / f"checkpoint-{step}", (model() | made("optimizer.pt", "common.pt")).items())
    assert reshard.latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-20")
    assert reshard.prune_checkpoints(tmp_path, 1) == [str(tmp_path / "checkpoint-10")]


def test_shards_of_too_few_ranks_push_out_no_whole_step(tmp_path):
    whole = Path(shutil.copytree(checkpoint_of("dcp-hf-sharded"), tmp_path / "step_10"))
    for stop in stops(tmp_path / "step_20", list(files_of(whole, "*").items())):
        assert reshard.prune_checkpoints(tmp_path, 1) == [], stop
    assert reshard.prune_checkpoints(tmp_path, 1) == [str(whole)]


def test_the_step_that_the_trainer_would_resume_from_is_kept(tmp_path):
    for step in (10, 20, 30):
        finish(tmp_path / f"iter_{step:07}", writes_of("megatron", None))
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("20")  # it is written after the step
    assert reshard.prune_checkpoints(tmp_path, 1) == [str(tmp_path / "iter_0000010")]


def test_a_file_that_only_has_the_name_of_a_last_file_is_not_asked_of_later_steps(tmp_path):
    for step in (10, 20):
        dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path / f"step_{step}")
    (tmp_path / "step_10/metadata.json").write_text('{"note": "the best so far"}')
    assert reshard.latest_checkpoint(tmp_path) == str(tmp_path / "step_20")


def test_a_merged_model_may_follow_its_adapter(tmp_path):
    finish(tmp_path / "step_10", adapter().items())
    finish(tmp_path / "step_20", model().items())
    assert reshard.latest_checkpoint(tmp_path) == str(tmp_path / "step_20")


def test_an_orbax_that_marks_no_commit_may_go_on_from_a_converted_step(tmp_path):
    reshard.save({"w": torch.ones(1)}, tmp_path / "10", to="orbax")
    finish(tmp_path / "20", orbax("orbax-ocdbt")[:-1])
    assert reshard.latest_checkpoint(tmp_path) == str(tmp_path / "20")


@pytest.mark.parametrize(
    ("name", "content", "whole"),
    [
        ("metadata.json", b'{"loss": 1}\n{"loss": 2}\n', True),
        ("meta.pt", pickle.dumps({"step": 10}), True),
        ("metadata.json", b'{"sharded_back', False),
        ("meta.pt", bytes(100), False),
    ],
)
def test_a_scripts_own_file_with_the_name_of_a_last_file(name, content, whole, tmp_path):
    reshard.save({"w": torch.ones(2)}, step := tmp_path / "step_10", to="dcp")
    (step / name).write_bytes(content)
    assert reshard.latest_checkpoint(tmp_path) == (str(step) if whole else None)
