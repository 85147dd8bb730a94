"""Each rank's random state, for another number of ranks."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from reshard.checkpoint.objects import RankValues
from reshard.errors import ReshardError
from reshard.formats.pytorch.pickles.inert import Inert
from reshard.formats.pytorch.saved.archive import load_saved
from reshard.formats.trainer.files import ARGUMENTS_FILE
from reshard.storage.blob import Extent, Memory

# training_args.bin is carried as it is. So a state that was moved to fewer ranks than it says has their number here.
RANKS = "ranks"
_DEVICES = ("cuda", "npu", "hpu", "mlu", "musa")
_USUAL_DEVICES_ON_A_NODE = 8


def by_rank(stored: object) -> list[Any]:
    """A format with one value for each name has turned them into a list."""
    return list(stored.values) if isinstance(stored, RankValues) else stored if isinstance(stored, list) else [stored]


def ranks_in_arguments(assets: Mapping[str, Callable[[], Extent]]) -> int:
    """0 if they do not say."""
    with suppress(ReshardError, KeyError):
        match load_saved(Memory(assets[ARGUMENTS_FILE]().read(), ARGUMENTS_FILE)):
            case Inert(state={"distributed_state": Inert(state={"num_processes": int(ranks)})}):
                return ranks
    return 0


def files(states: list[Any], ranks: int | None, in_arguments: int) -> dict[str, object]:
    """Without ``ranks``, those for as many as before, and the one for a lone process."""
    size = ranks or len(states)
    mark = {RANKS: size} if 1 < size < in_arguments else {}
    states = [{k: v for k, v in s.items() if k != RANKS} | mark if isinstance(s, dict) else s for s in states]
    lone = {"rng_state.pth": _moved(states, 0, 1)}
    if size == 1:
        return lone
    own = {f"rng_state_{rank}.pth": _moved(states, rank % len(states), size) for rank in range(size)}
    return own if ranks else own | lone


def _moved(states: list[Any], rank: int, size: int) -> object:
    """A rank saves a list for all devices of its node, of which it uses one. A lone process saves just its own."""
    state = states[rank]
    if size == len(states) or not isinstance(state, dict):
        return state

    def moved(saved: Any) -> object:
        devices = saved if isinstance(saved, list) else [saved]
        own = devices[rank % len(devices)]
        return own if size == 1 else [own] * max(len(devices), min(size, _USUAL_DEVICES_ON_A_NODE))

    return state | {device: moved(state[device]) for device in _DEVICES if state.get(device)}
