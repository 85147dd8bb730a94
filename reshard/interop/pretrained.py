"""What the installed transformers knows of a model: its tensors, its ties, and their names on disk and in memory.

Nothing else in reshard imports transformers. Importing this takes seconds, so do it where it is needed.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from reshard.checkpoint.checkpoint import Checkpoint, Entry, as_entries
from reshard.checkpoint.dtypes import DTYPES
from reshard.checkpoint.shards import zeros
from reshard.checkpoint.tensor import Tensor
from reshard.errors import InvalidError, ReshardError, warn
from reshard.interop.traced import Traced
from reshard.sharding.box import Shape
from reshard.text import some
from reshard.transforms.moves import Move

try:
    import transformers
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import remove_tied_weights_from_state_dict
    from transformers.models.auto import modeling_auto
    from transformers.utils.loading_report import LoadStateDictInfo
    from transformers.utils.versions import require_version

    require_version("transformers>=5.27")
except ImportError:
    raise ReshardError(
        "This needs transformers 5.27 or newer. Install it, or reshard's hf extra: pip install '.[hf]' in its folder."
    ) from None

VERSION = f"transformers {transformers.__version__}"
# They name code to download and run, or say how the weights are stored and not which there are.
_NOT_FOR_BUILDING = re.compile(r"auto_map|quantization_config|_?(attn|experts)_implementation.*")


class CannotBuild(ReshardError):
    pass


class Pretrained:
    """A model on the meta device."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.name: str = type(model).__name__
        self._state = model.state_dict(keep_vars=True)
        self.shapes: dict[str, Shape] = {
            name: tuple(value.shape) for name, value in self._state.items() if isinstance(value, torch.Tensor)
        }

    @staticmethod
    def build(config: Mapping[str, Any], architecture: str) -> Pretrained:
        with _building(architecture):
            kind = getattr(transformers, architecture)
            if not issubclass(kind, transformers.PreTrainedModel):
                raise TypeError("it is no model")
            return Pretrained(kind(_config_object(config)))

    @staticmethod
    def like(live: Any) -> Pretrained | None:
        """A twin without the wrappers and classes of FSDP, which hide a live model from transformers' own lookups."""
        kind = _own_class(live)
        if kind is None:
            return None
        with _building(kind.__name__):
            twin = kind(_config_object(live.config.to_dict(), type(live.config)))
        twin._weight_conversions = getattr(live, "_weight_conversions", None)
        return Pretrained(twin)

    @property
    def module(self) -> torch.nn.Module:
        model: torch.nn.Module = self._model
        return model

    @property
    def base_prefix(self) -> str:
        return f"{self._model.base_model_prefix}."

    @cached_property
    def ties(self) -> list[list[str]]:
        """The names of each tensor that has several. The one that is saved comes first."""
        groups: dict[int, list[str]] = {}
        for name in self.shapes:
            groups.setdefault(id(self._state[name]), []).append(name)
        tied = [names for names in groups.values() if len(names) > 1]
        try:
            saved = remove_tied_weights_from_state_dict({n: self._state[n] for g in tied for n in g}, self._model)
        except RuntimeError:  # ties that the model does not declare
            return tied
        return [sorted(names, key=lambda name: name not in saved) for names in tied]

    def is_weight(self, name: str) -> bool:
        return isinstance(value := self._state.get(name), torch.nn.Parameter) and value.is_floating_point()

    def computes(self, name: str) -> bool:
        """Whether a tensor is never saved: a table of positions, or a buffer that an older version did save."""
        if name in self.shapes:
            return name in self._model._keys_to_ignore_on_save
        module, _, last = name.rpartition(".")
        buffers, modules = self._buffers_and_modules
        return name in buffers or ((module in modules or last in ("inv_freq", "position_ids")) and self.overlooks(name))

    @cached_property
    def _buffers_and_modules(self) -> tuple[set[str], set[str]]:
        model = self._model
        return set(dict(model.named_buffers(remove_duplicate=False))), set(dict(model.named_modules()))

    def overlooks(self, name: str) -> bool:
        """Whether transformers expects to meet such a tensor and have no use for it, as with a draft head."""
        return not self._report(set(), {name}).unexpected_keys

    def does_without(self, name: str) -> bool:
        """Whether transformers rightly makes a tensor up. Some parameters it would make up at random."""
        is_buffer = name in self._buffers_and_modules[0]
        return self.computes(name) or (is_buffer and not self._report({name}, set()).missing_keys)

    def computed(self, name: str) -> torch.Tensor | None:
        """A tensor that the model does without, as ``from_pretrained`` makes it. None if it makes none."""
        path, _, last = name.rpartition(".")
        module = copy(self._model.get_submodule(path))
        module._parameters, module._buffers = dict(module._parameters), dict(module._buffers)
        blank = torch.full(getattr(module, last).shape, torch.nan, device="cpu")
        setattr(module, last, torch.nn.Parameter(blank, False) if last in module._parameters else blank)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            self._model._init_weights(module)
        made: torch.Tensor = getattr(module, last).detach()
        return None if made.isnan().any() else made

    def _report(self, missing: set[str], unexpected: set[str]) -> LoadStateDictInfo:
        report = LoadStateDictInfo(missing, unexpected, set(), [], {}, set())
        self._model._adjust_missing_and_unexpected_keys(report)
        return report

    def setting(self, key: str) -> dict[tuple[str, ...], Any]:
        """Each value that the config or one of its parts has for a setting, by the keys that lead to it."""

        def found(config: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
            if hasattr(config, key):
                yield (*path, config.attribute_map.get(key, key)), getattr(config, key)
            for part in config.sub_configs:
                if isinstance(inner := getattr(config, part, None), transformers.PreTrainedConfig):
                    yield from found(inner, (*path, part))

        return dict(found(self._model.config, ()))

    def generation_config(self) -> str | None:
        return str(self._model.generation_config.to_json_string()) if self._model.can_generate() else None

    @cached_property
    def names_on_disk(self) -> set[str]:
        blank = {name: zeros(shape, DTYPES["float32"]) for name, shape in self.shapes.items()}
        return set(self.on_disk(Checkpoint("", self.name, as_entries(blank))).entries)

    def on_disk(self, checkpoint: Checkpoint, like: Checkpoint | None = None) -> Checkpoint:
        """As ``save_pretrained`` writes the tensors, of a model that was loaded from ``like`` if that is given."""
        model, traced = self._model, _traced(checkpoint)
        own: dict[str, Any] = {name: traced.pop(name) for name in list(traced) if name in self.shapes}
        if like is not None:
            conversions = get_model_conversion_mapping(model)
            self._grouped(_traced(like), conversions, any_prefix=True)
            model = copy(model)
            model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
        try:
            reverted: dict[str, Any] = loading.revert_weight_conversion(model, own)
        except (ValueError, RuntimeError, LookupError, AttributeError) as error:
            raise InvalidError(
                f"{VERSION} cannot save these tensors as {self.name}: {_brief_cause(error)}. Check that the config "
                "is that of the model that was trained."
            ) from None
        return _with_traced(checkpoint, traced | reverted)

    def as_saved(self, checkpoint: Checkpoint, like: Checkpoint | None = None) -> Checkpoint:
        """A form on disk from which each tensor is read back, and of those the nearest to ``like``."""
        forms = [self.on_disk(checkpoint)]
        if like is not None and not forms[0].tensors.keys() <= like.tensors.keys():
            with suppress(InvalidError):
                forms.append(self.on_disk(checkpoint, like))
            forms.sort(key=lambda form: len(form.tensors.keys() - like.tensors.keys()))
        for form in forms:
            with suppress(InvalidError):
                if _shapes(self.in_memory(form, any_prefix=True)) == _shapes(checkpoint):
                    return form
        if self.in_memory(checkpoint, any_prefix=True).tensors != checkpoint.tensors:
            raise ReshardError(f"{VERSION} would not read back what it saves of {self.name}. Try another version.")
        warn(f"{VERSION} would not read back the names that it gives {self.name} on disk, so it keeps those in memory.")
        return checkpoint

    def in_memory(self, checkpoint: Checkpoint, *, any_prefix: bool = False) -> Checkpoint:
        """As ``from_pretrained`` reads the tensors. Those that the model has no place for stay as they are.

        With ``any_prefix``, a bare model's tensors also fit a model with a head, and the other way round.
        """
        traced = _traced(checkpoint)
        found: dict[str, Traced] = {}
        for target, group in self._grouped(traced, get_model_conversion_mapping(self._model), any_prefix).items():
            sources = group.layer_targets[target]
            try:
                made = group.convert(target, model=self._model, config=self._model.config)
            except (ValueError, RuntimeError, LookupError) as error:
                raise InvalidError(
                    f"{some(sorted(sources), 3)} do not make the {target} of {self.name}: {_brief_cause(error)}. "
                    "Check that none is missing, and that the config is theirs."
                ) from None
            found |= {name: value[0] if isinstance(value, list) else value for name, value in made.items()}
            for source in sources:
                del traced[source]
        if twice := traced.keys() & found.keys():
            name = min(twice)
            raise InvalidError(f"Both {name!r} and {found[name].origin[0]!r} stand for {name}. Leave one out.")
        return _with_traced(checkpoint, found | traced)

    def moves_to_memory(self, tensors: Mapping[str, Tensor], *, any_prefix: bool = False) -> list[Move]:
        """What ``in_memory`` does to these tensors, in a form that can be done to an optimizer's state as well."""

        def read(given: Mapping[str, Tensor]) -> Checkpoint:
            return self.in_memory(Checkpoint("", self.name, as_entries(given)), any_prefix=any_prefix)

        def change(sources: tuple[str, ...], others: Sequence[Tensor]) -> list[Tensor]:
            given = dict(zip(sources, others, strict=True))
            made = whole if given.items() <= tensors.items() else read(given)
            return [made.tensors[name] for name in targets[sources]]

        whole, targets = read(tensors), dict[tuple[str, ...], list[str]]()
        for name, tensor in whole.tensors.items():
            if tensors.get(name) is not tensor:
                targets.setdefault(whole.origin(name), []).append(name)
        renamed = {sources for sources, names in targets.items() if whole.tensors[names[0]] is tensors[sources[0]]}
        return [Move(s, tuple(names), None if s in renamed else partial(change, s)) for s, names in targets.items()]

    def _grouped(self, traced: Mapping[str, Traced], conversions: list[Any], any_prefix: bool) -> dict[str, Any]:
        """The conversion that makes each tensor of the model, holding its inputs."""
        renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix = self._model.base_model_prefix if any_prefix else None
        groups: dict[str, Any] = {}
        for name in sorted(traced, key=loading.dot_natural_key):  # the order in which experts are stacked
            target, pattern = loading.rename_source_key(name, renamings, converters, prefix, self._state)
            if target not in self._state and name in self._state:
                target, pattern = name, None
            if target not in self._state or (target in groups and pattern is None):
                continue
            if target not in groups:
                groups[target] = deepcopy(by_pattern[pattern]) if pattern else _Renaming()
            groups[target].add_tensor(target, name, pattern, traced[name])
        return groups


class _Renaming:
    """transformers' own compiles a pattern for each tensor."""

    def add_tensor(self, target: str, source: str, pattern: None, tensor: Traced) -> None:
        self.layer_targets, self._made = {target: {source}}, {target: tensor}

    def convert(self, target: str, **context: object) -> dict[str, Traced]:
        return self._made


def _own_class(live: object) -> Any:
    """The class of transformers that a live module is, or is derived from."""
    kinds = (kind for kind in type(live).__mro__ if kind.__module__.startswith("transformers.models."))
    kind = next(kinds, None)
    return kind if isinstance(live, transformers.PreTrainedModel) and "PreTrained" not in str(kind) else None


def architectures(config: Mapping[str, Any]) -> list[str]:
    """The classes that a config can describe. Of a model that serves for both, only the causal or the masked one."""
    kind = config.get("model_type")
    tables = {name: table for name, table in vars(modeling_auto).items() if re.fullmatch(r"MODEL_.*NAMES", name)}
    listed = {name: table[kind] for name, table in tables.items() if isinstance(kind, str) and kind in table}
    names = [name for each in listed.values() for name in ([each] if isinstance(each, str) else each)]
    causal, masked = (listed.get(f"MODEL_FOR_{task}_LM_MAPPING_NAMES") for task in ("CAUSAL", "MASKED"))
    unfit = masked if config.get("is_decoder") else causal
    return [name for name in dict.fromkeys(names) if name != unfit or causal == masked or not (causal and masked)]


@contextmanager
def _building(name: str) -> Iterator[None]:
    """Leaves a training job's random state alone, and keeps transformers' advice to its own users to itself."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            yield
    except Exception as error:  # a model's constructor may raise anything for a config that it does not like
        raise CannotBuild(f"{VERSION} cannot build {name} ({type(error).__name__}: {_brief_cause(error)}).") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def _brief_cause(error: Exception) -> str:
    return " ".join(str(error).split())[:200].rstrip(".")


def _config_object(config: Mapping[str, Any], kind: Any = None) -> Any:
    def plain(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return deepcopy(value)
        return {key: plain(item) for key, item in value.items() if not _NOT_FOR_BUILDING.fullmatch(str(key))}

    kind = kind or transformers.CONFIG_MAPPING[config["model_type"]]
    return kind.from_dict(kind._decode_special_floats(plain(config)), attn_implementation="eager")


def _shapes(checkpoint: Checkpoint) -> dict[str, Shape]:
    return {name: tensor.shape for name, tensor in checkpoint.tensors.items()}


def _traced(checkpoint: Checkpoint) -> dict[str, Traced]:
    return {name: Traced(tensor, checkpoint.origin(name)) for name, tensor in checkpoint.tensors.items()}


def _with_traced(checkpoint: Checkpoint, traced: Mapping[str, Traced]) -> Checkpoint:
    """An entry that has not changed keeps its path."""
    entries = {}
    for name, value in traced.items():
        unchanged = checkpoint.tensors.get(name) is value.lazy
        entries[name] = checkpoint.entries[name] if unchanged else Entry((), value.lazy, value.origin)
    return replace(checkpoint, entries=entries | dict(checkpoint.without(checkpoint.tensors).entries))
