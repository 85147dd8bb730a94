"""State of which each rank has its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from reshard.errors import InvalidError


@dataclass(eq=False)
class PerRank:
    """Marks an entry that differs between ranks, such as an RNG state or a data loader.

    ``load`` sets ``value``, or calls its ``load_state_dict`` if it has one. ``on_resize`` says what a job gets that
    has another number of ranks than the one that saved:

    - ``"error"``: the load is refused;
    - ``"keep"``: every rank keeps the value that it has;
    - ``"cycle"``: rank ``r`` gets the value of rank ``r % saved ranks``;
    - a function: its result for ``(saved values, rank, world size)``.
    """

    value: Any
    on_resize: Literal["error", "keep", "cycle"] | Callable[[list[Any], int, int], Any] = field(
        default="error", kw_only=True
    )

    def __post_init__(self) -> None:
        if not callable(self.on_resize) and self.on_resize not in ("error", "keep", "cycle"):
            raise InvalidError(f"on_resize must be 'error', 'keep', 'cycle' or a function, not {self.on_resize!r}.")
