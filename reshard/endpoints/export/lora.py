"""The checkpoint of a PeftModel, as the merged model or as an adapter's folder."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.endpoints.adapters import find_settings, merged_into
from reshard.endpoints.base_model import Base
from reshard.endpoints.export.find import Search
from reshard.endpoints.export.model import GENERATION_CONFIG, Assembly, Found
from reshard.endpoints.export.source import Prepared
from reshard.errors import ReshardError, warn
from reshard.models.names import prefixes_of
from reshard.models.ties import HEAD, embedding_of
from reshard.storage.places import PathLike
from reshard.transforms.lora.adapter import PREFIX, adapter_in, holds_lora
from reshard.transforms.lora.config import ADAPTER_CONFIG
from reshard.transforms.moves import renamed
from reshard.transforms.quantization.claims import is_quantized
from reshard.transforms.quantization.dequantize import dequantize

_NOT_OF_AN_ADAPTER = (CONFIG, GENERATION_CONFIG)
_TIED_ROWS = f"{PREFIX}lm_head.token_adapter.trainable_tokens_delta"  # they repeat the embedding's


def is_peft_run(checkpoint: Checkpoint, stored: Checkpoint, base: Base | None) -> bool:
    """``stored`` has the run's own files. A few models have LoRA built in, and then so has their base."""
    if holds_lora(checkpoint):
        return not (base and base.known_weights and base.known_weights.config() and holds_lora(base.known_weights))
    is_wrapped = CONFIG not in stored.assets or any(PREFIX in name for name in checkpoint.tensors)
    if ADAPTER_CONFIG in stored.assets and is_wrapped:
        return True
    _refuse_other_adapters(checkpoint)
    return False


def _refuse_other_adapters(checkpoint: Checkpoint) -> None:
    """With no config to name its kind, its tensors do: they lie beside each ``base_layer``."""
    holders = {
        name.partition("base_layer.")[0] for name in checkpoint.tensors if PREFIX in name and "base_layer." in name
    }
    for name in checkpoint.tensors if holders else ():
        for holder in holders.intersection(prefixes_of(name)):
            if (part := name.removeprefix(holder).partition(".")[0]) != "base_layer":
                raise ReshardError(
                    f"{checkpoint.location} holds an adapter of {part!r}, and only LoRA is known. Use PEFT."
                )


class PeftRun:
    def __init__(
        self, source: Prepared, stored: Checkpoint, adapter_config: PathLike | None, base: Base | None
    ) -> None:
        self._source, self._checkpoint, self._base = source, source.search.checkpoint, base
        for name, error in self._checkpoint.damage.items():
            if not source.search.holds_state(name):
                raise error
        self._settings, config = find_settings(stored, adapter_config)
        self._adapter = adapter = adapter_in(self._checkpoint, config, source.search.given or "")
        self._key = adapter.prefix.removesuffix(PREFIX)
        self._weights = renamed(
            self._checkpoint.only(set(adapter.stored.values())), {old: new for new, old in adapter.stored.items()}
        )

    def merged_model(self, assembly: Callable[[Prepared], Assembly]) -> Found:
        """Checked and completed as any other model is."""
        adapter = self._adapter
        merged = replace(self._checkpoint, entries=self._merged().entries)
        source = self._source._replace(search=Search(merged, None), is_saved_model=not adapter.holds_its_model)
        found = assembly(source).found()
        used = found.used | self._origins(adapter.saved)
        used |= set() if adapter.holds_its_model else self._origins(adapter.stored.values())
        return found._replace(prefix=self._key + found.prefix, used=used)

    def _origins(self, names: Iterable[str]) -> set[str]:
        return {origin for name in names for origin in self._checkpoint.origin(name)}

    def _merged(self) -> Checkpoint:
        if self._adapter.holds_its_model:
            return merged_into(self._weights, replace(self._adapter, weights={}), is_its_own=True)
        if self._base is None:
            named = self._settings.get("base_model_name_or_path")
            raise ReshardError(
                f"{self._checkpoint.location} holds an adapter without its model{f' ({named})' if named else ''}. Add "
                "--base with that model's folder or hf://org/model, or --adapter to export the adapter alone."
            )
        weights = self._base.weights()
        for error in weights.damage.values():
            raise error
        if is_quantized(weights):
            warn(f"{self._base} is quantised. The adapter goes into its plain weights; --quantize makes codes again.")
            weights = dequantize(weights)
        return merged_into(weights, self._adapter)

    def adapter_folder(self) -> Found:
        """As ``PeftModel.save_pretrained`` writes it."""
        adapter, checkpoint = self._adapter, self._checkpoint
        if not adapter.prefix.endswith(PREFIX) and self._source.search.given is None:
            raise ReshardError(
                f"{checkpoint.location} has no PeftModel around its adapter, so it is not known where the model's own "
                f"names begin in {min(adapter.saved)!r}. Give the key before them with --model, or '.' for none."
            )
        self._check_settings()
        stored = (adapter.stored[name] for name in self._saved_weights() if name not in adapter.copies)
        names = {name: PREFIX + name.removeprefix(adapter.prefix) for name in stored} | adapter.saved
        used = self._origins([*names, *adapter.stored.values()])  # it was asked to leave the model's own out
        if len(adapter.tokens) > 1 and not isinstance(adapter.config.trainable_token_indices, dict):
            names = {old: new for old, new in names.items() if new != _TIED_ROWS}
        assets = {key: read for key, read in checkpoint.assets.items() if key not in _NOT_OF_AN_ADAPTER}
        folder = replace(renamed(checkpoint.only(names), names), assets=assets)
        folder = folder.with_asset(ADAPTER_CONFIG, f"{json.dumps(self._whole_settings(), indent=2)}\n".encode())
        return Found(folder, self._key, "LoRA adapter", None, {}, used, [])

    def _check_settings(self) -> None:
        """PEFT would pass over the factors of a module that the config does not target. It renames experts itself."""
        config = self._adapter.config
        for module, (factors, *_) in self._adapter.factors.items():
            if config.target_parameters or module.endswith("experts"):
                continue
            if not config.targets_module(module) or factors.a.shape[0] != config.rank(module):
                raise ReshardError(
                    f"The run has factors of rank {factors.a.shape[0]} for {module}, which the adapter's config does "
                    "not call for. Give the config that it was trained with, in --adapter-config."
                )

    def _saved_weights(self) -> list[str]:
        """What was saved without the rest of the model was trained. Of a whole one, embeddings may have grown."""
        weights = self._weights
        if not self._adapter.holds_its_model:
            return list(weights.tensors)
        tables = [name for name in (embedding_of(weights), HEAD) if name and name in weights.tensors]
        config = (replace(weights, assets=self._base.assets).config() if self._base else None) or {}
        size = (config.get("text_config") or config).get("vocab_size")
        resized = size and any(weights.tensors[name].shape[0] != size for name in tables)
        return (
            tables if resized or any(name.removesuffix(".weight") in self._adapter.factors for name in tables) else []
        )

    def _whole_settings(self) -> dict[str, Any]:
        """verl records only rank, alpha and task. The names tell the rest."""
        adapter, settings = self._adapter, {"peft_type": "LORA", **self._settings, "inference_mode": True}
        if not (adapter.config.target_modules or adapter.config.target_parameters):
            for module in adapter.factors:
                if adapter.holds_its_model and f"{module}.weight" not in adapter.weights:
                    raise ReshardError(
                        f"The adapter's settings do not say which parameters of {module} it changes. Give its whole "
                        "config with --adapter-config."
                    )
            settings["target_modules"] = list(adapter.factors)
        if unlisted := {name.rpartition(".")[0] for name in adapter.copies if not adapter.config.copies(name)}:
            settings["modules_to_save"] = [*(adapter.config.modules_to_save or ()), *sorted(unlisted)]
        return settings
