"""What all commands share: the reading options, ``--json``, and the shape of their help."""

from collections.abc import Sequence
from typing import Any

from click import Argument, Command, Context, HelpFormatter, Option, Parameter, Path, UsageError
from click.core import ParameterSource

PATH = Path(readable=False)  # only for completion: a path may be a URL, and the operations check it


def _only_value(ctx: Context, option: Parameter, values: tuple[str, ...]) -> str | None:
    if len(values) > 1:
        raise UsageError(f"{option.opts[0]} can be given only once.", ctx)
    return values[0] if values else None


# Who repeats such an option means both values, and click would keep only the last.
ONCE: dict[str, Any] = {"multiple": True, "callback": _only_value}


def _reading(flag: str, metavar: str, help: str, **more: Any) -> Option:
    return Option([flag], metavar=metavar, help=help, **more)


def _repeatable(flag: str, metavar: str, help: str, **more: Any) -> Option:
    return _reading(flag, metavar, f"{help} May be repeated.", multiple=True, **more)


class _Quantize(Option):
    """Its help ends with the schemes, which load only when it is shown."""

    @property
    def help(self) -> str | None:
        from reshard.transforms.quantization.schemes import quantizers

        *others, last = quantizers()
        return f"{self._opening} {', '.join(others)} or {last}."

    @help.setter
    def help(self, opening: str | None) -> None:
        self._opening = opening


_SOURCE = (
    Option(
        ["--from", "from_format"], metavar="FORMAT", help="Read the source as this format, such as trainer.", **ONCE
    ),
    _repeatable("--also", "DIR", "Another node's folder of the same checkpoint.", type=PATH),
    _reading("--from-layout", "FILE", "The layout of rank files that record none.", type=PATH, **ONCE),
    _reading("--missing-chunks", "error|fill", "Refuse (the default) or fill the absent chunks of other zarr arrays."),
    _reading("--replicas", "check|first", "Compare stored replicas (the default), or take the first."),
)
_NAMES = (
    _repeatable("--include", "GLOB", "Take only these names, as in 'model.*'."),
    _repeatable("--exclude", "GLOB", "Leave these names out."),
    _reading("--strip-prefix", "PREFIX", "Take this off the start of names.", **ONCE),
    _repeatable("--rename", "OLD=NEW", "Rename entries; each * in NEW is what that * matched."),
)
_WEIGHTS = (
    Option(["--dequantize"], is_flag=True, help="Turn quantised weights into those of the plain model."),
    _reading("--merge-lora", "ADAPTER", "Merge this PEFT adapter into the weights.", type=PATH, **ONCE),
    _reading(
        "--recipe", "NAME|FILE", "Change names and shapes by a recipe, such as megatron-to-hf.", type=PATH, **ONCE
    ),
    _reading("--config", "FILE", "The model's config.json, for a recipe or an export.", type=PATH, **ONCE),
    _reading("--fill-from", "SRC", "Add, from this checkpoint, the entries that the source lacks.", type=PATH, **ONCE),
    _reading("--dtype", "DTYPE", "Cast floats to bf16, fp16, fp32 or fp64. Integers, codes and scales stay.", **ONCE),
    _Quantize(["--quantize"], metavar="SCHEME", help="Quantise projections to", **ONCE),
    _repeatable("--keep-dtype", "GLOB", "Neither cast nor quantise these names."),
)
READING = (*_SOURCE, *_NAMES, *_WEIGHTS)  # in the order in which they apply
_JSON = Option(["--json"], is_flag=True, help="Print the result as JSON.")


class ReadingCommand(Command):
    """Its function gets only the options that were given, so that each default lives in the operation alone."""

    allow_extra_args = True  # to refuse them with a hint

    def __init__(self, *args: Any, common: Sequence[str], **keywords: Any) -> None:
        """``common`` names the options that its help shows first."""
        super().__init__(*args, **keywords)
        self.params += [_JSON, *READING]
        by_flag = {parameter.opts[0]: parameter for parameter in self.params}
        self.common = [by_flag[flag] for flag in common]

    def invoke(self, ctx: Context) -> Any:
        if ctx.args:
            paths = " and ".join(each.human_readable_name for each in self.params if isinstance(each, Argument))
            raise UsageError(
                f"Unexpected argument {ctx.args[0]!r}: {self.name} takes only {paths}. Each option takes one value: "
                "quote a glob, repeat its option for a second one, and join a mesh with commas.",
                ctx,
            )
        given = ParameterSource.COMMANDLINE
        ctx.params = {name: value for name, value in ctx.params.items() if ctx.get_parameter_source(name) is given}
        return super().invoke(ctx)

    def format_options(self, ctx: Context, formatter: HelpFormatter) -> None:
        rest = [parameter for parameter in self.get_params(ctx) if parameter not in self.common]
        groups: dict[str, Sequence[Parameter]] = {
            "Common options": self.common,
            "More options": [each for each in rest if isinstance(each, Option) and each not in READING],
            "Choosing and naming entries": [each for each in rest if each in _NAMES],
            "Changing the weights, once they are chosen and named": [each for each in rest if each in _WEIGHTS],
            "Unusual sources": [each for each in rest if each in _SOURCE],
        }
        for title, options in groups.items():
            with formatter.section(title):
                formatter.write_dl([record for option in options if (record := option.get_help_record(ctx))])
