"""The plan for a transfer of a trillion parameters, from shapes alone."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.msgpack import decode, encode

import reshard
from benchmarks.report import seconds, table_line
from reshard.checkpoint.checkpoint import Checkpoint, as_entries
from reshard.checkpoint.dtypes import DTYPES
from reshard.distributed.team import Team
from reshard.pause import without_gc
from reshard.sharding.box import row_major_strides
from reshard.training.live.tensors import Claim
from reshard.training.ranks.distribution import Listing, distribution_of
from reshard.training.ranks.peers import Peers
from reshard.training.transfer.demand import Demand, Want
from reshard.training.transfer.messages import Order
from reshard.training.transfer.offer import Offer, offer_of
from reshard.training.transfer.offered import Staging, offered_checkpoint
from reshard.training.transfer.supply import Supply

HEADER = """\
| Parameters | Ranks | Planning on the slowest ranks | Busiest sender | Ideal | Busiest receiver | Its own share |
| --: | --: | --: | --: | --: | --: | --: |"""


def trillion(layers: int) -> Iterator[tuple[str, tuple[int, ...], int | None]]:
    """A model with latent attention and 384 stacked experts: each tensor's name, shape, and the dim that tp cuts."""
    yield from ((name, (163_840, 7168), 0) for name in ("embed", "head"))
    layer = {
        **dict.fromkeys(("attention_norm", "mlp_norm"), ((7168,), None)),
        "q_a": ((1536, 7168), None),
        "q_b": ((12_288, 1536), 0),
        "kv_a": ((576, 7168), None),
        "kv_b": ((16_384, 512), 0),
        "o": ((7168, 8192), 1),
        "router": ((384, 7168), None),
        **dict.fromkeys(("shared.gate", "shared.up"), ((2048, 7168), 0)),
        "shared.down": ((7168, 2048), 1),
        **dict.fromkeys(("experts.gate", "experts.up"), ((384, 2048, 7168), 0)),
        "experts.down": ((384, 7168, 2048), 0),
    }
    yield from ((f"{n}.{name}", shape, dim) for n in range(layers) for name, (shape, dim) in layer.items())


def planning(_: Path, layers: int = 60) -> Iterator[str]:
    """The trainer has FSDP, with ep=32 for the experts. The server has dp=16 and tp=8, with the experts over all.

    Every rank makes its own part of the plan, so the time is that of the steps in a row, each on its slowest rank.
    """
    model, dtype, shard = list(trillion(layers)), DTYPES["bfloat16"], reshard.Shard
    trainer, server = reshard.Mesh({"ep": 32, "fsdp": 8}), reshard.Mesh({"dp": 16, "tp": 8})
    ranks, times = tuple(range(trainer.size)), []

    def stopwatch(work: Callable[[], object]) -> object:
        with without_gc():
            started, result = time.process_time(), work()
            times.append(time.process_time() - started)
        return result

    def offer() -> tuple[bytes, Checkpoint, dict]:
        claims: dict[Claim, int] = {}
        schema = []
        for name, shape, _ in model:
            claim = Claim(shape, reshard.MeshShardingSpec(trainer, [shard(0), shard(len(shape) // 3)]))
            schema.append(Listing(name, (name,), dtype, claims.setdefault(claim, len(claims)), name, False))
        distribution = distribution_of({tuple(schema): [{claim: list(ranks)} for claim in claims]}, 0)
        tensors = Peers(Team(ranks), distribution, {}).tensors()
        checkpoint = Checkpoint("live", "the state", as_entries(tensors))
        held = {tensors[planned.name]: planned for planned in distribution.tensors}
        return encode(offer_of(checkpoint, held, ranks)), checkpoint, held

    def order(rank: int) -> tuple[int, dict[int, int], bytes]:
        offer, staging, wants = decode(offered, type=Offer), Staging(), []
        checkpoint, sources = offered_checkpoint(offer, encode([]), staging)
        for name, shape, dim in model:
            placements = {"dp": shard(0)} if len(shape) == 3 else {}
            spec = reshard.MeshShardingSpec(server, placements | ({} if dim is None else {"tp": shard(dim)}))
            [box] = (own.box for own in spec.local_shards(shape, rank))
            wants.append(Want(name, checkpoint.tensors[name], box, row_major_strides(box.lengths)))
        messages = Demand(offer, sources, wants, staging).messages()
        orders = {sender: encode([message.order for message in own]) for sender, own in messages.items()}
        loads = {sender: sum(message.nbytes for message in own) for sender, own in messages.items()}
        return sum(want.box.numel for want in wants) * dtype.itemsize, loads, orders[0]

    offered, checkpoint, held = stopwatch(offer)
    shares, loads, orders = zip(*[stopwatch(lambda: order(rank)) for rank in range(server.size)], strict=True)  # noqa: B023
    supply = Supply(checkpoint, held, 0)
    stopwatch(lambda: list(map(supply.message_for, {each for own in orders for each in decode(own, type=list[Order])})))
    sent, received = sum(map(Counter, loads), Counter()), [sum(own.values()) for own in loads]
    sizes = max(sent.values()), sum(shares) / trainer.size, max(received), max(shares)
    yield HEADER
    yield table_line(
        f"{sum(tensor.box.numel for tensor in checkpoint.tensors.values()) / 1e12:.2f} T",
        f"{trainer.size} to {server.size}",
        seconds(times[0] + max(times[1:-1]) + times[-1]),
        *(f"{size / 1e9:.2f} GB" for size in sizes),
    )
