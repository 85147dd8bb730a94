"""A source as an export looks at it: with the base's files, without wrappers, and in Hugging Face's terms."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.endpoints.base_model import Base
from reshard.endpoints.export.find import Search, unwrapped
from reshard.endpoints.reading import ReadOptions, apply_changes, apply_filters
from reshard.endpoints.recipes import apply_recipe, recipe_to_hf
from reshard.formats import hf
from reshard.models.families.config import ConfigValues
from reshard.models.names import prefixes_of
from reshard.models.place import trim_padding
from reshard.transforms.quantization.together import through_recipe

_RUN_FILE = re.compile(
    r"trainer_state\.json|training_args\.bin|adapter_config\.json|lora_train_meta\.json|\w+_results\.json|run_config\..*"
)


class Prepared(NamedTuple):
    search: Search
    configs: list[ConfigValues]  # those that may describe the model, the likeliest first
    is_saved_model: bool  # whether its tensors are in the form that transformers saves, and not a job's
    recipe: str | None
    prefix: str  # that a recipe has taken off
    run_files: list[str]  # assets that are no model's


def prepared(
    stored: Checkpoint, base: Base | None, key: str | None, reading: ReadOptions, given: ConfigValues | None
) -> Prepared:
    checkpoint = apply_filters(stored, reading)
    is_saved_model = hf.is_saved_model(stored)
    run_files = [name for name in checkpoint.assets if _RUN_FILE.fullmatch(name)]
    own = {name: read for name, read in checkpoint.assets.items() if name not in run_files}
    found = [replace(stored, assets=assets).config() for assets in (own, base.assets if base else {})]
    configs: list[ConfigValues] = [given] if given and _is_whole(given) else [each for each in found if each]
    configs = [each for each in configs if _is_whole(each)] or configs[-1:]
    checkpoint = replace(checkpoint, assets=base.assets_under(own) if base else own)
    if configs and configs[0] != checkpoint.config():
        checkpoint = checkpoint.with_config(configs[0])

    stored = replace(stored, assets={**stored.assets, **checkpoint.assets})  # where a recipe looks for its config
    checkpoint = apply_changes(checkpoint, {**reading, "config": given}, stored)
    saved = base.known_weights if base else stored if stored.format == hf.FORMAT.name else None
    search, prefix, recipe = Search(unwrapped(checkpoint, saved), key), "", reading.get("recipe")
    if recipe is None and (recipes := _recipes(search, given)):
        recipe = recipes[prefix := search.chosen(list(recipes))]
        search.warn_of_weights_beside(list(recipes))
        model = search.below(prefix, recipes)
        model = model.without({name for name in model.names if search.holds_state(name.partition(".")[0])})
        for damage in model.damage.values():
            raise damage
        translate = partial(apply_recipe, recipe=recipe, config=given, stored=stored, strict=True)
        search = Search(through_recipe(model, translate), None)
    if recipe is not None:
        configs = [config] if (config := search.checkpoint.config()) else []
    search.checkpoint = trim_padding(search.checkpoint.only(set(search.names)))
    name = recipe and str(getattr(recipe, "name", recipe))
    return Prepared(search, configs, recipe is not None or is_saved_model, name or None, prefix, run_files)


def _is_whole(config: ConfigValues) -> bool:
    return "model_type" in config


def _recipes(search: Search, config: ConfigValues | None) -> dict[str, str]:
    """For each prefix under which another framework's model lies, the recipe that translates it."""
    checkpoint, start = search.checkpoint, len(search.given or "")
    weights = [name for name in search.names if not search.holds_state(name)]
    counts = Counter(prefix for name in weights for prefix in prefixes_of(name) if len(prefix) >= start)
    values = {name: checkpoint.entries[name] for name in checkpoint.objects}  # a trainer's arguments are among them
    recipes: dict[str, str] = {}
    for prefix, count in counts.items():
        # A model has a good share of the weights, and asking the frameworks of every module would be slow.
        if 5 * count >= len(weights) and not prefix.startswith(tuple(recipes)):
            below = {name[len(prefix) :]: checkpoint.entries[name] for name in weights if name.startswith(prefix)}
            if recipe := recipe_to_hf(replace(checkpoint, entries=values | below), config):
                recipes[prefix] = recipe
    return recipes
