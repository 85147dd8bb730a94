import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from tests.support.corpus import CORPUS, checkpoint_of, copy_of, expected_objects, expected_tensors, tagged
from tests.support.tensors import assert_same_tensors, raw

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
CASES = sorted(path.name for path in CORPUS.iterdir() if path.is_dir())


def flip(path, position, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("trap-")])
def test_a_sound_checkpoint_of_any_format_passes(case):
    result = reshard.verify(checkpoint_of(case))
    assert (result.damage, result.bytes_read > 0) == ([], True)


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("trap-dcp")])
def test_false_metadata_is_damage(case, cli):
    outcome = cli("verify", checkpoint_of(case))
    assert (outcome.status, "weight" in outcome.out) == (1, True)


def test_all_damage_is_listed_and_the_rest_can_be_rescued(tmp_path, cli):
    path, expected = tmp_path / "in.zarr", expected_tensors("dcp-fsdp2")
    reshard.convert(checkpoint_of("dcp-fsdp2"), path)
    flip(path / "model.embed.weight/c.1.0", 5)
    (path / "model.embed.weight/c.3.0").unlink()
    (path / "model.output.weight/c.0.0").write_bytes(b"short")
    outcome = cli("verify", path, "--json")
    found = [
        (d["name"], d["box"]["offsets"], d["box"]["lengths"], d["file"]) for d in json.loads(outcome.out)["damage"]
    ]
    assert outcome.status == 1
    assert found == [
        ("model.embed.weight", [4, 0], [4, 6], f"{path}/model.embed.weight/c.1.0"),
        ("model.embed.weight", [12, 0], [1, 6], f"{path}/model.embed.weight/c.3.0"),
        ("model.output.weight", [0, 0], [4, 6], f"{path}/model.output.weight/c.0.0"),
    ]
    reshard.convert(path, tmp_path / "rest.safetensors", exclude=["model.embed.weight", "model.output.weight"])
    del expected["model.embed.weight"], expected["model.output.weight"]
    assert_same_tensors(load_file(tmp_path / "rest.safetensors"), expected)


def test_an_index_that_names_an_absent_file(tmp_path):
    source = copy_of("hf-llama", tmp_path)
    lost = list(load_file(source / "model-00002-of-00003.safetensors"))
    (source / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(reshard.ReshardError, match=r"model-00002-of-00003\.safetensors is missing"):
        reshard.convert(source, tmp_path / "out.zarr")
    assert sorted(damage.name for damage in reshard.verify(source).damage) == sorted(lost)
    rest = {name: tensor for name, tensor in expected_tensors("hf-llama").items() if name not in lost}
    assert_same_tensors(reshard.open(source, exclude=lost), rest)


def test_it_says_how_much_it_could_check(cli):
    plain, zipped = (reshard.verify(checkpoint_of(case)) for case in ("hf-llama", "dcp-fsdp2"))
    assert plain.bytes_checked == 0
    assert zipped.bytes_checked == sum(tensor.nbytes for tensor in expected_tensors("dcp-fsdp2").values())
    assert "a flipped bit there cannot be seen" in cli("verify", checkpoint_of("hf-llama")).out


def test_nan_and_inf_are_reported_on_request(tmp_path):
    weight = torch.ones(600, 500, dtype=torch.bfloat16)
    weight[599, 1], weight[3, 4] = float("inf"), float("nan")
    save_file({"w": weight, "step": torch.tensor(float("nan")), "ids": torch.arange(3)}, tmp_path / "in.safetensors")
    assert reshard.verify(tmp_path / "in.safetensors").ok
    found = {
        d.name: d.message for d in reshard.verify(tmp_path / "in.safetensors", finite=True, max_memory="1MiB").damage
    }
    assert found == {
        "w": "2 values are NaN or infinite, the first at [3, 4].",
        "step": "1 value is NaN or infinite, the first at [].",
    }


def test_damage_that_only_other_zarr_readers_would_meet(tmp_path):
    reshard.convert(checkpoint_of("dcp-fsdp2"), tmp_path / "in.zarr")
    document = tmp_path / "in.zarr/model.embed.weight/zarr.json"
    document.write_text(document.read_text().replace("float32", "int32"))
    assert [damage.file for damage in reshard.verify(tmp_path / "in.zarr").damage] == [str(document)]


def test_what_is_no_checkpoint_is_a_refusal(tmp_path, cli):
    assert cli("verify", tmp_path).status == 2


def with_flat_optimizer(folder):
    """As FSDP1 saves it: sound, but cut in a way that only the job knows."""
    source = copy_of("ranks-fsdp2", folder)
    for rank in range(3):
        torch.save({"state": {0: {"exp_avg": torch.full((9,), rank)}}}, source / f"optim_world_size_3_rank_{rank}.pt")
    return source


def test_an_entry_that_reshard_cannot_read_is_no_damage(tmp_path, cli):
    source = with_flat_optimizer(tmp_path).rename(tmp_path / "step_2")
    outcome = cli("verify", source)
    assert (outcome.status, "Cannot check 1 entry: optim.state.0.exp_avg" in outcome.err) == (2, True)
    assert cli("verify", source, "--exclude", "optim.*").status == 0
    assert reshard.latest_checkpoint(tmp_path) == str(source)


def test_a_dtype_that_reshard_does_not_know_is_no_damage(tmp_path):
    torch.save({"packed": torch.zeros(4, dtype=torch.uint8).view(torch.bits8), "w": torch.ones(2)}, tmp_path / "in.pt")
    with pytest.raises(reshard.ReshardError, match="Cannot check 1 entry: packed"):
        reshard.verify(tmp_path / "in.pt")
    assert reshard.verify(tmp_path / "in.pt", exclude="packed").ok


def damage_at_random(files, generator):
    """Mostly a flipped bit. The index is picked often, as it is the one file that is not guarded the same way."""
    indexes = [file for file in files if file.name == ".metadata" or file.parent.name == "in.zarr"]
    file = generator.choice(indexes if indexes and generator.random() < 0.4 else files)
    data, kind = file.read_bytes(), generator.random()
    if kind < 0.8:
        flip(file, position := generator.randrange(len(data)), bit := generator.randrange(8))
        return file, data, f"bit {bit} of byte {position} flipped"
    if kind < 0.95:
        file.write_bytes(data[: (size := generator.randrange(len(data)))])
        return file, data, f"cut to {size} bytes"
    file.unlink()
    return file, data, "deleted"


def run_damage_trials(case, stored_as, folder, seeds):
    """Returns how many trials were refused. Any other must give the exact tensors and values."""
    source = folder / "in.zarr"
    if stored_as:
        reshard.convert(checkpoint_of(case), source, **stored_as)
    else:
        source = shutil.copytree(checkpoint_of(case), folder / "in")
    files = sorted(path for path in source.rglob("*") if path.is_file())
    tensors = {name: raw(tensor) for name, tensor in expected_tensors(case).items()}
    values = {name: tagged(value) for name, value in reshard.open(source).objects.items()}
    assert values.keys() == expected_objects(case).keys()
    refused = 0
    for seed in seeds:
        file, data, what = damage_at_random(files, random.Random(seed))
        try:
            opened = reshard.open(source)
            assert {name: raw(tensor[...]) for name, tensor in opened.items()} == tensors, f"{file}: {what}"
            assert repr({name: tagged(opened.objects[name]) for name in values}) == repr(values), f"{file}: {what}"
        except reshard.ReshardError:
            refused += 1
        file.write_bytes(data)
    return refused


@pytest.mark.parametrize(
    ("case", "stored_as"),
    [
        ("dcp-dtensor-nested", {"mesh": "dp=2"}),
        ("dcp-threads", {"packed": True}),
        ("dcp-dtensor-nested", None),
        ("dcp-threads", None),
        ("torch-save", None),
    ],
    ids=str,
)
def test_damage_gives_an_error_or_the_exact_tensors(case, stored_as, tmp_path):
    assert run_damage_trials(case, stored_as, tmp_path, range(400)) > 100
