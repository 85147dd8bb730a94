"""The model that a run started from: its config and tokenizer, and its weights where it has any."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.endpoints.reading import open_source
from reshard.errors import ReshardError, parsing
from reshard.formats import hf
from reshard.formats.assets import find_assets
from reshard.storage.blob import Extent
from reshard.storage.folder import Folder
from reshard.storage.places import PathLike, locate

Assets = Mapping[str, Callable[[], Extent]]

_TOKENIZER_CONFIG = "tokenizer_config.json"
_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab\..*|.*\.(model(\.v\d+)?|tiktoken|spm|vocab)")
_BESIDE_VOCABULARY = re.compile(r"merges\.txt|added_tokens\.json|special_tokens_map\.json|.*\.(bpe|codes)")
_TEMPLATE = re.compile(r"chat_template\..*|additional_chat_templates/.*")


class Base:
    """``option`` is what the user called it."""

    def __init__(self, path: PathLike, option: str) -> None:
        self._folder, file = locate(path)
        if file and file != CONFIG:
            raise ReshardError(f"{option} takes a folder, and {path} is a file. Give {self._folder}.")
        self._stored = open_source(path) if "zarr.json" in self._folder.files else None
        self.assets = self._stored.assets if self._stored else find_assets(self._folder)
        if not self.assets:
            raise ReshardError(f"{option} {path} holds no config or tokenizer. Give the model's Hugging Face folder.")

    def __str__(self) -> str:
        return str(self._folder)

    def weights(self) -> Checkpoint:
        return self._stored or replace(hf.read_weights(self._folder), assets=self.assets)

    @cached_property
    def known_weights(self) -> Checkpoint | None:
        """None where there are none to compare with. They were not asked for, so they need not be whole."""
        try:
            weights = self.weights()
        except ReshardError:
            return None
        return None if weights.damage else weights

    def assets_under(self, own: Assets) -> Assets:
        """A run's own files win. Its tokenizer and its chat template do so as a whole, or the base's would mix in."""
        replaced = []
        if any(map(_VOCABULARY.fullmatch, own)):
            replaced += [_VOCABULARY, _BESIDE_VOCABULARY]
        if any(map(_TEMPLATE.fullmatch, own)) or _has_template(own):
            replaced += [_TEMPLATE]
        return {key: read for key, read in self.assets.items() if not any(p.fullmatch(key) for p in replaced)} | {**own}

    def overrides(self, own: Assets) -> list[str]:
        """Those of a run's tokenizer files and chat templates that the base has with another content."""
        keys = filter(_is_of_tokenizer, own)
        return [key for key in keys if key in self.assets and own[key]().read() != self.assets[key]().read()]


def tokenizer_in(folder: Folder) -> Assets:
    """With its chat templates. Without its config, a file such as vocab.txt may be anything."""
    assets = find_assets(folder)
    is_wanted = _is_of_tokenizer if _TOKENIZER_CONFIG in assets else _TEMPLATE.fullmatch
    return {key: read for key, read in assets.items() if is_wanted(key)}


def _is_of_tokenizer(key: str) -> bool:
    return key == _TOKENIZER_CONFIG or any(kind.fullmatch(key) for kind in (_VOCABULARY, _BESIDE_VOCABULARY, _TEMPLATE))


def _has_template(assets: Assets) -> bool:
    if _TOKENIZER_CONFIG not in assets:
        return False
    extent = assets[_TOKENIZER_CONFIG]()
    with parsing(extent.blob.name, "a tokenizer's config"):
        return bool(json.loads(extent.read()).get("chat_template"))
