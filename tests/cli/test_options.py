"""An option means the same in every command, and in Python."""

import inspect
import json
import math

import click
import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from reshard.cli.app import app
from reshard.cli.options import READING
from reshard.endpoints.reading import ReadOptions
from reshard.text import parse_size
from tests.support.corpus import checkpoint_of

pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
MODEL = str(checkpoint_of("hf-llama"))
PATHS = {
    "inspect": [MODEL],
    "convert": [MODEL, "out"],
    "export": [MODEL, "out"],
    "average": [MODEL, MODEL, "out"],
    "verify": [MODEL],
    "diff": [MODEL, MODEL],
}
CALLS = {
    "inspect": lambda **options: reshard.open(MODEL, **options),
    "convert": lambda **options: reshard.convert(MODEL, "out", **options),
    "export": lambda **options: reshard.export(MODEL, "out", **options),
    "average": lambda **options: reshard.average([MODEL, MODEL], "out", **options),
    "verify": lambda **options: reshard.verify(MODEL, **options),
    "diff": lambda **options: reshard.diff(MODEL, MODEL, **options),
}
OPTIONS = {
    name: {each.name: each for each in command.params if isinstance(each, click.Option) and each.name != "json"}
    for name, command in app.commands.items()
}
WITH_VALUES = {name: each for own in OPTIONS.values() for name, each in own.items() if not each.is_flag}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_names_help_and_defaults():
    assert [option.name for option in READING] == list(ReadOptions.__annotations__)
    meanings, defaults = {}, {}
    for command, options in OPTIONS.items():
        for name, option in options.items():
            meaning = (name, option.metavar, option.help, option.is_flag, option.multiple, option.type.name)
            assert meanings.setdefault(option.opts[0], meaning) == meaning
            assert option.opts[0] == f"--{name.replace('_', '-').replace('from-format', 'from')}"
        if command == "inspect":
            continue
        parameters = inspect.signature(getattr(reshard, command)).parameters.values()
        keywords = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
        assert keywords.pop("progress") is None
        assert options.keys() == {*keywords, *ReadOptions.__annotations__}
        for name, default in keywords.items():
            assert defaults.setdefault(name, default) == default
            if name == "max_memory":
                assert default == parse_size(options[name].help.partition("Default: ")[2].rstrip("."))
            else:
                assert default is (False if options[name].is_flag and not options[name].secondary_opts else None)


@pytest.mark.parametrize("name", WITH_VALUES)
def test_no_command_passes_over_a_value_that_makes_no_sense(name, cli, tmp_path):
    """And all refuse it in the same words, as Python does."""
    value = {"float": -1.0, "integer": -1}.get(WITH_VALUES[name].type.name, "nonsense")
    needs = {"config": {"recipe": "hf-to-fused"}, "keep_dtype": {"dtype": "bf16"}}.get(name, {})
    messages = set()
    for command, options in OPTIONS.items():
        if name not in options or (command, name) == ("average", "also"):  # which it refuses with any value
            continue
        target = {"to": "hf" if name == "max_shard_size" else "zarr"} if "to" in options else {}
        given = target | needs | {name: value}
        outcome = cli(command, *PATHS[command], *(f"{options[key].opts[0]}={each}" for key, each in given.items()))
        assert outcome.status == 2, command
        assert str(value) in outcome.err
        messages.add(outcome.err)
        if command != "inspect" or name in ReadOptions.__annotations__:
            with pytest.raises(reshard.ReshardError) as refusal:
                CALLS[command](**given)
            messages.add(f"error: {refusal.value}\n")
    assert len({message.partition(" There are: ")[0] for message in messages}) == 1, messages
    assert not list(tmp_path.iterdir())


def test_a_name_of_several_sources_is_suggested_once(cli):
    assert cli("diff", MODEL, MODEL, "--include", "model.norm").err.endswith("Did you mean 'model.norm.weight'?\n")


def test_verify_looks_at_the_values_that_a_conversion_would_write(cli):
    save_file({"w": torch.tensor([1.0, 1e6])}, "in.safetensors")
    reshard.convert("in.safetensors", "out.safetensors", dtype="fp16")
    assert load_file("out.safetensors")["w"].tolist() == [1, math.inf]
    assert cli("verify", "in.safetensors", "--finite").status == 0
    [damage] = json.loads(cli("verify", "in.safetensors", "--finite", "--dtype", "fp16", "--json").out)["damage"]
    assert damage["message"] == "1 value is NaN or infinite, the first at [1]."


def test_none_stands_for_a_reading_option_that_is_not_given():
    assert reshard.diff(MODEL, MODEL, **dict.fromkeys(ReadOptions.__annotations__)).equal


def test_a_generator_counts_each_time_that_it_is_looked_at():
    state = {"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}
    save_file(state, "in.safetensors")
    for verb, source in (("convert", "in.safetensors"), ("average", ["in.safetensors", state])):
        options = {"exclude": iter(["c"]), "dtype": "bf16", "keep_dtype": (name for name in ["b"])}
        getattr(reshard, verb)(source, verb, to="hf", **options)
        written = load_file(f"{verb}/model.safetensors")
        assert {name: tensor.dtype for name, tensor in written.items()} == {"a": torch.bfloat16, "b": torch.float32}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: reshard.open(None), "None is not a path"),
        (lambda: reshard.convert("out.zarr", {"w": 1}), "is not a path"),
        (lambda: reshard.export(torch.nn.ReLU(), "out"), r"ReLU\(\) is not a path"),
        (lambda: reshard.export(MODEL, "out", base=True), "True is not a path"),
        (lambda: reshard.export(MODEL, "out", model=torch.nn.ReLU()), "model must be a key"),
        (lambda: reshard.export(MODEL, "out", to="hf"), "no option 'to'. There are: 'base'"),
        (lambda: reshard.convert(MODEL, "out.zarr", dryrun=True), "Did you mean 'dry_run'"),
        (lambda: reshard.convert(MODEL, "out.zarr", to=5), "Cannot write the format '5'"),
        (lambda: reshard.convert(MODEL, "out.zarr", mesh=(2, 4)), "dp=2,tp=4"),
        (lambda: reshard.convert(MODEL, "out.zarr", progress=True), "progress must be a function"),
        (lambda: reshard.average(5, "out.zarr"), "two or more sources"),
        (lambda: reshard.diff(MODEL, MODEL, atol=[1]), "--atol must be a finite number"),
        (lambda: reshard.open(MODEL, include=[5]), "include must be a str or a list of them"),
        (lambda: reshard.open(MODEL, strip_prefix=["model."]), "strip_prefix must be a str, not"),
        (lambda: reshard.open(MODEL, rename=str.upper), "rename must be"),
        (lambda: reshard.open(MODEL, merge_lora=True), "merge_lora must be a path"),
        (lambda: reshard.open(MODEL, recipe=5), "5 is not a path"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_python_refuses_an_argument_of_another_type(call, words):
    with pytest.raises(reshard.ReshardError, match=words):
        call()
