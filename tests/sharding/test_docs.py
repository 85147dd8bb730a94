import doctest
from pathlib import Path

import reshard
from tests.support.sharding import documented_layout


def test_the_python_examples_run():
    outcome = doctest.testfile(str(Path(__file__).parents[2] / "docs" / "sharding.md"), module_relative=False)
    assert outcome.attempted and not outcome.failed


def test_the_example_layout_file(tmp_path):
    shapes = {"a.o_proj.weight": (8, 512), "a.qkv_proj.weight": (768, 8), "table": (8, 8)}
    specs = reshard.Layout.load(documented_layout("my.toml", tmp_path)).specs(shapes)
    assert specs["a.qkv_proj.weight"].compute_local_shape((768, 8), 0) == (128, 8)
    assert [len(spec.split(shapes[name])) for name, spec in specs.items()] == [8, 12, 2]
