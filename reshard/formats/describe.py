"""What a source is beside its entries: a step of some trainer's run, in a folder that may hold more."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from reshard.checkpoint.checkpoint import Checkpoint, Run
from reshard.errors import ReshardError
from reshard.formats import lightning
from reshard.formats.base import Source
from reshard.formats.detect import Found
from reshard.formats.left_out import left_out
from reshard.formats.pytorch.meta_file import META_FILE
from reshard.formats.run_folders import step_of
from reshard.formats.step_counts import step_count
from reshard.formats.trainer import files as trainer
from reshard.storage.blob import Extent
from reshard.storage.folder import Folder

# By format: the trainer, and the entry that has the step.
_TRAINERS = {
    "deepspeed": ("DeepSpeed", "global_steps"),
    "megatron": ("Megatron", "iteration"),
    "accelerate": ("accelerate", ""),
    "verl": ("verl", ""),
}


def described(found: Found, stored: Checkpoint) -> Checkpoint:
    return replace(stored, run=partial(_run_of, found, stored), left_out=partial(left_out, found, stored.assets))


def _run_of(found: Found, stored: Checkpoint) -> Run | None:
    folder = found.source.folder
    if not found.source.file:
        for step in (folder, *([folder.parent] if stored.format == "deepspeed" else [])):
            if trainer.is_step(step):
                return _trainer_run(step)
    if lightning.VERSION in stored.objects or (stored.format == "dcp" and META_FILE in folder.files):
        return Run("Lightning", _lightning_form(found.source, stored), _step_in(stored, "global_step"))
    if stored.format in _TRAINERS:
        name, entry = _TRAINERS[stored.format]
        steps = _step_in(stored, entry), step_of(folder.name), step_of(folder.parent.name)
        return Run(name, None, next((step for step in steps if step is not None), None))
    return None


def _lightning_form(source: Source, stored: Checkpoint) -> str | None:
    if source.file:
        return "one file"
    if META_FILE in source.folder.files:
        return "sharded"
    return "DeepSpeed" if "global_steps" in stored.objects else None


def _trainer_run(folder: Folder) -> Run:
    step = None
    with suppress(ReshardError):
        step = trainer.trainer_state(Extent.whole(folder.file(trainer.STATE_FILE)))["global_step"]
    is_adapter = any(name.startswith("adapter_model.") for name in folder.files)
    return Run("Trainer", trainer.strategy_of(folder) + (", PEFT" if is_adapter else ""), step)


def _step_in(stored: Checkpoint, name: str) -> int | None:
    with suppress(ReshardError, KeyError):
        return step_count(name, stored.tensors[name] if name in stored.tensors else stored.objects[name]())
    return None
