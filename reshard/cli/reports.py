"""Rendering the results of ``convert`` and ``diff``."""

from reshard.cli.output import BOLD, GREEN, RED, print_table, say
from reshard.ops.convert import Conversion
from reshard.ops.diff import Diff, Difference
from reshard.text import count, format_size, some


def print_conversion(result: Conversion) -> None:
    what = f"{result.target} ({result.target_format})"
    if not result.dry_run:
        say(
            f"Wrote {what}: {count(result.tensors, 'tensor')}, {format_size(result.bytes_to_write)} "
            f"in {count(result.files, 'file')}, in {result.seconds:.1f} s.",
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
