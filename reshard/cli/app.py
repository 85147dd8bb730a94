"""The commands and their options."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from reshard.cli import inspect as inspect_view
from reshard.cli import reports
from reshard.cli.options import Json, MaxMemory, SourcePath, with_reading_options
from reshard.cli.output import print_json, progress_display
from reshard.formats.registry import TARGETS
from reshard.ops.convert import convert
from reshard.ops.diff import diff
from reshard.ops.inspect import inspect
from reshard.ops.reading import Reading
from reshard.ops.verify import verify

app = Typer(
    help="Take a distributed training checkpoint in any layout and give it back in any other.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"reshard {version('reshard')}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command("inspect")
@with_reading_options
def inspect_command(
    src: SourcePath,
    *,
    tensor: Annotated[str | None, Option(metavar="NAME", help="Draw this tensor's shards.")] = None,
    json: Json = False,
    reading: Reading,
) -> None:
    """Show what a checkpoint holds, and how it is cut. Reads no tensor data."""
    checkpoint = inspect(src, tensor, reading)
    if json:
        print_json(inspect_view.as_json(checkpoint))
    elif tensor is not None:
        inspect_view.print_tensor(tensor, checkpoint.tensors[tensor])
    else:
        inspect_view.print_checkpoint(checkpoint)


@app.command("convert")
@with_reading_options
def convert_command(
    src: SourcePath,
    dst: Annotated[str, Argument(metavar="DST", help="The file or folder to write.")],
    *,
    to: Annotated[str | None, Option(metavar="FORMAT", help=f"{', '.join(TARGETS)}. Default: by DST's ending.")] = None,
    mesh: Annotated[
        str | None, Option(metavar="dp=2,tp=4", help="The target's mesh. Default: the source's shards.")
    ] = None,
    layout: Annotated[str | None, Option(metavar="FILE", help="The target's mesh and rules, in TOML or JSON.")] = None,
    packed: Annotated[
        bool | None, Option("--packed/--no-packed", help="zarr: a few large files, not one a shard.")
    ] = None,
    assets_from: Annotated[str | None, Option(metavar="DIR", help="Take the config and tokenizer from here.")] = None,
    max_shard_size: Annotated[str | None, Option(metavar="SIZE", help="hf: the largest file. Default: 5GB.")] = None,
    max_memory: MaxMemory = "256MiB",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace DST, once the new checkpoint is whole.")] = False,
    resume: Annotated[bool, Option("--resume", help="Go on where an interrupted run stopped.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and show the plan, and write nothing.")] = False,
    json: Json = False,
    reading: Reading,
) -> None:
    """Write a checkpoint in another format, or on another mesh."""
    with progress_display("Converting") as progress:
        result = convert(
            src,
            dst,
            to=to,
            mesh=mesh,
            layout=layout,
            packed=packed,
            assets_from=assets_from,
            max_shard_size=max_shard_size,
            max_memory=max_memory,
            overwrite=overwrite,
            resume=resume,
            dry_run=dry_run,
            progress=progress,
            **reading,
        )
    if json:
        print_json(asdict(result))
    else:
        reports.print_conversion(result)


@app.command("verify")
@with_reading_options
def verify_command(
    src: SourcePath,
    *,
    finite: Annotated[bool, Option("--finite", help="Also report NaN and infinite values.")] = False,
    max_memory: MaxMemory = "256MiB",
    json: Json = False,
    reading: Reading,
) -> None:
    """Read all of a checkpoint, and list any damage. Exits with 1 if there is some."""
    with progress_display("Verifying") as progress:
        result = verify(src, finite=finite, max_memory=max_memory, progress=progress, **reading)
    if json:
        print_json(reports.verification_json(result))
    else:
        reports.print_verification(result)
    raise Exit(0 if result.ok else 1)


@app.command("diff")
@with_reading_options
def diff_command(
    a: Annotated[str, Argument(metavar="A", help="A checkpoint. The reading options apply to it.")],
    b: Annotated[str, Argument(metavar="B", help="The one to compare it with. The filters apply to it too.")],
    *,
    atol: Annotated[float | None, Option(metavar="X", help="Allow this absolute difference.")] = None,
    rtol: Annotated[float | None, Option(metavar="X", help="Allow this difference, relative to B.")] = None,
    max_memory: MaxMemory = "256MiB",
    json: Json = False,
    reading: Reading,
) -> None:
    """Compare two checkpoints of any formats, bit for bit. Exits with 1 if they differ."""
    with progress_display("Comparing") as progress:
        result = diff(a, b, atol=atol, rtol=rtol, max_memory=max_memory, progress=progress, **reading)
    if json:
        print_json({"equal": result.equal, **asdict(result)})
    else:
        reports.print_diff(result)
    raise Exit(0 if result.equal else 1)
