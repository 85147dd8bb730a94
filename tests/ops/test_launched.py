"""One conversion shared among the workers of torchrun or srun."""

import json

import pytest
import torch

import reshard
from reshard.distributed.launched import launch_of
from reshard.engine import units
from tests.support.ranks import run_pythons
from tests.support.s3 import HOST, free_ports
from tests.support.tensors import assert_same_tensors

TENSORS = {f"{i}.o_proj.weight": torch.arange(i, i + 300 * 500.0).reshape(300, 500) for i in range(4)}
UNIT = 100_000
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

# The command line with small units. Each worker logs what it finishes, and some may be marked to stop.
WORKER = f"""
import os, pathlib, signal, threading
from reshard.cli.main import main
from reshard.engine import units
from reshard.storage.staging import LocalWriter

units.MIN_UNIT_BYTES, note = {UNIT}, LocalWriter.note
rank = os.environ.get("RANK") or os.environ["SLURM_PROCID"]
def logged_note(writer, line):
    note(writer, line)
    with open(f"units-{{rank}}", "a") as log:
        log.write("x")
    if os.path.exists(f"doomed-{{rank}}") and os.path.getsize(f"units-{{rank}}") >= 4:
        os.unlink(f"doomed-{{rank}}")
        os.kill(os.getpid(), 9)
    if os.path.exists(f"frozen-{{rank}}"):
        os.kill(os.getpid(), signal.SIGSTOP)
    if os.path.exists(f"stuck-{{rank}}"):
        threading.Event().wait()
LocalWriter.note = logged_note
main()
"""


@pytest.fixture
def folder(tmp_path):
    torch.save(TENSORS, tmp_path / "in.pt")
    (tmp_path / "worker.py").write_text(WORKER)
    return tmp_path


def two_nodes(folder, *arguments, restarts=0):
    [port] = free_ports(1)
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--max-restarts={restarts}"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={HOST}:{port}", f"--local-addr={HOST}"]
    commands = [([*torchrun, f"--rdzv-conf=is_host={node == 0}", *arguments], ENVIRONMENT) for node in range(2)]
    return run_pythons(folder, commands)


def srun(folder, tasks, *arguments, **options):
    step = {"SLURM_STEP_NUM_TASKS": str(tasks), "SLURM_STEP_NODELIST": HOST, "MASTER_PORT": str(*free_ports(1))}
    commands = [(["worker.py", *arguments], ENVIRONMENT | step | {"SLURM_PROCID": str(n)}) for n in range(tasks)]
    return run_pythons(folder, commands, **options)


def units_done(folder):
    return [file.stat().st_size for file in sorted(folder.glob("units-*"))]


def test_two_torchrun_nodes_give_what_one_process_gives(folder):
    weight = torch.arange(3000 * 4096, dtype=torch.int32).reshape(3000, 4096)  # several units
    torch.save({"a.o_proj.weight": weight}, folder / "large.pt")
    results = two_nodes(folder, "-m", "reshard", "convert", "large.pt", "out.zarr", "--mesh", "tp=2")
    assert [status for _, _, status in results] == [0, 0], results
    assert "".join(out for out, _, _ in results).count("Wrote out.zarr") == 1
    assert torch.equal(reshard.open(folder / "out.zarr")["a.o_proj.weight"][...], weight)


def test_torchruns_restart_finishes_after_a_worker_is_killed(folder):
    (folder / "doomed-1").touch()
    results = two_nodes(folder, "worker.py", "convert", "in.pt", "out", "--to", "dcp", "--mesh", "tp=2", restarts=2)
    assert [status for _, _, status in results] == [0, 0], results
    assert "an earlier run had done" in "".join(out for out, _, _ in results)
    assert sum(units_done(folder)) <= 24  # none was done twice
    assert_same_tensors(reshard.open(folder / "out"), TENSORS)


def test_another_number_of_workers_resumes(folder, monkeypatch):
    (folder / "doomed-2").touch()
    [(_, error, status), *_] = srun(folder, 3, "convert", "in.pt", "out.safetensors")
    assert (status, "Worker 0 lost contact" in error, "--resume" in error) == (2, True, True)
    assert units_done(folder)[:2] == [8, 8]
    monkeypatch.setattr(units, "MIN_UNIT_BYTES", UNIT)
    assert reshard.convert(folder / "in.pt", folder / "out.safetensors", resume=True).bytes_resumed >= 20 * UNIT
    assert_same_tensors(reshard.open(folder / "out.safetensors"), TENSORS)


@pytest.fixture
def impatient(folder, monkeypatch):
    """The workers wait for each other's imports first, which would otherwise count towards the timeout."""
    monkeypatch.setitem(ENVIRONMENT, "RESHARD_TIMEOUT", "4")
    start = """
import glob, os, time, torch.distributed
open("ready-" + os.environ["SLURM_PROCID"], "w").close()
while len(glob.glob("ready-*")) < int(os.environ["SLURM_STEP_NUM_TASKS"]):
    time.sleep(0.01)
"""
    (folder / "worker.py").write_text(start + WORKER)


@pytest.mark.parametrize("frozen", [0, 2])
def test_a_frozen_worker_is_named_even_if_it_hosts_the_store(folder, impatient, monkeypatch, frozen):
    (folder / f"frozen-{frozen}").touch()
    # A thread that still waits for the frozen store must not spoil the interpreter's exit.
    for _, error, status in srun(folder, 3, "convert", "in.pt", "out.safetensors", frozen=frozen, fresh=frozen == 0):
        assert (status, f"no sign of life from worker {frozen} for 4 seconds" in error) == (2, True), error
    monkeypatch.setattr(units, "MIN_UNIT_BYTES", UNIT)
    assert reshard.convert(folder / "in.pt", folder / "out.safetensors", resume=True).bytes_resumed
    assert_same_tensors(reshard.open(folder / "out.safetensors"), TENSORS)


def test_workers_end_if_the_storage_hangs_for_all(folder, impatient):
    for rank in range(2):
        (folder / f"stuck-{rank}").touch()
    for _, error, status in srun(folder, 2, "convert", "in.pt", "out.safetensors"):
        assert (status, "has made no progress for 4 seconds" in error) == (2, True), error


@pytest.mark.parametrize("text", ["0", "-5", "10m", "nan"])
def test_the_workers_timeout_must_be_a_time(text):
    with pytest.raises(reshard.ReshardError, match="is no time to wait"):
        launch_of({"SLURM_STEP_NUM_TASKS": "2", "RESHARD_TIMEOUT": text})


def test_a_checksum_that_spans_workers_is_checked(folder):
    data = bytearray((folder / "in.pt").read_bytes())
    data[len(data) // 8] ^= 1
    (folder / "in.pt").write_bytes(data)
    (_, error, status), (out, other_error, other_status) = srun(folder, 2, "convert", "in.pt", "out.zarr")
    assert (status, other_status, out, other_error) == (2, 2, "", "")
    assert "'0.o_proj.weight' is damaged" in error
    assert not list(folder.glob("*out.zarr*"))
    [(out, _, status), _] = srun(folder, 2, "verify", "in.pt", "--json")
    assert (status, [damage["name"] for damage in json.loads(out)["damage"]]) == (1, ["0.o_proj.weight"])


def test_a_file_that_only_one_worker_finds_damaged_is_reported(folder):
    data = (folder / "in.pt").read_bytes()
    (folder / "copy-0.pt").write_bytes(data)
    (folder / "copy-1.pt").write_bytes(data[:100])
    own_copy = "import os, sys; sys.argv.append('copy-%s.pt' % os.environ['SLURM_PROCID'])"
    (folder / "worker.py").write_text(own_copy + WORKER)
    (out, _, status), (_, _, other_status) = srun(folder, 2, "verify", "--json")
    [damage] = json.loads(out)["damage"]
    assert (status, other_status, damage["file"]) == (1, 1, "copy-1.pt")
    assert damage["message"].startswith("On worker 1")


def test_diff_adds_up_what_the_workers_find(folder):
    torch.save(TENSORS | {"2.o_proj.weight": TENSORS["2.o_proj.weight"] + 1}, folder / "other.pt")
    [(out, _, status), _] = srun(folder, 2, "diff", "in.pt", "other.pt", "--json")
    [difference] = json.loads(out)["differences"]
    assert (status, difference["count"], difference["first_index"]) == (1, 150_000, [0, 0])


def test_only_a_launchers_tasks_form_a_team():
    batch_script = {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "RANK": "0", "WORLD_SIZE": "8"}
    step = batch_script | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NODELIST": "gpu[007-009,12],cpu1"}
    assert launch_of(batch_script) is None
    assert (launch_of(step).size, launch_of(step).host) == (8, "gpu007")
    assert launch_of(step | {"RESHARD_ALONE": "1"}) is None
