"""A picture of how a tensor is cut."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from reshard.sharding.box import Box, Shape
from reshard.sharding.metadata import ShardMetadata

_MAX_ROWS = 16
_JOINTS = " ╶╴─╷┌┐┬╵└┘┴│├┤┼"  # by the bits: up, down, left, right
_GAP = -1  # in place of the rows or columns that do not fit

Span = tuple[int, int]


def _owners(shards: Sequence[tuple[int, ShardMetadata]]) -> str:
    ranks = [shard.rank for _, shard in shards]
    if None in ranks:
        return "#" + ",".join(str(number) for number, _ in shards)
    listed = ",".join(map(str, ranks)) if len(ranks) <= 4 else f"{ranks[0]},{ranks[1]},…,{ranks[-1]}"
    return f"rank {listed}"


def _spans(boxes: Sequence[Box], dim: int | None, limit: int) -> list[Span]:
    if dim is None:
        return [(0, 1)]
    spans = list(pairwise(sorted({edge for box in boxes for edge in (box.offsets[dim], box.stops[dim])})))
    return spans if len(spans) <= limit else [*spans[: max(limit - 2, 1)], (_GAP, _GAP), spans[-1]]


def _label(span: Span) -> str:
    return "…" if span[0] == _GAP else f"{span[0]}:{span[1]}"


def draw(shape: Shape, shards: Sequence[ShardMetadata], width: int) -> Iterator[str]:
    """Lines that show the owners of each box, on the two dims that are cut most. It is not to scale."""
    by_box: dict[Box, list[tuple[int, ShardMetadata]]] = {}
    for number, shard in enumerate(shards):
        if shard.box.numel:
            by_box.setdefault(shard.box, []).append((number, shard))
    if not by_box or not shape:
        return
    cuts = [len({box.offsets[dim] for box in by_box}) for dim in range(len(shape))]
    shown = sorted(sorted(range(len(shape)), key=lambda dim: -cuts[dim])[:2])
    hidden = [dim for dim in range(len(shape)) if dim not in shown]
    boxes = [box for box in by_box if not any(box.offsets[dim] for dim in hidden)]
    down, across = shown[0], shown[1] if len(shown) > 1 else None
    labels = {box: _owners(by_box[box]) for box in boxes}

    rows = _spans(boxes, down, _MAX_ROWS)
    margin = max(len(_label(row)) for row in rows) + 1
    cell = max(*map(len, labels.values()), 2 * len(str(shape[across or 0])) + 1) + 2
    columns = _spans(boxes, across, max((width - margin - 1) // (cell + 1), 3))

    def box_at(row: Span, column: Span) -> Box | None:
        def holds(box: Box, dim: int | None, span: Span) -> bool:
            return dim is None or box.offsets[dim] <= span[0] < box.stops[dim]

        return next((box for box in boxes if holds(box, down, row) and holds(box, across, column)), None)

    grid = {(i, j): box_at(row, column) or "…" for i, row in enumerate(rows) for j, column in enumerate(columns)}

    def wall(i: int, j: int) -> bool:  # left of a cell
        return grid.get((i, j - 1)) != grid.get((i, j))

    def lid(i: int, j: int) -> bool:  # above a cell
        return grid.get((i - 1, j)) != grid.get((i, j))

    def rule(i: int) -> str:
        joints = (8 * wall(i - 1, j) + 4 * wall(i, j) + 2 * lid(i, j - 1) + lid(i, j) for j in range(len(columns) + 1))
        line = "".join(_JOINTS[joint] + ("─" if joint & 1 else " ") * cell for joint in joints)
        return (" " * margin + line).rstrip()

    fixed = "".join(f", dim {dim} at 0" for dim in hidden if cuts[dim] > 1)
    yield f"dim {down} down" + ("" if across is None else f", dim {across} across") + fixed
    if across is not None:
        yield (" " * margin + "".join(" " + _label(column).center(cell) for column in columns)).rstrip()
    for i, row in enumerate(rows):
        yield rule(i)
        line = _label(row).rjust(margin - 1) + " "
        for j in range(len(columns)):
            content = grid[i, j]
            text = labels[content] if isinstance(content, Box) else content
            line += ("│" if wall(i, j) else " ") + (text if wall(i, j) and lid(i, j) else "").center(cell)
        yield line + "│"
    yield rule(len(rows))
