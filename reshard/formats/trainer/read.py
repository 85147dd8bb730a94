"""Reads a step under the same names, however it was trained: ``model.*``, ``optimizer.*``, ``scheduler.*``, ..."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint, as_entries
from reshard.checkpoint.objects import RankValues
from reshard.errors import DamagedError, ReshardError
from reshard.formats import hf
from reshard.formats.assets import MAX_ASSET_BYTES
from reshard.formats.base import Source
from reshard.formats.deepspeed import format as deepspeed
from reshard.formats.last_files import unfinished
from reshard.formats.parts import joined, or_lost, under
from reshard.formats.pytorch import save_file
from reshard.formats.pytorch.dcp import format as dcp
from reshard.formats.pytorch.dcp.index import DATA_FILE
from reshard.formats.pytorch.optimizer_keys import is_optimizer
from reshard.formats.pytorch.saved.archive import load_saved
from reshard.formats.pytorch.saved.values import file_value
from reshard.formats.pytorch.trees import checkpoint_of, tree_of
from reshard.formats.trainer import adapters, files, random_states
from reshard.formats.trainer.parameters import with_names, with_names_in_memory
from reshard.storage.blob import Extent
from reshard.storage.folder import Folder
from reshard.text import some
from reshard.transforms.moves import renamed

_NAME = "trainer"
_MAX_DEPTH = 3
Assets = dict[str, Callable[[], Extent]]


def read(folder: Folder) -> Checkpoint:
    strategy, assets = files.strategy_of(folder), dict(_other_files(folder))
    needed = _parts_to_resume(folder, strategy, assets)
    if files.STATE_FILE not in folder.files:
        raise unfinished(folder, some([*(name for name, there in needed.values() if not there), files.STATE_FILE]))
    files.trainer_state(Extent.whole(folder.file(files.STATE_FILE)))
    parts = [*_READERS[strategy](folder, assets), *_small_parts(folder)]
    whole = joined(_NAME, str(folder), parts)
    # DeepSpeed keeps the state of a scheduler that it runs.
    kept = {"scheduler"} if any(whole.path(name)[0] == "lr_scheduler" for name in whole.entries) else ()
    if any(there for _, there in needed.values()):  # with save_only_model there is none
        lacking = {
            key: _missing(folder, name, key) for key, (name, there) in needed.items() if not (there or key in kept)
        }
        whole = whole.with_values(lacking)
    return replace(whole, assets=assets)


def _parts_to_resume(folder: Folder, strategy: files.Strategy, assets: Assets) -> dict[str, tuple[str, bool]]:
    """By entry: the name of its file or folder, and whether that is there."""
    optimizer = {"FSDP": files.OPTIMIZER_FOLDER, "FSDP, full state dict": files.FULL_OPTIMIZER_FILE}
    names = {"optimizer": optimizer.get(strategy, files.OPTIMIZER_FILE), "scheduler": files.SCHEDULER_FILE}
    parts = {key: (name, name in folder.files or name in folder.folders) for key, name in names.items()}
    if strategy == "DeepSpeed":
        parts["optimizer"] = "global_step folder", bool(files.tag_folders(folder))
    ranks = _random_state_files(folder)
    gap = next(rank for rank in range(len(ranks) + 1) if rank not in ranks)
    is_whole = bool(ranks) and gap == len(ranks) and gap >= _number_of_ranks(folder, assets)
    return parts | {"rng_state": (f"rng_state_{gap}.pth" if ranks else "rng_state files", is_whole)}


def _number_of_ranks(folder: Folder, assets: Assets) -> int:
    """As far as other files tell: the last rank's random state leaves no gap when it is lost."""
    if "rng_state.pth" in folder.files:
        return 1
    with suppress(ReshardError):
        match load_saved(folder.file("rng_state_0.pth")):
            case {random_states.RANKS: int(ranks)}:
                return ranks
    shards = folder.folder(files.MODEL_FOLDER).files if files.MODEL_FOLDER in folder.folders else ()
    writers = {match[1] for match in map(DATA_FILE.fullmatch, shards) if match}
    return random_states.ranks_in_arguments(assets) or len(writers)


def _missing(folder: Folder, name: str, key: str) -> DamagedError:
    return DamagedError(
        f"{folder} has no {name}, without which its run cannot go on as it was. Copy that there, use an earlier "
        f"checkpoint, or go without it with --exclude {key}.",
        str(folder),
    )


def _other_files(folder: Folder, at: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Callable[[], Extent]]]:
    """The config, the tokenizer, the Trainer's state and arguments, and whatever callbacks have added."""
    for name in folder.files:
        if not files.READ.fullmatch(at + name) and (blob := folder.file(name)).size <= MAX_ASSET_BYTES:
            yield at + name, partial(Extent.whole, blob)
    for name in folder.folders if depth else ():
        if not name.startswith(".") and not files.READ.fullmatch(key := f"{at}{name}/"):
            yield from _other_files(folder.folder(name), key, depth - 1)


def _saved(folder: Folder, name: str, key: str) -> Iterator[Checkpoint]:
    if name in folder.files:
        yield save_file.read_part(folder.file(name), key)


def _plain(folder: Folder, assets: Assets) -> Iterator[Checkpoint]:
    model = with_names_in_memory(replace(hf.FORMAT.read(Source(folder, CONFIG)), assets=assets))
    yield under("model", model)
    for optimizer in _saved(folder, files.OPTIMIZER_FILE, "optimizer"):
        # Numbers are no error here: a target that needs names refuses them, and says why.
        with suppress(ReshardError):
            if is_optimizer(state := tree_of(optimizer)["optimizer"]):
                optimizer = checkpoint_of({"optimizer": with_names(state, model)}, optimizer)
        yield optimizer


def _sharded(folder: Folder, assets: Assets) -> Iterator[Checkpoint]:
    if files.MODEL_FOLDER not in folder.folders:
        raise _missing(folder, files.MODEL_FOLDER, "model")
    model, others = dcp.FORMAT.read(Source(folder.folder(files.MODEL_FOLDER))), []
    if files.OPTIMIZER_FOLDER in folder.folders:
        others.append(or_lost("optimizer", partial(dcp.FORMAT.read, Source(folder.folder(files.OPTIMIZER_FOLDER)))))
    if adapters.are_adapter_names(names := [name.removeprefix("model.") for name in model.tensors]):
        trained = [state.stem for part in others for state in part.roles.states.values()]
        model = renamed(
            model, {f"model.{a}": f"model.{b}" for a, b in adapters.names_in_memory(names, trained).items()}
        )
    yield from (model, *others)


def _full(folder: Folder, assets: Assets) -> Iterator[Checkpoint]:
    model = save_file.read_file(folder.file(files.FULL_MODEL_FILE))
    optimizers = list(_saved(folder, files.FULL_OPTIMIZER_FILE, "optimizer"))
    if adapters.are_adapter_names(model.tensors):
        trained = [state.stem for part in optimizers for state in part.roles.states.values()]
        model = renamed(model, adapters.names_in_memory(model.tensors, trained))
    yield from (under("model", model), *optimizers)


def _deepspeed(folder: Folder, assets: Assets) -> Iterator[Checkpoint]:
    tags = files.tag_folders(folder)
    if len(tags := [tag for tag in tags if not tag.endswith("_universal")] or tags) != 1:
        advice = "Move the other steps' elsewhere." if tags else "Copy it there, or use an earlier checkpoint."
        found = some(tags) or "none"
        raise DamagedError(f"{folder} should have one global_step folder, and has {found}. {advice}", str(folder))
    yield deepspeed.FORMAT.read(Source(folder.folder(tags[0])))


_READERS = {"plain": _plain, "FSDP": _sharded, "FSDP, full state dict": _full, "DeepSpeed": _deepspeed}


def _random_state_files(folder: Folder) -> dict[int, str]:
    """A file without a rank is that of a lone process."""
    matches = sorted(filter(None, map(files.RNG_FILE.fullmatch, folder.files)), key=lambda match: bool(match[1]))
    return {int(match[1] or 0): match[0] for match in matches}


def _small_parts(folder: Folder) -> Iterator[Checkpoint]:
    yield from _saved(folder, files.SCHEDULER_FILE, "scheduler")
    yield from _saved(folder, files.SCALER_FILE, "scaler")
    blobs = [folder.file(name) for _, name in sorted(_random_state_files(folder).items())]

    @cache
    def states() -> object:
        """Each rank's even where all are equal, so that their number is kept."""
        return RankValues(tuple(map(file_value, blobs))) if blobs[1:] else file_value(blobs[0])

    yield Checkpoint(_NAME, str(folder), as_entries({"rng_state": states} if blobs else {}))
