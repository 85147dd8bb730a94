"""``--last N``: the latest checkpoints of a run, by the steps in their names."""

import os
import re
from collections.abc import Sequence

from reshard.errors import ReshardError, warn
from reshard.formats.assets import WEIGHT_SUFFIXES
from reshard.formats.detect import later_strays
from reshard.formats.run_folders import series_of, step_of
from reshard.storage.places import PathLike, base_name, locate
from reshard.text import count, some

_STEP_WITHIN = re.compile(r"(?<![a-z])(?:step|iter(?:ation)?)[_=-]?(\d+)")


def last_steps(paths: Sequence[PathLike], number: int) -> list[PathLike]:
    """Of one run folder, or else of these checkpoints. The earliest comes first."""
    steps: dict[int, PathLike] = {}
    for path in paths if len(paths) > 1 else _steps_in(paths[0]):
        around = os.path.dirname(os.fspath(path).rstrip("/"))  # as in global_step_50/actor
        if (step := _step(base_name(path))) is None and (step := _step(os.path.basename(around))) is None:
            raise ReshardError(
                f"--last goes by the step in a name, and {path} has none. Leave out that source, or --last."
            )
        if steps.setdefault(step, path) is not path:
            raise ReshardError(f"{steps[step]} and {path} are both of step {step}. Name the checkpoints to average.")
    if len(series := {series_of(base_name(path)) for path in steps.values()}) > 1 and len(paths) == 1:
        raise ReshardError(f"{paths[0]} holds several series: {some(sorted(series))}. Name the checkpoints of one.")
    if len(steps) < number:
        raise ReshardError(
            f"--last {number} asks for more than the {count(len(steps), 'step')} in {some(paths, 3)}. Give a run "
            "folder with checkpoints such as step_100, or a smaller number."
        )
    return [steps[step] for step in sorted(steps)[-number:]]


def _steps_in(run: PathLike) -> list[PathLike]:
    folder, file = locate(run)
    names = [] if file else [*folder.folders, *(name for name in folder.files if name.endswith(WEIGHT_SUFFIXES))]
    steps = {name: step for name in names if name[0] != "." and "tmp" not in name and (step := _step(name)) is not None}
    if steps and (strays := [name for name in later_strays(folder, max(steps.values())) if name not in steps]):
        warn(f"Passed over {some(strays)} in {folder}, as --last goes by the step in a name.")
    return [os.path.join(run, name) for name in steps]


def _step(name: str) -> int | None:
    """Also of files, such as ``step_100.pt`` and ``epoch=3-step=400.ckpt``."""
    if within := _STEP_WITHIN.search(name):
        return int(within[1])
    return step_of(name.rpartition(".")[0] if name.endswith(WEIGHT_SUFFIXES) else name)
