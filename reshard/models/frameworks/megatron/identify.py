"""Which model a Megatron checkpoint holds. It is accepted only if its config, translated back, gives its settings."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from math import isclose
from typing import NamedTuple

from reshard.checkpoint.checkpoint import RUN_CONFIG
from reshard.errors import ReshardError, warn
from reshard.models.families.config import Config
from reshard.models.families.dialect import Dialect, dialect_of
from reshard.models.families.family import Family, Model
from reshard.models.families.features import HfConfig, Settings
from reshard.models.families.registry import families
from reshard.models.families.weights import Weight
from reshard.models.frameworks.megatron.evidence import Evidence
from reshard.models.frameworks.megatron.names import naming
from reshard.models.frameworks.megatron.settings import GLU_INTERLEAVING, IGNORE, PLAIN, in_effect
from reshard.models.frameworks.megatron.vocabulary import check_no_row_is_lost, trained_rows
from reshard.models.names import MEGATRON_EMBEDDING
from reshard.models.naming import packed_tensors
from reshard.models.ties import LACKS_HEAD
from reshard.text import brief, some
from reshard.transforms.moves import WITHOUT_OPTIMIZER

# With no config, a model is taken for the first of these that fits. Any other family needs one: the settings cannot
# tell it from one of these, or lack some of its sizes.
TOLD_BY_SETTINGS = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "nemotron", "olmo2", "glm4", "gemma", "gemma2", "gemma3_text"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss", "minimax_m2", "glm4_moe"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "qwen3_next", "qwen3_5_text"),
)
# Those of release 0.1.0. With them a doubt stays a warning, so that a call which once worked goes on working.
_FIRST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe")

_CENTRED = "layernorm_zero_centered_gamma"
_LATENT_EPSILON = "attention_latent_norm_epsilon"
_NOT_COMPARED = ("rotary_interleaved", "share_embeddings_and_output_weights")  # the tensors are made to fit these
# A config may differ in these on purpose, so only a strict run refuses it. Each has its keys in the config.
_CONFIG_WINS = {
    ("rotary_base", "layernorm_epsilon"): ("rope_theta", "rms_norm_eps"),
    ("use_rope_scaling", "rope_scaling_factor"): ("rope_type", "factor"),
    ("moe_router_topk",): ("num_experts_per_tok",),
    ("moe_router_pre_softmax",): ("norm_topk_prob",),
    ("window_size", "window_attn_skip_freq"): ("sliding_window",),
}
_IN_WORDS = {  # for messages
    ("softmax_type", "vanilla"): "a plain softmax",
    ("gated_linear_unit", True): "a gated MLP such as SwiGLU",
    ("rotary_percent", 1.0): "full rotary embeddings",
}
_HF_SIZES = {  # by Megatron's names
    "num_layers": "num_hidden_layers",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "ffn_hidden_size": "intermediate_size",
    "num_moe_experts": "num_local_experts",
    "moe_ffn_hidden_size": "moe_intermediate_size",
    "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
}
# The user is told where these are only defaults.
_ASSUMED = {"rotary_base": "rope_theta", "layernorm_epsilon": "rms_norm_eps", "moe_router_topk": "num_experts_per_tok"}
_MUST_AGREE = (  # wherever they are given, as the shapes may fit either value
    ("num_attention_heads",),
    ("hidden_size",),
    ("num_local_experts", "num_experts", "num_moe_experts"),
    ("rotary_interleaved",),
)
_GIVEN_ONCE = ("num_query_groups", "kv_channels", "ffn_hidden_size", "vocab_size", "model_type")


def _declared(model_type: object) -> tuple[Family, Dialect]:
    if (family := families().get(name := str(model_type))) is None or family.megatron is None:
        known = ", ".join(sorted(each.model_type for each in families().values() if each.megatron))
        raise ReshardError(
            f"The config's model_type is {brief(name)}, and this recipe knows {known}. Write a recipe for it."
        )
    return family, family.megatron


def identify(evidence: Evidence, *, strict: bool) -> tuple[Model, Settings]:
    """The model, and the settings in effect. Refuses a setting that the model's family has no place for."""
    is_hybrid = evidence.scope.value("enabled('hybrid_layer_pattern', 'hybrid_override_pattern')")
    for keys in _MUST_AGREE if is_hybrid else (*_MUST_AGREE, ("num_hidden_layers", "num_layers")):
        evidence.scope.value(f"agreed({', '.join(map(repr, keys))}, default=null)")
    evidence.state_what_tensors_show()
    config = evidence.config or _guessed_config(evidence) | dict(evidence.changes)
    family, dialect = _declared(config.get("model_type"))
    model = Model(family, config)
    strict |= family.model_type not in _FIRST_FAMILIES
    own = dialect.settings(model)
    expected, found = in_effect(own), in_effect(own | evidence.stated.values)
    _check_config_is_kept(evidence, dialect.config(expected))
    _check_complete(evidence, model)
    check_no_row_is_lost(evidence.own, model, evidence.rows)
    _compare(evidence, model, expected, found, strict=strict)
    _check_settings_are_known(evidence, strict=strict)
    _check_rows_are_not_interleaved(evidence, strict=strict)
    if evidence.own.values and (beyond := dialect.departures(model)):
        warn(
            f"transformers will compute this model with {'; '.join(beyond)}, which Megatron's own layers do not. "
            "Unless the job had layers of its own for that, correct the config."
        )
    return model, found


def describe(evidence: Evidence) -> tuple[Model, Settings]:
    """The model of a Hugging Face checkpoint, and its settings. The user may change those that fit any weights."""
    config = evidence.config or evidence.changes
    if not evidence.config or "model_type" not in config:
        config = evidence.scope.value("plain_config") | dict(config)
    family, dialect = _declared(config.get("model_type"))
    model = Model(family, config)
    own = dialect.settings(model)
    expected, stated = in_effect(own), evidence.stated
    _check_config_is_kept(evidence, dialect.config(expected))
    of_weights = {_CENTRED} if model.has("kv_up") else {_CENTRED, "rotary_interleaved"}
    given = {key: stated.values[key] for key, each in stated.statements.items() if each.label == "--config"}
    given.pop("is_hybrid_model", None)
    found, free = in_effect(own | given), of_weights.union(*_CONFIG_WINS)
    if refused := [key for key in _differences(expected, found, model) if key not in free]:
        raise ReshardError(
            f"--config has {_as_stated(evidence, found, refused)}, which is not what this {model.family.model_type} "
            "computes. Leave it out."
        )
    changed = {key: value for key, value in stated.values.items() if key in of_weights or key in free & given.keys()}
    return model, own | changed


def _check_config_is_kept(evidence: Evidence, keys: Iterable[str]) -> None:
    """The config.json travels with the result, so --config may not contradict it."""
    for key in (*_GIVEN_ONCE, *keys):
        evidence.scope.value(f"given({key!r}, default=null)")


def _doubt(evidence: Evidence, message: str, keys: Iterable[str], *, strict: bool) -> None:
    if strict:
        option = json.dumps({IGNORE: [*(evidence.options.listed(IGNORE) or ()), *keys]}, default=str)
        raise ReshardError(f"{message} To go on all the same, put {option} in the file that --config names.")
    warn(message)


def _check_settings_are_known(evidence: Evidence, *, strict: bool) -> None:
    if unknown := evidence.stated.unknown:
        message = (
            f"These settings are not known to reshard: {some(unknown, 20)}. If one changes what the model computes, "
            "the result lacks that change."
        )
        _doubt(evidence, message, (statement.key for statement in unknown), strict=strict)


def _check_rows_are_not_interleaved(evidence: Evidence, *, strict: bool) -> None:
    """A job that interleaves gate and up rows sorts those of its weights as it saves, but not its optimizer's."""
    for key, module in GLU_INTERLEAVING.items():
        if not evidence.options.get(key) or not any(module in name for name in evidence.shapes):
            continue
        if mixed := [name for name in evidence.optimizer if module in name and ".linear_fc1." in name]:
            raise ReshardError(
                f"{key} is set, so {mixed[0]!r} has its gate and up rows interleaved by rank, unlike its weight. "
                f"{WITHOUT_OPTIMIZER}"
            )
        message = (
            f"{key} is set. Megatron-Bridge and Megatron-LM 0.21 still save all gate rows before all up rows, as is "
            "assumed here. If an older saver kept them interleaved, the experts come out wrong: compare the logits."
        )
        _doubt(evidence, message, [key], strict=strict and key not in evidence.scope.configs.get(RUN_CONFIG, {}))


def _differences(expected: Settings, found: Settings, model: Model) -> list[str]:
    positions = model.config.size("max_position_embeddings", default=4096)

    def reach(settings: Settings) -> object:
        """A window that spans all positions is none."""
        match settings["window_size"]:
            case [int(before), 0] if before >= positions - 1:
                return None
        return settings["window_size"]

    def same(one: object, other: object) -> bool:
        return isclose(one, other) if isinstance(one, float) and isinstance(other, float) else one == other

    no_window = ("window_size", "window_attn_skip_freq") if reach(expected) is reach(found) is None else ()
    return [key for key in PLAIN if key not in (*_NOT_COMPARED, *no_window) and not same(expected[key], found[key])]


def _as_stated(evidence: Evidence, found: Settings, keys: list[str]) -> str:
    statements = (evidence.stated.statements.get(key) or f"{key} = {brief(found[key])}" for key in keys)
    return some(dict.fromkeys(map(str, statements)), 10)


def _refusal(
    evidence: Evidence, model: Model, expected: Settings, found: Settings, keys: list[str], fix: str
) -> Exception:
    words = (_IN_WORDS.get((key, expected[key] or None)) if type(expected[key]) is not list else None for key in keys)
    needed = [word or f"{key} = {brief(expected[key])}" for key, word in zip(keys, words, strict=True)]
    return ReshardError(
        f"The checkpoint has {_as_stated(evidence, found, keys)}, where {model.family.model_type} has "
        f"{some(needed, 10)}. {fix}"
    )


def _compare(evidence: Evidence, model: Model, expected: Settings, found: Settings, *, strict: bool) -> None:
    differing = _differences(expected, found, model)
    tolerated = {_CENTRED, _LATENT_EPSILON}.union(*_CONFIG_WINS)
    if refused := [key for key in differing if key not in tolerated]:
        raise _refusal(evidence, model, expected, found, refused, "Use its own config, or write a recipe for it.")
    for group, hf_keys in _CONFIG_WINS.items():
        if keys := [key for key in group if key in differing]:
            values = (f"{key} = {brief(model.config.rope().get(key) or model.config.get(key))}" for key in hf_keys)
            message = (
                f"The config has {' and '.join(values)}, but the args have other values: "
                f"{_as_stated(evidence, found, keys)}. Correct the config."
            )
            statements = evidence.stated.statements
            _doubt(evidence, message, (statements[key].key for key in group if key in statements), strict=strict)
    if _CENTRED in differing:
        warn(
            f"The checkpoint has {_as_stated(evidence, found, [_CENTRED])}, unlike {model.family.model_type}. So the "
            f"weights of its norms change by {'+1' if found[_CENTRED] else '-1'}, and are rounded to their dtype."
        )
    if _LATENT_EPSILON in differing:
        warn(
            f"The latent norms have the epsilon {found[_LATENT_EPSILON]}, and transformers always takes 1e-06. "
            "Compare the logits."
        )


class _Gaps(NamedTuple):
    """How far a checkpoint's tensors are from a model's."""

    lacking: list[Weight]
    unexplained: int
    misshapen: int


def _gaps(evidence: Evidence, model: Model) -> _Gaps:
    tensors = packed_tensors(model, naming(model), evidence.shapes)
    found = {(weight.role, weight.kind) for stored in tensors.values() for weight in stored.weights}
    needed = {(w.role, w.kind): w for s in model.sections if s.name in ("text", "layer") for w in s.weights}
    lacking = [weight for key, weight in needed.items() if key not in found] if evidence.looks_whole else []
    in_layers = {name: stored for name, stored in tensors.items() if stored.cells[0].layer is not None}
    misshapen = sum(stored.shape != evidence.shapes[name] for name, stored in in_layers.items())
    return _Gaps(lacking, len(evidence.shapes) - len(tensors), misshapen)


def _check_complete(evidence: Evidence, model: Model) -> None:
    lacking = _gaps(evidence, model).lacking
    if called_for := [w for w in lacking if w.kind == "bias" or w.role.endswith("_norm")]:
        raise ReshardError(
            f"The config of {model.family.model_type} calls for {some(f'{w.hf}.{w.kind}' for w in called_for)} that "
            "the checkpoint lacks. Use the config of this very model."
        )
    if lacking:
        warn(
            f"The checkpoint has no weights for {some(w.hf for w in lacking)}, so the model is not complete. "
            "Check the filters and the config, or add --fill-from."
        )
    if not model.tied and evidence.has(MEGATRON_EMBEDDING) and not evidence.has("output_layer.weight"):
        raise ReshardError(LACKS_HEAD)


class _Candidate(NamedTuple):
    model: Model
    expected: Settings
    differing: list[str]


def _guessed_config(evidence: Evidence) -> HfConfig:
    """That of the first family which has just these tensors and these settings."""
    if evidence.has("patch_embed.proj.weight"):
        raise ReshardError("Megatron's settings do not describe a vision tower. Give the model's config with --config.")
    sizes = {own: evidence.changes[key] for own, key in _HF_SIZES.items() if key in evidence.changes}
    given = {"share_embeddings_and_output_weights": not evidence.has("output_layer.weight")} | sizes
    given |= evidence.stated.values
    if window := Config(evidence.changes).size("sliding_window", default=0, least=0):
        given["window_size"] = [window - 1, 0]
    for key in ("num_layers", "hidden_size", "num_attention_heads"):
        if given.get(key) is None:
            evidence.scope.value(f"given({_HF_SIZES.get(key, key)!r}, {key!r})")  # it says where the size can be given
    found = in_effect(given)

    def distance(candidate: _Candidate) -> tuple[int, int, int]:
        gaps = _gaps(evidence, candidate.model)
        return len(gaps.lacking) + gaps.unexplained, len(candidate.differing), gaps.misshapen

    candidates = list(_candidates(evidence, found))
    fitting = (candidate for candidate in candidates if not candidate.differing and not any(distance(candidate)))
    model, expected, differing = next(fitting, None) or min(candidates, key=distance)
    if differing and "model_type" not in evidence.changes:
        fix = "No family that can be told from its settings fits it better. Give its config with --config."
        raise _refusal(evidence, model, expected, found, differing, fix)
    if beyond := dialect_of(model).departures(model):
        raise ReshardError(
            f"transformers would compute this {model.family.model_type} with {'; '.join(beyond)}, unlike Megatron. "
            "To accept that, give its config with --config."
        )
    for own, key in _ASSUMED.items():
        if own not in given and key not in evidence.changes and key in model.whole.values:
            evidence.scope.assumed[key] = found[own]
    return dict(model.whole.values)


def _candidates(evidence: Evidence, found: Settings) -> Iterator[_Candidate]:
    scope, named = evidence.scope, evidence.changes.get("model_type")
    vocab = evidence.changes.get("vocab_size") or trained_rows(evidence.own, evidence.rows)
    common = {
        "vocab_size": vocab or scope.value(f"given('vocab_size', assume=shape('*{MEGATRON_EMBEDDING}')[0])"),
        "max_position_embeddings": scope.value("given('max_position_embeddings', 'seq_length', assume=4096)"),
        "pad_token_id": None,  # some families have a default that lies beyond a small vocabulary
    }
    predicting = {match[1] for name in evidence.shapes if (match := re.match(r"mtp\.layers\.(\d+)\.", name))}

    def candidate(name: str) -> _Candidate:
        family, dialect = _declared(name)
        config = {"architectures": [family.architecture], "model_type": name, **common, **dialect.config(found)}
        config |= {extra.count: len(predicting) for extra in family.extras if hasattr(extra, "count")}
        model = Model(family, config)
        expected = in_effect(dialect.settings(model))
        return _Candidate(
            model, expected, [key for key in _differences(expected, found, model) if key != _LATENT_EPSILON]
        )

    first, *others = [str(named)] if named else TOLD_BY_SETTINGS
    yield candidate(first)  # any error in the sizes shows here
    for name in others:
        with suppress(ReshardError):  # such as a family with experts, for settings without
            yield candidate(name)
