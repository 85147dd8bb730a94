"""Rendering the results of the commands."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from reshard.cli.output import BOLD, GREEN, RED, print_table, say
from reshard.errors import RESTORE
from reshard.text import count, format_size, some

if TYPE_CHECKING:
    from reshard.endpoints.writing import Conversion
    from reshard.ops.diff import Diff, Difference
    from reshard.ops.export import Export
    from reshard.ops.verify import Verification


def print_conversion(result: Conversion) -> None:
    what = f"{result.target} ({result.target_format})"
    if not result.dry_run:
        resumed = f"; an earlier run had done {format_size(result.bytes_resumed)}" if result.bytes_resumed else ""
        say(
            f"Wrote {what}: {count(result.tensors, 'tensor')}, {format_size(result.bytes_to_write)} "
            f"in {count(result.files, 'file')}, in {result.seconds:.1f} s{resumed}.",
            GREEN,
        )
        return
    if result.origins:
        print_table(["target", "made from"], [[name, some(sources, 4)] for name, sources in result.origins.items()])
        say()
    say(f"Dry run: {result.source} ({result.source_format}) to {what}. Nothing was written.", BOLD)
    say(f"tensors      {result.tensors:,}")
    say(f"to read      {format_size(result.bytes_to_read)}")
    say(f"to write     {format_size(result.bytes_to_write)}")
    say(f"files        {result.files:,}")
    say(f"peak memory  at most {format_size(result.peak_memory)}")


def print_average(result: Conversion) -> None:
    if not result.dry_run:  # which names its sources anyway
        say(f"Averaged {result.source}.")
    print_conversion(result)


def _config_change(key: str, before: object, after: object) -> str:
    if isinstance(before, dict | list) or isinstance(after, dict | list):
        return key
    return f"{key} ({'unset' if before is None else before} to {'unset' if after is None else after})"


def print_export(result: Export) -> None:
    changes = [_config_change(key, *values) for key, values in result.config_changes.items()]
    where = "at the top" if result.model == "." else f"under {result.model!r}"
    found = {
        "model": f"{result.architecture or 'found'} {where}",
        "recipe": result.recipe,
        "checked": f"against {result.checked_against}" if result.checked_against else "no",
        "left out": some(result.left_out, 20),
        "from base": some(result.filled, 3),
        "config": changes and f"changed in {some(changes, 20)}",
    }
    for label, text in found.items():
        if text:
            say(f"{label:<13}{text}")
    print_conversion(result)


def verification_json(result: Verification) -> dict[str, Any]:
    damage = [asdict(item) | {"box": item.box and item.box._asdict()} for item in result.damage]
    return {"ok": result.ok, **asdict(result), "damage": damage}


def print_verification(result: Verification) -> None:
    if result.damage:
        rows = [
            [item.name or "", str(item.box or ""), item.message.removesuffix(RESTORE).strip()] for item in result.damage
        ]
        print_table(["name", "box", "damage"], rows)
        say()
    names = {item.name for item in result.damage if item.name}
    if result.ok:
        objects = count(result.objects, "object entry", "object entries")
        say(f"No damage found in {count(result.tensors, 'tensor')} and {objects} ({result.format}).", GREEN)
    elif names:
        say(f"Damaged: {count(len(names), 'entry', 'entries')}. To convert the rest, name them in --exclude.", RED)
    else:
        say("Damaged.", RED)
    if result.bytes_read:
        unchecked = result.bytes_read - result.bytes_checked
        limit = (
            f" The other {format_size(unchecked)} have none: a flipped bit there cannot be seen." if unchecked else ""
        )
        read, checked = format_size(result.bytes_read), format_size(result.bytes_checked)
        say(f"Read {read}, and checked {checked} against checksums.{limit}")


def _describe(difference: Difference) -> str:
    match difference.kind:
        case "only_in_a":
            return f"only in A: {difference.a}"
        case "only_in_b":
            return f"only in B: {difference.b}"
        case "values":
            return (
                f"{count(difference.count or 0, 'element differs', 'elements differ')}, "
                f"by up to {difference.largest:.3g}; "
                f"first at {list(difference.first_index or ())}: {difference.a} in A, {difference.b} in B"
            )
    return f"{difference.a} in A, {difference.b} in B"


def print_diff(result: Diff) -> None:
    compared = (
        f"{count(result.tensors_compared, 'tensor')} ({format_size(result.bytes_compared)}) "
        f"and {count(result.objects_compared, 'object entry', 'object entries')}"
    )
    if result.equal:
        say(f"Equal: {compared}.", GREEN)
        return
    print_table(["name", "difference"], [[difference.name, _describe(difference)] for difference in result.differences])
    say()
    say(f"Not equal: {count(len(result.differences), 'difference')}. Compared {compared}.", RED)
    if not result.tensors_compared:
        say("If B was converted from A, add that conversion's reading options, such as --strip-prefix and --dtype.")
