"""``megatron-to-hf`` and ``hf-to-megatron``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.errors import ReshardError, warn
from reshard.models.families.dialect import dialect_of
from reshard.models.families.family import Model
from reshard.models.families.features import Settings
from reshard.models.frameworks.megatron import hybrid, names
from reshard.models.frameworks.megatron.evidence import Evidence
from reshard.models.frameworks.megatron.identify import describe, identify
from reshard.models.frameworks.megatron.settings import as_args, has_flag_for_activation, in_effect
from reshard.models.frameworks.megatron.vocabulary import padded_rows, warn_of_trimmed_rows
from reshard.models.names import EXTRA_STATE, MEGATRON_EMBEDDING
from reshard.models.naming import Naming, packed_tensors
from reshard.models.translation import translate
from reshard.sharding.box import Shape
from reshard.transforms.moves import Move
from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.scope import Configs, Scope

_NO_WEIGHTS = (f".{EXTRA_STATE}", ".local_tokens_per_expert")  # FP8's scaling history, and one batch's counts
_UNSTACKED = "hetereogenous_dist_checkpoint"  # as Megatron spells it
_LOCAL_BY_DEFAULT = ("mixtral", "qwen2_moe", "qwen3_moe")  # as release 0.1.0 wrote them


def recognises(checkpoint: Checkpoint, configs: Configs) -> bool:
    """Only Megatron has these names. If its model is no declared family, the recipe says why."""
    inner = [name.removeprefix(names.LANGUAGE_MODEL) for name in checkpoint.tensors]
    return MEGATRON_EMBEDDING in inner and any(name.startswith("decoder.layers.") for name in inner)


def to_hf(run: Run) -> None:
    run.move([Move((name,), ()) for name in run.checkpoint.names if any(part in name for part in _NO_WEIGHTS)])
    if hybrid.is_hybrid(run):
        hybrid.join_layers(run)
    evidence = Evidence.of(run)
    model, settings = identify(evidence, strict=run.strict)
    rows = evidence.rows or model.axes["vocab"].units
    warn_of_trimmed_rows(evidence.options, model, rows)
    if not run.has(CONFIG):
        run.write(CONFIG, {**model.whole.values, "torch_dtype": run.scope.value("dtype('*embeddings.weight', '*')")})
    translate(run, model, _with_values(names.naming(model), model, settings, rows), model.hf)


def from_hf(run: Run) -> None:
    evidence, scope = Evidence.of(run), run.scope
    model, settings = describe(evidence)
    if beyond := [*dialect_of(model).beyond_megatron(model), *_beyond_flags(model, settings)]:
        warn(f"Megatron's args have no place for {'; '.join(beyond)}. Set that up in the training job.")

    as_hybrid, layers = _wants_hybrid(scope, model, settings), _implementation(scope, model)
    alike = settings.get("moe_layer_freq", 1) == 1 and "linear_attention_freq" not in settings and not as_hybrid
    stacked = scope.value(f"given('stack_layers', default=not enabled('{_UNSTACKED}'))") and alike
    rows = padded_rows(evidence.options, model)
    if not run.has("args"):
        args = as_args(settings) | _sizes_beside_settings(model, evidence.shapes, rows) | {"transformer_impl": layers}
        args |= hybrid.hybrid_settings(model) if as_hybrid else {_UNSTACKED: True} if alike and not stacked else {}
        run.write("args", {key: value for key, value in args.items() if value is not None})
    # Older releases of transformers saved this table, which follows from the config.
    run.move([Move((name,), ()) for name in evidence.shapes if name.endswith(".rotary_emb.inv_freq")])
    naming = names.naming(model, local=layers == "local", stacked=stacked)
    translate(run, model, model.hf, _with_values(naming, model, in_effect(settings), rows))
    if as_hybrid:
        hybrid.split_layers(run)


def _wants_hybrid(scope: Scope, model: Model, settings: Settings) -> bool:
    wanted = bool(scope.value("enabled('is_hybrid_model', 'hybrid_layer_pattern')"))
    if wanted and (model.has("kv_up") or settings.get("window_size") or settings.get("no_rope_freq")):
        raise ReshardError(
            "is_hybrid_model is not supported with latent attention, windows or layers without rope. Leave it out."
        )
    return wanted


def _implementation(scope: Scope, model: Model) -> str | None:
    """Megatron's ``transformer_impl``, if the names depend on it."""
    if not names.names_depend_on_layers(model):
        return None
    default = "local" if model.family.model_type in _LOCAL_BY_DEFAULT else "transformer_engine"
    return str(scope.value(f"given('transformer_impl', assume={default!r})"))


def _with_values(naming: Naming, model: Model, settings: Settings, rows: int) -> Naming:
    dialect = dialect_of(model)
    hf, in_pairs = in_effect(dialect.settings(model)), model.config.on(dialect.rope.in_pairs)
    return names.with_values(naming, model, settings, hf=hf, in_pairs=in_pairs, rows=rows)


def _sizes_beside_settings(model: Model, shapes: Mapping[str, Shape], rows: int) -> Settings:
    cells = (stored.cells[0] for stored in packed_tensors(model, model.hf, shapes).values())
    predicting = {cell.layer for cell in cells if cell.section == "mtp_layer"}
    return {
        "vocab_size": model.axes["vocab"].units,
        "padded_vocab_size": rows,
        "max_position_embeddings": model.config.size("max_position_embeddings", default=4096),
        "mtp_num_layers": len(predicting) or None,
    }


def _beyond_flags(model: Model, settings: Settings) -> Iterator[str]:
    """Where one of Megatron's flags does more or less than the model needs."""
    if len({model.has(role, "bias") for role in ("o", "down", "expert_down", "kv_up") if model.has(role)}) > 1:
        yield "biases in only some of the linear layers"
    if model.has("kv_up") and model.has("q"):
        yield "latent attention that norms its keys and values, but not its queries"
    if not has_flag_for_activation(settings):
        yield f"the activation {settings['activation_func']}"
