"""What an adapter's tensors are, by their names. Below ``base_model.model.``, a PeftModel and its folder have:

::

    in memory                               in adapter_model.safetensors
    q.lora_A.default.weight                 q.lora_A.weight                 a factor
    q.lora_magnitude_vector.default.weight  q.lora_magnitude_vector         DoRA's length of each output
    q.base_layer.weight                     the same, if it is saved        the model's own
    head.modules_to_save.default.weight     head.weight                     a trained copy
    head.original_module.weight             not saved                       what that was copied from
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.errors import ReshardError
from reshard.text import some
from reshard.transforms.lora.config import LoraConfig

PREFIX = "base_model.model."

_ADAPTER = r"(?:\.(?P<adapter>(?!weight$|bias$)[^.]+))?"
_LORA = re.compile(
    rf"(?P<holder>.+)\.lora_(?P<part>(?:embedding_)?[AB]|magnitude_vector){_ADAPTER}(?:\.(?P<leaf>weight|bias))?"
)
_TOKENS = re.compile(rf"(?P<module>.+)\.token_adapter\.trainable_tokens_(?P<part>delta|original){_ADAPTER}")
_COPY = re.compile(r"(?P<module>.+)\.modules_to_save\.(?:(?P<adapter>[^.]+)\.)?(?P<rest>.+)")
_WRAPPER = re.compile(r"\.(?:base_layer|token_adapter|original_module)(?=\.)")


class Factors(NamedTuple):
    """The update of one weight is ``b @ a``, times a scale."""

    a: Tensor
    b: Tensor
    of_embedding: bool
    magnitude: Tensor | None
    bias: Tensor | None


@dataclass
class Adapter:
    """All but ``saved`` go by the names of the model without its adapter."""

    config: LoraConfig
    location: str
    prefix: str  # of its stored names
    is_in_memory: bool  # whether those have the adapter's own name in them
    factors: dict[str, list[Factors]] = field(default_factory=dict)  # by module, for its parameters in their order
    weights: dict[str, Tensor] = field(default_factory=dict)  # the model's own: trained biases, or all of it
    copies: dict[str, Tensor] = field(default_factory=dict)
    tokens: dict[str, Tensor] = field(default_factory=dict)  # by module: new rows for some tokens
    saved: dict[str, str] = field(default_factory=dict)  # for stored names, those in an adapter's folder
    stored: dict[str, str] = field(default_factory=dict)  # the stored name of each of ``weights``

    @property
    def tensors(self) -> list[Tensor]:
        all_factors = chain.from_iterable(self.factors.values())
        return [part for factors in all_factors for part in factors if isinstance(part, Tensor)]

    @property
    def holds_its_model(self) -> bool:
        """As a whole training checkpoint does. An adapter's folder has at most the embeddings and the biases."""
        return self.is_in_memory and _holders(self.weights).issuperset(self.factors)

    def without(self, left_out: Collection[str], kept: Collection[str]) -> Adapter:
        """Without what it would change only of the weights that are left out. Those may lie under any key."""
        endings = _endings(left_out) - (others := _endings(kept))
        holders = _holders(endings) - _holders(others)
        return replace(
            self,
            factors={module: own for module, own in self.factors.items() if module not in holders},
            tokens={module: rows for module, rows in self.tokens.items() if module not in holders},
            weights={name: tensor for name, tensor in self.weights.items() if name not in endings},
            copies={name: tensor for name, tensor in self.copies.items() if name not in endings},
        )


def _holders(names: Iterable[str]) -> set[str]:
    """The modules that have a weight among these."""
    return {name.rpartition(".")[0] for name in names if not name.endswith("bias")}


def _endings(names: Iterable[str]) -> set[str]:
    """``a.b.c``, ``b.c`` and ``c`` of each."""
    return {name.split(".", skipped)[-1] for name in names for skipped in range(name.count(".") + 1)}


def holds_lora(checkpoint: Checkpoint) -> bool:
    return any(".lora_" in name and _LORA.fullmatch(name) for name in checkpoint.tensors)


def adapter_in(checkpoint: Checkpoint, config: LoraConfig, key: str = "") -> Adapter:
    """The checkpoint may be an adapter's folder, or hold a PeftModel under any key, beside an optimizer.

    A model into which an adapter was injected has no PeftModel around it. ``key`` says where such a one lies.
    """
    prefix, names = _below_peft_model(checkpoint, key)
    adapter = Adapter(config, checkpoint.location, prefix, bool(_adapter_name(checkpoint, names.values())))
    parts: dict[str, dict[str, Tensor]] = {}
    for stored, name in names.items():
        tensor, saved = checkpoint.tensors[stored], None
        if found := _LORA.fullmatch(name):
            part = "bias" if found["leaf"] == "bias" else found["part"]
            parts.setdefault(found["holder"], {})[part] = tensor
            leaf = f".{found['leaf']}" if found["part"] in ("A", "B") else ""
            saved = f"{found['holder']}.lora_{found['part']}{leaf}"
        elif found := _TOKENS.fullmatch(name):
            if found["part"] == "delta":
                adapter.tokens[found["module"]] = tensor
                saved = f"{found['module']}.token_adapter.trainable_tokens_delta"
        elif found := _COPY.fullmatch(name):
            adapter.copies[saved := f"{found['module']}.{found['rest']}"] = tensor
        elif ".lora_" in name:
            raise ReshardError(f"{stored!r} belongs to a kind of LoRA that reshard does not know. Merge it with PEFT.")
        elif (plain := _WRAPPER.sub("", name)) == name and config.copies(name):
            adapter.copies[saved := name] = tensor
        else:
            adapter.weights[plain], adapter.stored[plain] = tensor, stored
            trained = config.bias == "all" or (config.bias == "lora_only" and name.endswith(".base_layer.bias"))
            saved = name if trained and name.endswith(".bias") and ".original_module." not in name else None
        if saved:
            adapter.saved[stored] = PREFIX + saved

    # Each further parameter of one module gets a wrapper around the last, so the longest name is the first one's.
    for holder in sorted(parts, key=lambda holder: -holder.count(".base_layer")):
        module = re.sub(r"(\.base_layer)+$", "", holder)
        adapter.factors.setdefault(module, []).append(_factors(holder, parts[holder], config))
    if not adapter.factors:
        raise ReshardError(
            f"{checkpoint.location} holds no LoRA factors, only {some(checkpoint.names, 3) or 'a config'}. "
            "Give a folder that PEFT has saved, or the checkpoint of a PeftModel."
        )
    return adapter


def _below_peft_model(checkpoint: Checkpoint, key: str) -> tuple[str, dict[str, str]]:
    names = [name for name in checkpoint.tensors if name not in checkpoint.roles.states]
    prefixes = {name[: name.index(PREFIX)] + PREFIX for name in names if PREFIX in name and _LORA.fullmatch(name)}
    if len(prefixes) > 1:
        raise ReshardError(
            f"{checkpoint.location} holds several models with adapters: {some(sorted(prefixes))}. Take one with "
            "--include, or in an export with --model."
        )
    prefix = prefixes.pop() if prefixes else key
    return prefix, {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}


def _adapter_name(checkpoint: Checkpoint, names: Iterable[str]) -> str:
    if len(adapters := sorted({found["adapter"] or "" for found in map(_LORA.fullmatch, names) if found})) > 1:
        raise ReshardError(
            f"{checkpoint.location} holds several adapters: {some(map(repr, adapters))}. Leave out all but one, as in "
            f"--exclude '*.{adapters[-1]}*'."
        )
    return "".join(adapters)


def _factors(holder: str, parts: dict[str, Tensor], config: LoraConfig) -> Factors:
    if holder.endswith(".base_layer.out_proj"):
        raise ReshardError(f"The adapter wraps a MultiheadAttention ({holder}), which reshard cannot merge. Use PEFT.")
    of_embedding = "embedding_A" in parts or "embedding_B" in parts
    a, b = ("embedding_A", "embedding_B") if of_embedding else ("A", "B")
    expected = {a, b}
    if config.use_dora:
        expected.add("magnitude_vector")
    if config.lora_bias and not of_embedding:
        expected.add("bias")
    if parts.keys() != expected:
        raise ReshardError(
            f"Of {holder} the adapter holds {some(sorted(parts))}, but its config calls for {some(sorted(expected))}. "
            "Use the whole adapter, and the config that it was trained with."
        )
    for part, tensor in parts.items():
        if not tensor.dtype.is_castable or 0 in tensor.shape or (part in (a, b) and len(tensor.shape) < 2):
            raise ReshardError(
                f"The lora_{part} of {holder} is {tensor.dtype} {list(tensor.shape)}, which is no factor. If ZeRO-3 or "
                "FSDP saved it without gathering it, use 'reshard export' on the training checkpoint."
            )
    return Factors(parts[a], parts[b], of_embedding, parts.get("magnitude_vector"), parts.get("bias"))
