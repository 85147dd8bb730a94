"""The process around a command. Exit status: 0 done or equal, 1 a difference or damage was found, 2 refused."""

import gc
import io
import os
import signal
import sys
import threading
import traceback
import warnings
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from itertools import chain

from reshard.cli.app import app
from reshard.cli.output import RED, YELLOW, complain, held_warnings, release_warnings, shown_warnings
from reshard.errors import ReshardError, ReshardWarning
from reshard.ops.launched import launch_of, team_of
from reshard.ops.team import Team, current_team

_PATIENCE_SECONDS = 30


def run(arguments: list[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    held_warnings.clear()
    shown_warnings.clear()
    status = 0
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: held_warnings.append(str(message))
        warnings.simplefilter("always", ReshardWarning)
        try:
            with current_team.get().failing_together():
                app(arguments, prog_name="reshard")
        except ReshardError as error:
            complain("error", " ".join([str(error), *getattr(error, "__notes__", ())]), RED)
            return 2
        except SystemExit as stop:
            status = int(stop.code or 0)
    release_warnings()
    return status


class _Interrupted(BaseException):
    """In place of KeyboardInterrupt, which Typer would swallow together with its notes."""


def _interrupt(number: int, frame: object) -> None:
    raise _Interrupted(number)


def _join_team(arguments: list[str]) -> Team:
    """Signals still have their default handlers here, as Python's would not run while gloo waits."""
    shared = arguments[:1] in (["convert"], ["verify"], ["diff"]) and not {"-h", "--help"} & set(arguments)
    launch = launch_of(os.environ) if shared else None
    notice = "Still waiting for the job's other workers. To run as one process, set RESHARD_ALONE=1."
    timer = threading.Timer(_PATIENCE_SECONDS, complain, ("note", notice, YELLOW))
    if launch and launch.rank == 0:
        timer.start()
    try:
        return team_of(launch)
    finally:
        timer.cancel()


def _run_in(team: Team) -> int:
    current_team.set(team)
    with ExitStack() as stack:
        if not team.leads:  # all workers come to the same result, and the first one shows it
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        status = run()
        if status != 2:
            held_warnings.extend(chain.from_iterable(team.gather(list(shown_warnings))))
            release_warnings()
        sys.stdout.flush()
    team.leave()
    return status


def main() -> None:
    gc.set_threshold(1_000_000)  # planning makes objects by the million, and hardly any garbage
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        team = _join_team(sys.argv[1:])
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _interrupt)
        status = _run_in(team)
    except _Interrupted as stop:
        complain("stopped", " ".join(getattr(stop, "__notes__", ["Interrupted."])), YELLOW)
        status = 128 + stop.args[0]
    except BrokenPipeError:  # as in 'reshard inspect ... | head'
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except ReshardError as error:
        complain("error", str(error), RED)
        status = 2
    except Exception:  # Python's own status would be 1, which means that a difference or damage was found
        traceback.print_exc()
        complain("error", "This is a fault in reshard. Please report it, with the lines above.", RED)
        status = 2
    sys.exit(status)
