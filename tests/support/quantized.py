"""Quantised weights in each scheme, with the values that the scheme's own library makes of them."""

from typing import NamedTuple

import pytest
import torch

pytest.importorskip("compressed_tensors", reason="compressed-tensors needs torch 2.10")

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert import AutoAWQConverter, FP8BlockDequantizer, ModelOptNvfp4Converter
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.support.sharding import save_model

FP8 = torch.float8_e4m3fn
FP8_SETTINGS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


class Layer(NamedTuple):
    tensors: dict  # by their names within the module
    settings: dict
    plain: torch.Tensor


def weights(*shape, dtype=torch.float32):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""
    spread = torch.rand(*shape[:-1], 1).add(0.1) * torch.rand(shape[-1]).add(0.1)
    return (torch.randn(shape) * spread * 0.1).to(dtype)


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int64).int()


def fp8_block(rows, columns, block=(128, 128)):
    scales = torch.rand(-(-rows // block[0]), -(-columns // block[1])) * 1e-3 + 1e-5
    tensors = {"weight": (weights(rows, columns) * 500).clamp(-448, 448).to(FP8), "weight_scale_inv": scales}
    converter = FP8BlockDequantizer(weight_block_size=block, dtype=torch.float32)
    plain = converter.process({f"m.{name}": tensor for name, tensor in tensors.items()})["m.weight"]
    return Layer(tensors, FP8_SETTINGS | {"weight_block_size": list(block)}, plain)


def fp8_tensor(rows, columns):
    """As AutoFP8 and Mistral ship them."""
    codes, scale = fp8_block(rows, columns).tensors["weight"], torch.rand(()) * 1e-3
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    return Layer({"weight": codes, "weight_scale": scale}, settings, codes.float() * scale)


def microscaled(rows, columns, *, fp4):
    """DeepSeek-V4's experts, and MXFP8 under the method fp8."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = words(rows, columns // 8).view(torch.int8) if fp4 else fp8_block(rows, columns).tensors["weight"]
    scales = torch.randint(115, 125, (rows, columns // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    plain = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return Layer({"weight": codes, "scale": scales}, FP8_SETTINGS | {"scale_fmt": "ue8m0"}, plain)


def scheme_of(preset):
    if isinstance(preset, str):
        return preset_name_to_scheme(preset, ["Linear"])
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**preset))


def compress(weight, preset, format, global_scale=None):
    args, tensors = scheme_of(preset).weights, {"weight": weight}
    height, width = args.block_structure or (1, args.group_size or weight.shape[1])
    if args.strategy == "tensor":
        height = len(weight)
    blocks = weight.reshape(len(weight) // height, height, -1, width)
    if args.strategy == "tensor_group":
        global_scale = generate_gparam(weight.min(), weight.max()) if global_scale is None else global_scale
        tensors["weight_global_scale"] = global_scale
    bounds = (blocks.amin((1, 3)), blocks.amax((1, 3))) if args.strategy != "tensor" else weight.aminmax()
    tensors["weight_scale"], zeros = calculate_qparams(*bounds, args, global_scale=global_scale)
    if not args.symmetric:
        tensors["weight_zero_point"] = zeros
    return BaseCompressor.get_value_from_registry(format).compress(tensors, scheme_of(preset))


def decompress(tensors, preset, format):
    return BaseCompressor.get_value_from_registry(format).decompress(tensors, scheme_of(preset))["weight"]


def compressed(rows, columns, preset, format):
    tensors = compress(weights(rows, columns), preset, format)
    config = QuantizationConfig(config_groups={"group_0": scheme_of(preset)}, format=format)
    return Layer(tensors, config.model_dump(mode="json"), decompress(tensors, preset, format))


def modelopt_nvfp4(rows, columns):
    ours = compress(weights(rows, columns), "NVFP4A16", "nvfp4-pack-quantized")
    overall = 1 / ours["weight_global_scale"].reshape(())
    tensors = {"weight": ours["weight_packed"], "weight_scale": ours["weight_scale"], "weight_scale_2": overall}
    theirs = ModelOptNvfp4Converter().process({f"m.{name}": tensor for name, tensor in tensors.items()})
    plain = decompress({name[2:]: tensor for name, tensor in theirs.items()}, "NVFP4A16", "nvfp4-pack-quantized")
    return Layer(tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, plain)


def awq(rows, columns, group=32):
    scales = (torch.rand(columns // group, rows) * 0.01).half()
    tensors = {"qweight": words(columns, rows // 8), "qzeros": words(columns // group, rows // 8), "scales": scales}
    theirs = AutoAWQConverter(group_size=group).process({f"m.{name}": tensor for name, tensor in tensors.items()})
    preset = {"num_bits": 4, "symmetric": False, "group_size": group}
    plain = decompress({name[2:]: tensor for name, tensor in theirs.items()}, preset, "pack-quantized")
    return Layer(tensors, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}, plain)


def _bit_stream(codes, bits):
    """Each row as one long number, in words of 32 bits."""
    stream = (codes[..., None] >> torch.arange(bits) & 1).reshape(len(codes), -1, 32)
    return (stream << torch.arange(32)).sum(-1).int()


def gptq(rows, columns, bits=4, group=32, *, reordered=False, format="gptq"):
    """From its definition, as GPTQ's libraries are too heavy for the default tests. test_libraries.py runs one."""
    size = columns if group == -1 else group
    groups = torch.arange(columns) // size
    groups = groups[torch.randperm(columns)] if reordered else groups
    codes, zeros = torch.randint(2**bits, (rows, columns)), torch.randint(2**bits, (-(-columns // size), rows))
    scales = (torch.rand(zeros.shape) * 0.01).half()
    tensors = {
        "qweight": _bit_stream(codes, bits).T,
        "qzeros": _bit_stream(zeros - int(format == "gptq"), bits),
        "scales": scales,
        "g_idx": groups.int(),
    }
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": reordered}
    return Layer(
        tensors, settings | {"checkpoint_format": format}, (codes - zeros[groups].T) * scales[groups].T.float()
    )


def _integers(**args):
    return lambda *shape: compressed(*shape, args, "pack-quantized")


def _preset(name, format):
    return lambda *shape: compressed(*shape, name, format)


LAYERS = {
    "fp8-block": fp8_block,
    "fp8-small-blocks": lambda *shape: fp8_block(*shape, block=(32, 64)),
    "fp8-tensor": fp8_tensor,
    "fp8-mx": lambda *shape: microscaled(*shape, fp4=False),
    "fp8-with-fp4-experts": lambda *shape: microscaled(*shape, fp4=True),
    "ct-fp8-tensor": _preset("FP8", "float-quantized"),
    "ct-fp8-channel": _preset("FP8_DYNAMIC", "float-quantized"),
    "ct-fp8-block": _preset("FP8_BLOCK", "float-quantized"),
    "ct-mxfp8": _preset("MXFP8A16", "mxfp8-quantized"),
    "ct-int8": _preset("W8A8", "int-quantized"),
    "ct-int8-asymmetric": lambda *shape: compressed(
        *shape, {"strategy": "channel", "symmetric": False}, "int-quantized"
    ),
    "ct-mxfp4": _preset("MXFP4A16", "mxfp4-pack-quantized"),
    "ct-nvfp4": _preset("NVFP4A16", "nvfp4-pack-quantized"),
    "ct-w4": _preset("W4A16", "pack-quantized"),
    "ct-w4-asymmetric": _preset("W4A16_ASYM", "pack-quantized"),
    "ct-w8-channel": _integers(num_bits=8, strategy="channel"),
    "ct-w4-tensor": _integers(num_bits=4, strategy="tensor", symmetric=False),
    **{f"ct-w{bits}": _integers(num_bits=bits, group_size=32, symmetric=False) for bits in (2, 3, 5, 6, 7)},
    "modelopt-nvfp4": modelopt_nvfp4,
    "awq": awq,
    **{f"gptq-{bits}": lambda *shape, bits=bits: gptq(*shape, bits) for bits in (2, 3, 4, 8)},
    "gptq-reordered": lambda *shape: gptq(*shape, reordered=True),
    "gptq-v2-one-group": lambda *shape: gptq(*shape, group=-1, format="gptq_v2"),
}


def save_layers(folder, layers, config=None, others=None):
    """``layers`` by module. With ``config=False`` the folder has none."""
    tensors = {
        f"{module}.{name}": t.detach().clone() for module, layer in layers.items() for name, t in layer.tensors.items()
    }
    settings = {"quantization_config": next(iter(layers.values())).settings, "dtype": "bfloat16"}
    return save_model(folder, tensors | (others or {}), None if config is False else settings | (config or {}))


def assert_within_a_step(found, expected):
    """Of the coarser of the two dtypes."""
    coarser = max(torch.finfo(found.dtype), torch.finfo(expected.dtype), key=lambda info: info.eps)
    torch.testing.assert_close(found.double(), expected.double(), rtol=coarser.eps, atol=coarser.tiny * coarser.eps)
