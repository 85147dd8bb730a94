"""One module for each way to store a quantised weight. Its ``SCHEME`` says how to read it, and how to write it."""

from importlib import import_module

from reshard.transforms.quantization.scheme import Quantizer, Scheme

_MODULES = ("eight_bits", "fp4", "gpt_oss", "packed_integers", "gptq", "awq")  # the first that can read a weight does
SCHEMES: list[Scheme] = [import_module(f"{__name__}.{module}").SCHEME for module in _MODULES]


def methods() -> list[str]:
    """The values of ``quant_method`` that reshard reads."""
    return sorted({method for scheme in SCHEMES for method in scheme.methods})


def quantizers() -> dict[str, Quantizer]:
    """By the values of ``--quantize``."""
    return {quantizer.name: quantizer for scheme in SCHEMES for quantizer in scheme.quantizers}
