"""``reshard export`` on checkpoints as runs save them, with transformers as the judge."""

import copy
import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

import reshard
from tests.support.tensors import assert_same_tensors
from tests.support.tiny import randomised, tiny

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "error::reshard.ReshardWarning")
TOKENS = torch.tensor([[5, 9, 4, 7, 11, 6]])
LLAMA = "LlamaForCausalLM"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def based(architecture=LLAMA, **changes):
    """A model, saved as the folder "base" and then trained."""
    model = tiny(architecture, **changes)
    model.save_pretrained("base")
    return randomised(model, seed=5)


def export(state, **options):
    """Through DCP, which records no ties."""
    shutil.rmtree("step", ignore_errors=True)
    dcp.save(state, checkpoint_id="step")
    return reshard.export("step", "out", **{"base": "base", "overwrite": True} | options)


def config_in(folder):
    with open(f"{folder}/config.json") as file:
        return json.load(file)


def edit_config(folder, **changes):
    config = config_in(folder) | changes
    with open(f"{folder}/config.json", "w") as file:
        json.dump(config, file)


def assert_is(model, folder="out"):
    kind = getattr(transformers, config_in(folder)["architectures"][0])
    loaded, report = kind.from_pretrained(folder, output_loading_info=True)
    assert kind is type(model) and not any(report.values())
    assert_same_tensors(loaded.state_dict(), model.state_dict())
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    assert torch.equal(loaded(TOKENS, **inputs)[0], model.eval()(TOKENS, **inputs)[0])


def refused(match, state, **options):
    with pytest.raises(reshard.ReshardError, match=match):
        export(state, **options)
    assert not list(Path().glob("*out*"))


def moments(model):
    return {"state": {name: {"exp_avg": -p.detach()} for name, p in model.named_parameters()}}


def with_wrapped_layers(model):
    model = copy.deepcopy(model)
    for number, layer in enumerate(model.model.layers):
        layer.mlp = nn.DataParallel(layer.mlp)
        model.model.layers[number] = torch.compile(checkpoint_wrapper(layer))
    return nn.DataParallel(torch.compile(model))


def other(model):
    return randomised(copy.deepcopy(model), seed=9)


NESTS = {
    "model": (lambda m: {"model": m.state_dict(), "optimizer": moments(m), "step": 3}, ["optimizer", "step"]),
    "app.model": (
        lambda m: {"app": {"model": with_wrapped_layers(m).state_dict(), "optim": moments(m)}},
        ["app.optim"],
    ),
    ".": (lambda m: m.state_dict() | {"optimizer": moments(m), "rng_state": torch.ones(3)}, ["optimizer", "rng_state"]),
    "net": (lambda m: {"net": m.state_dict(), "shadow": AveragedModel(other(m)).state_dict()}, ["shadow"]),
    "g": (lambda m: {"g": m.state_dict(), "g_ema": other(m).state_dict()}, ["g_ema"]),
    "ema": (lambda m: {"ema": AveragedModel(m).state_dict()}, ["ema.n_averaged"]),
    "state_dict.model": (lambda m: {"state_dict": nn.ModuleDict({"model": m}).state_dict(), "epoch": 1}, ["epoch"]),
    "weights": (lambda m: {"weights": m.state_dict(), "optimizer": {"masters": other(m).state_dict()}}, ["optimizer"]),
}


@pytest.mark.parametrize("key", NESTS)
def test_the_model_is_found_and_the_rest_is_listed(key):
    (nest, left_out), model = NESTS[key], based()
    done = export(nest(model))
    assert (done.model, done.architecture, done.left_out) == (key, LLAMA, left_out)
    assert_is(model)


def test_only_the_user_chooses_between_two_models():
    student = based()
    teacher = other(student)
    state = {"teacher": nn.DataParallel(teacher).state_dict(), "student": student.state_dict()}
    refused("--model: student, teacher", state)
    refused("No tensor lies under --model 'teach'. Did you mean 'teacher'", state, model="teach")
    for key, model in (("teacher", teacher), ("teacher.module", teacher), ("student.", student)):
        export(state, model=key)
        assert_is(model)


@pytest.mark.parametrize("whole", ["reference", "ema"])
@pytest.mark.parametrize("trained", ["layers.1.mlp", "lm_head"])
def test_a_whole_model_does_not_stand_in_for_the_trained_part_of_another(whole, trained):
    based()
    model = transformers.LlamaForCausalLM.from_pretrained("base")
    part = {name: tensor.add_(1) for name, tensor in model.state_dict().items() if trained in name}
    state = {"trained": part, whole: other(model).state_dict()}
    refused(f"--model: {whole}, trained", state, fill_from_base=True)
    export(state, model="trained", fill_from_base=True)
    assert_is(model)


def test_a_model_under_a_key_like_an_optimizers_can_be_chosen():
    state = {"opt_model": (model := based()).state_dict()}
    refused("give its key with --model", state)
    export(state, model="opt_model")
    assert_is(model)


def test_an_average_is_exported_when_asked_for():
    average = other(model := based())
    export({"model": model.state_dict(), "ema": AveragedModel(average).state_dict()}, model="ema")
    assert_is(average)


def test_weights_beside_the_model_are_pointed_out():
    model = based()
    with pytest.warns(reshard.ReshardWarning, match="Left out.*v_head"):
        export({"pretrained_model": model.state_dict(), "v_head": nn.Linear(32, 1).state_dict()})
    assert_is(model)


def without(model, part):
    return {name: tensor for name, tensor in model.state_dict().items() if part not in name}


@pytest.mark.parametrize("base_names_the_class", [True, False])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: without(m, "layers.1."), r"lacks 9 tensors: model\.layers\.1\..*--fill-from-base"),
        (lambda m: without(m, "lm_head"), r"lacks 1 tensor: lm_head\.weight|lacks 1 tensor: score"),
        (
            lambda m: m.state_dict() | {"model.extra.weight": torch.ones(2)},
            r"no place for 1 tensor: model\.model\.extra",
        ),
        (lambda m: m.state_dict() | {"model.norm.weight": torch.ones(31)}, r"norm\.weight is \[31\] and not \[32\]"),
        (lambda m: m.state_dict() | {"model.norm.weight": torch.ones(32).char()}, r"integers in place.*norm\.weight"),
        (lambda m: {"w": torch.ones(2)}, r"has no tensor of Llama.*model\.w"),
    ],
)
def test_what_is_not_the_model_is_refused_by_name(spoil, message, base_names_the_class):
    model = based()
    if not base_names_the_class:
        edit_config("base", architectures=None)
    refused(message, {"model": spoil(model)})


def test_a_missing_expert_is_refused():
    model = based("MixtralForCausalLM")
    model.save_pretrained("trained")
    weights = load_file("trained/model.safetensors")
    refused(
        r"layers\.0\..*experts",
        {"model": {n: t for n, t in weights.items() if "0.block_sparse_moe.experts.3" not in n}},
    )


def test_a_damaged_optimizer_does_not_matter_and_a_damaged_model_does():
    model = based()
    reshard.save({"model": model, "optimizer": moments(model)}, "step.zarr", packed=False)
    shutil.rmtree(next(Path("step.zarr").glob("optimizer*lm_head*")))
    reshard.export("step.zarr", "out", base="base")
    assert_is(model)
    shutil.rmtree(next(Path("step.zarr").glob("model*lm_head*")))
    with pytest.raises(reshard.ReshardError, match="lm_head"):
        reshard.export("step.zarr", "other", base="base")


def test_a_frozen_tower_comes_from_the_base():
    model = tiny("LlavaForConditionalGeneration")
    model.save_pretrained("base")
    randomised(model.model.language_model, seed=5)
    state = {"model": without(model, "vision_tower")}
    refused(r"lacks \d+ tensors: model\.vision_tower", state)
    assert all("vision_tower" in name for name in export(state, fill_from_base=True).filled)
    assert_is(model)


def test_a_trained_part_under_its_names_on_disk_keeps_the_head_of_the_base():
    model = tiny("LlavaForConditionalGeneration")
    model.save_pretrained("base")
    projector = model.model.multi_modal_projector.state_dict(prefix="multi_modal_projector.")
    export({"model": {name: tensor.add_(1) for name, tensor in projector.items()}}, fill_from_base=True)
    assert_is(model)


def test_a_draft_head_is_named_or_comes_from_the_base():
    model, draft = based("Qwen3NextForCausalLM"), {"mtp.fc.weight": torch.randn(4, 8)}
    save_file(load_file("base/model.safetensors") | draft, "base/model.safetensors", {"format": "pt"})
    with pytest.warns(reshard.ReshardWarning, match=r"mtp\.fc\.weight.*--fill-from-base"):
        export({"model": model.state_dict()})
    assert export({"model": model.state_dict()}, fill_from_base=True).filled == list(draft)
    assert torch.equal(load_file("out/model.safetensors")["mtp.fc.weight"], draft["mtp.fc.weight"])
    export({"model": model.state_dict() | {"mtp.fc.weight": torch.ones(4, 8)}}, fill_from_base=True)
    assert load_file("out/model.safetensors")["mtp.fc.weight"].sum() == 32


@pytest.mark.parametrize(
    ("architecture", "size"),
    [
        (LLAMA, 80),
        (LLAMA, 60),
        ("GPT2LMHeadModel", 75),
        ("BartForConditionalGeneration", 75),
        ("BertForMaskedLM", 75),
        ("LlavaForConditionalGeneration", 75),
    ],
)
def test_the_config_has_the_vocabulary_that_was_trained(architecture, size):
    model = based(architecture)
    model.resize_token_embeddings(size, mean_resizing=False)
    with pytest.warns(reshard.ReshardWarning, match="vocab_size.*tokenizer"):
        export({"model": model.state_dict()})
    assert_is(model)


@pytest.mark.parametrize(
    ("base", "trained", "labels"),
    [
        (LLAMA, "LlamaForSequenceClassification", 1),
        (LLAMA, "LlamaForTokenClassification", 5),
        (LLAMA, "LlamaModel", 2),
        ("LlamaModel", LLAMA, 2),
        ("GPT2LMHeadModel", "GPT2Model", 2),
        ("BertForMaskedLM", "BertForSequenceClassification", 3),
        ("BertForSequenceClassification", "BertForSequenceClassification", 4),
        ("BertForPreTraining", "BertForMaskedLM", 2),
    ],
)
def test_the_config_has_the_class_that_was_trained(base, trained, labels):
    config = copy.deepcopy(based(base).config)
    config.num_labels = labels
    model = randomised(getattr(transformers, trained)(config), seed=1)
    with nullcontext() if labels == 2 else pytest.warns(reshard.ReshardWarning, match="number of labels.*id2label"):
        assert export({"model": model.state_dict()}).architecture == trained
    assert_is(model)


def test_a_language_model_that_was_trained_without_its_tower():
    model = transformers.Gemma3ForCausalLM(based("Gemma3ForConditionalGeneration").config.text_config)
    export({"model": model.state_dict()})
    assert_is(model)


def test_of_classes_with_the_same_tensors_none_is_claimed():
    config = copy.deepcopy(based("BertForMaskedLM").config)
    config.num_labels = 1
    model = transformers.BertForSequenceClassification(config).eval()
    with pytest.warns(reshard.ReshardWarning) as seen:
        export({"model": model.state_dict()})
    assert "BertForSequenceClassification, BertForMultipleChoice alike" in str(seen.pop(reshard.ReshardWarning).message)
    assert "architectures" not in config_in("out")
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_a_tied_head_is_stored_once_whichever_name_the_run_kept():
    model = based(tie_word_embeddings=True)
    for state in (model.state_dict(), without(model, "lm_head"), without(model, "embed_tokens")):
        export({"model": state})
        assert load_file("out/model.safetensors").keys() == load_file("base/model.safetensors").keys()
        assert_is(model)


@pytest.mark.parametrize("architecture", [LLAMA, "BertForMaskedLM"])
def test_a_head_that_was_trained_apart_unties_the_config(architecture):
    model = based(architecture, tie_word_embeddings=True)
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())
    head.weight.data[-1, -1] += 1
    assert list(export({"model": model.state_dict()}).config_changes) == ["tie_word_embeddings"]
    assert_is(model)


def test_t5_keeps_the_setting_that_also_scales_its_outputs():
    model = based("T5ForConditionalGeneration")
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    with pytest.warns(reshard.ReshardWarning, match="lm_head.weight differ"):
        export({"model": model.state_dict()})
    assert_is(model)


def test_a_head_that_training_tied_ties_the_config():
    model = based()
    model.lm_head.weight = model.model.embed_tokens.weight
    torch.save({"model": model.state_dict()}, "step.pt")
    assert list(reshard.export("step.pt", "out", base="base").config_changes) == ["tie_word_embeddings"]
    assert_is(model)


def test_the_config_has_the_dtype_that_is_written():
    model = based()
    edit_config("base", dtype="bfloat16")
    export({"model": model.state_dict()})
    assert_is(model)
    export({"model": model.state_dict()}, dtype="fp16")
    assert_same_tensors(type(model).from_pretrained("out").state_dict(), model.half().state_dict())


def test_a_quantised_base_leaves_no_trace_in_a_plain_export():
    model = based()
    weights = load_file("base/model.safetensors")
    for name in [name for name in weights if "_proj." in name]:
        weights[name], weights[f"{name}_scale_inv"] = weights[name].to(torch.float8_e4m3fn), torch.ones(1, 1)
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    edit_config("base", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert list(export({"model": model.state_dict()}).config_changes) == ["quantization_config"]
    assert_is(model)

    reshard.export("base", "again")
    assert_same_tensors(load_file("again/model.safetensors"), weights)
    assert config_in("again") == config_in("base")


def test_what_the_run_saved_wins_over_the_base():
    model = based()
    model.config.rms_norm_eps = 0.5
    model.save_pretrained("run")
    files = {
        "base": {"tokenizer.json": "old", "added_tokens.json": "old", "chat_template.jinja": "old", "LICENSE": "old"},
        "run": {
            "tokenizer.model": "new",
            "tokenizer_config.json": '{"chat_template": "new"}',
            "trainer_state.json": "",
        },
    }
    for folder, texts in files.items():
        for name, text in texts.items():
            Path(folder, name).write_text(text)
    assert reshard.export("run", "out", base="base").left_out == ["trainer_state.json"]
    usual = {"config.json", "generation_config.json", "model.safetensors"}
    assert {file.name for file in Path("out").iterdir()} - usual == {
        "tokenizer.model",
        "tokenizer_config.json",
        "LICENSE",
    }
    assert config_in("out")["rms_norm_eps"] == 0.5


@pytest.mark.parametrize("source", ["run", "run/model.pt"])
def test_a_template_beside_a_lone_file_wins_and_other_files_stay_behind(source):
    Path("run").mkdir()
    torch.save(based().state_dict(), "run/model.pt")
    for name in ("base/chat_template.jinja", "base/vocab.txt", "run/chat_template.jinja", "run/vocab.py"):
        Path(name).write_text(name)
    reshard.export(source, "out", base="base")
    assert Path("out/chat_template.jinja").read_text() == "run/chat_template.jinja"
    assert [file.name for file in Path("out").glob("vocab*")] == ["vocab.txt"]


def test_the_names_on_disk_are_those_of_the_base_where_it_has_older_ones():
    model = based("BertForMaskedLM")
    old = {n.replace("LayerNorm.weight", "LayerNorm.gamma"): t for n, t in load_file("base/model.safetensors").items()}
    save_file(old, "base/model.safetensors", {"format": "pt"})
    type(model).from_pretrained("base").save_pretrained("theirs")
    export({"model": model.state_dict()})
    assert load_file("out/model.safetensors").keys() == load_file("theirs/model.safetensors").keys()
    assert_is(model)


@pytest.mark.parametrize("architecture", ["MixtralForCausalLM", "GPTNeoXForCausalLM", "LlavaForConditionalGeneration"])
def test_a_folder_that_has_been_in_zarr_needs_no_base(architecture):
    tiny(architecture).save_pretrained("base")
    reshard.convert("base", "stop.zarr", mesh="dp=3")
    reshard.export("stop.zarr", "out")
    assert_same_tensors(load_file("out/model.safetensors"), load_file("base/model.safetensors"))


@pytest.mark.parametrize("model_type", ["a_new_kind", "llama"])
def test_a_model_with_its_own_code_is_checked_against_the_base_and_the_code_does_not_run(model_type, cli):
    Path("base").mkdir()
    Path("base/code.py").write_text("open('ran', 'w')")
    config = {"model_type": model_type, "architectures": ["Own"], "auto_map": {"AutoConfig": "code.Config"}}
    Path("base/config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    weights = {"own.a": torch.randn(2, 3), "own.b": torch.randn(3)}
    if model_type != "llama":
        refused("knows no model_type 'a_new_kind'.*--base that has weights", {"model": weights})
    save_file({name: -tensor for name, tensor in weights.items()}, "base/model.safetensors")
    refused(r"lacks 1 tensor: own\.b", {"model": {"own.a": weights["own.a"]}})
    torch.save({"model": weights}, "step.pt")
    assert "against the files of base" in cli("export", "step.pt", "out", "--base", "base").out
    assert_same_tensors(load_file("out/model.safetensors"), weights)
    assert not Path("ran").exists()


def test_a_class_of_its_own_is_not_taken_for_one_with_the_same_tensors():
    model = based()
    edit_config("base", architectures=["Bidirectional"], auto_map={"AutoModel": "code.Bidirectional"})
    assert export({"model": model.state_dict()}).checked_against == "the files of base"
    assert config_in("out") == config_in("base")


def test_a_folder_with_its_own_code_does_not_vouch_for_itself():
    model = based()
    edit_config("base", auto_map={"AutoModelForCausalLM": f"code.{LLAMA}"})
    save_file(without(model, "layers.1."), "base/model.safetensors")
    with pytest.warns(reshard.ReshardWarning, match=r"own code.*lacks 9 tensors: model\.layers\.1"):
        reshard.export("base", "out")


def test_a_model_may_have_a_part_that_is_named_like_a_wrapper():
    Path("base").mkdir()
    Path("base/config.json").write_text('{"model_type": "a_new_kind"}')
    weights = {"residual.module.weight": torch.randn(2), "head.weight": torch.randn(3)}
    save_file(weights, "base/model.safetensors")
    export({"model": {f"module.{name}": tensor for name, tensor in weights.items()}})
    reshard.export("base", "again")
    for folder in ("out", "again"):
        assert_same_tensors(load_file(f"{folder}/model.safetensors"), weights)


def test_a_config_gets_no_kernel_run_either():
    model = based()
    edit_config("base", attn_implementation="someone/some-kernel", _attn_implementation="someone/some-kernel")
    assert export({"model": model.state_dict()}).architecture == LLAMA


def test_the_config_of_another_library_gains_no_key():
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(config := {"_class_name": "VAE", "_diffusers_version": "0.43.0"}))
    save_file({"conv.weight": torch.ones(2, 2)}, "base/diffusion_pytorch_model.safetensors")
    export({"vae": {"conv.weight": torch.zeros(2, 2)}}, dtype="bf16")
    assert config_in("out") == config
    assert not load_file("out/diffusion_pytorch_model.safetensors")["conv.weight"].any()


def test_what_is_needed_is_asked_for():
    state = {"model": based().state_dict()}
    refused("no config.json.*--base", state, base=None)
    refused("--fill-from-base needs a base", state, base=None, fill_from_base=True)
    with pytest.raises(reshard.ReshardError, match="holds the source"):
        reshard.export("step", "base", base="base", overwrite=True)
    Path("base/model.safetensors").unlink()
    refused("base holds no weights", state, fill_from_base=True)
    with pytest.warns(reshard.ReshardWarning, match="not known whether the export is whole"):
        export(state, base=None, allow_unchecked=True)


def test_the_command_says_what_it_found_and_a_dry_run_writes_nothing(cli):
    model = based("MixtralForCausalLM")
    torch.save({"model": model.state_dict(), "optimizer": moments(model)}, "step.pt")
    shown = cli("export", "step.pt", "out", "--base", "base", "--dry-run").out
    assert "MixtralForCausalLM under 'model'" in shown and "left out     optimizer" in shown
    assert not Path("out").exists()
    done = json.loads(cli("export", "step.pt", "out", "--base", "base", "--max-shard-size", "20kB", "--json").out)
    assert done["files"] > 4 and done["checked_against"] == f"transformers {transformers.__version__}"
    assert_is(model)


def test_without_transformers_it_says_what_to_install():
    save_file({"weight": torch.ones(2)}, "a.safetensors")
    script = "import sys; sys.modules['transformers'] = None; from reshard.cli.main import main; main()"
    shown = subprocess.run(
        [sys.executable, "-c", script, "export", "a.safetensors", "b"], capture_output=True, text=True
    )
    assert (shown.returncode, "pip install '.[hf]'" in shown.stderr) == (2, True)
