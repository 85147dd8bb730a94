"""``reshard.Sender``."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Literal, Unpack

import torch
import torch.distributed as dist
from msgspec.msgpack import decode, encode

from reshard.checkpoint import objects
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.distributed.joint_team import JointTeam, Line, Wait
from reshard.distributed.links import Link
from reshard.distributed.team import Team
from reshard.endpoints.reading import ReadOptions
from reshard.engine.budget import Budget
from reshard.engine.plan import Plan, Sharing
from reshard.engine.run import run
from reshard.errors import InvalidError, ReshardError
from reshard.training.live.memory import follow_training
from reshard.training.live.state import State
from reshard.training.ranks.agreement import outline_of
from reshard.training.transfer.delta import WHOLE, LastSent
from reshard.training.transfer.lending import Lender, Loan
from reshard.training.transfer.messages import Buffers, Order, Parts, interleaved, nothing
from reshard.training.transfer.offer import offer_of
from reshard.training.transfer.session import Session, TransferReport
from reshard.training.transfer.side import Offering, Side
from reshard.training.transfer.supply import Outgoing, Supply


class Sender(Session):
    """Sends versions of ``state`` to ``receivers`` other jobs, each of which makes a ``Receiver`` on the same store.

    ``state`` is what ``save`` takes. With ``delta``, only what has changed travels, and this rank keeps a host copy of
    what it last sent. With ``to="hf"``, the tensors are those that ``save`` would put in a Hugging Face folder. The
    other keywords are the reading options of ``reshard.convert``.

    All ranks of ``process_group`` must make one, which waits for the receivers, and refuses a mismatch. If a rank of
    any job gives no sign of life for ``timeout`` seconds, by default those of the group, all raise ``ReshardError``.
    """

    def __init__(
        self,
        state: object,
        store: dist.Store,
        receivers: int = 1,
        delta: bool = False,
        *,
        to: Literal["hf"] | None = None,
        process_group: dist.ProcessGroup | None = None,
        timeout: float | timedelta | None = None,
        **reading: Unpack[ReadOptions],
    ) -> None:
        if type(receivers) is not int or receivers < 1:
            raise InvalidError(f"receivers={receivers!r} is no number of receiving jobs. Give 1 or more.")
        side = partial(_Sending, delta=bool(delta))
        super().__init__(state, side, store, process_group, timeout, Loan(reading, to), receivers)

    def send(self) -> TransferReport:
        """Send the state as it is now. This returns when all receivers have all of it, and must not change before."""
        return self._transfer()


class _Sending(Side):
    def __init__(self, team: JointTeam, job: Team, lender: Lender, *, delta: bool) -> None:
        self._team, self._job, self._lender, self._delta = team, job, lender, delta
        self.may_use_gpu = not delta  # changes are found on the host
        self._supply: Supply | None = None
        self._values: bytes | None = None
        self._orders: dict[int, bytes] = {}  # by the receiver's position
        self._messages: list[list[Outgoing]] = []  # of each line
        self._last: dict[Outgoing, LastSent] = {}
        self._buffers = Buffers()

    @property
    def parts(self) -> Parts:
        return self._lender.parts

    def resume(self, state: State, parts: Parts) -> None:
        self._lender.parts = parts

    def offer(self, anew: bool) -> Offering:
        if self._supply and not anew and not self._lender.values_changed:
            return None, None, self._values
        team, (checkpoint, held) = self._team, self._lender.checkpoint()
        self._supply = Supply(checkpoint, held, team.rank)
        self._values = _values_of(checkpoint) if team.leads else None
        if not anew:
            return None, None, self._values
        describe = partial(offer_of, delta=self._delta, translated=self._lender.loan.translates)
        offer = encode(describe(checkpoint, held, self._job.ranks)) if team.leads else None
        return outline_of(checkpoint, self._delta), offer, self._values

    def pass_orders(self, line: Line) -> None:
        self._orders[line.position] = line.receive_value()

    def take_orders(self, lines: Sequence[Line]) -> bool:
        assert self._supply
        orders = [decode(self._orders.pop(line.position), type=list[Order]) for line in lines]
        # Receivers that order the same share one message, and so one copy of what was last sent.
        messages = {order: self._supply.message_for(order) for order in {each for own in orders for each in own}}
        self._messages = [[messages[order] for order in own] for own in orders]
        self._last = {each: LastSent(each.nbytes, each.itemsize) for each in messages.values() if self._delta}
        self.computes = any(message.computed for message in messages.values())
        return self.computes

    def _bytes_of(self, message: Outgoing, buffer: torch.Tensor) -> torch.Tensor:
        if (data := message.in_place(self.parts, buffer.device)) is not None:
            return data
        if message.computed:
            assert self._supply
            follow_training([buffer])
            plan = Plan(self._supply.transfers(message, buffer), Sharing.OWN)
            run(plan, budget=Budget.within(cores=self._team.cores))
        return message.pack(self.parts, buffer)

    def prepare(self) -> None:
        with torch.inference_mode():
            for message, last in self._last.items():
                last.update(self._bytes_of(message, self._buffers.get(Link.device)).numpy())

    def move(self, lines: Sequence[Line]) -> int:
        by_line = [
            [(line, *item) for item in zip(messages, self._sizes(line, messages), strict=True)]
            for line, messages in zip(lines, self._messages, strict=True)
        ]
        return self._buffers.pass_through(interleaved(by_line), self._start)

    def _sizes(self, line: Line, messages: list[Outgoing]) -> list[int]:
        """Those of each message's changes."""
        if not self._delta:
            return [WHOLE] * len(messages)
        theirs = decode(line.receive_value(), type=list[int])
        sizes = [self._last[message].size_for(checksum) for message, checksum in zip(messages, theirs, strict=True)]
        line.send_value(sizes)
        return sizes

    def _start(self, line: Line, message: Outgoing, size: int, buffer: torch.Tensor) -> Wait:
        if not self._delta:
            return line.send(self._bytes_of(message, buffer))
        last = self._last[message]
        return line.send(torch.from_numpy(last.data if size == WHOLE else last.changes)) if size else nothing

    def release(self) -> None:
        if self.computes:  # tensors that have been read remember their memory, and summaries of its values
            self._supply = None


def _values_of(checkpoint: Checkpoint) -> bytes:
    values = {name: read() for name, read in checkpoint.objects.items()}
    for name, value in values.items():
        if isinstance(value, objects.Opaque):
            raise ReshardError(
                f"The entry {name!r} holds a {value.type_name}, which only a pickle could carry, and a receiver "
                "unpickles nothing. Leave it out with exclude=."
            )
    return encode([(name, checkpoint.path(name), objects.encode(value)) for name, value in values.items()])
