"""Files that a writer saves last. The tensors read without them, but the job cannot resume."""

from __future__ import annotations

import json
import pickle
import re
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from reshard.errors import DamagedError, parsing
from reshard.formats.pytorch.saved.archive import load_saved
from reshard.storage.folder import Folder


class LastFile(NamedTuple):
    """Several writers share most formats, so not every checkpoint of a format has it."""

    patterns: tuple[str, ...]  # a file that matches any of them will do
    # Whether a checkpoint must have it, as its other files or the names of its entries show who wrote it.
    is_due: Callable[[Folder, Collection[str]], bool] | None = None
    # Whether the later steps of a run must have it, because this step has it.
    binds_later_steps: Callable[[Folder], bool] = lambda _: True

    def __str__(self) -> str:
        return " or ".join(self.patterns)

    def files_in(self, folder: Folder) -> list[str]:
        return [name for name in folder.files if any(fnmatchcase(name, pattern) for pattern in self.patterns)]

    def damage(self, folder: Folder, entries: Collection[str]) -> Iterator[DamagedError]:
        files = self.files_in(folder)
        if not files and self.is_due and self.is_due(folder, entries):
            yield unfinished(folder, str(self))
        for blob in map(folder.file, files):
            try:
                with parsing(blob.name, "written to its end"):
                    # A script's own file of that name may be JSON lines, or a plain pickle.
                    if blob.name.endswith(".json"):
                        json.JSONDecoder().raw_decode(blob.read().decode("utf-8-sig").lstrip())
                    elif blob.name.endswith((".pt", ".pkl")) and blob.read(0, min(blob.size, 1)) != pickle.PROTO:
                        load_saved(blob)
            except DamagedError as error:
                yield error


def unfinished(folder: Folder, last_file: str) -> DamagedError:
    return DamagedError(
        f"{folder} has no {last_file}, which its writer saves last. Wait for the save to finish, or use an earlier "
        "checkpoint.",
        str(folder),
    )


# Other scripts use most of these names too, but seldom in a folder that is named as the Trainer and accelerate do.
_TRAINER_SIGNS = re.compile(
    r"checkpoint[-_]\d+/(training_args\.bin|pytorch_model_fsdp.*|optimizer\.bin)|.*/scheduler\.bin"
)


def _is_by_trainer(folder: Folder, entries: Collection[str]) -> bool:
    return any(_TRAINER_SIGNS.fullmatch(f"{folder.name}/{name}") for name in (*folder.files, *folder.folders))


# transformers' Trainer and accelerate's save_state put these beside a model of any format, or beside its folder.
TRAINER_FILES = (
    LastFile(("trainer_state.json", "random_states_*.pkl"), _is_by_trainer),
    LastFile(("custom_checkpoint_*.pkl",)),
)
