import json
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import reshard
from tests.support.corpus import checkpoint_of, expected_tensors
from tests.support.lora import assert_same_logits, from_fp8_channel, loaded, save_base, shaken
from tests.support.tensors import assert_same_tensors

pytestmark = pytest.mark.filterwarnings("ignore")


def states(number, dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = {"0.o_proj.weight": (301, 512), "norm": (7,), "scalar": (), "empty": (0, 3)}
    return [{name: torch.randn(shape).to(dtype) for name, shape in shapes.items()} for _ in range(number)]


def mean_of(states, weights, dtype):
    return {
        name: (sum(w * state[name].double() for w, state in zip(weights, states, strict=True)) / sum(weights)).to(dtype)
        for name in states[0]
    }


def files(*states):
    for number, state in enumerate(states):
        torch.save(state, f"{number}.pt")
    return [f"{number}.pt" for number in range(len(states))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("weights", [None, [1, 1, 2], [3, 0, 4]])
def test_sources_of_any_format_and_layout(dtype, weights):
    a, b, c = states(3, dtype)
    dcp.save(a, checkpoint_id="a")
    torch.save({name: tensor.t().contiguous().t() for name, tensor in b.items()}, "b.pt")
    reshard.convert(c, "c.zarr", mesh="dp=3,tp=2")
    reshard.average(["a", "b.pt", "c.zarr"], "out.safetensors", weights=weights, max_memory="1MiB")
    assert_same_tensors(load_file("out.safetensors"), mean_of([a, b, c], weights or [1, 1, 1], dtype))


def test_the_sum_is_wide_and_rounded_once():
    """In bf16, 256 + 1 is 256, and the largest numbers have no sum."""
    largest = torch.finfo(torch.bfloat16).max
    rows = [[256, largest, -0.0, 1e-40], *[[1, largest, -0.0, 1e-40]] * 16]
    sources = [{"w": torch.tensor(row).bfloat16()} for row in rows]
    reshard.average(sources, "out.safetensors")
    assert_same_tensors(load_file("out.safetensors"), {"w": torch.tensor([16, largest, -0.0, 1e-40]).bfloat16()})


@pytest.mark.parametrize(("source", "target"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_dtype_is_that_of_the_result_and_not_of_the_terms(source, target):
    own = states(3, source)
    reshard.average(files(*own), "out.safetensors", dtype=target, keep_dtype="norm")
    expected = mean_of(own, [1] * 3, target) | {"norm": mean_of(own, [1] * 3, source)["norm"]}
    assert_same_tensors(load_file("out.safetensors"), expected)


def test_sources_of_several_dtypes_give_one_that_holds_them_all():
    a = {"x": torch.tensor([1.0]).bfloat16(), "y": torch.tensor([1.0]).half(), "z": torch.tensor([1 + 2j])}
    b = {"x": torch.tensor([2**-10]).half(), "y": torch.tensor([2.0**-20]), "z": torch.tensor([3 + 0j])}
    reshard.average([a, b], "out.pt", weights=[Fraction(1, 2), 0.5])
    expected = {"x": torch.tensor([0.5 + 2**-11]), "y": torch.tensor([0.5 + 2**-21]), "z": torch.tensor([2 + 1j])}
    assert_same_tensors(torch.load("out.pt"), expected)


def test_integers_and_values_come_from_the_last_and_optimizers_are_left_out(cli):
    model, sources = torch.nn.BatchNorm1d(3), []
    optimizer = torch.optim.Adam(model.parameters())
    for step in (1, 2):
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, f"{step}.pt")
        sources.append(torch.load(f"{step}.pt")["model"])
    status, _, said = cli("average", "1.pt", "2.pt", "out.pt")
    assert status == 0
    assert "optimizer's state" in said
    assert "model.num_batches_tracked" in said
    result = torch.load("out.pt")
    assert (result.keys(), result["step"]) == ({"model", "step"}, 2)
    expected = mean_of(sources, [1, 1], torch.float32) | {"num_batches_tracked": torch.tensor(2)}
    assert_same_tensors(result["model"], expected)


@pytest.mark.parametrize("case", ["dcp-fsdp2-tp", "deepspeed-zero2-bf16", "megatron-torch-dist-optim", "ranks-fsdp2"])
def test_no_frameworks_optimizer_stays(case):
    reshard.average([checkpoint_of(case)] * 3, "out.zarr")
    result = reshard.open("out.zarr")
    assert not [name for name in (*result, *result.objects) if name.startswith("optimizer")]
    weights = {name: t for name, t in expected_tensors(case).items() if not name.startswith("optim")}
    assert_same_tensors({name: result[name] for name in weights}, weights)


@pytest.mark.parametrize("key", ["model", "net"])
def test_transformers_loads_the_mean_of_a_folder_and_a_state_dict(key):
    first, second = loaded(save_base("first", tie_word_embeddings=True)), shaken(loaded("first"))
    dcp.save({key: second.state_dict()}, checkpoint_id="second")
    reshard.average(["first", "second"], "out", to="hf", strip_prefix=key)
    first.load_state_dict(mean_of([first.state_dict(), second.state_dict()], [1, 1], torch.float32))
    assert_same_logits(loaded("out"), first)
    assert "lm_head.weight" not in load_file("out/model.safetensors")


def test_padding_is_no_other_shape():
    a, b = ({"embed": torch.randn(13, 4)} for _ in range(2))
    rule = {"match": "embed", "placements": {"tp": "Shard(0)"}, "pad": 8}
    reshard.convert(a, "a.zarr", layout=reshard.Layout({"tp": 2}, [rule]))
    assert reshard.open("a.zarr")["embed"].shape == (16, 4)
    reshard.average(["a.zarr", b], "out.safetensors")
    assert_same_tensors(load_file("out.safetensors"), mean_of([a, b], [1, 1], torch.float32))


def save_run(pattern, steps=(90, 900, 1000, 10_000)):
    Path("run/logs").mkdir(parents=True, exist_ok=True)
    for step in steps:
        to = None if "." in pattern else "dcp"
        reshard.convert({"w": torch.tensor([float(step)])}, f"run/{pattern.format(step)}", to=to)


@pytest.mark.parametrize("pattern", ["step_{}", "checkpoint-{}", "{}.zarr", "{}.pt", "epoch=1-step={}.pt"])
@pytest.mark.parametrize("by_glob", [False, True])
def test_last_goes_by_the_step_and_not_by_the_alphabet(pattern, by_glob, cli):
    save_run(pattern)
    sources = sorted(Path("run").glob(pattern.format("*"))) if by_glob else ["run"]
    assert cli("average", *sources, "run/mean.safetensors", "--last", "3", "--weights", "1, 1, 2").status == 0
    assert load_file("run/mean.safetensors")["w"].item() == (900 + 1000 + 2 * 10_000) / 4


def test_last_takes_the_step_of_the_folder_around_a_checkpoint():
    save_run("global_step_{}/actor")
    reshard.average(sorted(Path("run").glob("*/actor")), "out.safetensors", last=2)
    assert load_file("out.safetensors")["w"].item() == 5500


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run out.pt --last 5", "more than the 4 steps"),
        ("run out.pt --last 0", "1 or more"),
        ("run/step_90 run/logs out.pt --last 2", "run/logs has none"),
        ("run/step_90 run/step_90/ out.pt --last 1", "both of step 90"),
        ("run/step_90 run/step_900 --to dcp --overwrite", "two or more sources"),
        ("run/step_90 run/step_900 run/step_90 --to dcp --overwrite", "is the source"),
        ("run/step_90 run/step_900 run/step_900/mean.pt", "lies inside the source"),
        ("run out.pt --last 2 --weights 1,2,3", "3 numbers for 2 sources"),
        ("run out.pt --last 2 --weights 1;2", "no list of numbers"),
        ("run out.pt --last 2 --weights 0,0", "not all 0"),
        ("run out.pt --last 2 --weights 2,-1", "none negative"),
        ("run out.pt --last 2 --weights 1,nan", "finite"),
        ("run out.pt --last 2 --also run/step_90", "--also"),
    ],
)
def test_mistakes_in_the_command(arguments, words, cli):
    save_run("step_{}")
    status, _, said = cli("average", *arguments.split())
    assert status == 2
    assert words in said
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_last_neither_mixes_series_nor_passes_over_a_broken_step():
    save_run("step_{}")
    Path("run/step_10000/.metadata").unlink()
    with pytest.raises(reshard.ReshardError, match="step_10000"):
        reshard.average("run", "out.pt", last=2)
    save_run("epoch_{}", [1])
    with pytest.raises(reshard.ReshardError, match="several series"):
        reshard.average("run", "out.pt", last=2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"more": torch.zeros(1)}, r"\.pt has 1 tensor that \d\.pt lacks: more"),
        ({"norm": torch.zeros(8)}, r"'norm' is .*\[8\]"),
        ({"norm": torch.zeros(7, dtype=torch.int16)}, "'norm' is .*int16"),
        ({"norm": torch.zeros(7).to(torch.float8_e4m3fn)}, "--dequantize"),
    ],
)
@pytest.mark.parametrize("position", [0, 2])
def test_other_tensors_are_refused_before_writing(change, words, position):
    own = states(3)
    own[position] |= change
    with pytest.raises(reshard.ReshardError, match=words):
        reshard.average(files(*own), "out.safetensors")
    assert len(list(Path().iterdir())) == 3
    reshard.average(files(*own), "out.safetensors", exclude=list(change))


def test_each_source_is_dequantised_and_only_the_mean_is_quantised():
    model, plain = loaded(save_base("base")), []
    for name in "ab":
        reshard.convert(shaken(model).state_dict(), name, to="hf", assets_from="base", quantize="fp8-channel")
        plain.append(from_fp8_channel(name))
    reshard.average(["a", "b"], "mean", to="hf", dequantize=True)
    assert_same_tensors(loaded("mean").state_dict(), mean_of(plain, [1, 1], torch.float32))
    reshard.average(["a", "b"], "codes", to="hf", dequantize=True, quantize="fp8-channel")
    reshard.convert("mean", "later", to="hf", quantize="fp8-channel")
    assert_same_tensors(*(load_file(f"{folder}/model.safetensors") for folder in ("codes", "later")))


def test_packed_integers_are_not_taken_for_counters():
    Path("a").mkdir()
    save_file({"q.qweight": torch.ones(2, 2, dtype=torch.int32), "q.scales": torch.ones(2)}, "a/model.safetensors")
    Path("a/config.json").write_text(json.dumps({"quantization_config": {"quant_method": "any"}}))
    with pytest.raises(reshard.ReshardError, match="quantised"):
        reshard.average(["a", "a"], "out.safetensors")


def test_that_factors_have_no_true_mean_is_said():
    adapters = [{"q.lora_A.weight": torch.randn(2, 4), "q.lora_B.weight": torch.randn(4, 2)} for _ in range(2)]
    with pytest.warns(reshard.ReshardWarning, match="each LoRA factor on its own"):
        reshard.average(adapters, "mean.safetensors")
