"""torchtitan's names. They began as Meta's, and each version lists what it has renamed or fused since.

No two versions use one name for different things, so the newest table reads them all.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from reshard.checkpoint.checkpoint import CONFIG, PARAMS, Checkpoint
from reshard.checkpoint.dtypes import DTYPES, Array
from reshard.checkpoint.shards import zeros
from reshard.engine.arrays import read_array
from reshard.errors import ReshardError, warn
from reshard.models.families.family import EXPERT_GATE_UP, QKV, Model
from reshard.models.families.registry import families, model_of
from reshard.models.forms import Folded, Form, latent_rotary_pairs
from reshard.models.frameworks import meta
from reshard.models.naming import Naming, Pack, packed_tensors
from reshard.models.translation import parameter_shapes, translate
from reshard.text import brief, count, some
from reshard.transforms.moves import Move
from reshard.transforms.optimizer_forms import in_torch_form, with_own_settings
from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.scope import Configs


class _NamedByDims(Pack):
    """Its name ends in a letter for each dim, of which a bias lacks the last."""

    def template(self, kind: str) -> str:
        return super().template(kind)[: -1 if kind == "bias" else None]


_NUMBERS = {"gate": 1, "down": 2, "up": 3}
_SEPARATE_QKV = tuple(Pack(role, f"attention.qkv_linear.w{role}") for role in "qkv")
_FUSED_QKV = Pack(QKV, "attention.qkv_linear.wqkv", groups="kv_heads")

_V2 = (
    *meta.PACKS,
    *(Pack(role, f"attention.{role}") for role in ("q_norm", "k_norm", "sinks")),
    Pack("q_down", "attention.wq_a"),
    Pack("q_down_norm", "attention.q_norm"),
    Pack("q_up", "attention.wq_b"),
    Pack("kv_down", "attention.wkv_a"),
    Pack("kv_down_norm", "attention.kv_norm"),
    Pack("kv_up", "attention.wkv_b"),
    Pack("router", "moe.router.gate"),
    Pack("router_balance", "moe.expert_bias"),
    # gpt-oss, the one family with sinks, has experts of its own, whose gate and up rows take turns.
    Pack(EXPERT_GATE_UP, "moe.experts.mlp1_{kind}", groups="expert_ffn", beside="sinks"),
    Pack("expert_down", "moe.experts.mlp2_{kind}", beside="sinks"),
    *(Pack(f"expert_{part}", f"moe.experts.w{number}{{_bias}}") for part, number in _NUMBERS.items()),
    *(Pack(f"shared_{part}", f"moe.shared_experts.w{number}") for part, number in _NUMBERS.items()),
)
_INNER = "moe.routed_experts.inner_experts"
_V3 = (
    Pack("head", "lm_head"),
    Pack("q", "attention.wq", beside="kv_down"),
    *_SEPARATE_QKV,
    Pack("router_balance", "moe.expert_bias_E"),
    _NamedByDims(EXPERT_GATE_UP, f"{_INNER}.mlp1_{{kind}}_EGD", groups="expert_ffn", beside="sinks"),
    _NamedByDims("expert_down", f"{_INNER}.mlp2_{{kind}}_EDF", beside="sinks"),
    Pack("expert_gate", f"{_INNER}.w1_EFD{{_bias}}"),
    Pack("expert_down", f"{_INNER}.w2_EDF{{_bias}}"),
    Pack("expert_up", f"{_INNER}.w3_EFD{{_bias}}"),
    Pack("mtp_embedding_norm", "enorm"),
    Pack("mtp_hidden_norm", "hnorm"),
    Pack("mtp_projection", "eh_proj"),
    Pack("mtp_final_norm", "mtp_norm"),
    *_V2,
)
_V4 = (
    _FUSED_QKV,
    Pack("kv_up", "attention.inner_attention.wkv_b"),
    Pack(("gate", "up"), "feed_forward.w13", then=Folded(2)),
    Pack("router", "feed_forward.router.gate"),
    Pack("router_balance", "feed_forward.expert_bias_E"),
    Pack(EXPERT_GATE_UP, "feed_forward.routed_experts.w13", then=Folded(2)),
    Pack("expert_down", "feed_forward.routed_experts.w2"),
    Pack(("shared_gate", "shared_up"), "feed_forward.shared_experts.w13", then=Folded(2)),
    Pack("shared_down", "feed_forward.shared_experts.w2"),
    *_V3,
)
_VERSIONS = {"0.2": _V2, "0.3": _V3, "0.4": _V4}
_PREFIXES = meta.PREFIXES | dict.fromkeys(("mtp", "mtp_layer"), ("mtp_layers.{layer}.",))
_FAMILIES = [name for name, family in families().items() if family.torchtitan]
_BALANCES = tuple(pack.name for pack in _V4 if pack.role == "router_balance")


def recognises(checkpoint: Checkpoint, configs: Configs) -> bool:
    marks = {"tok_embeddings.weight", "layers.0.attention.wo.weight", "layers.0.attention_norm.weight"}
    return checkpoint.tensors.keys() >= marks and meta.all_configs(configs).get("model_type") in (None, *_FAMILIES)


def to_hf(run: Run) -> None:
    model = _model(run)
    _leave_out(run, [name for name in run.parameters() if name.startswith("ema.")], "the averages of the weights")
    if not model.has("router_balance"):
        _drop_balances(run, model)
    if any(".wqkv." in state.stem and not state.parameter for state in run.checkpoint.roles.states.values()):
        _repack_weights(run, model, _SEPARATE_QKV, [_FUSED_QKV])
    translate(run, model, _naming(model, _V4), model.hf)
    if model.family.model_type in meta.FAMILIES:
        meta.write_config(run, model, scaled=_has_scaled_rope(run))
    _warn_of_other_settings(run, model)


def from_hf(run: Run) -> None:
    model, version = _model(run), _version(run)
    if version != "0.2" and _is_llama4(model):
        raise ReshardError(f"torchtitan {version} has no Llama 4. Set torchtitan_version to 0.2, the last that has it.")
    _warn_of_other_settings(run, model)
    tower = [name for name in run.parameters() if name.startswith(model.family.undeclared)]
    _leave_out(run, tower, "the vision tower, which torchtitan's model lacks")
    if version == "0.2":
        stored = packed_tensors(model, model.hf, parameter_shapes(run.checkpoint))
        extra = [name for name, tensor in stored.items() if tensor.is_mtp]
        _leave_out(run, extra, "multi-token prediction, which torchtitan 0.2 lacks")

    run.checkpoint = in_torch_form(run.checkpoint, run.scope.configs.get("args", {}))
    packs, trains_fused = _VERSIONS[version], version == "0.3" and run.checkpoint.roles.states
    translate(run, model, model.hf, _naming(model, (_FUSED_QKV, *packs) if trains_fused else packs))
    run.checkpoint = with_own_settings(run.checkpoint)
    if trains_fused:
        _repack_weights(run, model, [_FUSED_QKV], _SEPARATE_QKV)
    if not model.has("router_balance") and version != "0.4":  # 0.4 gives such families no bias, unless it is asked to
        _add_balances(run, model, packs)
    if model.family.model_type in meta.FAMILIES:
        meta.write_params(run, model)


def _is_llama4(model: Model) -> bool:
    return model.family.model_type.startswith("llama4")


def _version(run: Run) -> str:
    given = run.scope.value("version")
    if (version := str(given)[:3]) not in _VERSIONS or str(given)[3:4] not in ("", "."):
        raise ReshardError(f"torchtitan_version is {brief(given)}. Set it to one of {', '.join(_VERSIONS)}.")
    return version


def _model(run: Run) -> Model:
    given = meta.all_configs(run.scope.configs)
    if (family := given.get("model_type")) not in (None, *_FAMILIES):
        raise ReshardError(
            f"The config's model_type is {family}, and this recipe knows {', '.join(_FAMILIES)}. Write a recipe for it."
        )
    marks = ("moe", "routed_experts", "q_norm", "kv_norm")
    if family in meta.FAMILIES or not (family or any(f".{m}." in name for name in run.parameters() for m in marks)):
        return meta.llama_of(run)
    if (model := model_of(run.checkpoint.config())) is None:
        raise ReshardError(f"This model is no Llama 3, so it needs its whole {CONFIG}. Give that with --config.")
    if model.family.model_type != family:
        raise ReshardError(
            f"--config has model_type {family}, but {CONFIG} has {model.family.model_type}. Use this very model's."
        )
    meta.check_activation(model.config, "torchtitan")
    if not model.has("sinks") and (biased := [role for role, kind in model.weights if kind == "bias"]):
        raise ReshardError(
            f"The config gives {some(biased)} a bias, and torchtitan's {family} has none. Write a recipe."
        )
    meta.check_head(run, model)
    return model


def _naming(model: Model, packs: tuple[Pack, ...]) -> Naming:
    return Naming("torchtitan", packs, _PREFIXES, _rotary_forms(model), copies={"head"})


def _rotary_forms(model: Model) -> Mapping[str, Form]:
    """torchtitan rotates pairs in Llama and DeepSeek. Hugging Face does so too in Llama 4, and usually in DeepSeek."""
    if model.family.model_type in meta.FAMILIES:
        return meta.rotary_pairs(model)
    if not model.has("kv_down") or model.config.get("rope_interleave") in (None, True):
        return {}
    return latent_rotary_pairs(model)


def _repack_weights(run: Run, model: Model, source: Collection[Pack], target: Collection[Pack]) -> None:
    """0.3 trains one fused projection, and saves its weights as three. Its optimizer knows only the fused one."""
    optimizer = run.checkpoint.only(run.checkpoint.roles.followers)
    run.checkpoint = run.checkpoint.without(optimizer.entries)
    translate(run, model, *(Naming("torchtitan", tuple(packs), _PREFIXES) for packs in (source, target)))
    run.checkpoint = replace(run.checkpoint, entries={**run.checkpoint.entries, **optimizer.entries})
    run.followed.update(optimizer.entries)


def _leave_out(run: Run, names: list[str], what: str) -> None:
    if names:
        warn(f"Left out {count(len(names), 'tensor')} of {what}: {some(names, 2)}.")
        run.move([Move((name,), ()) for name in names])


def _layers_with_experts(model: Model) -> Iterator[str]:
    return (f"layers.{layer}." for layer, has in enumerate(model.layers_with("router")) if has)


def _drop_balances(run: Run, model: Model) -> None:
    """torchtitan can balance any family's experts with a bias. Hugging Face has a place for it only in some."""
    tensors = run.checkpoint.tensors
    names = [layer + name for layer in _layers_with_experts(model) for name in _BALANCES if layer + name in tensors]
    if trained := next((name for name in names if _changes_choices(read_array(name, tensors[name]))), None):
        raise ReshardError(
            f"Training balanced the experts with biases such as {trained}, and Hugging Face's "
            f"{model.family.model_type} has none, so some tokens would go to other experts. To accept that, add "
            "--exclude '*.expert_bias*'. A run with load_balance_coeff=None has no such bias."
        )
    run.move([Move((name,), ()) for name in names])


def _changes_choices(bias: Array) -> bool:
    """It is added to scores from 0 to 1 in float32, and only their order counts."""
    values = bias.astype(np.float64)
    return not np.all(np.abs(values - values.mean()) < np.finfo(np.float32).eps)


def _add_balances(run: Run, model: Model, packs: tuple[Pack, ...]) -> None:
    """Zeros change no choice of experts, and torchtitan's loader fails without them."""
    router, balance = (next(pack for pack in packs if pack.role == role) for role in ("router", "router_balance"))
    made = {
        layer + balance.name: zeros((model.axes["experts"].units,), DTYPES["float32"])
        for layer in _layers_with_experts(model)
        if layer + router.template("weight") in run.checkpoint.tensors
    }
    run.checkpoint = run.checkpoint.with_values(made)
    run.account_for(made)


def _has_scaled_rope(run: Run) -> bool:
    """Each Llama 3 of torchtitan has it. Only Llama 2, which it had before it counted tokens, does not."""
    if PARAMS in run.scope.configs or run.has(CONFIG):
        return False
    if meta.all_configs(run.scope.configs).get("use_scaled_rope", "rope_scaling", "rope_parameters") is not None:
        return False
    recent = "train_state.ntokens_seen" in run.checkpoint.entries or run.scope.value("has('*.qkv_linear.*')")
    return bool(recent or run.scope.value("theta") != 10000) and run.scope.assumed.setdefault("use_scaled_rope", True)


def _warn_of_other_settings(run: Run, model: Model) -> None:
    """No checkpoint of torchtitan says how its model was set up, so a config is compared with its stock models."""
    config = meta.all_configs({CONFIG: run.checkpoint.config() or {}})
    if model.family.model_type == "llama" and meta.rope_type(config) != "llama3":
        warn(
            f"torchtitan's Llama 3 has the rope scaling llama3, but the config has {meta.rope_type(config)}. "
            "Unless the run's model is set up like the config, the two give other logits."
        )
    if _is_llama4(model) and (
        found := [key for key in ("use_qk_norm", "attn_temperature_tuning") if model.config.get(key)]
    ):
        warn(
            f"torchtitan's Llama 4 lacks the config's {' and '.join(found)}, so the two give other logits. "
            "For a model that torchtitan trains, turn that off in the config."
        )
