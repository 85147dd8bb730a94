"""The manual's examples run as they are printed.

Those that need a part's own fixtures run with the tests of that part. test_manual_pages.py sees that none is left out.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import zarr
from packaging.requirements import Requirement
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import reshard
from reshard.cli.app import app
from tests.formats.runs.trainer_job import build, trainer_for
from tests.formats.vllm.test_real_vllm import vllm_python
from tests.support.corpus import checkpoint_of, expected_tensors
from tests.support.families import save_tiny
from tests.support.manual import ROOT, blocks, command, commands_in, follow, succeed
from tests.support.ranks import run_ranks
from tests.support.sharding import documented_layout
from tests.support.tensors import assert_same_tensors

LOOPBACK = "127.0.0.1"
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    if torch.__version__ < "2.7":
        pytest.skip("this torch's FSDP2 trains only on GPUs")
    folder = tmp_path_factory.mktemp("demo")
    environment = os.environ | {"DEMO_ENV": sys.prefix}
    shown = subprocess.run([ROOT / "scripts/demo", folder], env=environment, capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert "gives the logits of the live training job" in shown.stdout
    return folder


@pytest.fixture
def in_demo(demo_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo_folder, tmp_path / "demo"))


def test_the_readme(in_demo, cli):
    trainer_for(build(), "out", max_steps=2).train()
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("base_model"))
    optimizer = torch.optim.AdamW(model.parameters())
    follow(cli, blocks("README.md", "console", "python"), reshard=reshard, model=model, optimizer=optimizer)
    assert_same_tensors(model.state_dict(), AutoModelForCausalLM.from_pretrained("exported").state_dict())
    assert {int(state["step"]) for state in optimizer.state.values()} == {20}


@pytest.mark.parametrize(
    "examples",
    [
        pytest.param(blocks("docs/guides/resharding.md", "console"), id="resharding"),
        pytest.param(blocks("docs/guides/export.md", "console", "python"), id="export"),
        pytest.param(blocks("docs/guides/serving.md", "console"), id="serving"),
        pytest.param(blocks("docs/reference/export.md", "console"), id="export-reference"),
        pytest.param(blocks("docs/reference/serving.md", "console"), id="serving-reference"),
        pytest.param(blocks("docs/reference/python.md", "python"), id="python"),
        pytest.param(blocks("docs/reference/formats/zarr.md", "python"), id="zarr"),
    ],
)
def test_the_examples_run_on_the_demos_files(examples, in_demo, cli):
    follow(cli, examples)


@pytest.mark.parametrize("names", [[""], list(app.commands)], ids=["top", "commands"])
def test_the_examples_in_the_help(names, in_demo, cli):
    for step in (800, 900, 1000):
        shutil.copytree("step_20", f"run/step_{step}")
    for name in names:
        examples = re.findall(r"^ +(reshard .*)", cli(*name.split(), "--help").out, re.MULTILINE)
        assert examples
        follow(cli, [("sh", example) for example in examples])


def test_the_json_of_inspect_has_the_keys_that_the_manual_shows(cli):
    [(_, text)] = blocks("docs/reference/cli.md", "json")
    shown, real = json.loads(text), json.loads(cli("inspect", checkpoint_of("dcp-fsdp2"), "--json").out)
    assert shown.keys() == real.keys()
    tensor = next(iter(real["tensors"].values()))
    assert shown["tensors"]["w"].keys() <= tensor.keys()
    assert shown["tensors"]["w"]["shards"][0].keys() == tensor["shards"][0].keys()


@pytest.mark.parametrize(
    ("examples", "folders"),
    [
        pytest.param(
            blocks("docs/reference/formats/pytorch.md", "sh"),
            {"step_1000": "dcp-fsdp2", "global_step_50/actor": "ranks-fsdp2"},
        ),
        pytest.param(blocks("docs/reference/formats/deepspeed.md", "sh"), {"run": "deepspeed-zero2-bf16"}),
        pytest.param(
            blocks("docs/reference/formats/megatron.md", "sh"), {"run/iter_0001000": "megatron-torch-dist-optim"}
        ),
        pytest.param(blocks("docs/reference/formats/orbax.md", "sh"), {"run": "orbax-manager"}),
    ],
    ids=["pytorch", "deepspeed", "megatron", "orbax"],
)
def test_the_commands_of_a_formats_page(examples, folders, cli, tmp_path, monkeypatch):
    for number, (_, text) in enumerate(examples):
        for name, case in folders.items():
            shutil.copytree(checkpoint_of(case), tmp_path / str(number) / name)
        monkeypatch.chdir(tmp_path / str(number))
        for line in text.splitlines():
            if line.startswith("echo "):
                subprocess.run(line, shell=True, check=True)
            else:
                follow(cli, [("sh", line)])


def test_the_page_on_other_zarr(cli, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, length in (("weights.zarr", 4), ("sparse.zarr", 2)):
        zarr.open_group(name).create_array("w", shape=(4,), chunks=(2,), dtype="float32")[:length] = 3
    shutil.copytree(checkpoint_of("dcp-fsdp2"), "step_1000")
    follow(cli, blocks("docs/reference/formats/other-zarr.md", "sh", "python"))
    assert load_file("sparse.safetensors")["w"].tolist() == [3, 3, 0, 0]
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert listed == {name for name in expected_tensors("dcp-fsdp2") if name.startswith("model.")}


def test_the_page_on_layouts(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = {"a.o_proj.weight": torch.rand(8, 512), "a.qkv_proj.weight": torch.rand(768, 8), "table": torch.rand(8, 8)}
    os.mkdir("hf_model")
    save_file(model, "hf_model/model.safetensors")
    (tmp_path / "hf_model/config.json").write_text(json.dumps(HEADS))
    meta = {f"layers.0.attention.w{part}.weight": int(part == "o") for part in "qkvo"}
    meta |= {f"layers.0.feed_forward.w{part}.weight": int(part == "2") for part in "123"}
    meta |= {"tok_embeddings.weight": 0, "output.weight": 0}
    whole = {name: torch.rand(8, 8) for name in meta}
    norms = {"norm.weight": torch.rand(8), "layers.0.attention_norm.weight": torch.rand(8)}
    os.mkdir("llama-70b")
    for rank in range(8):
        local = {name: whole[name].chunk(8, dim)[rank].clone() for name, dim in meta.items()}
        torch.save(local | norms, f"llama-70b/consolidated.{rank:02}.pth")
    for name in ("my.toml", "meta.toml"):
        documented_layout(name, tmp_path)

    given = {"safetensors": safetensors, "rank": 1, "world_size": 8}
    names = follow(cli, blocks("docs/reference/layouts.md", "sh", "python"), **given)
    assert torch.equal(names["state"]["a.o_proj.weight"], model["a.o_proj.weight"][:4, 128:256])
    assert_same_tensors(load_file("llama.safetensors"), whole | norms)


@pytest.fixture
def base_model(tmp_path):
    return save_tiny("llama", tmp_path / "base_model").state_dict()


def follow_the_training_guide(folder, **changes):
    """Yields the model, and then again after each later example."""
    os.chdir(folder)
    os.environ["WORLD_SIZE"] = str(torch.distributed.get_world_size())
    names = {"dcp": dcp, "loader": torch.amp.GradScaler("cpu")}  # any object with a state_dict will do
    for _, text in blocks("docs/guides/training.md", "python") + blocks("docs/reference/training.md", "python"):
        exec(text, names)
        names |= {"state_dict": names["model"].state_dict(), **changes}
        yield names["model"]


def start_the_run(folder):
    examples = follow_the_training_guide(folder)
    for parameter in next(examples).parameters():
        parameter.detach().add_(1)
    next(examples)


def resume_the_run(folder):
    models = follow_the_training_guide(folder, steps=4000)
    return [{name: tensor.full_tensor() for name, tensor in model.state_dict().items()} for model in models]


def test_the_training_guide_on_two_ranks_and_then_three(base_model, tmp_path):
    run_ranks(2, start_the_run, tmp_path)
    [(_, resumed, loaded, *_), *_] = run_ranks(3, resume_the_run, tmp_path)
    assert_same_tensors(resumed, {name: tensor + 1 for name, tensor in base_model.items()})
    assert_same_tensors(loaded, base_model)
    assert sorted(os.listdir(tmp_path / "runs/a")) == ["step_2000", "step_3000", "step_4000"]
    for folder in ("final_model", "export"):
        rounded = {name: tensor.bfloat16() for name, tensor in base_model.items()}
        assert_same_tensors(load_file(tmp_path / folder / "model.safetensors"), rounded)


def torchrun(arguments, folder):
    """On loopback. Returns what it printed."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--local-addr", LOOPBACK, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    shown = subprocess.run(launch, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert shown.returncode == 0, shown.stderr
    return shown.stdout


@pytest.mark.frameworks
def test_the_training_guide_under_torchrun(base_model, tmp_path):
    """Each rank imports transformers anew, which is slow."""
    [(_, setting_up), (_, loop), _, _] = blocks("docs/guides/training.md", "python")
    [(_, launches)] = blocks("docs/guides/training.md", "sh")
    for (_, *arguments), steps in zip(commands_in(launches), (2000, 3000), strict=True):
        (tmp_path / "train.py").write_text(f"{setting_up}steps = {steps}\n{loop}")
        torchrun(arguments, tmp_path)
    saved = {step.name: reshard.open(step)["model.lm_head.weight"] for step in (tmp_path / "runs/a").iterdir()}
    assert {name: len(head.shards) for name, head in saved.items()} == {"step_1000": 2, "step_2000": 2, "step_3000": 3}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_cluster_guide_with_its_launchers(tmp_path):
    """Two workers on this machine stand in for eight nodes. srun is not here, but is to start the same command."""
    weight = torch.arange(128 * 64.0).reshape(128, 64)
    dcp.save({"a.o_proj.weight": weight}, checkpoint_id=tmp_path / "step_1000")
    line = " ".join(command("docs/guides/clusters.md", "torchrun")[1:])
    assert command("docs/guides/clusters.md", "srun")[3:] == line.partition(" -m ")[2].split()

    line = line.replace("--nnodes 8", "--nproc-per-node 2")
    line, endpoints = re.subn(r"(?<=--rdzv-endpoint )\S+", f"{LOOPBACK}:0", line)
    assert endpoints == 1
    assert torchrun(line.split(), tmp_path).count("Wrote") == 1
    assert torch.equal(reshard.open(tmp_path / "step_1000.zarr")["a.o_proj.weight"][...], weight)


def test_the_cluster_guide_on_several_disks(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, file in enumerate(checkpoint_of("dcp-fsdp2").iterdir()):
        os.makedirs(f"node{number % 3}/step_1000", exist_ok=True)
        shutil.copy(file, f"node{number % 3}/step_1000")
    succeed(cli, command("docs/guides/clusters.md", "--also"))
    assert_same_tensors(reshard.open("step_1000.zarr"), expected_tensors("dcp-fsdp2"))


@pytest.mark.pretrained
def test_the_cluster_guide_on_the_hub(cli):
    assert "transformer.wte.weight" in succeed(cli, command("docs/guides/clusters.md", "hf://"))


def test_a_zarr_that_loads_entry_points_needs_no_import_of_reshard(tmp_path):
    pytest.importorskip("zarr", minversion="3.4")
    save_file({"w": torch.tensor([1.5, -2.0]).bfloat16()}, tmp_path / "in.safetensors")
    reshard.convert(tmp_path / "in.safetensors", tmp_path / "out.zarr")
    script = "import zarr; w = zarr.open_group('out.zarr', mode='r')['w']; print(w.dtype, *map(float, w[:]))"
    shown = subprocess.run([sys.executable, "-W", "error", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert shown.stdout == "bfloat16 1.5 -2.0\n", shown.stderr


def test_the_scripts(in_demo, monkeypatch):
    for step in (10, 20):
        shutil.copytree("step_20", f"run/step_{step}")
    for _, text in blocks("docs/reference/scripts.md", "sh"):
        for _, script, *arguments in commands_in(text):
            monkeypatch.setattr(sys, "argv", [script, *arguments])
            try:
                runpy.run_path(str(ROOT / script), run_name="__main__")
            except SystemExit as stop:
                assert not stop.code
    assert reshard.diff("exported", "hf_out").equal
    assert reshard.diff("for_six", "step_20").equal
    assert len(list(Path("for_tp4").glob("rank-*"))) == 4
    assert len(os.listdir("converted")) == 2


def test_the_other_ways_to_start_it(cli):
    _, *arguments = command("docs/reference/cli.md", "-m")
    shown = subprocess.check_output([sys.executable, *arguments, "--version"], text=True)
    assert shown == succeed(cli, command("docs/reference/cli.md", "--version")) == f"reshard {version('reshard')}\n"


def test_the_readme_installs_what_the_package_offers():
    """.ci/check-wheel does the installing."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for *start, wanted in (command("README.md", ".["), command("README.md", "reshard[")):
        requirement = Requirement(re.sub(r"^\.", project["name"], wanted).replace("URL", ROOT.as_uri()))
        assert (start, requirement.name) == (["pip", "install"], project["name"])
        assert "transformers" in [Requirement(each).name for extra in requirement.extras for each in extras[extra]]
    assert [extra for extra in extras if f"`{extra}`" not in (ROOT / "README.md").read_text()] == ["dev"]


VLLM_PARSER = """
import sys
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.model_executor.model_loader import get_model_loader
from vllm.config import LoadConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
validate_parsed_serve_args(given := parser.parse_args(sys.argv[1:]))
loader = get_model_loader(LoadConfig(load_format=given.load_format))
experts = given.enable_expert_parallel, given.moe_backend
print(given.model_tag, type(loader).__name__, given.tensor_parallel_size, *experts)
"""


@pytest.mark.frameworks
def test_vllm_understands_the_command_that_serves(tmp_path):
    """No server starts."""
    _, *arguments = command("docs/guides/serving.md", "--load-format")
    environment = os.environ | dict.fromkeys(("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1")
    environment |= dict.fromkeys(("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"), str(tmp_path))
    environment |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_PLUGINS": "", "VLLM_HOST_IP": "127.0.0.1"}
    parsing = [vllm_python(), "-c", VLLM_PARSER, *arguments, "--enable-expert-parallel", "--moe-backend", "triton"]
    shown = subprocess.check_output(parsing, cwd=tmp_path, env=environment, text=True, timeout=600)
    assert shown.splitlines()[-1] == "served ShardedStateLoader 2 True triton"


@pytest.mark.frameworks
def test_the_benchmark_at_its_smallest(tmp_path):
    """scripts/benchmark only sets up the environment, and then starts this module."""
    _, *arguments = command("docs/benchmarks.md", "--rows")
    benchmark = [sys.executable, "-m", "benchmarks", *arguments, "--folder", tmp_path, "--tiny", "--alone"]
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'scripts'}:{ROOT}"}
    shown = subprocess.check_output(benchmark, env=environment, text=True, timeout=600)
    assert arguments[arguments.index("--rows") + 1] in shown
