"""The steps from an opened source to the tensors and files of a model's folder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.checkpoint.dtypes import DType
from reshard.checkpoint.tensor import Tensor, main_dtype
from reshard.endpoints.base_model import Base
from reshard.endpoints.export.expected import Classes, ModelOfFiles, named_classes, names_own_class
from reshard.endpoints.export.find import Search, is_training_state
from reshard.endpoints.export.fit import Fit, Fitting
from reshard.endpoints.export.quantized import as_stored, check_explained
from reshard.endpoints.export.source import Prepared
from reshard.endpoints.export.ties import with_true_ties
from reshard.errors import ReshardError, warn
from reshard.interop.pretrained import VERSION, Pretrained
from reshard.models.families.config import ConfigValues
from reshard.models.ties import without_tied_head
from reshard.text import count, some
from reshard.transforms.cast import with_dtype
from reshard.transforms.quantization.claims import is_quantized
from reshard.transforms.quantization.dequantize import dequantize, plain_form
from reshard.transforms.quantization.settings import without_settings

GENERATION_CONFIG = "generation_config.json"
_EMBEDDINGS = {"model.embed_tokens.weight", "transformer.wte.weight"}


class Found(NamedTuple):
    folder: Checkpoint
    prefix: str
    architecture: str | None
    checked_against: str | None
    config: ConfigValues  # before it was made to describe the weights
    used: set[str]  # the source's entries
    filled: list[str]


@dataclass(frozen=True)
class Assembly:
    source: Prepared
    base: Base | None
    fill_from_base: bool
    allow_unchecked: bool

    @cached_property
    def _is_quantized(self) -> bool:
        return is_quantized(self.source.search.checkpoint)

    @cached_property
    def _plain(self) -> Checkpoint | None:
        return plain_form(self.source.search.checkpoint)

    @cached_property
    def _search(self) -> Search:
        search = self.source.search
        return Search(self._plain, search.given) if self._is_quantized and self._plain else search

    @cached_property
    def _base_weights(self) -> Checkpoint | None:
        """The base's weights, in the form that the source's are checked in."""
        if self.base and self.fill_from_base:
            whole = self.base.weights()
            for damage in whole.damage.values():
                raise damage
            return dequantize(whole) if is_quantized(whole) else whole
        weights = self.base.known_weights if self.base else None
        return plain_form(weights) if weights and self._plain else weights

    def found(self) -> Found:
        if self._is_quantized and self.fill_from_base:
            raise ReshardError("--fill-from-base cannot add to quantised weights. Add --dequantize.")
        if not self.allow_unchecked and self.source.configs:
            check_explained(self.source.search.checkpoint)
        tries: list[Fit] = []
        for fit in self._fits():
            if not fit.faults:
                if tries and self.base is None:
                    warn(f"Only the model's own code can tell whether the export is whole. {tries[0].refusal()}")
                return self._completed(fit)
            tries.append(fit)
        if tries:
            self._search.chosen(tries[0].places)
            raise min(tries, key=lambda fit: fit.faults).refusal()
        return self._unchecked()

    def _fits(self) -> Iterator[Fit]:
        fitting = Fitting(self._search, self.source.is_saved_model, self._base_weights if self.fill_from_base else None)
        for config in self.source.configs:
            classes, is_last = Classes(config), config is self.source.configs[-1]
            if names_own_class(config) and (files := self._files()) and (fit := fitting.best([(files, config)])):
                yield fit  # before a class of transformers that has the same tensors, and computes something else
            if self._plain and (fit := fitting.best(classes)):
                yield fit
            # Code of a model's own may have other tensors than the class that transformers has under its name.
            if (not classes.built or "auto_map" in config) and (files := self._files()):
                yield fitting.best([(files, config)]) or self._refuse_names(files.name, files.shapes)
            elif is_last and classes.built and not fit:
                self._refuse_names(classes.built[0].name, classes.built[0].shapes)
            elif is_last and not classes.built and not self.allow_unchecked:
                cause = classes.failure or "The weights are quantised in a way that reshard does not know."
                raise ReshardError(
                    f"{cause} Give a --base that has weights to check against, or add --allow-unchecked."
                )

    def _files(self) -> ModelOfFiles | None:
        if self.base is None:
            is_own = self.source.is_saved_model and not self.source.recipe
            return ModelOfFiles(self._search.checkpoint, "the source's own model") if is_own else None
        return ModelOfFiles(self._base_weights, f"the model in {self.base}") if self._base_weights else None

    def _refuse_names(self, model: str, names: Mapping[str, object]) -> NoReturn:
        raise ReshardError(
            f"{self._search.checkpoint.location} has no tensor of {model}: it has names such as "
            f"{some(self._search.names, 2) or 'none'}, and the model {some(names, 2)}. Check that the config is that "
            "of the model that was trained, give its key with --model, or change the names with --rename or --recipe."
        )

    def _completed(self, fit: Fit) -> Found:
        self._search.check_is_meant(fit.prefix, fit.places, fit.model.shapes)
        self._search.warn_of_weights_beside(fit.places)
        for damaged, damage in fit.weights.damage.items():
            if damaged in fit.model.shapes or damaged in fit.spare:
                raise damage
        used = fit.sources | {source for name in fit.spare for source in fit.weights.origin(name)}
        dtype = None if self._is_quantized else _trained_dtype(fit)
        fit = with_true_ties(fit)
        model = fit.model
        own = {name for name in fit.weights.tensors if name in model.shapes and not model.computes(name)}
        folder = model.as_saved(fit.weights.only(own | set(fit.spare)), like=self._base_weights)
        extras = self._only_in_base(fit, folder)
        folder = folder.with_values(extras)

        described = with_dtype(dict(fit.config), dtype) if dtype else fit.config
        if described != folder.config():
            folder = folder.with_config(described)
        if GENERATION_CONFIG not in folder.assets and (generation := model.generation_config()):
            folder = folder.with_asset(GENERATION_CONFIG, generation.encode())
        if self._is_quantized:
            folder = as_stored(folder, self.source.search.below(fit.prefix, fit.places))
            used.update(source for name in folder.tensors for source in folder.origin(name))
        else:
            folder = without_settings(folder)
        name = model.name if isinstance(model, Pretrained) else None
        against = VERSION if name else f"the files of {self.base or 'the source'}"
        return Found(folder, fit.prefix, name, against, fit.given, used, [*fit.filled, *extras])

    def _only_in_base(self, fit: Fit, folder: Checkpoint) -> dict[str, Tensor]:
        """Such as a draft head. If another class was trained, they would be its old head."""
        theirs, model = self._base_weights, fit.model
        if not theirs or model.name not in named_classes(theirs.config() or {}):
            return {}
        left = model.in_memory(theirs, any_prefix=True).without(model.shapes.keys() | folder.entries.keys())
        extras = {name: tensor for name, tensor in left.tensors.items() if not model.computes(name)}
        if extras and not self.fill_from_base:
            warn(
                f"{self.base} also holds {count(len(extras), 'tensor')} that {model.name} does not use, and the run "
                f"lacks: {some(extras, 3)}. If another reader needs them, add --fill-from-base."
            )
        return extras if self.fill_from_base else {}

    def _unchecked(self) -> Found:
        search = self.source.search
        if not self.allow_unchecked:
            raise ReshardError(
                f"{search.checkpoint.location} has no {CONFIG} that says which model it is. Give the folder of the "
                "model that training started from, with --base DIR or --base hf://org/model."
            )
        places = search.places(_EMBEDDINGS) or search.keys()
        if not places:
            raise ReshardError(f"{search.checkpoint.location} holds no weights. See its names with reshard inspect.")
        prefix = search.chosen(places)
        folder = search.below(prefix, places)
        folder = folder.without(set(filter(is_training_state, folder.names)))
        for damage in folder.damage.values():
            raise damage
        warn("Nothing says which tensors this model has, so it is not known whether the export is whole.")
        used = {source for name in folder.names for source in folder.origin(name)}
        return Found(without_tied_head(folder), prefix, None, None, folder.config() or {}, used, [])


def _trained_dtype(fit: Fit) -> DType | None:
    """transformers loads all in the config's dtype, so that must not round what was trained."""
    trained = (t for name, t in fit.weights.tensors.items() if name in fit.model.shapes and name not in fit.filled)
    return main_dtype(tensor for tensor in trained if tensor.dtype.is_castable)
