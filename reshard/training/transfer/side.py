"""The work of one side in the steps of a transfer. In most steps one side works, and the other only takes part."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from reshard.distributed.joint_team import Line
from reshard.training.live.state import State
from reshard.training.transfer.encoding import EncodedCandidates
from reshard.training.transfer.messages import Parts

Offering = tuple[int | None, bytes | None, bytes | None]  # a checksum of the tensors, any new offer, and the values
Unused = dict[int, list[str]]  # for each receiving job, the sender's names that none of its ranks has
Findings = tuple[Unused, dict[int, EncodedCandidates]]


class Side(ABC):
    may_use_gpu = True
    computes = False  # whether this rank's plan takes more than copies

    @property
    @abstractmethod
    def parts(self) -> Parts:
        """This rank's own tensors, from ``settle`` or ``resume`` until ``release``."""

    @abstractmethod
    def resume(self, state: State, parts: Parts) -> None:
        """In place of all steps before ``prepare``."""

    def offer(self, anew: bool) -> Offering:
        return None, None, None

    def match(self, state: State, offer: bytes | None, values: bytes) -> Findings:
        return {}, {}

    def settle(self, found: Findings) -> tuple[Unused, bool]:
        """Also returns whether this rank's tensors are not the planned ones."""
        return {}, False

    def plan(self) -> list[int]:
        """Returns the positions of the senders that this rank orders from."""
        return []

    @abstractmethod
    def pass_orders(self, line: Line) -> None: ...

    def take_orders(self, lines: Sequence[Line]) -> bool:
        """Returns whether some of them take more than a copy of this rank's own memory."""
        return False

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def move(self, lines: Sequence[Line]) -> int:
        """Returns the number of bytes."""

    def finish(self) -> None:
        return

    @abstractmethod
    def release(self) -> None:
        """Let go of the state's tensors, so that the job may offload them until the next version."""
