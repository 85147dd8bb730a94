"""``reshard.Receiver``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Unpack

import torch
import torch.distributed as dist
from msgspec.msgpack import decode
from torch.nn.parameter import is_lazy

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.paths import flat_name
from reshard.distributed.joint_team import JointTeam, Line, Wait
from reshard.distributed.links import Link
from reshard.distributed.team import Team
from reshard.endpoints.reading import ReadOptions, apply_reading
from reshard.engine.budget import Budget
from reshard.engine.plan import Plan, Sharing
from reshard.engine.run import run
from reshard.errors import ReshardError, warn
from reshard.text import count, natural_order, some, suggest
from reshard.training.live.composites import has_parts
from reshard.training.live.memory import follow_training, transfer_into
from reshard.training.live.state import State
from reshard.training.live.tensors import Describer
from reshard.training.loading.fit import fitted
from reshard.training.loading.matching import Matching
from reshard.training.loading.translating import with_names_in_memory
from reshard.training.loading.tree import CheckpointTree
from reshard.training.saving.output import check_live_reading
from reshard.training.transfer import delta, encoding
from reshard.training.transfer.demand import Demand, Want
from reshard.training.transfer.lending import check_parts
from reshard.training.transfer.messages import Buffers, Message, Parts, interleaved, nothing
from reshard.training.transfer.offer import Offer
from reshard.training.transfer.offered import Staging, offered_checkpoint
from reshard.training.transfer.session import Session, TransferReport
from reshard.training.transfer.side import Findings, Side, Unused


class Receiver(Session):
    """Fills ``state`` in place with the versions of another job's, which makes a ``Sender`` on the same store.

    ``state`` is what ``load`` takes, and the other keywords are the reading options of ``reshard.convert``.

    All ranks of ``process_group`` must make one, which waits for the sender, and refuses a mismatch. If a rank of any
    job gives no sign of life for ``timeout`` seconds, by default those of the group, all raise ``ReshardError``.
    """

    def __init__(
        self,
        state: object,
        store: dist.Store,
        *,
        process_group: dist.ProcessGroup | None = None,
        timeout: float | timedelta | None = None,
        **reading: Unpack[ReadOptions],
    ) -> None:
        check_live_reading(reading)
        super().__init__(state, lambda team, job, _: _Receiving(team, job, reading), store, process_group, timeout)

    def receive(self) -> TransferReport:
        """Wait for the next version. This returns only when all ranks have all of it."""
        return self._transfer()


class _Receiving(Side):
    def __init__(self, team: JointTeam, job: Team, reading: ReadOptions) -> None:
        self._team, self._job, self._reading = team, job, reading
        self._staging, self._buffers, self._values = Staging(), Buffers(), b""
        self._matching: Matching | None = None
        self._own: dict[Any, torch.Tensor] = {}  # by name and box; staged ones too
        self._restores: list[Callable[[], object]] = []
        self._outline: object = None  # of the planned ones
        self._messages: Mapping[int, list[Message]] = {}  # by the sender's position
        self._computed: list[Any] = []
        self._delta = False

    @property
    def parts(self) -> Parts:
        return self._own

    def resume(self, state: State, parts: Parts) -> None:
        self._own, self._restores = dict(parts), state.module_restores

    def match(self, state: State, offer: bytes | None, values: bytes) -> Findings:
        self._describer = Describer(self._job.rank)
        if offer:
            self._offer = decode(offer, type=Offer)
            self._delta = self._offer.delta
        # A computed tensor may remember something of the values that it has seen.
        if offer or values != self._values or self.computes:
            self._checkpoint, self._values = self._read(values, state), values
        self._matching = Matching(
            state, CheckpointTree(self._checkpoint, allow_pickle=False), self._describer, self._job
        )
        _refuse_what_load_leaves_for_later(self._matching, self._describer)
        job, self._restores = self._team.job, [self._matching.apply]
        return {job: self._matching.stored.unused()}, {job: encoding.encode_candidates(self._describer)}

    def _read(self, values: bytes, state: State) -> Checkpoint:
        checkpoint, self._sources = offered_checkpoint(self._offer, values, self._staging)
        checkpoint = apply_reading(checkpoint, {**self._reading, "replicas": "check"})
        is_live_model = self._offer.is_live_model and self._reading.get("recipe") is None
        return checkpoint if is_live_model else with_names_in_memory(checkpoint, state)

    def settle(self, found: Findings) -> tuple[Unused, bool]:
        matching, job = self._matching, self._team.job
        assert matching
        unused, candidates = found[0][job], found[1][job]
        if missing := sorted(matching.missing, key=natural_order):
            raise ReshardError(
                f"The sender lacks {count(len(missing), 'entry', 'entries')} of the state: {some(missing)}."
                f"{suggest(missing[0], sorted(unused))} Leave them out of the state, or change the sender's names "
                "with rename= or recipe=."
            )
        encoding.settle(self._describer, candidates)
        matching.adopt(set(unused))
        fills = matching.fills.items()
        self._own = {(name, box): part for name, fill in fills for box, part in fill.target.parts().items()}
        outline = list(self._own), [(part.stride(), part.dtype) for part in self._own.values()]
        changed, self._outline = outline != self._outline, outline
        return {job: [name for name in unused if name not in matching.stored.used]}, changed

    def plan(self) -> list[int]:
        assert self._matching
        fills = self._matching.fills
        wants = (Want(key, fills[key[0]].source, key[1], part.stride()) for key, part in self._own.items())
        demand = Demand(self._offer, self._sources, wants, self._staging)
        self._messages, self._computed = demand.messages(), demand.computed
        self.computes = bool(self._computed)
        for doubt in self._matching.doubts():
            warn(doubt)
        return list(self._messages)

    def pass_orders(self, line: Line) -> None:
        line.send_value([message.order for message in self._messages[line.position]])

    def prepare(self) -> None:
        check_parts(self._own)
        self._staging.allocate()
        torch.autograd.graph.increment_version([part for part in self._own.values() if not part.is_inference()])
        self._own |= self._staging.memory
        if self._delta:
            with torch.inference_mode():
                self._checksums = {
                    position: [delta.checksum(self._present(message)[0].numpy()) for message in messages]
                    for position, messages in self._messages.items()
                }

    def _present(self, message: Message) -> tuple[torch.Tensor, bool]:
        """The bytes that this rank holds of a message, and whether they are a copy."""
        if (data := message.in_place(self._own, Link.device)) is not None:
            return data, False
        return message.pack(self._own, self._buffers.get(Link.device)), True

    def move(self, lines: Sequence[Line]) -> int:
        by_line = [
            [(line, *item) for item in zip(self._messages[line.position], self._sizes(line), strict=True)]
            for line in lines
        ]
        return self._buffers.pass_through(interleaved(by_line), self._start)

    def _sizes(self, line: Line) -> list[int]:
        """Those of each message's changes."""
        if not self._delta:
            return [delta.WHOLE] * len(self._messages[line.position])
        line.send_value(self._checksums[line.position])
        return decode(line.receive_value(), type=list[int])

    def _start(self, line: Line, message: Message, size: int, buffer: torch.Tensor) -> Wait:
        if size != delta.WHOLE:
            return partial(self._change, line.receive(buffer[:size]) if size else nothing, message, buffer[:size])
        if (data := message.in_place(self._own, line.device)) is not None:
            return line.receive(data)
        return partial(self._unpack, line.receive(buffer[: message.nbytes]), message, buffer)

    def _unpack(self, wait: Wait, message: Message, buffer: torch.Tensor) -> None:
        wait()
        message.unpack(self._own, buffer)

    def _change(self, wait: Wait, message: Message, changes: torch.Tensor) -> None:
        wait()
        data, is_copy = self._present(message)
        delta.apply_changes(changes.numpy(), data.numpy(), message.itemsize)
        if is_copy:  # even with no changes, as a wider dtype may hide some from the checksum
            message.unpack(self._own, data)

    def finish(self) -> None:
        devices = follow_training(self._own.values())
        if self._matching and self._computed:
            fills = self._matching.fills
            transfers = [
                transfer_into(name, fills[name].source, box, self._own[name, box]) for name, box in self._computed
            ]
            run(Plan(transfers, Sharing.OWN), budget=Budget.within(cores=self._team.cores))
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        for restore in self._restores:
            restore()

    def release(self) -> None:
        self._own, self._matching, self._restores = {}, None, []
        if not self._delta:  # or the next changes apply to it
            self._staging.memory = {}


def _refuse_what_load_leaves_for_later(matching: Matching, describer: Describer) -> None:
    """``load`` lets hooks and tensor subclasses judge what they are given. Here, weights would have changed by then."""
    entries = matching.state.entries
    for name, entry in entries.items():
        if has_parts(entry.value):
            describer.describe(name, entry.value)
    for load in matching.modules:
        matching.missing += (flat_name((*load.module.path, key)) for key in load.absent)
        for name in load.copied & matching.fills.keys():
            if isinstance(own := entries[name].value, torch.nn.Parameter) and not is_lazy(own):
                fitted(name, matching.fills[name].source, describer.describe(name, own))
