"""``--dequantize``: each quantised weight as the plain model has it."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import DTYPES, DType
from reshard.checkpoint.tensor import main_dtype
from reshard.errors import ReshardError, warn
from reshard.text import count, some
from reshard.transforms.cast import cast
from reshard.transforms.moves import apply_moves
from reshard.transforms.quantization.claims import is_quantized
from reshard.transforms.quantization.coded import is_of_activations
from reshard.transforms.quantization.experts import as_the_plain_model_has_them
from reshard.transforms.quantization.schemes import SCHEMES, methods
from reshard.transforms.quantization.settings import Settings, section, settings_of, without_settings
from reshard.transforms.quantization.survey import survey, unknown_scheme


def dequantize(checkpoint: Checkpoint) -> Checkpoint:
    """In the model's own dtype. A later cast does not round them a second time."""
    settings = settings_of(checkpoint)
    if (scheme := unknown_scheme(settings)) and is_quantized(checkpoint):
        raise ReshardError(
            f"Cannot dequantise the scheme {scheme!r}: reshard knows {', '.join(methods())}. Use its own library, or "
            "leave --dequantize out to copy it bit for bit."
        )
    weights, unread = survey(checkpoint)
    for name, problem in unread.items():
        raise ReshardError(
            f"Cannot dequantise {name!r}: {problem}. Keep all tensors of its module, give the model's own config "
            "with --assets-from, or leave it out with --exclude."
        )
    if not weights:
        warn(f"{checkpoint.location} has no quantised weights, so --dequantize changes no tensor.")

    dtype = _model_dtype(checkpoint)
    plain = apply_moves(checkpoint, [w.replaced_by(cast(w.plain, dtype, w.name)) for w in weights])
    sides = ("weight_scale", "weight_scale_inv", ".scales", *_own_side_names(settings))
    for name in plain.tensors if settings else ():
        if name.endswith(sides):
            raise ReshardError(
                f"{name!r} holds scales, but no codes lie beside it, so the plain model would lack what it does. "
                "If it is only left over, leave it out with --exclude."
            )
    unused = [part.name for weight in weights for role, part in weight.parts.items() if is_of_activations(role)]
    unused += filter(is_of_activations, plain.tensors if settings else ())
    if unused:
        warn(f"Left out {count(len(unused), 'scale')} of activations, which a plain model lacks: {some(unused, 3)}.")
    return as_the_plain_model_has_them(without_settings(plain.without(set(unused))))


def _own_side_names(settings: Settings) -> list[str]:
    schemes = (scheme for scheme in SCHEMES if settings.get("quant_method") in scheme.methods)
    return [f".{name}" for scheme in schemes for name in scheme.side_names]


def plain_form(checkpoint: Checkpoint) -> Checkpoint | None:
    """For checks of its names and shapes. None if they are not known, as with a scheme that reshard does not read."""
    if not is_quantized(checkpoint):
        return checkpoint
    weights, unread = survey(checkpoint)
    if unread or not weights:
        return None
    plain = apply_moves(checkpoint, [weight.replaced_by(weight.plain) for weight in weights])
    return as_the_plain_model_has_them(plain.without(set(filter(is_of_activations, plain.tensors))))


def _model_dtype(checkpoint: Checkpoint) -> DType:
    """What the config says, or else what most of the weights that were never quantised have."""
    config = checkpoint.config() or {}
    for holder in (config, section(config, "text_config")):
        if (named := DTYPES.get(str(holder.get("dtype") or holder.get("torch_dtype")))) and named.is_castable:
            return named
    plain = (t for name, t in checkpoint.tensors.items() if t.dtype.is_castable and name.endswith(".weight"))
    return main_dtype(plain) or DTYPES["bfloat16"]
