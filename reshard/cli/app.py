"""The commands and their options. Each returns its exit status, and imports only the operation that it runs."""

import os
from collections.abc import Callable
from dataclasses import asdict
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click
from click import argument, option, pass_obj

import reshard
from reshard.cli import reports
from reshard.cli.options import ONCE, PATH, ReadingCommand
from reshard.cli.output import HeldWarnings, print_json, progress_display
from reshard.errors import ReshardError
from reshard.formats.registry import TARGETS, targets

if TYPE_CHECKING:
    from reshard.endpoints.reading import ReadOptions

Command = TypeVar("Command", bound=Callable[..., int])

_COMPLETION_VARIABLE = "_RESHARD_COMPLETE"

_max_memory = option("--max-memory", metavar="SIZE", help="The most memory to use for tensor data. Default: 256MiB.")
_TARGET = (
    option(
        "--to",
        metavar="FORMAT",
        shell_complete=lambda ctx, parameter, start: [each.name for each in targets() if each.name.startswith(start)],
        help=f"One of {', '.join(TARGETS)}. Default: by DST's ending, such as .zarr.",
    ),
    option("--mesh", metavar="MESH", help="The target's mesh, as in dp=2,tp=4. Default: the source's shards.", **ONCE),
    option("--layout", metavar="FILE", type=PATH, help="The target's mesh and rules, in TOML or JSON.", **ONCE),
    option("--packed/--no-packed", help="For zarr, put many shards in each file. Default: past 100,000 files."),
    option(
        "--assets-from",
        metavar="DIR",
        type=PATH,
        help="Take the config and tokenizer from this model's folder.",
        **ONCE,
    ),
)
_WRITING = (
    option("--max-shard-size", metavar="SIZE", help="The largest file of a Hugging Face folder. Default: 5GB."),
    _max_memory,
    option("--overwrite", is_flag=True, help="Replace DST, once the new checkpoint is whole."),
    option("--resume", is_flag=True, help="Go on where an interrupted run stopped."),
    option("--dry-run", is_flag=True, help="Check and show the plan, and write nothing."),
)


def _with(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda command, add: add(command), reversed(options), command)


def invoke(arguments: list[str], warnings: HeldWarnings) -> int:
    """Not click's own ``main``, which would report a broken pipe or an ``EOFError`` with the status of a difference."""
    if instruction := os.environ.get(_COMPLETION_VARIABLE):
        return _complete(instruction)
    try:
        with app.make_context("reshard", list(arguments) or ["--help"], obj=warnings) as context:
            return int(app.invoke(context))
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except click.UsageError as error:
        command = f"reshard {arguments[0]}" if arguments[0] in app.commands else "reshard"
        raise ReshardError(f"{_explain(error)} See '{command} --help'.") from None


def _explain(error: click.UsageError) -> str:
    """For another command's option, click would suggest one that is merely spelt alike."""
    if isinstance(error, click.NoSuchOption):
        flag = error.option_name
        if owners := [name for name, command in app.commands.items() if any(flag in p.opts for p in command.params)]:
            return f"{flag} can only come after these commands: {', '.join(owners)}."
    return error.format_message()


def _complete(instruction: str) -> int:
    """Answer a shell that asks for its completion script, or for the words to offer."""
    from click.shell_completion import shell_complete

    return shell_complete(app, {}, "reshard", _COMPLETION_VARIABLE, instruction)


def _show_completion(ctx: click.Context, _: click.Parameter, shell: str | None) -> None:
    if shell and not ctx.resilient_parsing:
        ctx.exit(_complete(f"{shell}_source"))


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="reshard", message="%(prog)s %(version)s")
@option(
    "--show-completion",
    type=click.Choice(["bash", "zsh", "fish"]),
    metavar="SHELL",
    callback=_show_completion,
    expose_value=False,
    help="Print the completion script for bash, zsh or fish.",
)
def app() -> None:
    """Take a distributed training checkpoint in any layout and give it back in any other.

    \b
    Examples:
      reshard inspect step_20
      reshard convert step_20 resharded.zarr --mesh dp=2,tp=4
      reshard diff step_20 resharded.zarr
      reshard export step_20 my_model --base base_model

    'reshard COMMAND --help' shows a command's options, the common ones first.
    """


@app.command(cls=ReadingCommand, common=["--tensor", "--stats", "--include"])
@argument("src", type=PATH)
@option("--tensor", metavar="NAME", help="Draw this tensor's shards.")
@option("--stats", is_flag=True, help="Read each tensor for its min, max, mean, rms and non-finite values.")
@_max_memory
@pass_obj
def inspect(
    warnings: HeldWarnings, /, src: str, tensor: str | None = None, stats: bool = False, json: bool = False, **more: Any
) -> int:
    """Show what a checkpoint holds, and how it is cut.

    SRC is a checkpoint's file, folder or URL, or the run folder around it. Only --stats reads tensor data.

    \b
    Examples:
      reshard inspect step_20
      reshard inspect step_20 --tensor model.lm_head.weight
    """
    from reshard.cli import inspect as view
    from reshard.distributed.team import current_team
    from reshard.engine.budget import DEFAULT_MAX_MEMORY, Budget
    from reshard.ops.inspect import inspect, measure

    budget = Budget.within(more.pop("max_memory", DEFAULT_MAX_MEMORY), current_team.get().cores)
    checkpoint, measured = inspect(src, tensor, cast("ReadOptions", more)), None
    if stats:
        with progress_display("Reading", warnings) as progress:
            measured = measure(checkpoint, budget, progress)
    if json:
        print_json(view.as_json(checkpoint, measured))
    elif tensor is not None:
        view.print_tensor(tensor, checkpoint.tensors[tensor], measured)
    else:
        view.print_checkpoint(checkpoint, measured)
    return 0


@app.command(
    cls=ReadingCommand, common=["--to", "--mesh", "--dtype", "--include", "--strip-prefix", "--overwrite", "--dry-run"]
)
@argument("src", type=PATH)
@argument("dst", type=PATH)
@_with(*_TARGET, *_WRITING)
@pass_obj
def convert(warnings: HeldWarnings, /, src: str, dst: str, json: bool = False, **options: Any) -> int:
    """Write a checkpoint in another format, or on another mesh.

    SRC is a checkpoint's file, folder or URL, or the run folder around it. DST appears whole, or not at all.
    For a model that transformers loads, use 'reshard export'.

    \b
    Examples:
      reshard convert step_20 resharded.zarr --mesh dp=2,tp=4
      reshard convert step_20 step_20_dp8 --to dcp --mesh dp=8
      reshard convert step_20 weights.safetensors --include 'model.*'
    """
    with progress_display("Converting", warnings) as progress:
        result = reshard.convert(src, dst, progress=progress, **options)
    if json:
        print_json(asdict(result))
    else:
        reports.print_conversion(result)
    return 0


@app.command(cls=ReadingCommand, common=["--base", "--dtype", "--quantize", "--model", "--overwrite"])
@argument("src", type=PATH)
@argument("dst", type=PATH)
@option("--base", metavar="DIR", type=PATH, help="The model that training started from, or hf://org/model.", **ONCE)
@option("--model", metavar="KEY", help="The model to write, such as ema, if SRC holds several.", **ONCE)
@option("--fill-from-base", is_flag=True, help="Take the tensors that training left out from the base.")
@option("--adapter", is_flag=True, help="Of a LoRA run, write the adapter for PEFT, and not the merged model.")
@option(
    "--adapter-config", metavar="PATH", type=PATH, help="The adapter_config.json of a LoRA run that saved none.", **ONCE
)
@option("--allow-unchecked", is_flag=True, help="Write the model even if nothing says which tensors it has.")
@_with(*_WRITING)
@pass_obj
def export(warnings: HeldWarnings, /, src: str, dst: str, json: bool = False, **options: Any) -> int:
    """Write a checkpoint's model as a Hugging Face folder.

    It finds the model in SRC, checks every name, shape and tie against transformers, and writes the folder that
    save_pretrained would. The base gives the config and tokenizer where SRC has none.

    \b
    Examples:
      reshard export step_20 my_model --base base_model
      reshard export step_20 my_fp8 --base base_model --dtype bf16 --quantize fp8-channel
    """
    with progress_display("Exporting", warnings) as progress:
        result = reshard.export(src, dst, progress=progress, **options)
    if json:
        print_json(asdict(result))
    else:
        reports.print_export(result)
    return 0


@app.command(cls=ReadingCommand, common=["--last", "--weights", "--to", "--dtype", "--overwrite"])
@argument("sources", metavar="SRC...", type=PATH, nargs=-1, required=True)
@argument("dst", type=PATH)
@option("--weights", metavar="LIST", help="One number for each source, as in 1,1,2. Default: all alike.", **ONCE)
@option("--last", metavar="N", type=int, help="Take the N highest steps of a run folder, or of the sources.")
@_with(*_TARGET, *_WRITING)
@pass_obj
def average(warnings: HeldWarnings, /, sources: list[str], dst: str, json: bool = False, **options: Any) -> int:
    """Write the mean of several checkpoints of one model.

    Integer tensors and plain values come from the last source, and optimizers are left out. The options that choose
    and change entries apply to each source, except that --dtype and --quantize apply to the mean.

    \b
    Examples:
      reshard average run mean.zarr --last 3
      reshard average run/step_900 run/step_1000 weighted.zarr --weights 1,3
    """
    with progress_display("Averaging", warnings) as progress:
        result = reshard.average(sources, dst, progress=progress, **options)
    if json:
        print_json(asdict(result))
    else:
        reports.print_average(result)
    return 0


@app.command(cls=ReadingCommand, common=["--finite", "--exclude"])
@argument("src", type=PATH)
@option("--finite", is_flag=True, help="Also report NaN and infinite values.")
@_max_memory
@pass_obj
def verify(warnings: HeldWarnings, /, src: str, json: bool = False, **options: Any) -> int:
    """Read all of a checkpoint, and list any damage.

    SRC is a checkpoint's file, folder or URL, or the run folder around it. Exits with 1 if there is damage.

    \b
    Example:
      reshard verify step_20 --finite
    """
    with progress_display("Verifying", warnings) as progress:
        result = reshard.verify(src, progress=progress, **options)
    if json:
        print_json(reports.verification_json(result))
    else:
        reports.print_verification(result)
    return 0 if result.ok else 1


@app.command(cls=ReadingCommand, common=["--include", "--strip-prefix", "--atol", "--rtol"])
@argument("a", type=PATH)
@argument("b", type=PATH)
@option("--atol", metavar="X", type=float, help="Allow this absolute difference.")
@option("--rtol", metavar="X", type=float, help="Allow this difference, relative to B.")
@_max_memory
@pass_obj
def diff(warnings: HeldWarnings, /, a: str, b: str, json: bool = False, **options: Any) -> int:
    """Compare two checkpoints of any formats, bit for bit.

    The options that choose and change entries apply to A, and --include and --exclude to B too. So the options of a
    conversion also check its result. Exits with 1 if A and B differ.

    \b
    Examples:
      reshard diff step_20 resharded.zarr
      reshard diff step_20 my_model --include 'model.*' --strip-prefix model.
    """
    with progress_display("Comparing", warnings) as progress:
        result = reshard.diff(a, b, progress=progress, **options)
    if json:
        print_json({"equal": result.equal, **asdict(result)})
    else:
        reports.print_diff(result)
    return 0 if result.equal else 1
