"""Holding a config's claim of quantisation against the tensors."""

from contextlib import suppress
from itertools import starmap

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.errors import ReshardError, warn
from reshard.transforms.quantization.coded import NEVER_CODES, coded_weights_of, is_of_activations
from reshard.transforms.quantization.projections import has_known_name
from reshard.transforms.quantization.settings import KEY, Settings, settings_of, without_settings


def encoded_names(checkpoint: Checkpoint) -> set[str]:
    """Codes and their side tensors. Where the scheme is unknown, all tensors of any module that could hold some."""
    tensors, settings = checkpoint.tensors, settings_of(checkpoint)
    names = {name for coded in coded_weights_of(tensors) if coded.sides for name in coded.names}
    if not settings:
        return names
    from reshard.transforms.quantization.survey import unknown_scheme

    names.update(filter(is_of_activations, tensors))
    if unknown_scheme(settings):
        modules = {
            name.rpartition(".")[0]
            for name, tensor in tensors.items()
            if not (tensor.dtype.is_castable and name.endswith((".weight", ".bias")))
        }
        names.update(name for name in tensors if name.rpartition(".")[0] in modules)
    return names


def is_quantized(checkpoint: Checkpoint) -> bool:
    """Whether the config says so, and the tensors bear it out."""
    return bool(settings_of(checkpoint)) and not is_stale(checkpoint)


def is_stale(checkpoint: Checkpoint) -> bool:
    """Whether the config says that the weights are quantised, and they are all plain floats."""
    tensors, settings = checkpoint.tensors, settings_of(checkpoint)
    if not settings or settings.get("format") == "dense":  # compressed-tensors' word for weights that stay floats
        return False
    return not (coded_weights_of(tensors) or any(starmap(_hints_at_codes, tensors.items())))


def _hints_at_codes(name: str, tensor: Tensor) -> bool:
    """Whether it could belong to a scheme that reshard does not know."""
    module, _, leaf = name.rpartition(".")
    if not tensor.dtype.is_castable:
        return tensor.dtype.name not in NEVER_CODES and len(tensor.shape) > 1
    is_extra = has_known_name(module) and leaf not in ("weight", "bias") and not module.endswith(".weight")
    return is_extra or is_of_activations(name)


def with_true_claims(checkpoint: Checkpoint) -> Checkpoint:
    """For a checkpoint that is about to be written. Drops a stale claim, and names a scheme that is only copied."""
    settings: Settings = {}
    with suppress(ReshardError):  # a config that cannot be read claims nothing, and is copied as any other file
        settings = settings_of(checkpoint)
    if not settings:
        return checkpoint
    if is_stale(checkpoint):
        warn(
            f"The weights are plain floats, but {CONFIG} says that they are quantised ({settings['quant_method']}). "
            f"Left out its {KEY}. To quantise them, add --quantize."
        )
        return without_settings(checkpoint)
    from reshard.transforms.quantization.survey import unknown_scheme

    if scheme := unknown_scheme(settings):
        warn(f"reshard does not know the quantisation scheme {scheme!r}. Its tensors are copied bit for bit.")
    return checkpoint
