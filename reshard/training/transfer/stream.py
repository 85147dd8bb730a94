"""``reshard.stream``: whole tensors by name, a few at a time."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from itertools import repeat
from typing import Literal, TypeGuard, Unpack

import numpy as np
import torch
import torch.distributed as dist

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import bits
from reshard.checkpoint.tensor import Tensor
from reshard.distributed.team import Team
from reshard.endpoints.reading import ReadOptions, apply_reading
from reshard.endpoints.sources import SourceLike, open_any
from reshard.engine.budget import DEFAULT_MAX_MEMORY, MIN_MEMORY, Budget, size_in_bytes
from reshard.engine.lookup import look_up
from reshard.engine.plan import Plan, Sharing
from reshard.engine.run import run
from reshard.engine.sink import Transfer
from reshard.errors import InvalidError, ReshardError
from reshard.interop.lazy import LazyTensor
from reshard.interop.torch_values import torch_dtype, torch_tensor
from reshard.training.live.state import State
from reshard.training.ranks.agreement import outline_of, same_or
from reshard.training.ranks.teams import ranks_of, seconds_of, team_of_ranks
from reshard.training.transfer.lending import Lender, Loan

Named = Iterator[tuple[str, torch.Tensor]]

_OTHER_OPTIONS = "The ranks would stream different tensors. Give all the same options, max_memory included."
_OTHER_STREAM = "The ranks are reading different streams. All must go through them in the same order."


def stream(
    source: object,
    *,
    to: Literal["hf"] | None = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    process_group: dist.ProcessGroup | None = None,
    timeout: float | timedelta | None = None,
    **reading: Unpack[ReadOptions],
) -> Named:
    """Yield the name and the whole of each tensor of a checkpoint, or of a live state such as ``save`` takes.

    The tensors are new ones on the CPU, and the caller may keep them. Those read ahead fit in ``max_memory``, unless
    a single one is larger. The other keywords are the reading options of ``reshard.convert``.

    With a live state, all ranks of ``process_group`` must call this, go through all tensors, and leave the state as
    it is until then. Each gets them all. With ``to="hf"``, they are those that ``save`` would put in a Hugging Face
    folder.
    """
    half = max(size_in_bytes(max_memory, "max_memory") // 2, MIN_MEMORY)  # for tensors; the rest is for buffers
    if _is_stored(source):
        if to is not None:
            raise InvalidError("to= is for a live model. For a checkpoint, use reshard.export, or rename= or recipe=.")
        checkpoint = apply_reading(open_any(source, reading)[0], reading)
        _check_dtypes(checkpoint)
        look_up(list(checkpoint.distinct_tensors.values()))  # a consumer cannot undo half of a damaged checkpoint
        return _tensors(checkpoint, half, lambda transfers: run(Plan(transfers), budget=Budget.within(half)))

    team, seconds = team_of_ranks(ranks_of(process_group), "stream"), seconds_of(timeout, process_group)
    lender, opened = Lender(team, team.size, Loan(reading, to)), list[Checkpoint]()

    def outline() -> int:
        opened.append(checkpoint := lender.checkpoint()[0])
        _check_dtypes(checkpoint)
        lender.lend()
        return outline_of(checkpoint, half)

    with team.working(seconds):
        with team.failing_together():
            state = State(source)
        lender.take(state)
        lender.compare_copies()
        name = team.agree("compare options", outline, same_or(_OTHER_OPTIONS), lambda _: uuid.uuid4().hex)
    return _tensors(opened[0], half, partial(_gather, team, lender, name, seconds, half))


def _is_stored(source: object) -> TypeGuard[SourceLike]:
    """A path, or tensors that ``open`` or ``compute`` has given."""
    if isinstance(source, Mapping):
        return any(isinstance(value, LazyTensor) for value in source.values())
    return isinstance(source, str | os.PathLike)


def _check_dtypes(checkpoint: Checkpoint) -> None:
    """Before the first tensor, refuse a dtype that this torch lacks."""
    for name, tensor in checkpoint.tensors.items():
        try:
            torch_dtype(tensor.dtype)
        except ReshardError as error:
            raise ReshardError(f"Cannot stream the tensor {name!r}. {error}") from None


def _gather(team: Team, lender: Lender, name: str, seconds: float, max_memory: int, transfers: list[Transfer]) -> None:
    with team.working(seconds):
        # A rank that has left this stream for another would never answer, or would with the other's tensors.
        team.agree("go on with a stream", lambda: name, same_or(_OTHER_STREAM))
        run(Plan(transfers, Sharing.OWN, serving=lender.serving), team, Budget.within(max_memory, team.cores))


def _batches(tensors: dict[str, Tensor], nbytes: int) -> Iterator[list[str]]:
    batch, room = list[str](), nbytes
    for name, tensor in tensors.items():
        if tensor.nbytes > room and batch:
            yield batch
            batch, room = [], nbytes
        batch.append(name)
        room -= tensor.nbytes
    yield batch


def _tensors(checkpoint: Checkpoint, nbytes: int, read: Callable[[list[Transfer]], object]) -> Named:
    """A tied tensor is read once, and its names follow each other."""
    tensors = checkpoint.distinct_tensors
    names = {name: [name] for name in tensors}
    for alias, owner in checkpoint.aliases.items():
        names[owner].append(alias)
    for batch in _batches(tensors, nbytes):
        arrays = {name: np.empty(tensors[name].shape, tensors[name].dtype.numpy) for name in batch}
        read([Transfer(name, tensors[name], bits(array)) for name, array in arrays.items()])
        for name in batch:
            yield from zip(names[name], repeat(torch_tensor(arrays.pop(name))))  # no reference is kept
