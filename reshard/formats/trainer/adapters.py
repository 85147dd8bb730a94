"""PEFT's names for what it trains. In memory they hold the adapter's own name, which its files leave out."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError, parsing
from reshard.formats.pytorch.optimizer_keys import UnknownOrder, listed, shaped_like, state_of
from reshard.formats.pytorch.trees import Tree
from reshard.sharding.box import Shape
from reshard.text import natural_order
from reshard.transforms.lora.adapter import PREFIX
from reshard.transforms.lora.config import ADAPTER_CONFIG

_OWN = re.compile(r"\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector)(?:\.(weight|bias))?$")
_ADAPTER = re.compile(r"\.(modules_to_save\.)?default(?=\.|$)")
_UNKNOWN = re.compile(
    r"^prompt_(embeddings$|encoder\.embedding\.)|^base_model\..*\.lora_(embedding_)?[AB]\.(?!weight$|bias$)"
)
# In the order in which a LoRA layer makes them.
_PARTS = ("base_layer", "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")


def are_adapter_names(names: Collection[str]) -> bool:
    return bool(names) and all(name.startswith(PREFIX) for name in names)


def refuse_unknown(model: Checkpoint) -> None:
    """The Trainer would load a file with other names than it expects, and go on with a fresh adapter."""
    for name in filter(lambda name: _UNKNOWN.search(on_disk(name)), model.tensors):
        raise ReshardError(
            f"{name!r} of {model.location} is a learned prompt, or of an adapter that is not called 'default'. "
            "Such a run cannot be moved: resume it from its own folder."
        )


def on_disk(name: str) -> str:
    name = _ADAPTER.sub("", name)
    return name.removesuffix(".weight") if name.endswith(".lora_magnitude_vector.weight") else name


def names_in_memory(names: Iterable[str], trained: Iterable[str]) -> dict[str, str]:
    """The new names. ``trained`` are some names in memory, which an optimizer or the adapter's config gives."""
    known = {on_disk(name): name for name in trained}

    def with_adapter(match: re.Match[str]) -> str:
        last = match[2] or ("weight" if match[1] == "lora_magnitude_vector" else "")
        return f".{match[1]}.default.{last}".removesuffix(".")

    return {name: new for name in names if (new := known.get(name) or _OWN.sub(with_adapter, name)) != name}


def whole_modules(adapter: Checkpoint) -> list[str]:
    """The names in memory of what ``modules_to_save`` trains in full."""
    if ADAPTER_CONFIG not in adapter.assets:
        return []
    extent = adapter.assets[ADAPTER_CONFIG]()
    with parsing(extent.blob.name, "the config of an adapter"):
        modules = "|".join(map(re.escape, json.loads(extent.read()).get("modules_to_save") or ()))
    matches = (re.fullmatch(rf"(.*?(?:{modules}))\.(.+)", name) for name in adapter.tensors if modules)
    return [f"{match[1]}.modules_to_save.default.{match[2]}" for match in matches if match]


def in_order(names: Iterable[str], base: Sequence[str], base_prefix: str) -> list[str]:
    """As ``named_parameters`` lists them, given that list of the base model. A head that it lacks comes last."""
    firsts: dict[str, int] = {}
    for position, name in enumerate(base):
        while name:
            firsts.setdefault(name, position)
            name = name.rpartition(".")[0]

    def place(name: str) -> tuple[int, list[int]]:
        keys = on_disk(name).removeprefix(PREFIX).split(".")
        own = next((number for number, key in enumerate(keys) if key in _PARTS), len(keys))
        module = ".".join(keys[:own])
        position = firsts.get(module, firsts.get(base_prefix + module))
        if position is None and (own < len(keys) or ".modules_to_save." not in name):
            raise UnknownOrder(f"the model of its config has no place for {name!r}")
        parts = [_PARTS.index(key) for key in keys[own:] if key in _PARTS]
        return len(base) if position is None else position, [*parts, keys[-1] == "bias"]

    return sorted(names, key=place)


def in_order_of_shapes(optimizer: Tree, shapes: Mapping[str, Shape]) -> list[str]:
    """Without the base model: each A comes before its B, and the layers count up. That leaves the kinds of module."""
    kinds: dict[tuple[Shape, Shape], list[tuple[str, str]]] = {}
    for first in sorted(shapes, key=natural_order):
        if ".lora_A." in first and (second := first.replace(".lora_A.", ".lora_B.")) in shapes:
            kinds.setdefault((shapes[first], shapes[second]), []).append((first, second))
    no_base = UnknownOrder("their order is that of the base model, whose config is not here")
    if any(len({re.sub(r"\.\d+\.", ".", first, count=1) for first, _ in pairs}) > 1 for pairs in kinds.values()):
        raise no_base
    states, names = [state_of(optimizer, number) for number in listed(optimizer)], list[str]()
    for pair in zip(states[::2], states[1::2], strict=False):
        fitting = [pairs for kind, pairs in kinds.items() if pairs and all(map(shaped_like, pair, kind))]
        if len(fitting) != 1:
            raise no_base
        names += fitting[0].pop(0)
    if len(names) != len(states) or any(kinds.values()):
        raise no_base
    return names
