"""The formats. A source is read by the first that recognises it, so the more particular ones come first."""

from reshard.errors import ReshardError
from reshard.formats import hf, safetensors
from reshard.formats.base import Format
from reshard.formats.deepspeed import format as deepspeed
from reshard.formats.foreign_zarr import format as foreign_zarr
from reshard.formats.megatron import format as megatron
from reshard.formats.native import format as native
from reshard.formats.orbax import format as orbax
from reshard.formats.pytorch import accelerate, save_file
from reshard.formats.pytorch.dcp import format as dcp
from reshard.formats.pytorch.dcp import hf_shards
from reshard.formats.pytorch.rank_files import format as rank_files
from reshard.formats.ranks import format as ranks

FORMATS: tuple[Format, ...] = (
    native.FORMAT,
    ranks.FORMAT,
    deepspeed.FORMAT,
    megatron.FORMAT,
    orbax.FORMAT,
    foreign_zarr.FORMAT,
    accelerate.FORMAT,
    dcp.FORMAT,
    rank_files.FORMAT,
    hf_shards.FORMAT,
    hf.FORMAT,
    safetensors.FORMAT,
    save_file.FORMAT,
)
TARGETS = {format.name: format for format in FORMATS if format.write}


def target_format(to: str | None, target_name: str) -> Format:
    """The format that ``--to`` names or, without it, the one that the target's name implies."""
    if to is None:
        for format in TARGETS.values():
            if target_name.lower().endswith(format.suffixes):
                return format
        raise ReshardError(f"The name {target_name!r} implies no format. Add --to with one of: {', '.join(TARGETS)}.")
    if (name := to.strip().lower()) not in TARGETS:
        raise ReshardError(f"Cannot write the format {to!r}. Use --to with one of: {', '.join(TARGETS)}.")
    return TARGETS[name]
