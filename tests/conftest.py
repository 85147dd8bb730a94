import gc
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from reshard.cli.main import run

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_collection_finish():
    gc.freeze()  # or else each full collection would walk all of torch and transformers


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def call(*arguments):
        capsys.readouterr()
        return Outcome(run([str(argument) for argument in arguments]), *capsys.readouterr())

    return call
