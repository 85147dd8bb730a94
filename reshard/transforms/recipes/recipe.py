"""A recipe: steps and values, checked when it is made, and applied to a checkpoint as views."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from reshard.checkpoint.checkpoint import Checkpoint, Entry
from reshard.documents import read_document
from reshard.errors import InvalidError, ReshardError, warn
from reshard.pause import without_gc
from reshard.storage.places import PathLike, local_path
from reshard.text import brief, count, some, suggest
from reshard.transforms.padding import with_padding_of_parameters
from reshard.transforms.recipes.expressions import parse
from reshard.transforms.recipes.run import Framework, Run
from reshard.transforms.recipes.scope import Configs, Scope
from reshard.transforms.recipes.steps.base import Step
from reshard.transforms.recipes.steps.checks import Check, Require, Write
from reshard.transforms.recipes.steps.each import Cast, Pad, Reshape, Rotary, Transpose, Trim
from reshard.transforms.recipes.steps.joining import Fuse, Split, Stack, Unstack
from reshard.transforms.recipes.steps.naming import Drop, Keep, Rename, Select, Tie, Untie
from reshard.transforms.recipes.steps.translating import Translate

_BUILT_IN = Path(__file__).parent / "builtin"
_REVERSE = ":reverse"
_STEPS: dict[str, type[Step]] = {
    kind.__name__.lower(): kind
    for kind in (
        *(Select, Drop, Keep, Rename, Cast, Split, Fuse, Unstack, Stack, Transpose, Reshape, Rotary, Pad, Trim),
        *(Tie, Untie, Check, Require, Write, Translate),
    )
}


class _File(msgspec.Struct):
    step: list[dict[str, Any]] = []
    values: dict[str, Any] = {}
    optional: bool = False
    extends: str | None = None


class _Located(NamedTuple):
    """A step, and where to look for it."""

    place: str
    step: Step


class Recipe:
    """Changes of names and shapes, to pass as ``recipe=``. Each step is a dict with the keys of a recipe file.

    >>> fused = Recipe([{"fuse": ["*.gate.weight", "*.up.weight"], "into": "*.gate_up.weight"}, {"keep": "*"}])
    >>> fused.reversed()
    <recipe in reverse: 2 steps>
    """

    def __init__(
        self,
        steps: Iterable[Mapping[str, Any]],
        *,
        values: Mapping[str, Any] | None = None,
        optional: bool = False,
        extends: Recipe | PathLike | None = None,
        name: str = "recipe",
    ) -> None:
        self._name, self._reverse = name, False
        self._values, self._overridden = dict(values or {}), set[str]()
        with _blaming(f"{name}, values"):
            _check_expressions(self._values)
        self._steps = []
        for number, table in enumerate(steps, 1):
            with _blaming(f"{name}, step {number}"):
                step = _parse_step(table, optional)
            self._steps.append(_Located(f"{name}, step {number} ({step.verb})", step))
        if extends is not None:
            base = extends if isinstance(extends, Recipe) else Recipe.load(extends)
            if base._reverse:
                raise InvalidError(f"{name} extends a reversed recipe. Extend the forward one, and reverse the whole.")
            self._steps += base._steps
            self._overridden = base._overridden | (base._values.keys() & self._values.keys())
            self._values = base._values | self._values
        if not self._steps:
            raise InvalidError(f"{name} has no steps. Add a [[step]] table for each.")

    @staticmethod
    def load(name: PathLike) -> Recipe:
        """A built-in recipe, or one from a TOML or JSON file. ``:reverse`` after the name reverses it."""
        return _load(os.fspath(name), Path(), ())

    def reversed(self) -> Recipe:
        """The recipe that undoes this one. Refuses if a step cannot be undone."""
        other = copy(self)
        other._reverse = not self._reverse
        other._in_order()
        return other

    def _in_order(self) -> list[_Located]:
        if not self._reverse:
            return [located for located in self._steps if located.step.only != "reverse"]
        steps = []
        for place, step in self._steps[::-1]:
            if step.only != "forward":
                with _blaming(place):
                    steps.append(_Located(f"{place} in reverse", step if step.only else step.inverse()))
        return steps

    @property
    def _title(self) -> str:
        return f"{self._name} in reverse" if self._reverse else self._name

    def __repr__(self) -> str:
        return f"<{self._title}: {count(len(self._steps), 'step')}>"


def reads_whole_run(recipe: Recipe) -> bool:
    """Whether it gives Hugging Face's names to a model that lies among the rest of a run."""
    return any(isinstance(step, Translate) and step.to_hf and step.whole_run for _, step in recipe._in_order())


@without_gc()
def run_recipe(
    recipe: Recipe, checkpoint: Checkpoint, configs: Configs, frameworks: Callable[[str], Framework], *, strict: bool
) -> Checkpoint:
    """In either direction, what a recipe requires is checked first, and what it writes is worked out last."""
    checkpoint = with_padding_of_parameters(checkpoint)
    scope = Scope(recipe._values, configs, checkpoint, reverse=recipe._reverse, overridden=recipe._overridden)
    run = Run(checkpoint, scope, frameworks, strict)
    steps = recipe._in_order()
    as_written = steps[::-1] if recipe._reverse else steps
    _apply((located for located in as_written if isinstance(located.step, Require)), run)
    _apply((located for located in steps if not isinstance(located.step, Require | Write)), run)
    with _blaming(recipe._title):
        run.check_complete()
    _apply((located for located in as_written if isinstance(located.step, Write)), run)
    if run.scope.assumed:
        assumed = ", ".join(f"{key} = {brief(value)}" for key, value in run.scope.assumed.items())
        warn(f"No config has these values, so the recipe assumed {assumed}. To set them, use --config.")
    # A report lists the entries that have an origin, and a recipe's should list every tensor, changed or not.
    made = run.checkpoint
    entries = {n: Entry(e.path, e.value, made.origin(n) if n in made.tensors else ()) for n, e in made.entries.items()}
    return replace(made, entries=entries)


def _apply(steps: Iterable[_Located], run: Run) -> None:
    for place, step in steps:
        with _blaming(place):
            try:
                if run.scope.value(step.when):
                    run.optional, run.intermediate = bool(step.optional), step.intermediate
                    step.apply(run)
            except InvalidError as error:
                sizes = some(run.scope.sizes_read.values(), 8)
                advice = f"Check that these are this model's: {sizes}." if sizes else "Check the step's sizes."
                raise InvalidError(f"{error} {advice}") from None


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InvalidError(f"In {place}: values are nested too deep. Flatten them.") from None
    except ReshardError as error:
        error.args = (f"In {place}: {error}",)
        raise


def _convert(table: Mapping[str, Any], kind: type[Any]) -> Any:
    for key in table:
        if key not in kind.__struct_fields__:
            raise InvalidError(f"There is no key {key!r} here.{suggest(str(key), kind.__struct_fields__)}")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, InvalidError):
            raise error.__cause__ from None
        hint = "Put a name with dots in quotes" if "got `object`" in str(error) else "Correct it"
        raise InvalidError(f"{str(error).replace('$.', '')}. {hint}.") from None


def _parse_step(table: Mapping[str, Any], optional: bool) -> Step:
    if not isinstance(table, Mapping):
        raise InvalidError(f"{brief(table)} is no step. Give a list of dicts, such as [{{'keep': '*'}}].")
    verbs = [key for key in table if key in _STEPS]
    if len(verbs) > 1:
        raise InvalidError(f"It has both {verbs[0]} and {verbs[1]}. Start a new [[step]] for each.")
    if not verbs:
        raise InvalidError(f"It has no key that says what to do. Use one of: {', '.join(_STEPS)}.")
    step: Step = _convert({"optional": optional, **table}, _STEPS[verbs[0]])
    _check_expressions([step.when, *step.expressions()])
    return step


def _check_expressions(form: object) -> None:
    if isinstance(form, str):
        parse(form)
    elif isinstance(form, Mapping | list | tuple):
        for inner in form.values() if isinstance(form, Mapping) else form:
            _check_expressions(inner)


def built_in_names() -> list[str]:
    names = sorted(path.stem for path in _BUILT_IN.glob("*.toml"))
    return [*names, *(f"hf-to-{name.removesuffix('-to-hf')}" for name in names)]


def _load(name: str, folder: Path, extending: tuple[Path, ...]) -> Recipe:
    """``folder`` is where a relative path starts, and ``extending`` has the files that wait for this one."""
    if name.endswith(_REVERSE):
        return _load(name.removesuffix(_REVERSE), folder, extending).reversed()
    if name in built_in_names():
        if name.startswith("hf-to-"):
            return _load(f"{name.removeprefix('hf-to-')}-to-hf", folder, extending).reversed()
        path, label = _BUILT_IN / f"{name}.toml", name
    else:
        path = folder / local_path(name)
        label = str(path)
        if not os.path.isfile(path):
            raise ReshardError(f"There is no recipe file {path}. The built-in ones are {', '.join(built_in_names())}.")
    if path.resolve() in extending:
        raise InvalidError(f"{path} extends itself. Take its extends line out.")
    document = read_document(path)
    with _blaming(label):
        if isinstance(document.get("step"), dict):
            raise InvalidError("The steps are a list. Write [[step]], with two brackets, before each.")
        file = _convert(document, _File)
    base = None if file.extends is None else _load(file.extends, path.parent, (*extending, path.resolve()))
    return Recipe(file.step, values=file.values, optional=file.optional, extends=base, name=label)
