"""Reading ZeRO and universal checkpoints."""

import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import reshard
from reshard.checkpoint.objects import RankValues
from reshard.endpoints.reading import open_source
from tests.formats.deepspeed.expected import MATRICES, TRAINED, with_steps
from tests.formats.deepspeed.zero_files import edit, write_zero
from tests.support.corpus import CORPUS, checkpoint_of, copy_of, expected_tensors
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
CASES = sorted(path.name for path in CORPUS.glob("deepspeed-*"))
GROUPS = [{"a": (5, 3), "b": (4,)}, {"c": (7,)}]
MODEL_FILE = "mp_rank_00_model_states.pt"


def optimizer_file(rank, prefix=""):
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def model_file(rank):
    return f"zero_pp_rank_{rank}_{MODEL_FILE}"


def tag_copy(case, tmp_path):
    [tag] = copy_of(case, tmp_path).glob("global_step*")
    return tag


def refusal(cli, source, tmp_path, *options):
    outcome = cli("convert", source, tmp_path / "out.zarr", *options)
    assert outcome.status == 2, outcome
    assert not (tmp_path / "out.zarr").exists()
    return " ".join(outcome.err.split())


@pytest.mark.parametrize("case", CASES)
def test_the_corpus_comes_out_bit_for_bit(case, tmp_path):
    reshard.convert(checkpoint_of(case), tmp_path / "out.safetensors")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), with_steps(expected_tensors(case)))
    assert reshard.verify(checkpoint_of(case)).ok

    opened = reshard.open(checkpoint_of(case))
    assert (opened.format, opened.aliases) == ("deepspeed", {"model.head.weight": "model.embed.weight"})
    groups = [
        [opened.objects[f"optimizer.param_groups.{n}.{key}"] for key in ("lr", "weight_decay", "betas", "params")]
        for n in range(2)
    ]
    vectors = [name for name in TRAINED if name not in MATRICES]
    assert groups == [[1e-2, 0.1, (0.9, 0.999), MATRICES], [3e-3, 0.0, (0.9, 0.999), vectors]]
    assert opened.objects["global_steps"] == 2


@pytest.mark.parametrize(("case", "to"), [("deepspeed-zero2-aligned", "dcp"), ("deepspeed-zero3-bf16", "zarr")])
def test_onto_another_mesh(case, to, tmp_path):
    reshard.convert(checkpoint_of(case), tmp_path / "out", to=to, mesh="dp=5")
    assert_same_tensors(reshard.open(tmp_path / "out"), with_steps(expected_tensors(case)))
    assert reshard.diff(checkpoint_of(case), tmp_path / "out").equal
    part = reshard.open(checkpoint_of(case))["model.embed.weight"][3:30, 2:7]
    assert torch.equal(part, expected_tensors(case)["model.embed.weight"][3:30, 2:7])


group_shapes = st.lists(st.lists(st.integers(1, 6), max_size=3).map(tuple), min_size=1, max_size=4)


@settings(max_examples=20)
@given(st.lists(group_shapes, min_size=1, max_size=3), st.sampled_from([2, 3]), st.integers(1, 13))
def test_any_shapes_on_any_number_of_ranks(shapes, stage, world):
    groups = [{f"p{n}.{i}": shape for i, shape in enumerate(group)} for n, group in enumerate(shapes)]
    with tempfile.TemporaryDirectory() as folder:
        expected = write_zero(Path(folder) / "tag", groups, stage, world)
        opened = reshard.open(Path(folder) / "tag")
        assert_same_tensors(opened, expected)
        assert "optimizer.param_groups.0.step" not in opened.objects


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("stage", "to"), [(2, "deepspeed"), (3, "zarr")])
def test_a_large_checkpoint_converts_within_the_memory_limit(stage, to, tmp_path):
    script = """if True:
        import re, sys, reshard
        reshard.convert(sys.argv[1], sys.argv[2], to=sys.argv[3], max_memory="8MiB")
        assert "torch" not in sys.modules
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""

    def peak_bytes(name, groups):
        expected = write_zero(tmp_path / name, groups, stage, 2)
        command = [sys.executable, "-c", script, tmp_path / name, tmp_path / f"{name}-out", to]
        peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=300).stdout) << 10
        assert_same_tensors(reshard.open(tmp_path / f"{name}-out"), expected)
        return peak

    large = [{"a": (1501, 4099), "b": (513, 511)}]  # 73 MiB with its moments, and 12 MiB in each partition
    assert peak_bytes("large", large) - peak_bytes("small", GROUPS) <= 8 << 20


@pytest.mark.parametrize(
    ("case", "file"),
    [
        ("deepspeed-zero2-bf16", optimizer_file(0, "bf16_")),
        ("deepspeed-zero2-bf16", optimizer_file(2, "bf16_")),
        ("deepspeed-zero2-bf16", MODEL_FILE),
        ("deepspeed-zero3-bf16", optimizer_file(10, "bf16_")),
        ("deepspeed-zero3-bf16", model_file(0)),
        ("deepspeed-zero3-bf16", model_file(7)),
        ("deepspeed-universal-from-zero2", "zero/gain/exp_avg.pt"),
        ("deepspeed-universal-from-zero2", "zero/gain/step.pt"),
        ("deepspeed-universal-from-zero2", "zero/optimizer_state.pt"),
        ("deepspeed-universal-from-zero2", MODEL_FILE),
        ("deepspeed-universal-from-zero3", "zero/embed.weight/fp32.pt"),
        ("deepspeed-universal-from-zero3", model_file(2)),
    ],
)
def test_a_missing_or_cut_file_is_named(case, file, cli, tmp_path):
    tag = tag_copy(case, tmp_path)
    (tag / file).write_bytes((tag / file).read_bytes()[:-100])
    assert file in refusal(cli, tag, tmp_path)
    (tag / file).unlink()
    assert f"{file} is missing" in refusal(cli, tag, tmp_path)
    outcome = cli("verify", tag)
    assert outcome.status == 1
    assert file in "".join((outcome.out + outcome.err).split())


def test_moments_that_all_parameters_lack_are_missed(cli, tmp_path):
    tag = tag_copy("deepspeed-universal-from-zero3", tmp_path)
    for file in tag.glob("zero/*/exp_avg_sq.pt"):
        file.unlink()
    assert "exp_avg_sq.pt is missing" in refusal(cli, tag, tmp_path)


def test_a_stage_3_model_file_copied_to_the_other_name_changes_nothing(tmp_path):
    case = "deepspeed-universal-from-zero3"
    tag = tag_copy(case, tmp_path)
    shutil.copy(tag / model_file(0), tag / MODEL_FILE)
    assert_same_tensors(reshard.open(tag), with_steps(expected_tensors(case)))


def test_what_a_missing_rank_did_not_hold_can_be_rescued(tmp_path):
    tag = tag_copy("deepspeed-zero2-bf16", tmp_path)
    (tag / optimizer_file(2, "bf16_")).unlink()
    name = "model.embed.weight"
    assert_same_tensors(reshard.open(tag, include=name), {name: expected_tensors("deepspeed-zero2-bf16")[name]})


def test_verify_misses_a_rank_that_held_only_padding(tmp_path):
    expected = write_zero(tmp_path / "tag", [{"a": (3,)}], 2, 4)
    (tmp_path / "tag" / optimizer_file(3)).unlink()
    assert_same_tensors(reshard.open(tmp_path / "tag"), expected)
    assert [Path(damage.file).name for damage in reshard.verify(tmp_path / "tag").damage] == [optimizer_file(3)]


def test_a_flipped_bit_is_found(cli, tmp_path):
    tag = tag_copy("deepspeed-zero2-bf16", tmp_path)
    file = tag / optimizer_file(0, "bf16_")
    data = bytearray(file.read_bytes())
    data[data.index(expected_tensors("deepspeed-zero2-bf16")["model.embed.weight"][3].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    assert "checksum" in refusal(cli, tag, tmp_path)


def test_swapped_ranks_are_refused(cli, tmp_path):
    tag = tag_copy("deepspeed-zero1-bf16optimizer", tmp_path)
    first, second = (tag / optimizer_file(rank, "bf16_") for rank in range(2))
    first_bytes = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(first_bytes)
    assert "does not hold the part of" in refusal(cli, tag, tmp_path)


def test_round_robin_shows_in_the_order_where_the_config_is_a_path(tmp_path):
    expected = write_zero(tmp_path / "tag", [dict.fromkeys("acbd", (2,))], 2, 2)
    in_order = {name: expected[f"model.{name}"].bfloat16() for name in "abcd"}
    edit(tmp_path / "tag/mp_rank_00_model_states.pt", lambda saved: saved.update(module=in_order, ds_config="ds.json"))
    for rank, names in enumerate(("ab", "cd")):  # DeepSpeed records them as if it had not reordered
        addresses = {name: Namespace(start=2 * i, numel=2) for i, name in enumerate(names)}
        edit(
            tmp_path / "tag" / optimizer_file(rank),
            lambda saved, addresses=addresses: saved["optimizer_state_dict"].update(param_slice_mappings=[addresses]),
        )
    assert_same_tensors(reshard.open(tmp_path / "tag"), expected)


def universal_with_reordered_groups(reorder, config, tmp_path):
    source = copy_of("deepspeed-universal-from-zero2", tmp_path)

    def change(saved):
        groups = [list(group.items()) for group in saved["param_shapes"]]
        saved.update(param_shapes=[dict(reorder(group, saved["dp_world_size"])) for group in groups], ds_config=config)

    edit(source / "global_step2_universal/mp_rank_00_model_states.pt", change)
    return source


@pytest.mark.parametrize("config", ["ds.json", {"zero_optimization": {"round_robin_gradients": True}}])
def test_a_universal_checkpoint_from_a_round_robin_run_is_refused(config, tmp_path):
    def dealt(group, world):
        return [item for rank in range(world) for item in group[rank::world]]

    with pytest.raises(reshard.ReshardError, match="from a run with round_robin_gradients"):
        reshard.open(universal_with_reordered_groups(dealt, config, tmp_path))


def test_an_order_that_may_hide_round_robin_is_pointed_out(tmp_path):
    with pytest.warns(reshard.ReshardWarning, match="config was not saved.*round_robin_gradients"):
        reshard.open(universal_with_reordered_groups(lambda group, _: group[::-1], "ds.json", tmp_path))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("groups", "world", "problem"),
    [(GROUPS, 3, "another stage or number of ranks"), ([{"a": (50,)}, {"c": (7,)}], 2, "in place of float32")],
)
def test_a_file_of_another_run_is_refused(stage, groups, world, problem, cli, tmp_path):
    write_zero(tmp_path / "tag", GROUPS, stage, 2)
    write_zero(tmp_path / "other", groups, stage, world)
    shutil.copy(tmp_path / "other" / optimizer_file(1), tmp_path / "tag")
    assert problem in refusal(cli, tmp_path / "tag", tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_model_file_of_another_model_is_refused(stage, cli, tmp_path):
    write_zero(tmp_path / "tag", GROUPS, stage, 2)
    file = tmp_path / "tag" / (MODEL_FILE if stage == 2 else model_file(0))
    edit(file, lambda saved: saved["param_shapes"][0].pop("b"))
    assert "does not fit the ranks and parameters" in refusal(cli, tmp_path / "tag", tmp_path)


def test_files_of_different_steps_are_refused(cli, tmp_path):
    tag = tmp_path / "tag"
    write_zero(tag, GROUPS, 3, 2)
    edit(tag / model_file(1), lambda saved: saved.update(global_steps=4))
    assert "is from step 4" in refusal(cli, tag, tmp_path)
    edit(
        tag / optimizer_file(1), lambda s: s["optimizer_state_dict"]["optimizer_state_dict"]["state"][0].update(step=4)
    )
    assert "another training step" in refusal(cli, tag, tmp_path, "--include", "model.*")


def test_client_state_that_rank_0_lacks_is_named(cli, tmp_path):
    write_zero(tmp_path / "tag", GROUPS, 3, 3)
    for rank in (1, 2):
        edit(tmp_path / "tag" / model_file(rank), lambda saved: saved.update(cursor=7))
    status, _, err = cli("convert", tmp_path / "tag", tmp_path / "out.zarr")
    assert (status, err.count("Left out cursor, which other ranks have saved")) == (0, 1)


def test_leftovers_of_earlier_runs(cli, tmp_path):
    tag = tmp_path / "tag"
    expected = write_zero(tag, GROUPS, 2, 2)
    shutil.copy(tag / optimizer_file(1), tag / optimizer_file(2))
    with pytest.warns(reshard.ReshardWarning, match=optimizer_file(2)):
        assert_same_tensors(reshard.open(tag), expected)
    shutil.copy(tag / optimizer_file(0), tag / optimizer_file(0, "bf16_"))
    assert "two runs" in refusal(cli, tag, tmp_path)


def test_each_ranks_buffers_and_client_state(cli, tmp_path):
    tag = tmp_path / "tag"
    expected = write_zero(tag, GROUPS, 3, 2)

    def add(saved, rank):
        saved["module"]["running_mean"] = torch.full((3,), 1.0 + rank)
        saved.update(buffer_names=["running_mean"], epoch=7, loader={"seen": rank})

    for rank in range(2):
        edit(tag / model_file(rank), lambda saved, rank=rank: add(saved, rank))
    assert "--replicas first" in refusal(cli, tag, tmp_path)
    assert_same_tensors(reshard.open(tag, replicas="first"), expected | {"model.running_mean": torch.ones(3)})
    objects = open_source(tag).objects
    assert (objects["epoch"](), objects["loader.seen"]()) == (7, RankValues((0, 1)))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_module_under_two_names_has_its_master_under_both(stage, tmp_path):
    expected = write_zero(tmp_path / "tag", GROUPS, stage, 1)
    file = tmp_path / "tag" / (MODEL_FILE if stage == 2 else model_file(0))
    edit(file, lambda saved: saved["module"].update(again=saved["module"]["a"].detach()))
    assert_same_tensors(reshard.open(tmp_path / "tag"), expected | {"model.again": expected["model.a"]})


def test_a_parameter_that_stage_3_did_not_save_is_not_given_as_empty(cli, tmp_path):
    expected = write_zero(tmp_path / "tag", GROUPS, 3, 1)
    edit(tmp_path / "tag" / model_file(0), lambda saved: saved["module"].update(lost=torch.empty(0)))
    assert "saved no values" in refusal(cli, tmp_path / "tag", tmp_path)
    assert_same_tensors(reshard.open(tmp_path / "tag", exclude="model.lost"), expected)


def test_quantized_optimizer_state_is_refused_and_the_model_still_read(cli, tmp_path):
    expected = write_zero(tmp_path / "tag", GROUPS, 2, 1)

    def quantize(saved):
        state = saved["optimizer_state_dict"]["base_optimizer_state"]["state"]
        state[0] = {"step": 5, "state1": state[0]["exp_avg"].to(torch.uint8), "absmax1": torch.ones(1)}

    edit(tmp_path / "tag" / optimizer_file(0), quantize)
    assert "quantized" in refusal(cli, tmp_path / "tag", tmp_path)
    weights = {name: tensor for name, tensor in expected.items() if name.startswith("model.")}
    assert_same_tensors(reshard.open(tmp_path / "tag", exclude="optimizer.*"), weights)


@pytest.mark.parametrize(
    ("entry", "variant"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("zero_pp_rank_0_mp_rank_01_optim_states.pt", "tensor parallelism"),
        ("layer_03-model_states.pt", "pipeline parallelism"),
        ("layer_03-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "expert parallelism"),
        ("offloaded_tensors/rank00/0.tensor.swp", "NVMe offload"),
        ({"mp_world_size": 2, "num_experts": [4]}, "expert parallelism beside tensor"),
        ({"ds_autoep_layers": [{}]}, "expert parallelism by AutoEP"),
        ({"ds_config": {"zero_optimization": {"mics_shard_size": 1}}}, "MiCS"),
    ],
)
def test_unsupported_variants_and_another_jobs_files_are_refused_by_name(entry, variant, cli, tmp_path):
    tag = tmp_path / "tag"
    write_zero(tag, GROUPS, 3, 2)
    if isinstance(entry, dict):
        edit(tag / model_file(0), lambda saved: saved.update(entry))
    else:
        (tag / entry).parent.mkdir(parents=True, exist_ok=True)
        (tag / entry).touch()
    assert f"with {variant}" in refusal(cli, tag, tmp_path)


def test_without_optimizer_files_the_advice_gives_the_16_bit_weights(cli, tmp_path):
    tag = tmp_path / "tag"
    expected = write_zero(tag, GROUPS, 2, 1)
    (tag / optimizer_file(0)).unlink()
    assert "--include 'module.*' --strip-prefix module" in refusal(cli, tag, tmp_path)
    weights = reshard.open(tag / MODEL_FILE, include="module.*", strip_prefix="module")
    assert_same_tensors(weights, {name: expected[f"model.{name}"].bfloat16() for name in "abc"})
    edit(tag / MODEL_FILE, lambda saved: saved.update(param_shapes=None))
    assert "without ZeRO" in refusal(cli, tag, tmp_path)


def test_one_ranks_file_is_not_taken_for_the_checkpoint(cli, tmp_path):
    write_zero(tmp_path / "tag", GROUPS, 3, 2)
    assert "Give its folder" in refusal(cli, tmp_path / "tag" / model_file(0), tmp_path)


def test_the_config_beside_the_pointer_travels_along(tmp_path):
    run = copy_of("deepspeed-zero2-bf16", tmp_path)
    (run / "config.json").write_text('{"model_type": "net"}')
    (run / "zero_to_fp32.py").touch()
    reshard.convert(run / "global_step2", tmp_path / "hf", to="hf", include="model.*", strip_prefix="model")
    assert sorted(path.name for path in (tmp_path / "hf").iterdir()) == ["config.json", "model.safetensors"]
