"""Whether a Hugging Face folder would load whole, as far as that shows without importing transformers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError, warn
from reshard.formats import hf
from reshard.models.families.family import Model
from reshard.models.families.registry import model_of
from reshard.models.naming import PackedTensor, packed_tensors
from reshard.models.ties import HEAD, embedding_of, is_tied
from reshard.models.wrappers import MODULE_WRAPPER, WRAPPERS
from reshard.sharding.box import Shape
from reshard.text import count, natural_order, some
from reshard.transforms.quantization.claims import is_quantized

if TYPE_CHECKING:
    from reshard.endpoints.base_model import Base
    from reshard.endpoints.reading import ReadOptions
    from reshard.endpoints.recipes import RecipeLike

_OF_A_WRAPPER = re.compile(rf"(?:^|\.)({'|'.join(WRAPPERS)}|^{MODULE_WRAPPER}|base_layer|lora_[AB])\.")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


def as_model_folder(folder: Checkpoint, source: Checkpoint, base: Base | None, reading: ReadOptions) -> Checkpoint:
    """What a Hugging Face target gets of ``folder``, which the reading options have made of ``source``."""
    if (recipe := reading.get("recipe")) is not None:
        folder = _without_rest_of_run(folder, recipe)
    if reading.get("merge_lora"):  # an adapter may untie, resize or replace a head, and the config then says so
        original = None
    elif base:
        original = base.known_weights
    else:
        original = source if source.format == "hf" and recipe is None else None
    warn_unless_whole(folder, original)
    return folder


def _without_rest_of_run(folder: Checkpoint, recipe: RecipeLike) -> Checkpoint:
    """The model alone, if the recipe says that it takes a whole run."""
    from reshard.endpoints.export.find import is_training_state
    from reshard.endpoints.recipes import loaded
    from reshard.transforms.recipes.recipe import reads_whole_run

    if not reads_whole_run(loaded(recipe)):
        return folder
    if names := list(filter(is_training_state, folder.tensors)):
        warn(f"Left out {count(len(names), 'tensor')} of the run: {some(names, 2)}. To keep them, convert to zarr.")
    return folder.without(set(names))


def warn_unless_whole(folder: Checkpoint, original: Checkpoint | None) -> None:
    """``original`` has the weights that the folder's config belonged to. transformers fills any gap at random."""
    if folder.config() is None or hf.is_adapter(folder):
        return
    if (faults := _gaps(folder, original)) and any(map(is_quantized, filter(None, (folder, original)))):
        from reshard.transforms.quantization.dequantize import plain_form

        plain = plain_form(folder)
        faults = _gaps(plain, original and plain_form(original)) if plain else []
    new = (name for name in _shapes(folder) if not original or name not in original.tensors)
    if wrapped := next(filter(None, map(_OF_A_WRAPPER.search, new)), None):
        faults.insert(0, f"has the {wrapped[1]!r} of a wrapper or of LoRA in names such as {wrapped.string!r}")
    if vocabulary := _vocabulary(folder):
        faults.insert(0, vocabulary)
    if faults:
        warn(
            f"transformers may not load the target whole: it {'; it '.join(faults)}. reshard export finds the model, "
            "gives it its names, and checks it."
        )


def _gaps(folder: Checkpoint, original: Checkpoint | None) -> list[str]:
    if not original:
        return list(_on_its_own(folder))
    theirs, first = _shapes(original), folder.aliases
    stored = {first.get(name, name) for name in theirs}  # further names of these are those of a tie
    own = {n: shape for n, shape in _shapes(folder).items() if n in theirs or first.get(n, n) not in stored}
    return list(_against(own, theirs, original.location))


def _shapes(checkpoint: Checkpoint) -> dict[str, Shape]:
    has_implied_head = is_tied(checkpoint) and embedding_of(checkpoint) is not None
    return {name: t.shape for name, t in checkpoint.tensors.items() if not (has_implied_head and name.endswith(HEAD))}


def _against(own: Mapping[str, Shape], theirs: Mapping[str, Shape], where: str) -> Iterator[str]:
    def bare(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {name.partition(".")[2] or name: shape for name, shape in shapes.items()}

    if own.keys().isdisjoint(theirs):  # transformers adds or drops the one key that a head puts before a bare model
        prefix = min(own, default="").partition(".")[0]
        if not own.keys().isdisjoint(bare(theirs)):
            theirs = bare(theirs)
        elif not theirs.keys().isdisjoint(bare(own)) and not any(name.startswith(f"{prefix}.") for name in theirs):
            own = bare(own)
        elif own and theirs:
            yield (
                f"shares no tensor name with {where}, having {min(own)!r} where that has {min(theirs)!r}, which "
                "--strip-prefix or --recipe would change"
            )
            return
    if missing := sorted(theirs.keys() - own.keys(), key=natural_order):
        yield f"lacks {count(len(missing), 'tensor')} of {where}: {some(missing, 3)}"
    if added := sorted(own.keys() - theirs.keys(), key=natural_order):
        yield f"has {count(len(added), 'tensor')} that {where} has not: {some(added, 3)}"
    if other := [name for name, shape in own.items() if theirs.get(name, shape) != shape]:
        yield f"has {some(f'{name} as {list(own[name])} and not {list(theirs[name])}' for name in other[:3])}"


def _on_its_own(folder: Checkpoint) -> Iterator[str]:
    config, shapes = folder.config() or {}, {name: tensor.shape for name, tensor in folder.tensors.items()}
    try:
        model = model_of(config)
    except ReshardError:  # it leaves out sizes that have defaults
        model = None
    if model and config.get("architectures") in (None, [model.family.architecture]):
        yield from _against_family(shapes, model)
        return
    found = {int(match[1]) for match in map(_LAYER.match, shapes) if match}
    if found and isinstance(layers := config.get("num_hidden_layers"), int) and len(found) < layers:
        absent = next(number for number in range(layers) if number not in found)
        yield f"lacks model.layers.{absent}, while num_hidden_layers is {layers}"


def _against_family(shapes: Mapping[str, Shape], model: Model) -> Iterator[str]:
    """A weight may be there in any of the forms that transformers reads."""

    def weights(stored: PackedTensor) -> set[object]:
        return {(cell, weight.role, weight.kind) for cell in stored.cells for weight in stored.weights}

    read = packed_tensors(model, model.hf, shapes)
    present = set().union(*map(weights, read.values()))
    saved = packed_tensors(model, model.hf).items()
    lacking = {name: t for name, t in saved if weights(t) - present and not t.cells[0].section.startswith("mtp")}
    own = {name: shape for name, shape in shapes.items() if not name.startswith(model.family.undeclared)}
    yield from _against(own, {name: t.shape for name, t in (read | lacking).items()}, model.family.architecture)


def _vocabulary(folder: Checkpoint) -> str | None:
    size, name = (folder.config() or {}).get("vocab_size"), embedding_of(folder)
    if name and isinstance(size, int) and (rows := folder.tensors[name].shape[:1]) and rows != (size,):
        return f"has {rows[0]} rows in {name}, while the config's vocab_size is {size}"
    return None
