"""Non-persistent buffers. No checkpoint has them, so a model built on the meta device may be without their values."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import torch

from reshard.checkpoint.paths import joined_name
from reshard.errors import ReshardError
from reshard.training.live.state import LiveModule, is_of_transformers

if TYPE_CHECKING:
    from reshard.interop.pretrained import Pretrained


def unsaved_buffers(module: LiveModule) -> dict[str, torch.Tensor]:
    """By their plain keys."""
    return {
        module.plain(joined_name(name, key)): buffer
        for name, inner in module.inner.items()
        for key in (sorted(inner._non_persistent_buffers_set) if inner._buffers else ())
        if (buffer := inner._buffers.get(key)) is not None
    }


def doubtful_buffers(module: LiveModule) -> list[str]:
    """The names of the unsaved ones, but for those that hold what transformers would compute for them."""
    if not (buffers := unsaved_buffers(module)):
        return []
    found = ((name, inner) for name, inner in module.inner.items() if is_of_transformers(inner))
    models = {module.plain(f"{name}." if name else ""): inner for name, inner in found}  # by their prefixes

    @cache
    def twin_at(prefix: str) -> Pretrained | None:
        with suppress(ReshardError):
            from reshard.interop.pretrained import Pretrained

            return Pretrained.like(models[prefix])
        return None

    def is_right(key: str) -> bool:
        outermost = next((prefix for prefix in models if key.startswith(prefix)), None)
        if outermost is not None and (twin := twin_at(outermost)):
            with suppress(Exception):  # a model's own code may raise anything
                made, own = twin.computed(key.removeprefix(outermost)), buffers[key].cpu()
                # A cast to bfloat16 and back may have rounded it.
                return made is not None and made.shape == own.shape and torch.allclose(own, made.to(own.dtype), 0.01, 0)
        return False

    return [module.prefix + key for key in buffers if not is_right(key)]
