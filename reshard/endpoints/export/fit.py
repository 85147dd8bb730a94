"""How well a checkpoint's tensors fit one model, and which of a config's classes was really trained."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.endpoints.export.expected import Expected, named_classes, with_setting
from reshard.endpoints.export.find import Search, is_training_state
from reshard.errors import InvalidError, ReshardError, warn
from reshard.interop.pretrained import CannotBuild, Pretrained
from reshard.models.families.config import ConfigValues
from reshard.models.families.registry import model_of
from reshard.models.names import EXTRA_STATE
from reshard.models.naming import packed_tensors
from reshard.text import count, natural_order, some, suggest


@dataclass(frozen=True)
class Fit:
    model: Expected
    given: ConfigValues
    config: ConfigValues  # the given one, changed to describe the weights
    prefix: str
    places: list[str]  # of all models like it, its own among them
    weights: Checkpoint  # all under the prefix, with the names that the model has in memory
    filled: frozenset[str] = frozenset()  # those that come from the base

    @property
    def is_named(self) -> bool:
        """Whether the config lists this class among its architectures."""
        return self.model.name in named_classes(self.config)

    @cached_property
    def sources(self) -> set[str]:
        """The stored tensors that the model has a place for."""
        own = (name for name in self.weights.names if name in self.model.shapes and name not in self.filled)
        return {source for name in own for source in self.weights.origin(name)}

    @cached_property
    def missing(self) -> list[str]:
        model, present = self.model, set(self.weights.entries)
        present.update(name for names in model.ties if not present.isdisjoint(names) for name in names)
        present.update(alias for _, *aliases in model.ties for alias in aliases)  # to name a tensor only once
        return [name for name in model.shapes if name not in present and not model.does_without(name)]

    @cached_property
    def spare(self) -> list[str]:
        """Neither the model's, nor plainly something else."""
        model = self.model
        others = (name for name in self.weights.names if name not in model.shapes and not model.computes(name))
        return [name for name in others if not is_training_state(name) and not name.endswith(f".{EXTRA_STATE}")]

    @cached_property
    def unknown(self) -> list[str]:
        unknown = [name for name in self.spare if not self.model.overlooks(name)]
        mtp = _mtp_names(self.config) if unknown else set()
        return [name for name in unknown if name not in mtp]

    @cached_property
    def misshapen(self) -> list[str]:
        shapes = self.model.shapes
        return [name for name, tensor in self.weights.tensors.items() if shapes.get(name, tensor.shape) != tensor.shape]

    @cached_property
    def codes(self) -> list[str]:
        """Integers where the model has floats, which transformers would take for the weights themselves."""
        tensors = self.weights.tensors
        return [name for name, tensor in tensors.items() if "int" in tensor.dtype.name and self.model.is_weight(name)]

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.unknown) + len(self.misshapen) + len(self.codes)

    def refusal(self) -> ReshardError:
        """All that is wrong, with a next step for each kind."""
        model, where = self.model, f"under {self.prefix[:-1]!r}" if self.prefix else "at its top"
        text = [f"The tensors of {self.weights.location} {where} do not make {model.name}."]
        if missing := sorted(self.missing, key=natural_order):
            text += [f"It lacks {count(len(missing), 'tensor')}: {some(missing)}."]
            text += [suggest(missing[0], self.unknown).strip() or "If training left them out, add --fill-from-base."]
        if unknown := [self.weights.origin(name)[0] for name in sorted(self.unknown, key=natural_order)]:
            text += [f"The model has no place for {count(len(unknown), 'tensor')}: {some(unknown)}."]
            text += ["Change their names with --rename, or leave them out with --exclude."]
        if self.misshapen:
            tensors = self.weights.tensors
            shapes = (f"{n} is {list(tensors[n].shape)} and not {list(model.shapes[n])}" for n in self.misshapen)
            text += [f"The shapes differ from the config's: {some(shapes, 3)}."]
        if self.codes:
            text += [f"It has integers in place of weights: {some(self.codes, 3)}. These need a quantization_config."]
        return ReshardError(" ".join([*text, "Check that the config is that of the model that was trained."]))

    def rebuilt(self, config: ConfigValues) -> Fit | None:
        try:
            return replace(self, model=Pretrained.build(config, self.model.name), config=config)
        except CannotBuild:
            return None


@dataclass(frozen=True)
class Fitting:
    search: Search
    is_saved_model: bool  # whether transformers wrote these tensors, and not a training job
    base: Checkpoint | None  # to fill from

    def best(self, models: Iterable[tuple[Expected, ConfigValues]]) -> Fit | None:
        """The class that explains the most tensors. It may still have faults. None if no name is any model's."""
        fits = []
        for model, config in models:
            if fit := self._fit(model, config):
                if fit.is_named and not fit.faults and self._leaves_nothing(fit):
                    return fit
                fits.append(fit)
        if not fits:
            return None
        most = max(len(fit.sources) for fit in fits)
        fits = self._at_the_models_root([fit for fit in fits if len(fit.sources) == most])
        whole = [fit for fit in fits if not fit.faults]
        if not whole:
            return min(fits, key=lambda fit: (not fit.is_named, fit.faults))
        if not isinstance(whole[0].model, Pretrained):
            return whole[0]
        if whole[0].is_named or len(whole) == 1:
            return replace(whole[0], config={**whole[0].config, "architectures": [whole[0].model.name]})
        warn(
            f"The weights fit {some(fit.model.name for fit in whole)} alike, so the config names no architecture. "
            "To have it name one, list that one under 'architectures' in the base's config.json."
        )
        fit = max(whole, key=lambda fit: len(fit.config.get("id2label") or ()) == 1)  # a multiple choice has no labels
        return replace(fit, config={key: value for key, value in fit.config.items() if key != "architectures"})

    def _leaves_nothing(self, fit: Fit) -> bool:
        """Whether no other class could explain more, or be the one whose state dict this was."""
        search = self.search
        others = (name for name in search.names if not name.startswith(tuple(fit.places)))
        return all(map(search.holds_state, others)) and len(search.holder(fit.prefix)) <= len(fit.prefix)

    def _at_the_models_root(self, fits: list[Fit]) -> list[Fit]:
        """A bare model also fits inside one that has lost its head, which must not pass for whole."""
        search, outermost = self.search, min((fit.prefix for fit in fits), key=len)
        root = search.given if any(fit.prefix == search.given for fit in fits) else search.holder(outermost)
        at_root = [fit for fit in fits if fit.prefix == root and root != outermost]
        return at_root or [fit for fit in fits if fit.prefix == outermost or fit.is_named]

    def _fit(self, model: Expected, config: ConfigValues) -> Fit | None:
        search = self.search
        any_prefix = model.name in named_classes(config) and (self.is_saved_model or self.base is not None)
        known = set(model.shapes)
        if not any_prefix and (places := search.places(known)):
            fit = self._read(model, config, places, any_prefix=False)
            if not fit.missing:
                return self._completed(fit)
        known |= model.names_on_disk
        if any_prefix:
            known |= {name.removeprefix(model.base_prefix) for name in known}
        places = search.places(known)
        return self._completed(self._read(model, config, places, any_prefix)) if places else None

    def _read(self, model: Expected, config: ConfigValues, places: list[str], any_prefix: bool) -> Fit:
        """Some names are the same on disk and in memory while the elements lie otherwise, so the writer matters."""
        prefix = self.search.trained(places)[0]
        as_stored = Fit(model, config, config, prefix, places, self.search.below(prefix, places))
        if not as_stored.faults and not self.is_saved_model:
            return as_stored
        try:
            loaded = replace(as_stored, weights=model.in_memory(as_stored.weights, any_prefix=any_prefix))
        except InvalidError:
            if as_stored.missing:
                raise
            return as_stored
        return min((loaded, as_stored) if self.is_saved_model else (as_stored, loaded), key=lambda fit: fit.faults)

    def _completed(self, fit: Fit) -> Fit:
        if fit.misshapen and (resized := _resized(fit)) and not resized.misshapen:
            fit = resized
        if self.base is None or not fit.missing:
            return fit
        theirs = fit.model.in_memory(self.base, any_prefix=True).tensors
        aliases = {first: names for first, *names in fit.model.ties}
        stored = {name: [each for each in (name, *aliases.get(name, ())) if each in theirs] for name in fit.missing}
        found = {name: theirs[names[0]] for name, names in stored.items() if names}
        return replace(fit, weights=fit.weights.with_values(found), filled=frozenset(found))


def _resized(fit: Fit) -> Fit | None:
    """Training may change the vocabulary and the number of labels. Any other size belongs to another model."""
    model, config = fit.model, fit.config
    lengths: dict[int, set[int]] = {}
    for name in fit.misshapen:
        for expected, found in zip(model.shapes[name], fit.weights.tensors[name].shape, strict=False):
            if expected != found:
                lengths.setdefault(expected, set()).add(found)
    for path, size in model.setting("vocab_size").items():
        if isinstance(size, int) and size in lengths:
            config = with_setting(config, path, max(lengths[size]))
    if (size := model.setting("num_labels").get(("num_labels",))) in lengths:
        labels = [f"LABEL_{number}" for number in range(max(lengths[size]))]
        config = {key: value for key, value in config.items() if key != "num_labels"} | {
            "id2label": {str(number): label for number, label in enumerate(labels)},
            "label2id": {label: number for number, label in enumerate(labels)},
        }
    return None if config is fit.config else fit.rebuilt(config)


def _mtp_names(config: ConfigValues) -> set[str]:
    """The names of multi-token prediction. transformers knows them only at the depths of the released models."""
    try:
        model = model_of(config)
    except ReshardError:
        return set()
    tensors = packed_tensors(model, model.hf) if model else {}
    return {name for name, stored in tensors.items() if stored.is_mtp}
