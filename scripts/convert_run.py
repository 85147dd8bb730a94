"""Convert every step of a run folder. Steps that are done are skipped, and an interrupted one is resumed."""

import argparse
import re
from pathlib import Path
from typing import Any

import reshard

STEP = re.compile(r"((?:[A-Za-z][\w-]*?)?(\d+))(\.(?:pt|pth|bin|ckpt|safetensors|zarr))?")
SUFFIXES = {"zarr": ".zarr", "safetensors": ".safetensors", "torch": ".pt"}


def convert_run(run: Path, out: Path, to: str, **options: Any) -> int:
    """Returns the number of steps that failed. One that is damaged or still being saved does not stop the others."""
    steps = [match for path in run.glob("*") if (match := STEP.fullmatch(path.name))]
    if not steps:
        raise reshard.ReshardError(f"{run} holds nothing like step_1000. Give the folder around the checkpoints.")
    if len({step[1] for step in steps}) < len(steps):
        raise reshard.ReshardError(f"Two checkpoints in {run} differ only in their ending. Move one of them away.")
    failures = 0
    for step in sorted(steps, key=lambda step: (int(step[2]), step[0])):
        target = out / f"{step[1]}{SUFFIXES.get(to, '')}"
        if target.exists():  # a target appears only once it is whole
            print(f"{step[0]}: done already")
            continue
        try:
            reshard.convert(run / step[0], target, to=to, resume=True, **options)
            print(f"{step[0]}: wrote {target}")
        except reshard.ReshardError as error:
            print(f"{step[0]}: failed. {error}")
            failures += 1
    return failures


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The options are those of reshard convert.")
    parser.add_argument("run", type=Path, help="the folder with step_1000, step_2000, ...")
    parser.add_argument("out", type=Path, help="the folder for the converted steps")
    parser.add_argument("--to", default="zarr")
    for option in ("--mesh", "--strip-prefix", "--recipe", "--config", "--dtype", "--assets-from"):
        parser.add_argument(option)
    for option in ("--include", "--exclude", "--rename"):
        parser.add_argument(option, action="append")
    options = parser.parse_args(arguments)
    if options.out.resolve() == options.run.resolve():
        parser.error("out is the run folder, whose steps would all look done. Choose another folder.")
    try:
        failures = convert_run(**vars(options))
    except reshard.ReshardError as error:
        parser.exit(2, f"error: {error}\n")
    if failures:
        parser.exit(1, f"{failures} of the steps failed.\n")


if __name__ == "__main__":
    main()
