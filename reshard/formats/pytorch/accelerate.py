"""What accelerate and the Hugging Face Trainer save under FSDP: a DCP folder for each model and each optimizer."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from reshard.checkpoint.checkpoint import Checkpoint, as_entries
from reshard.errors import warn
from reshard.formats.assets import WEIGHT_SUFFIXES, find_assets
from reshard.formats.base import Format, Source
from reshard.formats.last_files import TRAINER_FILES
from reshard.formats.parts import joined, or_lost, under
from reshard.formats.pytorch import save_file
from reshard.formats.pytorch.dcp import format as dcp
from reshard.formats.pytorch.per_rank import united_value
from reshard.formats.pytorch.saved.values import file_value
from reshard.storage.folder import Folder
from reshard.text import some

_DCP_FOLDER = re.compile(r"(?P<kind>pytorch_model_fsdp|optimizer)_(?P<number>\d{1,9})")
_STATE_FILE = re.compile(r"((?:scheduler|scaler|sampler|dl_state_dict|custom_checkpoint)(?:_\d+)?)\.(?:bin|pt|pkl)")
_RNG_FILE = re.compile(r"(random_states|rng_state)(?:_(\d{1,9}))?\.(?:pkl|pth)")
_SAVED_SUFFIXES = (*WEIGHT_SUFFIXES, ".pkl")


def _dcp_folders(folder: Folder) -> list[re.Match[str]]:
    """Models first."""
    found = [match for match in map(_DCP_FOLDER.fullmatch, folder.folders) if match]
    return sorted(found, key=lambda match: (match["kind"] == "optimizer", int(match["number"])))


def _detect(source: Source) -> bool:
    return source.file is None and any(match["kind"] != "optimizer" for match in _dcp_folders(source.folder))


def _read(source: Source) -> Checkpoint:
    folder = source.folder
    whole = joined(FORMAT.name, str(folder), _parts(folder))
    known = [name for name in folder.files if _STATE_FILE.fullmatch(name) or _RNG_FILE.fullmatch(name)]
    if unread := [name for name in folder.files if name.endswith(_SAVED_SUFFIXES) and name not in known]:
        warn(f"Did not read {some(unread)} in {folder}. To read such a file, name it.")
    return replace(whole, assets=find_assets(folder))


def _parts(folder: Folder) -> Iterator[Checkpoint]:
    yield Checkpoint(FORMAT.name, str(folder), as_entries(_rng_states(folder)))
    for match in _dcp_folders(folder):
        number = int(match["number"])
        key = ("optimizer" if match["kind"] == "optimizer" else "model") + (f"_{number}" if number else "")
        yield or_lost(key, partial(_dcp_part, folder.folder(match[0]), key, number))
    for match in filter(None, map(_STATE_FILE.fullmatch, folder.files)):
        yield save_file.read_part(folder.file(match[0]), match[1])


def _dcp_part(folder: Folder, key: str, number: int) -> Checkpoint:
    """Each folder has one top key, "model" or "optimizer", whatever its number."""
    part = dcp.FORMAT.read(Source(folder))
    nested = any(entry.path for entry in part.entries.values())
    return under(key, part, replaces=1) if number and nested else part


def _rng_states(folder: Folder) -> dict[str, Callable[[], object]]:
    """One entry with the whole file of each rank. A node without shared storage saves only its own ranks' files."""
    readers: dict[str, dict[int, Callable[[], object]]] = {}
    for match in filter(None, map(_RNG_FILE.fullmatch, folder.files)):
        readers.setdefault(match[1], {})[int(match[2] or 0)] = partial(file_value, folder.file(match[0]))
    states: dict[str, Callable[[], object]] = {}
    for name, by_rank in readers.items():
        if max(by_rank) < len(by_rank):
            states[name] = cache(partial(united_value, [by_rank[rank] for rank in sorted(by_rank)]))
        else:
            warn(f"Left out the {name} files in {folder}, as those of some ranks are missing. Copy them there too.")
    return states


_READS = rf"{_DCP_FOLDER.pattern}/|{_STATE_FILE.pattern}|{_RNG_FILE.pattern}"
FORMAT: Format = Format("accelerate", _detect, _read, last_files=TRAINER_FILES, reads=_READS)
