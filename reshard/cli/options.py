"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

SourcePath = Annotated[str, Argument(metavar="SRC", help="A checkpoint's file or folder, or the run folder around it.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
MaxMemory = Annotated[str, Option(metavar="SIZE", help="The most memory to use for tensor data.")]


def _reading(kind: Any, metavar: str, help: str) -> Any:
    return Annotated[kind | None, Option(metavar=metavar, help=help, rich_help_panel="Reading, applied in this order")]


_READING = {
    "also": _reading(list[str], "DIR", "Another node's folder of the same checkpoint. May be repeated."),
    "from_layout": _reading(str, "FILE", "The layout of rank files that record none."),
    "missing_chunks": _reading(str, "error|fill", "What an absent chunk of someone else's zarr array means."),
    "replicas": _reading(str, "check|first", "Compare stored replicas (the default), or take the first."),
    "include": _reading(list[str], "GLOB", "Take only these names; * crosses dots. May be repeated."),
    "exclude": _reading(list[str], "GLOB", "Leave these names out. May be repeated."),
    "strip_prefix": _reading(str, "PREFIX", "Take this off the start of names."),
    "rename": _reading(list[str], "OLD=NEW", "Rename entries; each * in NEW is what that * matched. May be repeated."),
    "recipe": _reading(str, "NAME|FILE", "Change names and shapes for another framework, such as megatron-to-hf."),
    "config": _reading(str, "FILE", "The model's sizes, for a recipe, where the source lacks them."),
    "dtype": _reading(str, "DTYPE", "Cast floats to bf16, fp16, fp32 or fp64. Integers and fp8 stay."),
    "keep_dtype": _reading(list[str], "GLOB", "Do not cast these names. May be repeated."),
}


def with_reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's ``reading`` parameter to Typer as the reading options, and hand it those that were given."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        reading = {name: value for name in _READING if (value := arguments.pop(name)) is not None}
        command(**arguments, reading=reading)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "reading"]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _READING.items()
    ]
    wrapper.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *shared]}
    return wrapper
