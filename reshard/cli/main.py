"""The process around a command. Exit status: 0 done or equal, 1 a difference or damage was found, 2 refused."""

import gc
import io
import os
import signal
import sys
import warnings
from contextlib import ExitStack, redirect_stderr, redirect_stdout

from reshard.cli.app import app
from reshard.cli.output import RED, YELLOW, complain, held_warnings, release_warnings
from reshard.errors import ReshardError, ReshardWarning
from reshard.ops.launched import launch_of, team_of
from reshard.ops.team import current_team


def run(arguments: list[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    held_warnings.clear()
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


def _run_in_team() -> int:
    try:
        team = team_of(launch_of(os.environ))
    except ReshardError as error:
        complain("error", str(error), RED)
        return 2
    current_team.set(team)
    with ExitStack() as stack:
        if not team.leads:  # all workers come to the same result, and the first one shows it
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        status = run()
        sys.stdout.flush()
    team.leave()
    return status


def main() -> None:
    gc.set_threshold(1_000_000)  # planning makes objects by the million, and hardly any garbage
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = _run_in_team()
    except _Interrupted as stop:
        complain("stopped", " ".join(getattr(stop, "__notes__", ["Interrupted."])), YELLOW)
        status = 128 + stop.args[0]
    except BrokenPipeError:  # as in 'reshard inspect ... | head'
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    sys.exit(status)
