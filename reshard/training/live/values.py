"""The values of a live state as object entries, and back."""

from __future__ import annotations

import io
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch

from reshard.checkpoint.objects import (
    PLAIN_SCALARS,
    Opaque,
    RankValues,
    TensorValue,
    TorchValue,
    is_plain_array,
    map_values,
)
from reshard.errors import InvalidError, ReshardError, warn
from reshard.interop.torch_values import torch_value
from reshard.sharding.metadata import LocalShard
from reshard.training.live.memory import check_memory, copy_of
from reshard.training.live.tensors import ORDINARY
from reshard.training.per_rank import PerRank


class _UnknownClassError(Exception):
    pass


def is_value(tensor: Any) -> bool:
    """Whether a tensor is sparse or quantized, and so is stored whole, as torch pickles it."""
    return type(tensor) in ORDINARY and bool(tensor.layout != torch.strided or tensor.is_quantized)


def _stored_item(name: str, item: Any) -> object:
    if type(item) in PLAIN_SCALARS:
        return item
    if is_value(item):
        raise _UnknownClassError("quantized tensor" if item.is_quantized else "sparse tensor")
    if type(item) in ORDINARY:
        check_memory(name, item)
        return TensorValue(copy_of(item))
    if isinstance(item, torch.Tensor | LocalShard | PerRank):
        raise InvalidError(f"It holds a {type(item).__name__} that has no name of its own. Put that in a dict.")
    if isinstance(item, torch.Size):
        return TorchValue("size", tuple(item))
    if isinstance(item, torch.dtype | torch.device):
        return TorchValue(type(item).__name__, str(item).removeprefix("torch."))
    if (type(item) is np.ndarray or isinstance(item, np.generic)) and is_plain_array(item):
        return item
    if type(item) is defaultdict:
        return map_values(dict(item), partial(_stored_item, name))
    raise _UnknownClassError(f"{type(item).__module__}.{type(item).__qualname__}")


def stored_value(name: str, value: object, *, quiet: bool = False) -> object:
    """``value`` as something that ``reshard.checkpoint.objects`` can encode."""
    try:
        return map_values(value, partial(_stored_item, name))
    except InvalidError as error:
        raise ReshardError(f"Cannot save the entry {name!r}. {error}") from None
    except _UnknownClassError as unknown:
        kind = str(unknown)
    archive = io.BytesIO()
    try:
        torch.save(value, archive)
    except Exception as error:
        raise ReshardError(f"Cannot save the entry {name!r}, which holds a {kind}: {error}. Leave it out.") from None
    if not quiet:
        warn(f"The entry {name!r} holds a {kind}, so it is pickled. Loading it will need allow_pickle=True.")
    return Opaque(kind, archive.getvalue())


def saved_per_rank(name: str) -> ReshardError:
    return ReshardError(f"Each rank saved its own {name!r}. Wrap it in PerRank(...), and load it with reshard.load.")


def live_value(name: str, value: object, *, allow_pickle: bool) -> Any:
    if isinstance(value, RankValues):
        raise saved_per_rank(name)
    if not isinstance(value, Opaque):
        return torch_value(value)
    if not allow_pickle:
        raise ReshardError(
            f"The entry {name!r} is a pickle that holds a {value.type_name}, and unpickling can run any code. "
            "Leave it out of the state or, if you trust the checkpoint, pass allow_pickle=True."
        )
    try:
        return torch.load(io.BytesIO(value.archive), map_location="cpu", weights_only=False)
    except Exception as error:  # unpickling runs the class's own code
        raise ReshardError(
            f"Cannot unpickle the entry {name!r}, which holds a {value.type_name} ({error!r}). "
            "Make that class importable, or leave the entry out of the state."
        ) from error
