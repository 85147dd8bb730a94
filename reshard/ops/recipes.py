"""Applying a recipe, with the sizes that it needs."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.storage.places import PathLike

RecipeLike = PathLike
ConfigLike = PathLike


def apply_recipe(checkpoint: Checkpoint, recipe: RecipeLike, config: ConfigLike | None) -> Checkpoint:
    raise ReshardError("--recipe is not implemented.")
