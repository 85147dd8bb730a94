"""A program written against a release works in every later one: the surface may grow, but not shrink or change."""

import errno
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.frozen.surface import PARTS, command, surface
from tests.support.corpus import checkpoint_of

RELEASES = sorted(Path(__file__).parent.glob("surface-*.json"))


@pytest.mark.parametrize("part", PARTS)
def test_nothing_is_removed_or_changed(part):
    if part == "project":
        pytest.importorskip("compressed_tensors", reason="the benchmarks import it, and it needs torch 2.10")
    now = surface(part)
    assert RELEASES
    lost = [
        f"{release.stem}, {subject}: {fact}"
        for release in RELEASES
        for subject, facts in json.loads(release.read_text())[part].items()
        for fact in facts
        if fact not in now.get(subject, ())
    ]
    assert not lost, "\n".join(["These held in a release, and hold no longer:", *lost])


def opened_once_read(fifo, reader):
    while reader.poll() is None:
        try:
            return open(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK), "wb")
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
        time.sleep(0.01)
    pytest.fail(f"The command ended with {reader.returncode} before it read its layout.")


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_the_status_after_a_signal(stop, status, tmp_path):
    os.mkfifo(layout := tmp_path / "layout.toml")  # the command waits there until the signal has been sent
    converting = command("convert", checkpoint_of("hf-llama"), tmp_path / "out.zarr", "--layout", layout)
    with subprocess.Popen(**converting) as process, opened_once_read(layout, process):
        process.send_signal(stop)
    assert process.returncode == status


def test_the_status_when_nobody_reads():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        assert subprocess.run(**command("inspect", checkpoint_of("hf-llama")), stdout=pipe).returncode == 141
