"""Real gloo process groups. Ranks are forked from a server that has done their imports once, so they start at once."""

import datetime
import faulthandler
import gc
import multiprocessing
import os
import pickle
import runpy
import signal
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import connection
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

needs_fsdp2_on_the_cpu = pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch's FSDP2 trains only on GPUs")

_ROOT = Path(__file__).parents[2]
_OUR_MODULES = [".".join(file.relative_to(_ROOT).with_suffix("").parts) for file in _ROOT.glob("reshard/**/[!_]*.py")]

_lock = threading.Lock()  # multiprocessing loses an exit code if two threads look at its processes at once
_groups = []  # never freed: torch 2.6 then waits for gloo's threads while it holds the GIL, which they may need
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "hypothesis.strategies",
        "pytest",
        "safetensors.torch",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.run",
        "torch.distributed.tensor.parallel",
        "transformers.models.auto.modeling_auto",
        "transformers.models.llama.modeling_llama",
        *_OUR_MODULES,
    ]
)


def _child(function, *arguments):
    gc.freeze()  # or a collection would walk, and so copy, all that the server has imported
    function(*arguments)


@contextmanager
def forked(calls):
    """A process for each module-level function and its arguments. Those that outlive the block are killed."""
    processes = [_context.Process(target=_child, args=call) for call in calls]
    with _lock:
        for process in processes:
            process.start()
    try:
        yield processes
    finally:
        with _lock:
            for process in processes:
                process.kill()
                process.join()


def exit_codes(processes, timeout, *, until_failure=False):
    """None for those that still run at the timeout."""
    deadline = time.monotonic() + timeout
    while True:
        with _lock:
            codes = [process.exitcode for process in processes]
        running = [process.sentinel for process, code in zip(processes, codes, strict=True) if code is None]
        if not running or (until_failure and any(codes)) or not connection.wait(running, deadline - time.monotonic()):
            return codes


def _let_fsdp2_train_on_the_cpu():
    """As torch 2.6 cannot: its CPU streams lack two methods, gloo has no average, and a gather counts as a change."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: torch.cpu.Event()
    factors, split = collectives._get_gradient_divide_factors, torch.split_with_sizes_copy
    collectives._get_gradient_divide_factors = lambda shards, copies, _: factors(shards, copies, torch.float16)
    torch.split_with_sizes_copy = lambda *given, dim, out: split(*given, dim=dim, out=[part.data for part in out])


def _rank_main(function, arguments, rank, world_size, folder, timeout, part_together):
    if torch.__version__ < "2.7":
        _let_fsdp2_train_on_the_cpu()
    torch.set_num_threads(1)
    faulthandler.register(signal.SIGUSR1, os.open(folder / f"stack-{rank}", os.O_WRONLY | os.O_CREAT))
    try:
        limit = datetime.timedelta(seconds=timeout)
        dist.init_process_group("gloo", f"file://{folder}/store", limit, world_size, rank)
        result = function(*arguments)
        if part_together:
            dist.barrier()
            _groups.extend(dist.distributed_c10d._world.pg_map)
            dist.destroy_process_group()
        (folder / f"result-{rank}").write_bytes(pickle.dumps(result))
    except BaseException:
        (folder / f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise SystemExit(1) from None


def run_ranks(world_size, function, *arguments, timeout=240, lost=None):
    """Call a module-level function on each rank, and return the results in rank order, but for the ``lost`` rank's."""
    with tempfile.TemporaryDirectory() as name:
        folder, kept = Path(name), [rank for rank in range(world_size) if rank != lost]
        settings = world_size, folder, timeout, lost is None
        with forked((_rank_main, function, arguments, rank, *settings) for rank in range(world_size)) as ranks:
            codes = exit_codes([ranks[rank] for rank in kept], timeout, until_failure=True)
            if None in codes and not any(codes):  # have those that hang write down where
                for rank in (rank for rank, code in zip(kept, codes, strict=True) if code is None):
                    os.kill(ranks[rank].pid, signal.SIGUSR1)
                time.sleep(1)
        notes = [path.read_text() for kind in ("error", "stack") for path in sorted(folder.glob(f"{kind}-*"))]
        assert codes == [0] * len(kept), "\n".join([f"exit codes {codes}", *filter(None, notes)])
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in kept]


def _python(folder, output, arguments, environment, fresh):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(f"{output}-{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
    if fresh:
        os.execv(sys.executable, [sys.executable, *arguments])
    run, sys.argv = (runpy.run_module, arguments[1:]) if arguments[0] == "-m" else (runpy.run_path, arguments)
    run(sys.argv[0], run_name="__main__")


def run_pythons(folder, commands, *, frozen=None, fresh=False):
    """Each command is Python's arguments, a script or ``-m`` and a module, with additions to the environment.

    All run at once in ``folder``. Only ``fresh`` interpreters do their own imports, and their own clearing up at exit.
    Returns the output, errors and exit status of each, but for the ``frozen`` one's.
    """
    kept = [n for n in range(len(commands)) if n != frozen]
    with tempfile.TemporaryDirectory() as outputs:
        calls = [
            (_python, folder, f"{outputs}/{n}", list(map(str, arguments)), os.environ | more, fresh)
            for n, (arguments, more) in enumerate(commands)
        ]
        with forked(calls) as processes:
            codes = exit_codes([processes[n] for n in kept], 300)
            if None in codes:  # so that a launcher takes its workers along
                for process in processes:
                    process.terminate()
                exit_codes([processes[n] for n in kept], 60)
        texts = [[Path(f"{outputs}/{n}-{descriptor}").read_text() for descriptor in (1, 2)] for n in kept]
    return [(*said, code) for said, code in zip(texts, codes, strict=True)]


def side_by_side(tmp_path_factory, function, cases):
    """For launches that mostly wait out a timeout. Gives each case its folder, and the future of its call there."""
    folders = {case: tmp_path_factory.mktemp(function.__name__) for case in cases}
    with ThreadPoolExecutor(3) as pool:
        return {case: (folder, pool.submit(function, folder, *case)) for case, folder in folders.items()}
