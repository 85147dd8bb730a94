"""A quick, seeded run of the fuzz targets, and the inputs on which fuzzing once found a fault."""

import random
import re

import pytest

from tests.fuzz.targets import TARGETS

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


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("index", b'"shape": [5, 2]', b'"shape": [6, 2]'),  # a grid that is shorter than its tensor
        ("index", b'"shape": [4, 4]', b'"shape": [4, 5]'),  # boxes with a hole
        ("index", b'"chunk_shape": [4, 3]', b'"chunk_shape": [0, 3]'),
        ("index", b'"shape": [7, 3]', b'"shape": [70000000000, 3]'),  # more chunks than the limit
        ("index", b'"ranks": null', b'"ranks": [0]'),
    ],
)
def test_the_kinds_of_input_that_fuzzing_found_are_refused(name, old, new, tmp_path):
    target = TARGETS[name](tmp_path)
    seed = next(seed for seed in target.seeds() if old in seed)
    assert not target(seed.replace(old, new))
