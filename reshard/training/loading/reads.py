"""Reading stored tensors into live ones."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from reshard.distributed.team import Team
from reshard.engine.lookup import look_up
from reshard.engine.plan import Plan, Sharing
from reshard.engine.run import run
from reshard.engine.sink import Transfer
from reshard.training.live.memory import TileKey, follow_training, lend, transfer_into
from reshard.training.loading.fit import Fill
from reshard.training.ranks.distribution import distribution_of, merge_rosters, roster_of
from reshard.training.ranks.peers import Peers


class Reads:
    """One rank's reads. ``prepare`` touches no tensor."""

    def __init__(self, team: Team, fills: Mapping[str, Fill]) -> None:
        self._team, self._fills = team, fills
        self._peers: Peers | None = None
        self._own: list[Transfer] = []
        self._fetched: list[Transfer] = []
        self._lent: dict[TileKey, tuple[str, torch.Tensor]] = {}

    def share_reads(self) -> None:
        """Have each tile that several ranks need read by one of them. This is a step of the team."""
        team = self._team
        # Local shards need not cover their tensor, nor line up with those of other ranks.
        tiled = {name: fill.target for name, fill in self._fills.items() if fill.target.holding.claim.boxes is None}
        roster = team.agree("share reads", lambda: roster_of(team.rank, tiled, {}), merge_rosters)
        self._peers = Peers(team, distribution_of(roster, team.rank), {})

    def prepare(self) -> None:
        peers, rank = self._peers, self._team.rank
        shared = {planned.name: (n, planned) for n, planned in enumerate(peers.distribution.tensors)} if peers else {}
        held = peers.tensors() if peers else {}
        for name, (source, target) in self._fills.items():
            parts = target.parts()
            if name not in shared or shared[name][1].spread.copies == 1:
                self._own += (transfer_into(name, source, box, out) for box, out in parts.items())
                continue
            number, planned = shared[name]
            for tile, box in planned.spread.own:
                if planned.mover(tile) == rank:
                    self._own.append(transfer_into(name, source, box, parts[box]))
                    self._lent[number, tile] = name, parts[box]
                else:
                    self._fetched.append(transfer_into(name, held[name], box, parts[box]))
        look_up([transfer.tensor for transfer in self._own])

    def run(self) -> int:
        """Fill the tensors and check the checksums, in steps of the team. Returns the bytes read from storage."""
        team = self._team
        with team.failing_together():
            self._get_ready()
        bytes_read = run(Plan(self._own, Sharing.OWN), team).bytes_read
        if peers := self._peers:
            parts = {key: (out, self._fills[name].target.dtype) for key, (name, out) in self._lent.items()}
            team.agree("offer what was read", lambda: setattr(peers, "blobs", lend(parts)))
            run(Plan(self._fetched, Sharing.OWN, serving=peers.serving), team)
        return bytes_read

    def _get_ready(self) -> None:
        targets = [local for fill in self._fills.values() for local in fill.target.locals]
        follow_training(targets)
        torch.autograd.graph.increment_version([local for local in targets if not local.is_inference()])
