"""What a checkpoint's config says of its quantisation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeGuard

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.documents import parse_document
from reshard.sharding.box import Shape

Settings = Mapping[str, Any]

KEY = "quantization_config"
_KEYS = (KEY, "compression_config")  # compressed-tensors once used the second
# Older quantisers leave config.json alone, and write a file of their own.
_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_SIGNS = {"quant_algo": "modelopt", "weight_block_size": "fp8"}  # keys that tell a method which is not named


def section(settings: Settings, key: str) -> Settings:
    """Empty if it is absent, or is no table."""
    return part if isinstance(part := settings.get(key), Mapping) else {}


def is_length(value: object) -> TypeGuard[int]:
    """Whether a config's value can be the length of a block."""
    return type(value) is int and 0 < value < 1 << 31


def stated_blocks(*values: object) -> list[Shape]:
    """The one block that these values of a config make, or none if they are not two lengths."""
    lengths = tuple(filter(is_length, values))
    return [lengths] if len(lengths) == len(values) == 2 else []


def settings_of(checkpoint: Checkpoint) -> Settings:
    """Empty if the checkpoint claims no quantisation. Otherwise ``quant_method`` is there, as lower-case text."""
    config = checkpoint.config() or {}
    for holder in (config, section(config, "text_config")):
        for key in _KEYS:
            if settings := section(holder, key):
                implied = (method for sign, method in _SIGNS.items() if sign in settings)
                return _with_method(settings, next(implied, "unnamed"))
    for file, method in _FILES.items():
        if file in checkpoint.assets:
            return _with_method(parse_document(checkpoint.assets[file]().read(), file), method)
    return {}


def _with_method(settings: Settings, default: str) -> Settings:
    return {**settings, "quant_method": str(settings.get("quant_method") or default).lower()}


def without_settings(checkpoint: Checkpoint) -> Checkpoint:
    def stripped(config: Settings) -> dict[str, Any]:
        inner = {"text_config": stripped(text)} if (text := section(config, "text_config")) else {}
        return {key: value for key, value in config.items() if key not in _KEYS} | inner

    checkpoint = replace(checkpoint, assets={key: read for key, read in checkpoint.assets.items() if key not in _FILES})
    config = checkpoint.config() or {}
    return checkpoint if stripped(config) == config else checkpoint.with_config(stripped(config))
