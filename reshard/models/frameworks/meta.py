"""Meta's names for Llama 1 to 3.3, which Mistral's dense models share, and its params.json.

The sizes are values of the recipe, so that a recipe which extends it can use or change them.
"""

from __future__ import annotations

import re
from collections import ChainMap
from typing import Any

from reshard.checkpoint.checkpoint import CONFIG, PARAMS, Checkpoint
from reshard.errors import ReshardError, warn
from reshard.models.families.config import Config
from reshard.models.families.family import Model
from reshard.models.families.features import LLAMA3_ROPE
from reshard.models.families.registry import families
from reshard.models.forms import Rotary
from reshard.models.naming import Naming, Pack
from reshard.models.ties import LACKS_HEAD
from reshard.models.translation import translate
from reshard.text import brief
from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.scope import Configs

FAMILIES = ("llama", "mistral")
PREFIXES = {"text": ("",), "layer": ("layers.{layer}.",), "head": ("",)}
PACKS = (
    Pack("embedding", "tok_embeddings"),
    Pack("attention_norm", "attention_norm"),
    *(Pack(role, f"attention.w{role}") for role in "qkvo"),
    Pack("mlp_norm", "ffn_norm"),
    Pack("gate", "feed_forward.w1"),
    Pack("down", "feed_forward.w2"),
    Pack("up", "feed_forward.w3"),
    Pack("final_norm", "norm"),
    Pack("head", "output"),
)
_SIZES = {
    "head_dim": "head_dim",
    "hidden_size": "hidden",
    "intermediate_size": "ffn",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "vocab_size": "vocab",
}
_LAYER = re.compile(r"(?:model\.)?layers\.(\d{1,9})\.")


def recognises(checkpoint: Checkpoint, configs: Configs) -> bool:
    """torchtitan 0.2 has the same names, but saves DCP checkpoints that count their steps."""
    if checkpoint.format == "dcp" or "train_state.step" in checkpoint.entries:
        return False
    marks = {"tok_embeddings.weight", "layers.0.attention.wq.weight", "layers.0.attention_norm.weight"}
    return checkpoint.tensors.keys() >= marks and all_configs(configs).get("model_type") in (None, *FAMILIES)


def to_hf(run: Run) -> None:
    model = llama_of(run)
    translate(run, model, _naming(model), model.hf)
    write_config(run, model)


def from_hf(run: Run) -> None:
    model = llama_of(run)
    translate(run, model, model.hf, _naming(model))
    write_params(run, model)


def _naming(model: Model) -> Naming:
    return Naming("Meta", PACKS, PREFIXES, rotary_pairs(model), copies={"head"})


def rotary_pairs(model: Model) -> dict[str, Rotary]:
    return dict.fromkeys("qk", Rotary(model.axes["heads"].width))


def all_configs(configs: Configs) -> Config:
    """As one, in which the first that sets a key counts."""
    return Config(ChainMap(*({k: v for k, v in config.items() if v is not None} for config in configs.values())))


def _rope_of(config: Config) -> Config:
    return config.table("rope_scaling" if config.get("rope_scaling") else "rope_parameters")  # as transformers chooses


def rope_type(config: Config) -> str:
    return str(_rope_of(config).get("rope_type", "type") or "default")


def llama_of(run: Run) -> Model:
    """The Llama or Mistral that has the recipe's sizes."""
    given, names = all_configs(run.scope.configs), run.checkpoint.tensors
    window = given.get("sliding_window")
    family = given.get("model_type") or ("mistral" if window else "llama")
    if family not in FAMILIES:
        raise ReshardError(
            f"The config's model_type is {family}, and this recipe knows llama and mistral. Write a recipe for it."
        )
    check_activation(given, "Meta's code")
    if window and not (type(window) in (int, float) and window > 0):  # such as a list, with one for each layer
        raise ReshardError(f"sliding_window is {brief(window)}, which is not a number above 0. Correct the config.")

    sizes = {key: run.scope.size(value) for key, value in _SIZES.items()}
    model = Model(families()[family], sizes | {"tie_word_embeddings": bool(run.scope.value("tied"))})
    if any(int(match[1]) >= model.layers for match in map(_LAYER.match, names) if match):
        raise ReshardError(
            f"The checkpoint has more than the config's {model.layers} layers. Use the config of this very model."
        )
    check_head(run, model)
    return model


def check_activation(config: Config, framework: str) -> None:
    if (name := config.get("hidden_act")) not in (None, "silu"):
        raise ReshardError(f"The config's hidden_act is {brief(name)}, and {framework} has only silu. Write a recipe.")


def check_head(run: Run, model: Model) -> None:
    modules = {name.removesuffix(".weight").rpartition(".")[2] for name in run.parameters()}
    if not model.tied and modules & {"tok_embeddings", "embed_tokens"} and not modules & {"output", "lm_head"}:
        raise ReshardError(LACKS_HEAD)


def write_config(run: Run, model: Model, *, scaled: bool = False) -> None:
    """Unless there is one. ``scaled`` asks for Llama 3's rope scaling where no config does."""
    scope, given = run.scope, all_configs(run.scope.configs)
    if given.get("num_hidden_layers") and given.get("n_layers"):
        _warn_of_contradictions(run, given)
    elif not given.get("num_hidden_layers") and any(map(given.get, ("yarn", "llama_4_scaling", "ragged_attention"))):
        raise ReshardError(
            f"{PARAMS} has yarn, llama_4_scaling or ragged_attention, which this recipe cannot put into a config. "
            f"Give the model's own {CONFIG} with --config."
        )
    if run.has(CONFIG):
        return

    def assumed(*keys: str, value: Any) -> Any:
        return given.get(*keys) or scope.assumed.setdefault(keys[0], value)

    rope, theta = dict(_rope_of(given).values), scope.value("theta * 1.0")
    if rope_type(given) == "llama3" or (not rope and (scaled or given.on("use_scaled_rope"))):
        if "factor" not in rope:
            assumed("rope_scaling_factor", value=8)
        factor = given.number("rope_scaling_factor", default=8.0)
        rope = {"rope_type": "llama3", "factor": factor, **LLAMA3_ROPE, **rope}
    positions = 131072 if rope.get("rope_type") == "llama3" else 8192 if theta > 10000 else 4096
    config = {
        "architectures": [model.family.architecture],
        "model_type": model.family.model_type,
        **model.config.values,
        "hidden_act": "silu",
        "rms_norm_eps": scope.value("eps"),
        "rope_theta": theta,
        "rope_scaling": rope or None,
        "max_position_embeddings": assumed("max_position_embeddings", "max_seq_len", value=positions),
        "sliding_window": given.get("sliding_window"),
        "torch_dtype": scope.value("dtype('tok_embeddings.weight', 'layers.*', '*')"),
    }
    run.write(CONFIG, _without_nulls(config))


def _warn_of_contradictions(run: Run, given: Config) -> None:
    """The result keeps its config as it is, so that must say what params.json does."""
    theta, rope = run.scope.value("theta"), rope_type(given)
    if (other := run.scope.configs.get(PARAMS, {}).get("rope_theta", theta)) != theta:
        warn(f"The config has rope_theta = {theta}, but {PARAMS} has {brief(other)}. Correct the config.")
    if given.on("use_scaled_rope") != (rope == "llama3"):
        warn(f"The config's rope scaling ({rope}) is not that of use_scaled_rope in {PARAMS}. Correct the config.")


def write_params(run: Run, model: Model) -> None:
    """Unless there is one."""
    given, size = all_configs(run.scope.configs), model.config.size
    if (rope := rope_type(given)) not in ("default", "llama3"):
        warn(f"{PARAMS} has no place for the rope type {rope}. Set it up in the model's code.")
    if run.has(PARAMS):
        return
    hidden, ffn, heads = size("hidden_size"), size("intermediate_size"), model.axes["heads"]
    params = {
        "dim": hidden,
        "n_layers": model.layers,
        "n_heads": heads.units,
        "n_kv_heads": size("num_key_value_heads"),
        "head_dim": heads.width if heads.length != hidden else None,
        "vocab_size": size("vocab_size"),
        "sliding_window": given.get("sliding_window"),
        "norm_eps": run.scope.value("eps"),
        "rope_theta": run.scope.value("theta"),
    }
    if model.family.model_type == "mistral":
        params |= {"head_dim": heads.width, "hidden_dim": ffn}
    else:  # Meta's code scales 8/3 of dim by the multiplier and rounds up to the multiple: anything up to ffn gives ffn
        params |= {"multiple_of": ffn, "ffn_dim_multiplier": ffn / (3 * hidden) if ffn < 8 * hidden // 3 else None}
    if rope == "llama3" or given.on("use_scaled_rope"):
        params |= {"use_scaled_rope": True, "rope_scaling_factor": _rope_of(given).get("factor")}
    run.write(PARAMS, _without_nulls(params))


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
