"""Applying a recipe, with the sizes that it needs."""

from collections.abc import Mapping
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, cast

from reshard.checkpoint.checkpoint import CONFIG, PARAMS, RUN_CONFIG, Checkpoint
from reshard.documents import parse_document, read_document
from reshard.errors import ReshardError
from reshard.formats.megatron.args import read_args, read_run_config
from reshard.models import frameworks
from reshard.storage.places import PathLike, local_path, locate, path_text, url_of
from reshard.text import suggest
from reshard.transforms.recipes.recipe import Recipe, run_recipe
from reshard.transforms.recipes.run import Framework
from reshard.transforms.recipes.scope import Configs, is_whole_config

RecipeLike = Recipe | PathLike
ConfigLike = Mapping[str, Any] | PathLike


def loaded(recipe: RecipeLike) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else Recipe.load(path_text(recipe))


def apply_recipe(
    checkpoint: Checkpoint, recipe: RecipeLike, config: ConfigLike | None, stored: Checkpoint, *, strict: bool = False
) -> Checkpoint:
    """``stored`` is the checkpoint before any filter, whose args give sizes even if they are left out."""
    recipe = loaded(recipe)
    given = None if config is None else read_config(config)
    configs = _configs(stored, given)
    if given is not None and is_whole_config(given) and CONFIG not in checkpoint.assets:
        checkpoint = checkpoint.with_config(given)
    return run_recipe(recipe, checkpoint, configs, _framework, strict=strict)


def recipe_to_hf(checkpoint: Checkpoint, config: ConfigLike | None) -> str | None:
    """The built-in recipe that gives a model Hugging Face's names, if it has those of a framework that is known."""
    configs = _configs(checkpoint, None if config is None else read_config(config))
    return next(
        (f"{name}-to-hf" for name in _framework_names() if _framework(name).recognises(checkpoint, configs)), None
    )


def _framework_names() -> list[str]:
    return [module.name for module in iter_modules(frameworks.__path__)]


def _framework(name: str) -> Framework:
    if name not in _framework_names():
        raise ReshardError(f"There is no framework {name!r} to translate.{suggest(name, _framework_names())}")
    return cast(Framework, import_module(f"{frameworks.__name__}.{name}"))


def read_config(config: ConfigLike) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    path = local_path(config)
    if not path.is_dir():
        return read_document(path)
    for name in (CONFIG, PARAMS):
        if (path / name).exists():
            return read_document(path / name)
    raise ReshardError(f"--config {path} holds no {CONFIG} or {PARAMS}. Give the file itself.")


def _configs(checkpoint: Checkpoint, given: Mapping[str, Any] | None) -> Configs:
    # Megatron's model_type is an enum of its own, and must not be taken for Hugging Face's.
    args = {key: value for key, value in read_args(checkpoint).items() if key != "model_type"}
    found = {"--config": given, CONFIG: checkpoint.config(), PARAMS: _params(checkpoint), "args": args}
    found[RUN_CONFIG] = read_run_config(checkpoint)
    return {label: config for label, config in found.items() if config}


def _params(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Meta's params.json, which lies beside the weights even where those are one file."""
    if PARAMS in checkpoint.assets:
        return parse_document(checkpoint.assets[PARAMS]().read(), PARAMS)
    if not checkpoint.place:  # live state lies beside no file
        return None
    folder, _ = locate(checkpoint.place if url_of(checkpoint.place) else checkpoint.location)
    return parse_document(folder.file(PARAMS).read(), PARAMS) if PARAMS in folder.files else None
