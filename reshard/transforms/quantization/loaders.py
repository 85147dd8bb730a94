"""What transformers and vLLM are known to get wrong, or to refuse, in a model that is quantised correctly."""

from collections.abc import Collection, Iterator, Mapping

from reshard.checkpoint.tensor import Tensor
from reshard.sharding.box import ceil_div
from reshard.text import some
from reshard.transforms.quantization.experts import LLAMA4, ONLY_STACKED
from reshard.transforms.quantization.projections import experts_of, fused_as
from reshard.transforms.quantization.scheme import Quantizer
from reshard.transforms.quantization.schemes.eight_bits import BLOCK, FP8_BLOCK, FP8_CHANNEL
from reshard.transforms.quantization.schemes.fp4 import MXFP4, NVFP4

_TRANSFORMERS = "transformers 5.27"


def limits_of_loaders(
    quantizer: Quantizer, family: str, quantized: Mapping[str, Tensor], staying: Collection[str]
) -> Iterator[str]:
    fused = set(map(_served_as, quantized))
    if parted := [name for name in staying if _served_as(name) in fused]:
        yield f"vLLM cannot load this: it fuses {some(parted, 3)} with layers that are quantised. Keep those too."
    if not family:
        return
    has_plain_experts = any(experts_of(name) and name.endswith(".weight") for name in staying)
    if any(map(experts_of, quantized)):
        if family in (LLAMA4 if quantizer.takes_stacks else ONLY_STACKED):
            other = FP8_CHANNEL if quantizer.takes_stacks else FP8_BLOCK
            yield (
                f"{_TRANSFORMERS} cannot load the experts of {family} in {quantizer.name}, though vLLM can. For "
                f"transformers, use {other.name}, or add --keep-dtype '*.experts.*'."
            )
        elif quantizer is NVFP4 and family not in LLAMA4:
            yield (
                f"{_TRANSFORMERS} ignores the global scales of experts in nvfp4, and so gives wrong results. vLLM "
                "reads them. For transformers, use mxfp4."
            )
    elif quantizer in (MXFP4, NVFP4) and family not in LLAMA4 and has_plain_experts:
        yield (
            f"{_TRANSFORMERS} cannot load {quantizer.name} beside experts that stay plain, though vLLM can. For "
            "transformers, use fp8-channel."
        )
    if quantizer is FP8_BLOCK and (fault := _fault_without_a_gpu(quantized)):
        yield (
            f"Without a GPU that has FP8, {_TRANSFORMERS} {fault}. To run it there, use --quantize fp8-channel "
            "instead, or --dequantize it first."
        )


def _served_as(name: str) -> str:
    return experts_of(name) or fused_as(name)


def _fault_without_a_gpu(quantized: Mapping[str, Tensor]) -> str | None:
    """It then takes a block to be the weight's size divided by the number of scales, and fails if that has a rest."""
    wrong = None
    for name, weight in quantized.items():
        for length, size in zip(weight.shape[-2:], BLOCK, strict=True):
            if length > size and length % size:
                cause = f"{name!r} is {list(weight.shape)}, and {length} is not a multiple of {size}"
                if length % ceil_div(length, size):
                    return f"cannot load this model: {cause}"
                wrong = wrong or f"gives wrong results for this model: {cause}"
        if len(weight.shape) > 2:
            wrong = wrong or f"misreads the scales of stacks of experts, such as {name!r}"
    return wrong
