"""Timing whole processes, and the rows that the benchmarks report."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    job: str
    peer: str
    peer_seconds: float
    seconds: float
    peak_bytes: int | None = None
    peer_peak_bytes: int | None = None


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int


def files_of(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def warm(path: Path) -> None:
    buffer = bytearray(8 << 20)
    for file in files_of(path):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def chill(path: Path) -> None:
    for file in files_of(path):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def clear(output: Path) -> None:
    """Remove an output, and wait until the disk has done with that, so that the next run does not pay for it."""
    remove(output)
    os.sync()


def timed(command: str) -> Run:
    """Wall time and peak resident memory of a shell command, start-up included."""
    with tempfile.NamedTemporaryFile("r") as report:
        # GNU time, as a child forked from this process would start with this process's peak.
        wrapped = ["/usr/bin/time", "--format=%M", f"--output={report.name}", "sh", "-c", command]
        started = time.perf_counter()
        result = subprocess.run(wrapped, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - started
        if result.returncode:
            raise RuntimeError(f"{command} failed:\n{result.stderr}")
        return Run(seconds, int(report.read()) * 1024)


def race(
    commands: Sequence[str], output: Path, rounds: int, prepare: Callable[[], None], check: Callable[[int], None]
) -> list[Run]:
    """Each command's median time and highest peak. They take turns, so a noisy spell hits them all.

    ``check`` is called with a command's position after its first run, while ``output`` is still there.
    """
    runs: list[list[Run]] = [[] for _ in commands]
    for number in range(rounds):
        for position, command in enumerate(commands):
            clear(output)
            prepare()
            runs[position].append(timed(command))
            if number == 0:
                check(position)
    remove(output)
    return [Run(statistics.median(run.seconds for run in own), max(run.peak_bytes for run in own)) for own in runs]
