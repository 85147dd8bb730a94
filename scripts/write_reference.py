"""Writes what the manual takes from the code: the options, the Python API, the formats and the families that tp cuts.

Run it after changing one of those, or the first paragraph of a public docstring.
"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args

import click

import reshard
from reshard.cli.app import app
from reshard.cli.options import READING
from reshard.endpoints.reading import ReadOptions
from reshard.endpoints.sources import FILE_OPTIONS
from reshard.endpoints.writing import Conversion
from reshard.formats.base import Format
from reshard.formats.registry import FORMATS
from reshard.models.families.cut_only import CUT_ONLY
from reshard.models.families.registry import families
from reshard.ops.diff import Diff, Difference, Kind
from reshard.ops.export import Export
from reshard.ops.verify import Damage, Verification
from reshard.training.save import SaveOptions

REFERENCE = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- Written by scripts/write_reference.py. Change the code, and run it again. -->"
OPTION_COLUMNS = ("Option", "In Python", "Effect")

# The options and public names that a page says more about.
DETAILS = {
    "cli.md#names-globs-and-values": "--include --exclude --dtype --max-memory",
    "clusters.md#several-machines": "--also",
    "formats/README.md": "--to --from",
    "formats/other-zarr.md": "--missing-chunks zarr_store",
    "formats/zarr.md": "--packed register_zarr_dtypes",
    "layouts.md": "--mesh --layout --from-layout Layout",
    "merging.md": "--merge-lora --fill-from average compute",
    "python.md": "open convert export verify diff",
    "quantization.md": "--dequantize --quantize",
    "recipes.md": "--rename --recipe --config Recipe",
    "safety.md": "--overwrite --resume",
    "sharding.md": "Mesh MeshShardingSpec ShardMetadata ShardingPolicy redistribute from_torch to_torch",
    "training.md": "save async_save load latest_checkpoint prune_checkpoints PerRank StorageReader StorageWriter",
    "transfers.md": "Sender Receiver stream",
}
# A format that is missing here is listed all the same.
FORMAT_TITLES = {
    "zarr": "[reshard's own format](zarr.md)",
    "dcp": "[PyTorch's distributed checkpoint](pytorch.md), which [torchtitan](../migrations.md#torchtitan) uses too",
    "hf": "[a Hugging Face folder](../export.md), of tensors only",
    "safetensors": "one file of tensors only",
    "torch": "[one `torch.save` file](pytorch.md)",
    "ranks": "[one safetensors file for each rank](../layouts.md#one-file-for-each-rank)",
    "vllm": "[vLLM's sharded state](../serving.md), of the model only",
    "megatron": "[Megatron's checkpoints](megatron.md), written as `torch_dist`",
    "deepspeed": "[ZeRO's checkpoints](deepspeed.md), written as universal ones",
    "trainer": "[a step of transformers' Trainer](../runs.md), for one process or DDP",
    "trainer-fsdp": "the same, for FSDP",
    "trainer-deepspeed": "the same, for DeepSpeed",
    "lightning": "[Lightning's file or sharded folder](../runs.md#lightning)",
    "verl": "[one `torch.save` file for each rank](pytorch.md#resuming-a-verl-run). Others than verl's are called "
    "`torch-ranks`",
    "orbax": "[Orbax's checkpoints](orbax.md)",
    "accelerate": "[accelerate's saved state under FSDP](pytorch.md)",
    "dcp-hf": "[the shards of DCP's Hugging Face writer](pytorch.md)",
    "bundle": "[a folder of several models](../runs.md#folders-of-several-models), which `hf` writes",
    "foreign-zarr": "[zarr that another program wrote](other-zarr.md)",
}


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (columns, ["---"] * len(columns), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def summary(docstring: str | None) -> str:
    return " ".join(inspect.cleandoc(docstring or "").split("\n\n")[0].split()).replace("``", "`")


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def linked(name: str, shown: str) -> str:
    page = next((page for page, names in DETAILS.items() if name in names.split()), None)
    return f"[`{shown}`]({page})" if page else f"`{shown}`"


def option_row(option: click.Option, in_python: bool = True) -> list[str]:
    usage = " ".join(filter(None, [" / ".join(option.opts + option.secondary_opts), option.metavar]))
    keyword = f"`{option.name}=`" if in_python and option.name != "json" else ""
    return [linked(option.opts[0], usage), keyword, (option.help or "").replace("*", r"\*")]


def options_page() -> Iterator[str]:
    options, takers = {}, {}
    for name, command in app.commands.items():
        for option in command.params:
            if isinstance(option, click.Option) and option not in READING:
                options[option.name] = option
                takers.setdefault(option.name, []).append(name)

    def rows(commands: list[str]) -> list[list[str]]:
        in_python = any(name in reshard.__all__ for name in commands)
        return [option_row(option, in_python) for key, option in options.items() if takers[key] == commands]

    yield "# Options"
    yield (
        "An option means the same in every command, and as a keyword in Python. [The command line](cli.md) describes "
        "sources, output and exit statuses."
    )
    commands = []
    for name, command in app.commands.items():
        arguments = [each.human_readable_name for each in command.params if isinstance(each, click.Argument)]
        commands.append([f"`reshard {name} {' '.join(arguments)}`", summary(command.help)])
    yield table(("Command", "Job"), commands)
    for group in sorted(dict.fromkeys(map(tuple, takers.values())), key=len, reverse=True):
        yield f"## Options of {'all commands' if len(group) == len(app.commands) else ', '.join(group)}"
        yield table(OPTION_COLUMNS, rows(list(group)))
    yield "## Reading options"
    yield "All commands take these. They apply in this order, and each sees the names that the one before has left."
    yield table(OPTION_COLUMNS, map(option_row, READING))


def call(name: str) -> str:
    """The signature without its annotations."""
    signature = inspect.signature(getattr(reshard, name))
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=plain, return_annotation=signature.empty)}"


def fields(result: type) -> list[str]:
    return [field.name for field in dataclasses.fields(result) if not field.name.startswith("_")]


def api_page() -> Iterator[str]:
    saving = [key for key in SaveOptions.__annotations__ if key not in ReadOptions.__annotations__]
    yield "# Python API"
    yield (
        "These are all the public names of `reshard`. Its submodules are internal, apart from "
        "[`reshard.sharding.nested`](sharding.md#meshes). `**reading` stands for "
        f"[the reading options](options.md#reading-options), and `**options` for those and {listed(saving)}. Live "
        f"state has no files, so a call that takes its tensors from there refuses {listed(FILE_OPTIONS)}."
    )
    for title, pattern in (("Functions", "[a-z].*"), ("Classes", "(?!Reshard)[A-Z].*"), ("Errors", "Reshard.*")):
        names = [name for name in reshard.__all__ if re.fullmatch(pattern, name)]
        shown = {name: linked(name, name if title == "Errors" else call(name)) for name in names}
        yield f"## {title}"
        yield table(("Name", "Meaning"), ([shown[name], summary(getattr(reshard, name).__doc__)] for name in names))
    exported = [name for name in fields(Export) if name not in fields(Conversion)]
    results = {
        "`convert`, `average`": listed(fields(Conversion)),
        "`export`": f"those, and {listed(exported)}",
        "`verify`": listed(["ok", *fields(Verification)]),
        "each `damage`": listed(fields(Damage)),
        "`diff`": listed(["equal", *fields(Diff)]),
        "each of `differences`": listed(fields(Difference)),
    }
    yield "## Results"
    yield table(("Result of", "Fields"), results.items())
    yield (
        "`origins` has the source's names behind each changed name, and `peak_memory` is a bound that leaves out "
        f"decoders. A difference's `kind` is one of {listed(get_args(Kind))}."
    )


def format_row(format: Format) -> list[str]:
    abilities = ("yes" if able else "" for able in (format.write, format.sharded or format.on_mesh))
    return [f"`{format.name}`", FORMAT_TITLES.get(format.name, ""), *abilities, listed(format.suffixes)]


def formats_page() -> Iterator[str]:
    by_name = {format.name: format for format in FORMATS}
    yield "# Formats"
    yield (
        "reshard reads all of these, and detects a source's format. `--to` names the target's, unless the ending of "
        "its name does. A format keeps the optimizer's state unless its row says otherwise. "
        "[What works](../families.md) has the proofs."
    )
    rows = (format_row(by_name[name]) for name in {**FORMAT_TITLES, **by_name})
    yield table(("Name", "Format", "Written", "Takes `--mesh`", "Endings"), rows)


def with_families(page: str) -> str:
    names = textwrap.fill(listed(sorted({*families(), *CUT_ONLY})) + ".", 120)
    return re.sub(r"(?s)(?<=write_reference\.py: families -->\n).*?(?=<!-- End -->)", f"{names}\n", page)


def pages() -> dict[Path, str]:
    parts = {"options.md": options_page(), "api.md": api_page(), "formats/README.md": formats_page()}
    whole = {REFERENCE / name: "\n\n".join([NOTICE, *each]) + "\n" for name, each in parts.items()}
    layouts = REFERENCE / "layouts.md"
    return whole | {layouts: with_families(layouts.read_text())}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
