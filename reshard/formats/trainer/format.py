"""The three targets share one reader. It and the writers load on demand, as every command asks ``detect``."""

from dataclasses import replace
from functools import partial

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.engine.sink import Sink
from reshard.formats.base import Format, Source, WriteOptions
from reshard.formats.trainer.files import ARGUMENTS_FILE, MODEL_FOLDER, READ, RNG_FILE, STATE_FILE, Strategy, is_step


def _detect(source: Source) -> bool:
    return source.file is None and is_step(source.folder)


def _is_read_in_part(source: Source) -> bool:
    folder = source.folder
    is_to_resume = STATE_FILE in folder.files and any(map(RNG_FILE.fullmatch, folder.files))
    return source.file is None and is_to_resume and MODEL_FOLDER not in folder.folders


def _read(source: Source) -> Checkpoint:
    from reshard.formats.trainer.read import read

    return read(source.folder)


def _write(strategy: Strategy, checkpoint: Checkpoint, options: WriteOptions) -> Sink:
    from reshard.formats.trainer.write import write

    return write(strategy, checkpoint, options.mesh.size if options.mesh else None)


def _format(name: str, strategy: Strategy) -> Format:
    own = f"{READ.pattern}|{ARGUMENTS_FILE}"
    return Format(name, _detect, _read, partial(_write, strategy), sharded=True, own_files=own, on_request=True)


PLAIN = _format("trainer", "plain")
FSDP = _format("trainer-fsdp", "FSDP")
DEEPSPEED = _format("trainer-deepspeed", "DeepSpeed")
# For a job with an optimizer: the steps that would otherwise open as only a part of what they hold.
TO_RESUME = replace(PLAIN, detect=_is_read_in_part)
