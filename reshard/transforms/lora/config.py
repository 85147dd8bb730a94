"""An adapter's settings. No shape shows alpha, so nothing can be merged without them."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from reshard.errors import ReshardError
from reshard.text import brief

ADAPTER_CONFIG = "adapter_config.json"

T = TypeVar("T")
Rank = Annotated[int, msgspec.Meta(gt=0)]

# They choose the modules, which the tensors' names tell too, or matter only while training.
_WITHOUT_EFFECT = re.compile(
    r"peft_type|auto_mapping|base_model_name_or_path|revision|inference_mode|lora_dropout|runtime_config"
    r"|exclude_modules|layers_(to_transform|pattern)|megatron_core|qalora_group_size"
    r"|merge_weights|(loftq|eva|corda|astra|lora_ga)_config"
)
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")


class LoraConfig(msgspec.Struct, frozen=True):
    r: Rank
    lora_alpha: float
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    lora_bias: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    modules_to_save: list[str] | None = None
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True
    task_type: str | None = None
    peft_version: str | None = None

    @staticmethod
    def parse(settings: Mapping[str, Any], file: str) -> "LoraConfig":
        """Refuses every other kind of adapter, and every variant of LoRA that is not a plain sum."""
        if (kind := settings.get("peft_type", "LORA")) != "LORA":
            raise ReshardError(f"{file} describes an adapter of type {brief(kind)}, and only LORA is known. Use PEFT.")
        for key, value in settings.items():
            if value and key not in LoraConfig.__struct_fields__ and not _WITHOUT_EFFECT.fullmatch(key):
                raise ReshardError(
                    f"{file} sets {key!r}, a kind of LoRA that reshard does not know. Merge it with PEFT or, if the "
                    "setting has no bearing on the weights, take it out of the file."
                )
        try:
            config = msgspec.convert(settings, LoraConfig)
            config._compile_patterns()
        except (msgspec.ValidationError, re.error, OverflowError, RecursionError) as error:
            raise ReshardError(f"{file} is no config of a LoRA adapter ({error}). Correct the file.") from None
        if not all(map(math.isfinite, (config.lora_alpha, *(config.alpha_pattern or {}).values()))):
            raise ReshardError(f"{file} has an alpha that is not a finite number. Correct the file.")
        return config

    def _compile_patterns(self) -> None:
        for pattern in (*(self.rank_pattern or ()), *(self.alpha_pattern or ())):
            _ending(pattern)
        if isinstance(self.target_modules, str):
            re.compile(self.target_modules)

    def rank(self, key: str) -> int:
        return _by_pattern(self.rank_pattern, key, self.r)

    def scale(self, key: str) -> float:
        """``key`` names a module, or else one of ``target_parameters``."""
        rank = self.rank(key)
        return _by_pattern(self.alpha_pattern, key, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def changes_the_base(self) -> bool:
        """PiSSA and its like take the adapter's first value out of the weights, and train on what is left."""
        init = self.init_lora_weights
        return isinstance(init, str) and init.lower() not in _INITS_THAT_KEEP_THE_BASE

    def took_rows_for_inputs(self, are_inputs: bool) -> bool:
        """Whether PEFT took the rows of a stack of experts for its inputs, given whether they are.

        Before 0.19 it always did. 0.19.0 took them the wrong way round, and later versions follow the model.
        """
        found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", self.peft_version or "")
        if found and (version := tuple(map(int, found.groups()))) <= (0, 19, 0):
            return version < (0, 19, 0) or not are_inputs
        return are_inputs

    def copies(self, name: str) -> bool:
        """Whether a tensor lies in a module of which the adapter has trained a whole copy."""
        return any(f".{module}." in f".{name}" for module in self.modules_to_save or ())

    def targets_module(self, name: str) -> bool:
        """True also where only the model could tell."""
        targets = self.target_modules
        if not targets or targets == "all-linear" or self.ensure_weight_tying:
            return True
        if isinstance(targets, str):
            return bool(re.fullmatch(targets, name))
        return any(f".{name}".endswith(f".{ending}") for ending in targets)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{ending}") for ending in self.target_parameters or ())

    def tokens_of(self, module: str) -> list[int] | None:
        indices = self.trainable_token_indices
        if isinstance(indices, dict):
            return next((own for ending, own in indices.items() if module.endswith(ending)), None)
        return indices


def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})")


def _by_pattern(values: Mapping[str, T] | None, key: str, default: T) -> T:
    return next((value for pattern, value in (values or {}).items() if _ending(pattern).fullmatch(key)), default)
