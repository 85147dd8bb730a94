"""The command line, as a user meets it."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
import sysconfig

import click
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.metadata import MetadataIndex

from reshard.cli.app import app
from tests.support.corpus import CORPUS, checkpoint_of, copy_of, expected_tensors
from tests.support.manual import ROOT
from tests.support.tensors import assert_same_tensors

FSDP2 = checkpoint_of("dcp-fsdp2")
BUFFERED = os.environ | {"PYTHONUNBUFFERED": ""}


def test_the_main_job_imports_neither_torch_nor_zarr(tmp_path):
    commands = [
        ["inspect", str(FSDP2)],
        ["convert", str(FSDP2), "step.zarr", "--mesh", "dp=2,tp=4"],
        "convert step.zarr hf_out --to hf --include model.* --strip-prefix model. --dtype bf16".split(),  # noqa: SIM905
        ["diff", str(FSDP2), "step.zarr"],
        ["verify", "step.zarr"],
    ]
    script = f"""
import sys
from reshard.cli.main import run
assert [run(command) for command in {commands}] == [0] * 5
assert not {{"torch", "zarr", "safetensors", "obstore"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    model = {
        n.removeprefix("model."): t.bfloat16() for n, t in expected_tensors("dcp-fsdp2").items() if n[:6] == "model."
    }
    assert_same_tensors(load_file(tmp_path / "hf_out/model.safetensors"), model)


def test_inspect_imports_no_other_command():
    script = f"""
import sys
from reshard.cli import main
assert "numpy" not in sys.modules
sys.argv[1:] = ["inspect", {str(FSDP2)!r}]
try:
    main.main()
finally:
    assert not {{"rich", *(f"reshard.ops.{{name}}" for name in ("convert", "verify", "diff"))}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("command", ["", *app.commands])
def test_the_manual_has_every_option_of_the_help(command, cli):
    outcome = cli(*command.split(), "--help")
    assert (outcome.status, outcome.err) == (0, "")
    manual = "".join((ROOT / "docs/reference" / page).read_text() for page in ("cli.md", "options.md"))
    flags = set(re.findall(r"^  (--[\w-]+)", outcome.out, re.MULTILINE))
    assert flags
    assert flags <= set(re.findall(r"--[\w-]+", manual))


@pytest.mark.parametrize("command", app.commands)
def test_the_help_has_each_option_once_and_the_common_ones_first(command, cli):
    shown = cli(command, "--help").out
    assert re.findall(r"^(\S.*):$", shown, re.MULTILINE)[0] == "Common options"
    flags = [option.opts[0] for option in app.commands[command].params if isinstance(option, click.Option)]
    assert sorted(re.findall(r"^  (--[\w-]+)", shown.partition("Common options")[2], re.MULTILINE)) == sorted(flags)


def test_bash_completes_commands_options_and_formats():
    script = f"""
PATH="{sysconfig.get_path("scripts")}:$PATH"
eval "$(reshard --show-completion bash)"
offer() {{
    COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
    _reshard_completion reshard
    echo "${{COMPREPLY[@]}}"
}}
offer reshard con
offer reshard diff a b --str
offer reshard convert a b --to d
"""
    shown = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    assert shown.stdout.splitlines() == ["convert", "--strip-prefix", "deepspeed dcp"]


def test_a_closed_pipe_is_quiet_and_no_difference():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "reshard", "diff", FSDP2, FSDP2]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=BUFFERED)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (128 + signal.SIGPIPE, b"")


def test_a_closed_output_leaves_the_exit_status_true():
    command = ["sh", "-c", '"$@" >&-', "sh", sys.executable, "-m", "reshard", "diff", FSDP2, FSDP2]
    ended = subprocess.run(command, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_output_to_a_full_disk_is_one_message():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "reshard", "diff", FSDP2, FSDP2, "--json"]
        ended = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, env=BUFFERED)
        assert subprocess.run(command, stdout=full, stderr=full, env=BUFFERED).returncode == 2
    assert (ended.returncode, len(ended.stderr.splitlines())) == (2, 1)
    assert "No space left" in ended.stderr


def test_a_diff_without_the_conversions_options_points_to_them(tmp_path, cli):
    cli("convert", FSDP2, tmp_path / "out.zarr", "--include", "model.*", "--strip-prefix", "model.")
    outcome = cli("diff", FSDP2, tmp_path / "out.zarr")
    assert outcome.status == 1
    assert "that conversion's reading options" in outcome.out.splitlines()[-1]


def test_an_average_names_the_steps_that_it_took(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("run")
    for step in (9, 10, 11):
        save_file({"w": torch.ones(2)}, f"run/step_{step}.safetensors")
    shown = cli("average", "run", "mean.zarr", "--last", "2").out
    assert shown.startswith("Averaged run/step_10.safetensors, run/step_11.safetensors.\nWrote mean.zarr")


def test_an_export_shows_the_values_that_it_changed_in_the_config(tmp_path, cli):
    command = ["export", checkpoint_of("hf-llama"), tmp_path / "out", "--dtype", "bf16", "--dry-run"]
    assert "changed in dtype (float32 to bfloat16)\n" in cli(*command).out
    assert json.loads(cli(*command, "--json").out)["config_changes"] == {"dtype": ["float32", "bfloat16"]}


def test_a_table_lines_up_wide_characters(tmp_path, cli):
    save_file({"权重": torch.ones(2), "weight": torch.ones(2)}, tmp_path / "in.safetensors")
    rows = cli("inspect", tmp_path / "in.safetensors").out.splitlines()[-2:]
    assert {row.partition("float32")[0] for row in rows} == {"权重    ", "weight  "}


def test_inspect_json(cli):
    document = json.loads(cli("inspect", FSDP2, "--json").out)
    assert document["format"] == "dcp"
    assert document["objects"]["step"] == 2
    assert document["tensors"]["model.embed.weight"] == {
        "shape": [13, 6],
        "dtype": "float32",
        "shards": [
            {"shard_offsets": [4 * rank, 0], "shard_lengths": [rows, 6], "placement": f"rank:{rank}/cpu"}
            for rank, rows in enumerate([4, 4, 4, 1])
        ],
    }
    whole = json.loads(cli("inspect", checkpoint_of("hf-llama"), "--json").out)["tensors"]["model.norm.weight"]
    assert whole["shards"] == [{"shard_offsets": [0], "shard_lengths": [16], "placement": None}]


def test_inspect_draws_the_shard_map(cli):
    lines = cli("inspect", checkpoint_of("dcp-fsdp2-tp"), "--tensor", "model.layers.0.down.weight").out.splitlines()
    start = lines.index("dim 0 down, dim 1 across")
    assert lines[start + 1 : start + 7] == [
        "       0:5      5:9",
        "    ┌────────┬────────┐",
        "0:4 │ rank 0 │ rank 1 │",
        "    ├────────┼────────┤",
        "4:7 │ rank 2 │ rank 3 │",
        "    └────────┴────────┘",
    ]


@pytest.mark.parametrize("case", ["dcp-zoo", "dcp-sharded-tensor"])
def test_inspect_shows_any_tensor(case, cli):
    for name in safe_open(CORPUS / case / "expected.safetensors", "pt").keys():  # noqa: SIM118
        outcome = cli("inspect", checkpoint_of(case), "--tensor", name)
        assert (outcome.status, outcome.out.splitlines()[0]) == (0, name)


def test_a_map_of_many_shards_fits_the_terminal(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    save_file({"a.o_proj.weight": torch.zeros(64, 64)}, tmp_path / "in.safetensors")
    cli("convert", tmp_path / "in.safetensors", tmp_path / "out.zarr", "--mesh", "dp=32,tp=16", "--packed")
    lines = cli("inspect", tmp_path / "out.zarr", "--tensor", "a.o_proj.weight").out.splitlines()
    assert max(map(len, lines)) <= 60
    assert any("rank 511" in line for line in lines)


@pytest.mark.parametrize("target", [["out.zarr", "--mesh", "dp=3"], ["out.safetensors"], ["out", "--to", "hf"]])
def test_a_dry_run_foretells_the_files_and_writes_none(target, tmp_path, cli):
    command = ["convert", checkpoint_of("hf-llama"), tmp_path / target[0], *target[1:], "--json"]
    plan = json.loads(cli(*command, "--dry-run").out)
    assert list(tmp_path.iterdir()) == []
    assert cli(*command).status == 0
    sizes = [file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()]
    assert plan["files"] == len(sizes)
    assert plan["bytes_to_write"] == pytest.approx(sum(sizes), abs=10)  # the index spells its checksum in decimal
    assert plan["bytes_to_read"] == sum(tensor.nbytes for tensor in expected_tensors("hf-llama").values())


def remove_a_shard_from_the_metadata(source):
    metadata = pickle.loads((source / ".metadata").read_bytes())
    chunk = metadata.state_dict_metadata["model.embed.weight"].chunks.pop(1)
    del metadata.storage_data[MetadataIndex("model.embed.weight", chunk.offsets)]
    (source / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(
    ("damage", "options", "words"),
    [
        (lambda source: (source / "__2_0.distcp").unlink(), [], ["__2_0.distcp is missing", "[8:12, 0:6]"]),
        (lambda source: os.truncate(source / "__1_0.distcp", 5000), [], ["__1_0.distcp is cut short"]),
        (remove_a_shard_from_the_metadata, [], ["'model.embed.weight' has a hole", "[4:8, 0:6]"]),
        (None, ["--mesh", "dp=2,tp"], ["'tp'", "dp=2,tp=4"]),
        (None, ["--mesh", "dp=0"], ["dp", "1 or more"]),
        (None, ["--mesh", "dp=2,dp=2"], ["dp twice"]),
        (None, ["--mesh", "dp=2,tpp=4"], ["'tpp'", "'tp'"]),
        (None, ["--include", "model.embd.*"], ["matches nothing", "model.embed.weight"]),
        (None, ["--strip-prefix", "module."], ["module."]),
        (None, ["--mesh", "cp=2"], ["'cp'", "'tp', 'ep', 'pp'"]),
        (None, ["--mesh", "layout.toml"], ["--layout"]),
        (None, ["--dtype", "int8"], ["int8", "bf16"]),
        (None, ["--dtype", "fp8"], ["fp8", "--quantize"]),
        (None, ["--to"], ["--to", "reshard convert --help"]),
        (None, ["hf"], ["'hf'", "only SRC and DST"]),
        (None, ["--max-memory", "lots"], ["'lots' is not a size"]),
        (None, ["--max-memory", "4kB"], ["too little"]),
        (None, ["--dtpye", "bf16"], ["--dtpye", "--dtype", "reshard convert --help"]),
        (None, ["--base", "model"], ["--base can only come after these commands: export."]),
        (None, ["--assets-from", "org/model"], ["org/model does not exist", "hf://org/model"]),
        (None, ["--mesh", "dp=2", "tp=4"], ["'tp=4'", "commas"]),
        (None, ["--mesh", "dp=2", "--mesh", "tp=4"], ["--mesh", "only once"]),
        (None, ["--strip-prefix", "optimizer.", "--strip-prefix", "model."], ["--strip-prefix", "only once"]),
        (None, ["--recipe", "meta-to-hf", "--recipe", "hf-to-fused"], ["--recipe", "only once"]),
        (None, ["--config", "a.json", "--config", "b.json"], ["--config", "only once"]),
        (None, ["--to", "onnx"], ["onnx", "safetensors"]),
        (None, ["--to", "hf", "--mesh", "tp=2"], ["--mesh", "does not apply to hf"]),
    ],
)
def test_a_refusal_is_one_message_and_leaves_nothing(damage, options, words, tmp_path, cli):
    source = copy_of("dcp-fsdp2", tmp_path)
    if damage:
        damage(source)
    outcome = cli("convert", source, tmp_path / "new/folder/out.zarr", *options)
    assert (outcome.status, outcome.out, len(outcome.err.splitlines())) == (2, "", 1)
    assert all(word in outcome.err for word in words), outcome.err
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("convert out.zarr step_1", "The target is the last path, and step_1 already exists"),
        ("average step_1 step_2 step_3", "The target is the last path, and step_3 already exists"),
        ("average step_1 step_2", "two or more sources before its target"),
        ("inspect org/model", "hf://org/model"),
    ],
)
def test_paths_that_are_swapped_or_forgotten(command, words, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (1, 2, 3):
        (tmp_path / f"step_{step}").symlink_to(FSDP2)
    outcome = cli(*command.split())
    assert (outcome.status, words in outcome.err) == (2, True), outcome.err


def test_text_from_a_checkpoint_stays_text(tmp_path, cli):
    name = "[bold red]x[/] \x1b[2J\x9b\u202e:smile:"
    torch.save({name: torch.ones(2), f"{name}!": name}, tmp_path / "in.pt")
    torch.save({name: torch.zeros(2)}, tmp_path / "other.pt")
    for command in (
        ["inspect", tmp_path / "in.pt"],
        ["inspect", tmp_path / "in.pt", "--tensor", name],
        ["inspect", tmp_path / "in.pt", "--tensor", "nothing"],
        ["diff", tmp_path / "in.pt", tmp_path / "other.pt"],
        ["convert", tmp_path / "in.pt", tmp_path / "out.safetensors"],
    ):
        shown = "".join(cli(*command)[1:])
        assert r"[bold red]x[/] \x1b[2J\x9b\u202e:smile:" in shown
        assert shown.replace("\n", "").isprintable()


def test_paths_as_people_type_them(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "out.zarr").mkdir()
    assert cli("convert", f"{FSDP2}/", "~/out.zarr/", "--mesh", "dp=2, tp=4", "--dtype", "FP32").status == 0
    assert cli("diff", FSDP2, tmp_path / "out.zarr").status == 0


def test_a_terminal_gets_a_progress_bar(tmp_path):
    import pty

    main, terminal = pty.openpty()
    command = [sys.executable, "-m", "reshard", "convert", FSDP2, tmp_path / "out.zarr"]
    subprocess.run(command, stderr=terminal, check=True, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"})
    shown = os.read(main, 1 << 16).decode()
    assert "Converting" in shown
    assert "0:00:00" in shown


def test_a_tensor_far_larger_than_the_budget_converts_within_it(tmp_path):
    save_file({"a.o_proj.weight": torch.ones(8192, 8192)}, tmp_path / "in.safetensors")
    save_file({"a.o_proj.weight": torch.ones(8, 8)}, tmp_path / "tiny.safetensors")

    def peak_bytes(*arguments):
        script = (
            "import sys; from reshard.cli.main import run; run(sys.argv[1:]); print(open('/proc/self/status').read())"
        )
        status = subprocess.run(
            [sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert not status.stderr
        return int(status.stdout.partition("VmHWM:")[2].split()[0]) * 1024

    options = ["--mesh", "tp=4", "--dtype", "bf16", "--max-memory", "16MiB"]
    baseline = peak_bytes("convert", "tiny.safetensors", "tiny.zarr", *options)
    assert peak_bytes("convert", "in.safetensors", "out.zarr", *options) - baseline < 16 * 2**20
    assert peak_bytes("diff", "in.safetensors", "out.zarr", *options[2:]) - baseline < 16 * 2**20
