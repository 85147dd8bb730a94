"""``--quantize``: a model's projections and experts as codes and scales, chosen from the weights alone."""

from collections.abc import Callable, Sequence

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError, ReshardError, warn
from reshard.text import count, some
from reshard.transforms.moves import Move, apply_moves
from reshard.transforms.padding import unpadded
from reshard.transforms.quantization.claims import is_quantized
from reshard.transforms.quantization.coded import coded_weights_of
from reshard.transforms.quantization.experts import LLAMA4, ONLY_STACKED, is_stack, model_type, unstacking
from reshard.transforms.quantization.loaders import limits_of_loaders
from reshard.transforms.quantization.projections import (
    Kept,
    always_stays,
    experts_of,
    fused_as,
    is_projection,
    may_be_transposed,
)
from reshard.transforms.quantization.scheme import Quantizer
from reshard.transforms.quantization.schemes import quantizers
from reshard.transforms.quantization.schemes.gpt_oss import GPT_OSS_MXFP4
from reshard.transforms.quantization.settings import KEY, without_settings
from reshard.transforms.select import matching


def quantize(
    checkpoint: Checkpoint, scheme: str, keep: Sequence[str], stores_experts_apart: Callable[[str], bool]
) -> Checkpoint:
    """``stores_experts_apart`` says of a ``model_type`` whether its files have the experts one by one."""
    quantizer, family = _quantizer_named(scheme), model_type(checkpoint)
    if coded_weights_of(checkpoint.tensors) or is_quantized(checkpoint):
        raise ReshardError(f"{checkpoint.location} is quantised already. To change its scheme, add --dequantize.")
    kept = matching(keep, list(checkpoint.tensors), "--keep-dtype")
    if family == "gpt_oss":
        if quantizer.name != GPT_OSS_MXFP4.name:
            raise ReshardError(
                f"transformers loads gpt-oss's experts in mxfp4 only, and not in {quantizer.name}. Use mxfp4."
            )
        quantizer, chosen = GPT_OSS_MXFP4, [name for name in _stacks(checkpoint) if name not in kept]
    else:
        checkpoint, kept = _with_experts_apart(checkpoint, quantizer, kept, stores_experts_apart)
        chosen = _projections(checkpoint, kept, with_stacks=quantizer.takes_stacks)

    staying = _weights(checkpoint)
    # gpt-oss's stacks have their inputs on dim 1, as a matrix has.
    odd = {name for name in chosen if staying[name].shape[1] % quantizer.group}
    quantized = {name: staying.pop(name) for name in chosen if name not in odd}
    if not quantized:
        raise ReshardError(f"--quantize finds no weight to quantise: {_why_none(checkpoint, quantizer, kept, odd)}")
    if odd:
        warn(
            f"{quantizer.name} takes inputs in groups of {quantizer.group}, so these stay as they are: "
            f"{some(sorted(odd), 3)}."
        )
    for limit in limits_of_loaders(quantizer, family, quantized, staying):
        warn(limit)

    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in quantized.items():
        layers.setdefault(fused_as(name), {})[name] = tensor
    moves = [_replacing(*made) for fused in layers.values() for made in quantizer.encode(fused).items()]
    result = without_settings(apply_moves(checkpoint, moves))
    config, settings = result.config(), quantizer.settings(Kept.of(staying, quantized))
    return result if config is None else result.with_config({**config, KEY: settings})


def _quantizer_named(given: object) -> Quantizer:
    known = quantizers()
    if not isinstance(given, str) or (name := given.strip().lower().replace("_", "-")) not in known:
        raise InvalidError(f"Cannot quantise to {given!r}. Use one of {', '.join(known)}.")
    return known[name]


def _why_none(checkpoint: Checkpoint, quantizer: Quantizer, kept: set[str], odd: set[str]) -> str:
    family, weights = model_type(checkpoint), _weights(checkpoint)
    if odd:
        return f"no projection has a multiple of {quantizer.group} inputs. Use fp8-channel, which takes any size."
    if any(is_projection(name, family) for name in kept & weights.keys()):
        return "--keep-dtype matches every projection. Use a narrower pattern."
    if transposed := [name for name in weights if may_be_transposed(name, family)]:
        return (
            f"{transposed[0]!r} is named like GPT-2's Conv1D layers, and transformers runs these schemes only in "
            "Linear layers. To halve a float32 model, use --dtype bf16 instead. Models such as Llama, Qwen and OPT "
            "can be quantised."
        )
    return (
        f"it goes by Hugging Face's names, such as q_proj.weight, and these are {some(checkpoint.tensors, 3)}. Get "
        "those names with --recipe or --rename."
    )


def _stacks(checkpoint: Checkpoint) -> list[str]:
    return [name for name, tensor in _weights(checkpoint).items() if is_stack(name, tensor)]


def _with_experts_apart(
    checkpoint: Checkpoint, quantizer: Quantizer, kept: set[str], stores_experts_apart: Callable[[str], bool]
) -> tuple[Checkpoint, set[str]]:
    """With the new names of what is kept."""
    family, stacks = model_type(checkpoint), _stacks(checkpoint)
    known = ("", *LLAMA4, *(() if quantizer.takes_stacks else ONLY_STACKED))  # with no config, the names must do
    if not stacks or not (family in known or stores_experts_apart(family)):
        return checkpoint, kept
    also_kept = family in LLAMA4 and not quantizer.takes_stacks  # compressed-tensors takes all its experts apart
    modules = {experts_of(name) for name in stacks if also_kept or name not in kept}
    moves = {name: unstacking(checkpoint, name) for name in stacks if experts_of(name) in modules}
    parts = {part for name in kept & moves.keys() for part in moves[name].targets}
    return apply_moves(checkpoint, list(moves.values())), kept | parts


def _weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The model's matrices and stacks of them."""
    return {
        name: unpadded(tensor)
        for name, tensor in checkpoint.tensors.items()
        if (len(tensor.shape) == 2 and name.endswith(".weight")) or (len(tensor.shape) == 3 and "experts" in name)
        if tensor.dtype.is_castable and tensor.nbytes and name not in checkpoint.roles.states
    }


def _projections(checkpoint: Checkpoint, kept: set[str], *, with_stacks: bool) -> list[str]:
    family = model_type(checkpoint)
    weights = {name: tensor for name, tensor in _weights(checkpoint).items() if name not in kept}
    chosen = [
        name
        for name, tensor in weights.items()
        if is_projection(name, family) and (len(tensor.shape) == 2 or (with_stacks and is_stack(name, tensor)))
    ]
    if chosen and (unknown := sorted(name for name in weights.keys() - chosen if not always_stays(name))):
        warn(
            f"Left {count(len(unknown), 'weight')} unquantised, as reshard does not know them for linear projections: "
            f"{some(unknown, 3)}. To accept that, name them with --keep-dtype."
        )
    return chosen


def _replacing(name: str, by_suffix: dict[str, Tensor]) -> Move:
    return Move((name,), tuple(name + suffix for suffix in by_suffix), lambda _: list(by_suffix.values()))
