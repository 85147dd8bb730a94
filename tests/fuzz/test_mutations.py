"""A quick, seeded run of the fuzz targets, and the inputs on which fuzzing once found a fault."""

import random
import re
from pathlib import Path

import pytest

from tests.fuzz.targets import TARGETS

FOUND = sorted((Path(__file__).parent / "found").glob("*/*"))
NUMBERS = [b"0", b"1", b"-1", b"3", b"99999999999", b"1e3", b"null", b"[]", b'""']


def mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 4])):
        at, length = generator.randrange(len(data) + 1), generator.choice([1, 1, 4, 30])
        other = generator.randrange(len(data) + 1)
        numbers = list(re.finditer(rb"\b\d+\b", data))
        if numbers and generator.random() < 0.4:
            data[slice(*generator.choice(numbers).span())] = generator.choice(NUMBERS)
        else:
            data[at : at + length] = generator.choice([b"", generator.randbytes(length), data[other : other + length]])
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_raises_only_reshard_errors(name, tmp_path):
    target, generator = TARGETS[name](tmp_path), random.Random(name)
    seeds = target.seeds()
    assert any(target(seed) for seed in seeds)
    assert not all([target(mutated(generator.choice(seeds), generator)) for _ in range(150)])  # noqa: C419


@pytest.mark.parametrize("path", FOUND, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_what_fuzzing_found_is_refused(path, tmp_path):
    assert not TARGETS[path.parent.name](tmp_path)(path.read_bytes())
