"""``--merge-lora``: finding an adapter's settings, and merging it into a model whose files may use other names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.documents import parse_document
from reshard.errors import InvalidError, ReshardError, warn
from reshard.formats.run_folders import step_of
from reshard.models.lora import merge
from reshard.models.ties import HEAD, embedding_of, is_tied
from reshard.storage.blob import Extent
from reshard.storage.places import PathLike, locate
from reshard.text import some
from reshard.transforms.lora.adapter import Adapter, adapter_in
from reshard.transforms.lora.config import ADAPTER_CONFIG, LoraConfig
from reshard.transforms.lora.targets import AskModel, Misfit

if TYPE_CHECKING:
    from reshard.interop.pretrained import Pretrained

_VERL_SETTINGS, _VERL_ADAPTER = "lora_train_meta.json", "lora_adapter"
_SETTINGS = (ADAPTER_CONFIG, _VERL_SETTINGS)
_TOKENIZER = re.compile(r"tokenizer\.(json|model)|added_tokens\.json|chat_template\..*")
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


def find_settings(checkpoint: Checkpoint, given: PathLike | None = None) -> tuple[dict[str, Any], LoraConfig]:
    """From the file or folder that the user gave, or else from the run's own files. As stored, and parsed."""
    extent = next(_files_at(given) if given else _own_files(checkpoint), None)
    if extent is None:
        raise ReshardError(
            f"{given or checkpoint.location} has no {ADAPTER_CONFIG}, and the weights do not show an adapter's alpha. "
            "Put that file there, or give it to 'reshard export' with --adapter-config. LoraConfig.save_pretrained "
            "writes it."
        )
    settings = parse_document(extent.read(), file := extent.blob.name)
    config = LoraConfig.parse(settings, file)
    if file.endswith(_VERL_SETTINGS) and not config.lora_alpha:
        raise ReshardError(f"{file} has alpha 0, which verl writes for none. Give the true one with --adapter-config.")
    return settings, config


def _files_at(path: PathLike) -> Iterator[Extent]:
    folder, file = locate(path)
    return (Extent.whole(folder.file(name)) for name in ([file] if file else _SETTINGS) if name in folder.files)


def _own_files(checkpoint: Checkpoint) -> Iterator[Extent]:
    """A whole config comes before verl's summary of it."""
    for name in _SETTINGS:
        if name in checkpoint.assets:
            yield checkpoint.assets[name]()
        folder, _ = locate(checkpoint.place or checkpoint.location)
        folders = [folder, *(folder.folder(inner) for inner in folder.folders if inner == _VERL_ADAPTER)]
        if step_of(folder.parent.name) is not None:  # a trainer keeps it beside the folder of its weights
            folders.append(folder.parent)
        yield from (Extent.whole(each.file(name)) for each in folders if name in each.files)


def merge_lora(base: Checkpoint, stored: Checkpoint, unfiltered: Checkpoint) -> Checkpoint:
    """``stored`` holds the adapter. What it would change of entries that the filters have left out is passed over."""
    for error in stored.damage.values():
        raise error
    adapter = adapter_in(stored, find_settings(stored)[1])
    if left_out := unfiltered.entries.keys() - {source for name in base.entries for source in base.origin(name)}:
        adapter = adapter.without(left_out, base.entries)
    merged = merged_into(base, adapter)
    changed = {
        name: entry._replace(origin=(*merged.origin(name), stored.location))
        for name, entry in merged.entries.items()
        if name in merged.tensors and entry.value is not base.tensors.get(name)
    }
    files = [key for key in stored.assets if _TOKENIZER.fullmatch(key)]
    if own := [key for key in files if key in base.assets and stored.assets[key]().read() != base.assets[key]().read()]:
        warn(f"{stored.location} has its own {some(own)}. To take its tokenizer, add --assets-from {stored.location}.")
    # With an adapter's config beside them, transformers would look for the adapter, and not load these weights.
    assets = {key: read for key, read in merged.assets.items() if key not in _SETTINGS}
    return replace(merged, entries={**merged.entries, **changed}, assets=assets)


def merged_into(base: Checkpoint, adapter: Adapter, *, is_its_own: bool = False) -> Checkpoint:
    """``is_its_own``: the weights were saved with the adapter. The result has the names of ``base``."""
    if adapter.config.changes_the_base and not (is_its_own or adapter.holds_its_model):
        raise ReshardError(
            f"{adapter.location} began with init_lora_weights={adapter.config.init_lora_weights!r}, which changes the "
            "model's own weights. Save it with PEFT's path_initial_model_for_weight_conversion or, if the source "
            f"holds the changed weights, set init_lora_weights to true in its {ADAPTER_CONFIG}."
        )
    with suppress(Misfit):
        return _merged_by_names(base, adapter, _ask_first)
    for model in _models(base, adapter.config):
        with suppress(Misfit, InvalidError):
            return _merged_in_memory(base, adapter, model, is_its_own)
    return _merged_by_names(base, adapter, lambda: None)


def _ask_first() -> None:
    raise Misfit("Only the model can tell.")


def _merged_by_names(base: Checkpoint, adapter: Adapter, ask: AskModel) -> Checkpoint:
    embedding = embedding_of(base)
    ties = [[embedding, HEAD]] if embedding and is_tied(base) else []
    own = {*adapter.copies, *(f"{module}.weight" for module in adapter.factors)}
    adapts_embedding = any(factors[0].of_embedding for factors in adapter.factors.values())
    if is_tied(base) and (adapts_embedding or not own.isdisjoint((embedding, HEAD))):
        ask()  # only the model knows all that it ties
    return merge(base, adapter, ties, ask)


def _models(base: Checkpoint, config: LoraConfig) -> Iterator[Pretrained]:
    """The adapter may have been trained on another class than the base's config names."""
    settings = base.config() or {}
    with suppress(ReshardError):  # transformers is optional
        if "model_type" in settings:
            from reshard.endpoints.export.expected import Classes

            head = _HEADS.get(config.task_type or "", "")
            yield from (model for model, _ in Classes(settings) if model.name.endswith(head))


def _merged_in_memory(base: Checkpoint, adapter: Adapter, model: Pretrained, is_in_memory: bool) -> Checkpoint:
    loaded = base if is_in_memory else model.in_memory(base, any_prefix=True)
    merged = merge(loaded, adapter, model.ties, lambda: model)
    stored_as = {tensor: name for name, tensor in base.distinct_tensors.items()}
    values, converted = {}, set()
    for name, tensor in merged.tensors.items():
        before = loaded.tensors.get(name)
        if before is None or before is base.tensors.get(name):
            values[name] = tensor
        elif before in stored_as:
            values[stored_as[before]] = tensor
        else:
            converted.add(name)
    if any(merged.tensors[name] is not loaded.tensors[name] for name in converted):
        restored = model.on_disk(merged.only(converted), like=base).tensors
        if not restored.keys() <= base.tensors.keys():
            raise Misfit(f"{model.name} is saved under other names than it was loaded from.")
        values |= restored
    result = replace(base.with_values(values), assets=merged.assets)
    heads = [name for name in adapter.copies if name not in loaded.tensors and name.endswith(".weight")]
    if not heads or not model.name.endswith(tuple(_HEADS.values())):
        return result
    return _with_class(_without_old_head(result, loaded, model), model, heads)


def _without_old_head(merged: Checkpoint, loaded: Checkpoint, model: Pretrained) -> Checkpoint:
    """``loaded`` has the names in memory. A head that is tied goes by its own name, as its tensor stays."""
    names = {n for n in loaded.tensors if n not in model.shapes and not n.startswith(f"{model.base_prefix}.")}
    tensors = {loaded.tensors[name] for name in names} - {t for n, t in loaded.tensors.items() if n not in names}
    if old := [name for name, tensor in merged.tensors.items() if name in names or tensor in tensors]:
        warn(f"Left out {some(old, 3)}, as the adapter has made a {model.name} of the model.")
    return merged.without(set(old))


def _with_class(merged: Checkpoint, model: Pretrained, heads: list[str]) -> Checkpoint:
    """A new head makes another model of it, as a classifier of a language model."""
    config = (merged.config() or {}) | {"architectures": [model.name]}
    if resized := [name for name in heads if merged.tensors[name].shape != model.shapes[name]]:
        labels = {f"LABEL_{number}": number for number in range(merged.tensors[resized[-1]].shape[0])}
        config |= {"label2id": labels, "id2label": {str(number): label for label, number in labels.items()}}
    return merged.with_config(config)
