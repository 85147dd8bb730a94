"""Data loaders count the samples that their own rank has had. Among another number of ranks, those counts change."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from reshard.checkpoint.paths import outer_names
from reshard.sharding.box import ceil_div
from reshard.text import count

_ADVICE = "it goes on from the saved position of one rank, and may skip or repeat samples"
_POSITIONS = ("._num_yielded", "._snapshot._snapshot_step")  # of a StatefulDataLoader, without workers and with them


def is_loader(value: object, state: object) -> bool:
    """Of the objects that can be iterated over, all but the containers of optimizers and schedulers."""
    if not isinstance(value, Iterable | Iterator) or isinstance(value, Optimizer):
        return False
    return not (isinstance(state, dict) and state.keys() & {"last_epoch", "base_lrs", "param_groups"})


def known_by_state(entries: Iterable[str], known: Collection[str]) -> list[str]:
    """The names of the loaders of which the state has only the ``state_dict``, as a trainer's own may hold it."""
    found = (name for name in entries if name.endswith(_POSITIONS))
    unknown = (name for name in found if not any(outer in known for outer in outer_names(name)))
    return [name.removesuffix(_POSITIONS[0]).removesuffix(_POSITIONS[1]) for name in unknown]


def _sampler(loader: object) -> DistributedSampler[Any] | None:
    found = (loader, getattr(getattr(loader, "batch_sampler", None), "sampler", None), getattr(loader, "sampler", None))
    return next((sampler for sampler in found if isinstance(sampler, DistributedSampler)), None)


def sharing_ranks(loader: object, world_size: int) -> int:
    """How many ranks share the loader's samples."""
    sampler = _sampler(loader)
    return world_size if sampler is None else sampler.num_replicas


def forget_state_dict_call(loader: object) -> None:
    """Once asked for its state, a fresh loader of ``torchdata.nodes`` would ignore the one that it is given."""
    if getattr(loader, "_iter_for_state_dict", False):
        loader._iter_for_state_dict = False  # type: ignore[attr-defined]


def resize(loader: object, state: Any, saved: int | None, world_size: int) -> str | None:
    """Move the position in ``state``. Returns what became of it, unless it stays right as it is."""
    sampler, ranks = _sampler(loader), sharing_ranks(loader, world_size)
    if saved == ranks or (saved is None and sampler is None and ranks == 1):
        return None
    if saved is None:
        return f"saved by an unknown number of ranks. Unless that was {ranks}, {_ADVICE}"
    change = f"saved by {count(saved, 'rank')}, loaded by {ranks}"
    counters = _counters(loader, state) if sampler is not None and _deals_in_turn(sampler) else None
    if sampler is None or not counters:
        return f"{change}: {_ADVICE}"
    (holder, key, _), *_ = counters
    seen = holder[key] * saved
    finished = seen >= len(sampler.dataset) - (sampler.drop_last and len(sampler.dataset) % saved)  # type: ignore[arg-type]
    share = len(sampler) if finished else min(seen // ranks, len(sampler))
    for holder, key, unit in counters:
        holder[key] = ceil_div(share, unit)
    if finished:
        return f"{change}: its epoch is over"
    again = seen - share * ranks
    return f"{change}: it goes on after {count(seen - again, 'sample')} of its epoch" + (
        f", and repeats {again} so that all ranks have equally many left" if again else ""
    )


def _deals_in_turn(sampler: DistributedSampler[Any]) -> bool:
    """Rank ``r`` of ``n`` gets every ``n``-th sample of an order that does not depend on ``n``."""
    return type(sampler).__iter__.__module__ in (
        "torch.utils.data.distributed",
        "torchdata.stateful_dataloader.sampler",
    )


def _counters(loader: object, state: Any) -> list[tuple[dict[str, Any], str, int]] | None:
    """Where torchdata counts samples and batches, and the samples in each one's unit. The first counts samples."""
    try:
        if not isinstance(loader, DataLoader):
            return [(state, "yielded", 1)] if state.keys() == {"yielded"} else None
        if hasattr(loader.dataset, "state_dict") or state.get("_steps_since_snapshot"):
            return None
        size, snapshot = loader.batch_size or 0, state.get("_snapshot")
        main = snapshot["_main_snapshot"] if snapshot else state
        batches = main["_sampler_iter_state"]
        counters = [(batches, "samples_yielded", 1), (main, "_sampler_iter_yielded", size)]
        counters.append((snapshot, "_snapshot_step", size) if snapshot else (state, "_num_yielded", size))
        if "sampler_state" in batches:
            counters.append((batches["sampler_state"], "yielded", 1))
        return counters if size and all(type(holder[key]) is int for holder, key, _ in counters) else None
    except (AttributeError, KeyError, TypeError):  # a subclass or a release with another form
        return None
