"""Which checkpoints of a run folder are complete: the one to resume from, and those that can be deleted."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, product
from pathlib import Path

from reshard.engine.lookup import look_up
from reshard.errors import ChangedError, DamagedError, InvalidError, ReshardError, warn
from reshard.formats.detect import Found, checkpoints_in, later_strays
from reshard.formats.last_files import TRAINER_FILES, LastFile
from reshard.formats.pytorch.saved.entries import OneRankError
from reshard.formats.run_folders import NUMBER, pointed_at, series_of, step_of, warn_of_mixed_series
from reshard.formats.unsupported import UnsupportedError
from reshard.storage.folder import Folder
from reshard.storage.local import LocalFolder
from reshard.storage.places import PathLike, base_name, local_path, remote_folder, url_of
from reshard.storage.removal import discard
from reshard.storage.staging import PARTIAL_SUFFIX, LocalStaging, clear_leftovers
from reshard.text import some


class _Step:
    """A folder that is named after a step."""

    def __init__(self, run: Folder, name: str, number: int) -> None:
        self.folder, self.name, self.number = run.folder(name), name, number

    @cached_property
    def _sources(self) -> dict[str, Found]:
        return checkpoints_in(self.folder)

    @cached_property
    def _last_files(self) -> list[tuple[str, LastFile]]:
        """Those that its writer may have saved, each with the part that it would lie in."""
        folders = {part: format for part, (format, source) in self._sources.items() if not source.file}
        outer = [] if self.is_whole else [("", last) for last in TRAINER_FILES]
        return outer + [(part, last) for part, format in folders.items() for last in format.last_files]

    def _has(self, part: str, last: LastFile, *, binding: bool = False) -> bool:
        if part and part not in self.folder.folders:
            return False
        folder = self.folder.folder(part) if part else self.folder
        return bool(last.files_in(folder)) and (not binding or last.binds_later_steps(folder))

    @cached_property
    def parts(self) -> set[str]:
        """Named alike at every step."""
        names = {name or f"a {format.name} checkpoint" for name, (format, _) in self._sources.items()}
        # Such as an optimizer beside a model, and the files of ranks whose number nothing records.
        names |= {name for name in self.folder.files if name.endswith(".pt") or name.startswith("shard-")}
        names |= {os.path.join(part, str(last)) for part, last in self._last_files if self._has(part, last)}
        return {NUMBER.sub(lambda n: "N" if int(n[0]) == self.number else n[0], name) for name in names}

    @property
    def is_whole(self) -> bool:
        return "" in self._sources

    @property
    def is_loose(self) -> bool:
        """Whether it has only single files, which may as well be predictions or tokens."""
        return all(source.file for _, source in self._sources.values())

    @property
    def is_run(self) -> bool:
        inner = () if "zarr.json" in self.folder.files else self.folder.folders  # an array may be called "0"
        return ".git" in (*self.folder.files, *self.folder.folders) or any(step_of(n) is not None for n in inner)

    def flaw(self, *, look_for_files: bool) -> str | None:
        """Why it is no complete checkpoint, as far as can be told without reading elements."""
        try:
            if self.folder.unfinished or any(name.endswith(PARTIAL_SUFFIX) for name in self.folder.folders):
                return "Its save has not finished."
            for last in () if self.is_whole else TRAINER_FILES:
                for error in last.damage(self.folder, ()):
                    raise error
            for format, source in self._sources.values():
                checkpoint = format.read(source)
                for last in () if source.file else format.last_files:
                    for error in last.damage(source.folder, checkpoint.names):
                        raise error
                for error in checkpoint.damage.values():
                    if not isinstance(error, UnsupportedError):  # the job's own loader can read it
                        raise error
                if look_for_files:
                    look_up(list(checkpoint.distinct_tensors.values()))
                    for read in checkpoint.objects.values():
                        read()
        except UnsupportedError:
            raise
        except (ChangedError, DamagedError, OneRankError) as error:
            return str(error)
        return None if self._sources else "It holds no checkpoint."

    def is_sound(self, *, look_for_files: bool) -> bool:
        try:
            return self.flaw(look_for_files=look_for_files) is None
        except ReshardError:  # what cannot be read is no model for later steps, and is neither counted nor deleted
            return False

    def shortfall(self, earlier: list[_Step]) -> str | None:
        """Where a folder does not show who saves it, the checkpoints before it show what belongs in it."""
        series = [step for step in earlier if series_of(step.name) == series_of(self.name)]
        lacking = [(part, last) for part, last in self._last_files if not self._has(part, last)]
        for step, (part, last) in product(series, lacking):
            with suppress(ReshardError):  # an old step that cannot be listed shows nothing
                if step._has(part, last, binding=True) and (part, last) in step._last_files:
                    return f"It lacks what {step.name} has, and its writer saves last: {os.path.join(part, str(last))}."
        if self.is_whole:
            return None
        likely_first = chain((step for step in series if not step.is_loose), series)
        before = next((step for step in likely_first if step.is_sound(look_for_files=False)), None)
        if before is None or before.parts <= self.parts or (before.is_whole and not self.is_loose):
            return None
        return f"It lacks what {before.name} has: {some(sorted(before.parts - self.parts))}."


def _steps(run: Folder) -> list[_Step]:
    """Newest first."""
    steps = (_Step(run, name, number) for name in run.folders if (number := step_of(name)) is not None)
    return sorted(steps, key=lambda step: step.number, reverse=True)


def latest_checkpoint(run: PathLike) -> str | None:
    """The complete checkpoint with the highest step in the folder ``run``. None if there is none, or no such folder."""
    url = url_of(run)
    if url is None and not os.path.lexists(local_path(run)):
        return None
    if url is None and local_path(run).is_file():
        raise InvalidError(f"{os.fspath(run)} is a file. Give the folder that holds the run's checkpoints.")
    folder = remote_folder(url) if url else LocalFolder(local_path(run))
    steps = [step for step in _steps(folder) if url or not _is_alias(local_path(run) / step.name)]
    warn_of_mixed_series(folder, (step.name for step in steps))
    latest = None
    for position, step in enumerate(steps):
        if (flaw := step.flaw(look_for_files=True) or step.shortfall(steps[position + 1 :])) is None:
            latest = step
            break
        if url is None and not os.path.lexists(local_path(run) / step.name):  # pruned for a step that is not listed yet
            return latest_checkpoint(run)
        warn(f"Passed over {step.folder}. {flaw}")
    if strays := later_strays(folder, latest.number if latest else -1):
        warn(f"Passed over {some(strays)} in {folder}. Only folders with names like step_1000 count as checkpoints.")
    return str(latest.folder) if latest else None


def _is_alias(path: Path) -> bool:
    """Whether it is only a link to another step of its run."""
    target = Path(os.path.realpath(path))
    return path.is_symlink() and target.parent == path.parent.resolve() and step_of(target.name) is not None


def check_keep(keep: int) -> None:
    if type(keep) is not int or keep < 1:
        raise InvalidError(f"The number of checkpoints to keep must be 1 or more, not {keep!r}.")


def _step_number(checkpoint: PathLike) -> int:
    if (number := step_of(base_name(checkpoint))) is None:
        raise InvalidError(f"Pruning orders checkpoints by step, and {checkpoint} names none. Call it like step_1000.")
    return number


def run_folder_of(checkpoint: PathLike) -> Path:
    _step_number(checkpoint)
    return local_path(checkpoint).parent


def prune_checkpoints(run: PathLike, keep: int, *, up_to: PathLike | None = None) -> list[str]:
    """Delete all but the ``keep`` newest complete checkpoints in ``run``, and what interrupted saves have left.

    Only checkpoints that are named like ``up_to``, and not later, are counted or deleted. Never deleted are ``up_to``,
    a save under way, a link or its target, the step that the run's pointer names, another run, and anything that is no
    complete checkpoint. One that cannot be deleted causes a warning. Call it on one rank. Returns the deleted paths.
    """
    check_keep(keep)
    root = local_path(run)
    if not os.path.lexists(root):
        return []
    folder = LocalFolder(root)
    steps = [step for step in _steps(folder) if not (root / step.name).is_symlink()]
    series = {series_of(step.name) for step in steps}
    if up_to is not None:
        last, own = _step_number(up_to), base_name(up_to)
        series = {series_of(own)}
        steps = [step for step in steps if series_of(step.name) in series and (step.number < last or step.name == own)]
    elif len(series) > 1:
        raise ReshardError(
            f"{root} holds several series, whose numbers cannot be compared: {some(sorted(series))}. "
            "Pass the newest checkpoint of the one to prune as up_to."
        )
    for target in _interrupted(LocalFolder(root)):
        if series_of(target.name) in series or not series:
            with suppress(ReshardError):
                clear_leftovers(target)
    if len(steps) <= keep:
        return []

    linked = [Path(os.path.realpath(path)) for path in (*root.glob("*"), *root.glob("*/*")) if path.is_symlink()]
    with suppress(ReshardError):  # Megatron, DeepSpeed and verl resume from it, even if a later step is whole
        linked += [(root / name).resolve()] if (name := pointed_at(folder)) else []
    doomed = [root / step.name for step in _superseded(steps, keep)]
    doomed = [path for path in doomed if not any(target.is_relative_to(path.resolve()) for target in linked)]
    folder.close_files()  # or NFS would keep them
    deleted = []
    for path in doomed:
        try:
            _delete(path)
            deleted.append(str(path))
        except (OSError, ReshardError) as error:
            warn(f"Kept {path}, which cannot be deleted: {error}. Delete it yourself, or move it out of the run.")
    return deleted


def _superseded(steps: list[_Step], keep: int) -> Iterator[_Step]:
    """Those for which there are ``keep`` newer ones that have all their parts, and all their own files."""
    steps = [step for step in steps if step.is_sound(look_for_files=False) and not step.is_run]
    kept: list[_Step] = []
    for step in [step for step in steps if not step.is_loose] or steps:
        if sum(step.parts <= newer.parts for newer in kept) >= keep:
            yield step
        elif step.is_sound(look_for_files=True):
            if len(kept) >= keep:
                warn(f"Kept {step.folder}, as too few later checkpoints have all of: {some(sorted(step.parts))}.")
            kept.append(step)


def _interrupted(run: LocalFolder) -> Iterator[Path]:
    for name in run.folders:
        target = name[1:].removesuffix(PARTIAL_SUFFIX)
        if name == f".{target}{PARTIAL_SUFFIX}" and step_of(target) is not None:
            yield run.path / target


def _delete(path: Path) -> None:
    """Out of sight in one step first, so that a crash leaves no half of a checkpoint under its name."""
    content = _content(path)
    for folder in (path, *(path / name for name, is_folder in content if is_folder)):
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK, effective_ids=True):  # or deleting would stop half way
            raise PermissionError(f"{folder} is protected")
    with LocalStaging(path, overwrite=True) as staging:
        path.rename(staging.root)
        try:
            discard(staging.root, path.parent)
        except OSError as error:
            if _content(staging.root) == content:
                staging.root.rename(path)
                raise
            warn(f"Deleted only a part of {path}: {error}. The next pruning tries the rest, in {staging.work}.")


def _content(folder: Path) -> set[tuple[str, bool]]:
    """Each path within, and whether it is a real folder."""
    return {(str(path.relative_to(folder)), path.is_dir() and not path.is_symlink()) for path in folder.rglob("*")}
