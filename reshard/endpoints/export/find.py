"""Where a model lies among all else that a training run saves."""

import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Sequence

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError, warn
from reshard.models.names import prefixes_of
from reshard.models.wrappers import MODULE_WRAPPER, WRAPPERS
from reshard.text import natural_order, some, suggest
from reshard.transforms.moves import renamed

TOP_LEVEL = "."
_TRAINING_STATE = re.compile(
    r"(\w+_)?(optim|optimi[sz]ers?|opt|sched|schedulers?|scaler|rng|(data_?)?loaders?|steps?|epoch|iteration)(_\w+)?"
    r"|train_state|extra(_state)?|n_averaged|loops|callbacks|loss"
)
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|averaged?|avg)(?![a-z])", re.IGNORECASE)


def unwrapped(checkpoint: Checkpoint, saved: Checkpoint | None) -> Checkpoint:
    """Without the parts that wrappers add to names. ``saved`` shows whether the model uses such a word itself."""
    is_own = {f".{MODULE_WRAPPER}." in name for name in saved.tensors} == {True, False} if saved else False
    wrappers = WRAPPERS if is_own else {*WRAPPERS, MODULE_WRAPPER}
    new_names: dict[str, str] = {}
    taken = set(checkpoint.entries)
    for name in (*checkpoint.tensors, *checkpoint.damage):
        *parents, last = name.split(".")
        if (plain := ".".join([*(part for part in parents if part not in wrappers), last])) not in taken:
            new_names[name] = plain
            taken.add(plain)
    return renamed(checkpoint, new_names) if new_names else checkpoint


def is_training_state(name: str) -> bool:
    """By its first key. Only for what the model has no place for."""
    return bool(_TRAINING_STATE.fullmatch(name.partition(".")[0].removeprefix("_")))


class Search:
    """The tensors that could be a model's, below the key that the user gave, if any."""

    def __init__(self, checkpoint: Checkpoint, key: str | None) -> None:
        self.checkpoint = checkpoint
        names = [*checkpoint.tensors, *checkpoint.damage]
        self.given = None if key is None else _given_prefix(key, names)
        states = checkpoint.roles.states if self.given is None else {}
        self.names = [name for name in names if name.startswith(self.given or "") and name not in states]

    def places(self, known: Container[str]) -> list[str]:
        """The prefixes under which most of the ``known`` names lie: one for each such model."""
        start = len(self.given or "")
        holders: dict[str, list[str]] = {}
        for name in self.names:
            for prefix in prefixes_of(name):
                if len(prefix) >= start and name[len(prefix) :] in known and not self.holds_state(prefix):
                    holders.setdefault(prefix, []).append(name)
        counts: Counter[str] = Counter()
        claimed: set[str] = set()

        def rank(prefix: str) -> tuple[int, bool, int]:
            """The key of a dict, often "model", is rather no part of the model's names."""
            names = holders[prefix]
            return -len(names), len(prefix) < len(_holder(self.checkpoint.path(names[0]))), len(prefix)

        for prefix in sorted(holders, key=rank):
            counts[prefix] = len(set(holders[prefix]) - claimed)
            claimed.update(holders[prefix])
        most = max(counts.values(), default=0)
        return [prefix for prefix, count in counts.items() if 2 * count >= most]

    def keys(self) -> list[str]:
        """Where models of no known names would lie: in each dict that holds weights, or else at the top."""
        weights = [name for name in self.names if not self.holds_state(name)]
        holders = {_holder(self.checkpoint.path(name)) for name in weights}
        outermost = [key for key in holders if not any(key != other and key.startswith(other) for other in holders)]
        return [self.given] if self.given is not None else outermost

    def holds_state(self, prefix: str) -> bool:
        return any(map(is_training_state, prefix.removeprefix(self.given or "").split(".")))

    def trained(self, places: Sequence[str]) -> Sequence[str]:
        """A trained model comes before an average of it."""
        if self.given is not None and self.given in places:
            return [self.given]
        return [place for place in places if not self._is_average(place)] or places

    def chosen(self, places: Sequence[str]) -> str:
        first, *rivals = self.trained(places)
        if rivals:
            raise self._several(places)
        return first

    def check_is_meant(self, prefix: str, places: Sequence[str], known: Container[str]) -> None:
        """A run may save only what it trains of one model, beside the whole of a reference or an average."""
        beside = [name for name in self.names if not name.startswith(tuple(places)) and not self.holds_state(name)]
        starts = {start for name in beside for start in prefixes_of(name) if name[len(start) :] in known}
        parts = [
            start
            for start in starts
            if all(name[len(start) :] in known for name in self.names if name.startswith(start))
        ]
        if self.chosen([*places, *parts]) != prefix:
            raise self._several([*places, *parts])

    def _several(self, places: Iterable[str]) -> ReshardError:
        keys = sorted((place.removesuffix(".") or TOP_LEVEL for place in places), key=natural_order)
        return ReshardError(
            f"{self.checkpoint.location} holds several models. Choose one with --model: {', '.join(keys)}."
        )

    def warn_of_weights_beside(self, places: Sequence[str]) -> None:
        """Such as a value head, which no class of transformers has."""
        others = (name for name in self.names if not name.startswith(tuple(places)))
        if beside := [name for name in others if not self.holds_state(name) and not self._is_average(name)]:
            warn(f"Left out the tensors beside the model: {some(summary(beside, places))}.")

    def _is_average(self, prefix: str) -> bool:
        counted = any(f"{outer}n_averaged" in self.checkpoint.entries for outer in prefixes_of(prefix))
        return counted or bool(_AVERAGE.search(prefix))

    def below(self, prefix: str, places: Iterable[str] = ()) -> Checkpoint:
        """The tensors under a prefix, without it, and without those of other models that lie within."""
        inner = tuple(place for place in places if place != prefix and place.startswith(prefix))
        names = {name: name[len(prefix) :] for name in self.names if name.startswith(prefix)}
        names = {name: own for name, own in names.items() if not name.startswith(inner)}
        return renamed(self.checkpoint.only(names), names)

    def holder(self, prefix: str) -> str:
        """The innermost dict that held all tensors under a prefix, where the format records that."""
        names = (name for name in self.names if name.startswith(prefix) and not self.holds_state(name[len(prefix) :]))
        holders = {_holder(self.checkpoint.path(name)) for name in names}
        return max(set.intersection(*(set(prefixes_of(each)) for each in holders or {""})), key=len)


def _holder(path: Sequence[object]) -> str:
    return "".join(f"{key}." for key in path[:-1])


def _given_prefix(key: str, names: Collection[str]) -> str:
    parts = [part for part in key.split(".") if part and part not in (*WRAPPERS, MODULE_WRAPPER)]
    prefix = _holder([*parts, ""])
    if not any(name.startswith(prefix) for name in names):
        keys = dict.fromkeys(name.partition(".")[0] for name in names)
        raise ReshardError(
            f"No tensor lies under --model {key!r}.{suggest(key, keys)} See the names with reshard inspect."
        )
    return prefix


def summary(names: Iterable[str], kept: Iterable[str]) -> list[str]:
    """For each name, its shortest start that it shares with none of ``kept``."""
    shared = {prefix for name in kept for prefix in prefixes_of(name)}
    starts = (next((prefix[:-1] for prefix in prefixes_of(name) if prefix not in shared), name) for name in names)
    return sorted(set(starts), key=natural_order)
