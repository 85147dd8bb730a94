"""The names and packing of the tensors in vLLM's models, for the families that declare a class of vLLM."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError, warn
from reshard.models.declared_cuts import readable_naming
from reshard.models.families.blocks import Block
from reshard.models.families.config import Config
from reshard.models.families.family import FUSED_MLP, FUSED_QKV, QKV, Model
from reshard.models.families.registry import families, model_of
from reshard.models.families.vllm_class import stacked_experts
from reshard.models.families.weights import Weight
from reshard.models.forms import Padded
from reshard.models.naming import Naming, Pack, packed_tensors
from reshard.models.translation import parameter_shapes, translate
from reshard.sharding.box import ceil_div
from reshard.text import brief, count, some
from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.scope import Configs

VERSION = "0.33.0"
USE_HF = "Use --to hf, which vLLM loads too."
USE_LAYOUT = "Describe the files with --from-layout."
_VOCABULARY_MULTIPLE = 64
_SHARED = "mlp.experts._shared_experts._layer"
_USUAL = (
    Pack("final_norm", "model.norm"),
    FUSED_QKV,
    FUSED_MLP,
    *stacked_experts(),
    Pack(("shared_gate", "shared_up"), f"{_SHARED}.gate_up_proj"),
    Pack("shared_down", f"{_SHARED}.down_proj"),
    Pack("shared_output_gate", f"{_SHARED}.expert_gate"),
)
CLASSES = {name: family.vllm for name, family in families().items() if family.vllm}


def model_in(checkpoint: Checkpoint, advice: str) -> Model:
    """Refuses a model that vLLM may hold otherwise than is declared here. ``advice`` says what to do then."""
    config = checkpoint.config() or {}
    family = config.get("model_type")
    if str(family) not in CLASSES or (model := model_of(config)) is None:
        raise ReshardError(
            f"reshard does not know how vLLM {VERSION} holds the model_type {brief(family)}. It knows "
            f"{', '.join(CLASSES)}. {advice}"
        )
    known, architecture = CLASSES[str(family)], model.family.architecture
    if config.get("architectures") not in (None, [], [architecture]):
        problem = f"is {brief(config['architectures'])} and not {architecture}"
    elif biased := [role for role, kind in model.weights if kind == "bias" and role not in known.biased]:
        problem = f"has a bias in {model.weights[biased[0], 'bias'].hf}"
    elif not known.reads_head_dim and model.axes["heads"].length != model.axes["hidden"].length:
        problem = "has a head_dim of its own"
    elif known.tied not in (None, model.tied):
        problem = "has a tied head" if model.tied else "has a head of its own"
    elif model.has("q_gate"):
        return Model(replace(model.family, attention=partial(_gates_among_queries, model.family.attention)), config)
    else:
        return model
    raise ReshardError(f"This {family} model {problem}, which reshard does not know vLLM {VERSION} to take. {advice}")


def _gates_among_queries(attention: Block, config: Config, layer: int) -> Iterator[Weight]:
    """vLLM leaves each head's gate after its query, as Hugging Face has it, and takes the two for one wide query."""
    for weight in attention(config, layer):
        if weight.role == "q":
            heads, *others = weight.axes
            yield weight._replace(axes=(heads._replace(width=2 * heads.width), *others))
        elif weight.role != "q_gate":
            yield weight


def naming(model: Model) -> Naming:
    known = CLASSES[model.family.model_type]
    embedding = Pack("embedding", "lm_head" if model.tied and known.tied is None else known.embedding)
    padded = Padded(ceil_div(model.axes["vocab"].length, _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE)
    return Naming(
        "vLLM",
        (*known.packs, *_USUAL, embedding, *model.hf.packs),
        {"text": ("",), "layer": ("model.layers.{layer}.",), "head": () if model.tied else ("",)},
        forms={"embedding": padded, "head": padded},
    )


def cache_scales(model: Model) -> list[str]:
    """Buffers of each attention that are 1 unless the KV cache is quantised. No other framework has them."""
    module = CLASSES[model.family.model_type].attention
    layers = (layer for layer, attends in enumerate(model.layers_with("o")) if attends)
    return [f"model.layers.{layer}.{module}._{what}_scale" for layer in layers for what in (*QKV, "prob")]


def from_hf(run: Run) -> None:
    model = model_in(run.checkpoint, USE_HF)
    source = readable_naming(model)
    found = packed_tensors(model, source, parameter_shapes(run.checkpoint))
    if drafts := [name for name, stored in found.items() if stored.is_mtp]:
        warn(
            f"Left out {count(len(drafts), 'tensor')} of multi-token prediction, for which a sharded state has no "
            f"place: {some(drafts, 3)}. For speculative decoding, use --to hf."
        )
        run.checkpoint = run.checkpoint.without(set(drafts))
    translate(run, model, source, naming(model))
    config = run.checkpoint.config() or {}
    needed = {"architectures": [model.family.architecture], **CLASSES[model.family.model_type].needed_keys}
    if lacking := {key: value for key, value in needed.items() if not config.get(key)}:
        run.checkpoint = run.checkpoint.with_config(config | lacking)


def to_hf(run: Run) -> None:
    model = model_in(run.checkpoint, USE_LAYOUT)
    translate(run, model, naming(model), model.hf)


def recognises(checkpoint: Checkpoint, configs: Configs) -> bool:
    """Its folders have Hugging Face's names as soon as they are opened."""
    return False
