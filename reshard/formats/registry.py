"""The formats. A source is read by the first that recognises it, so the more particular ones come first."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module

from reshard.errors import ReshardError
from reshard.formats.base import Format

_BUILT_IN = (  # each is a module of this folder, and the name of a Format in it
    "native.format:FORMAT",
    "ranks.format:FORMAT",
    "deepspeed.format:FORMAT",
    "megatron.format:FORMAT",
    "orbax.format:FORMAT",
    "foreign_zarr.format:FORMAT",
    "pytorch.accelerate:FORMAT",
    "pytorch.dcp.format:FORMAT",
    "pytorch.rank_files.format:FORMAT",
    "pytorch.dcp.hf_shards:FORMAT",
    "vllm.format:FORMAT",
    "bundles:HF",
    "safetensors:FORMAT",
    "pytorch.save_file:FORMAT",
    "trainer.format:PLAIN",
    "trainer.format:FSDP",
    "trainer.format:DEEPSPEED",
    "lightning:FORMAT",
    "bundles:FORMAT",
)


def _load(line: str) -> Format:
    module, name = line.split(":")
    format: Format = getattr(import_module(f"reshard.formats.{module}"), name)
    return format


FORMATS = tuple(map(_load, _BUILT_IN))
TARGETS = {format.name: format for format in FORMATS if format.write}


def formats() -> Iterator[Format]:
    """Those of other packages come last, so they change no built-in format, and load only when none of those fits."""
    yield from FORMATS
    yield from _installed()


@cache
def _installed() -> list[Format]:
    from importlib.metadata import entry_points

    found = {format.name: format for format in FORMATS}
    for point in sorted(entry_points(group="reshard.formats"), key=lambda point: point.name):
        where = f"The format {point.name!r} of the package {point.dist and point.dist.name}"
        advice = "Repair that package, or uninstall it."
        try:
            format = point.load()
        except Exception as error:  # importing runs the package's own code
            raise ReshardError(f"{where} cannot be loaded ({error!r}). {advice}") from error
        if not isinstance(format, Format) or format.name != point.name.lower():
            raise ReshardError(f"{where} points to {point.value}, which is no Format of that name. {advice}")
        if format.name in found:
            raise ReshardError(f"{where} has the name of another format. {advice}")
        found[format.name] = format
    return list(found.values())[len(FORMATS) :]


def targets() -> Iterator[Format]:
    return (format for format in formats() if format.write)


def target_format(to: str | None, target_name: str, default: str | None = None) -> Format:
    """The format that ``--to`` names or, without it, the one that the target's name implies."""
    for format in targets():
        fits = target_name.lower().endswith(format.suffixes) if to is None else format.name == to.strip().lower()
        if fits:
            return format
    if to is None and default:
        return TARGETS[default]
    known = ", ".join(format.name for format in targets())
    if to is None:
        raise ReshardError(f"The name {target_name!r} implies no format. Add --to with one of: {known}.")
    raise ReshardError(f"Cannot write the format {to!r}. Use --to with one of: {known}.")
