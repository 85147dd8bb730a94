"""A short cut for the usual state: only weights, which lie at each version as they did at the last.

With thousands of small tensors, describing and matching them anew would take longer than moving them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from reshard.training.live.state import State
from reshard.training.live.tensors import ORDINARY, is_placed
from reshard.training.transfer.messages import Parts


class Routine:
    """Holds on to no tensor. It applies only if each of the ``parts`` is all of an entry's local tensor."""

    def __init__(self, state: State, parts: Parts) -> None:
        outline, tensors = _glance(_values_of(state))
        self._keys = list(parts)
        self._outline = outline if all(tensors.get(name) is part for (name, _), part in parts.items()) else None

    def parts_of(self, state: State | dict[str, Any]) -> Parts | None:
        """None unless the state is as before, but for the values and addresses of its tensors.

        A flat dict need not be opened for this.
        """
        if self._outline is None:
            return None
        outline, tensors = _glance(state.items() if isinstance(state, dict) else _values_of(state))
        return {key: tensors[key[0]] for key in self._keys} if outline == self._outline else None


def _values_of(state: State) -> Iterable[tuple[str, Any]]:
    yield from ((str(path), None) for path in (*state.optimizers, *state.statefuls))  # which are no weights
    yield from ((name, entry.value) for name, entry in state.entries.items())


def _glance(values: Iterable[tuple[str, Any]]) -> tuple[list[object] | None, dict[str, torch.Tensor]]:
    """All that a plan depends on, and the local tensors."""
    outline, tensors, owners = list[object](), dict[str, torch.Tensor](), dict[int, str]()
    for name, value in values:
        spec, local = (value._spec, value._local_tensor) if isinstance(value, DTensor) else (None, value)
        if type(local) not in ORDINARY or local.layout != torch.strided or local.is_nested or is_placed(local):
            return None, {}
        tie = owners.setdefault(local.data_ptr(), name), local.is_conj(), local.is_neg()
        outline.append((name, spec, local.shape, local.stride(), local.dtype, local.device, tie))
        tensors[name] = local
    return outline, tensors
