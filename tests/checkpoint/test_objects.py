import json
import pickle
from collections import Counter, OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reshard import ReshardError
from reshard.checkpoint.objects import decode, encode, same_value
from reshard.checkpoint.paths import renamed_path

keys = st.integers() | st.text() | st.binary() | st.none() | st.tuples(st.integers())
scalars = keys | st.booleans() | st.floats() | st.complex_numbers() | st.integers(-(2**200), 2**200)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


def through_json(value):
    return decode(json.loads(json.dumps(encode(value), allow_nan=False)))


@given(values)
def test_plain_values_come_back_with_their_types(value):
    assert repr(through_json(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        frozenset(),
        bytearray(b"\0"),
        OrderedDict(b=1, a=2),
        Counter({30: 1}),
        {"$tuple": [1]},
        "lone \ud800",
        np.float32(0.1),
        np.arange(6, dtype=np.uint32).reshape(2, 3),
        np.array(["ab", "c"]),
        np.zeros((0, 2), bool),
    ],
    ids=ascii,
)
def test_other_values_come_back_the_same(value):
    found = through_json(value)
    assert (type(found), ascii(found)) == (type(value), ascii(value))


def test_sameness_is_of_type_and_bits():
    different = [1, 1.0, True, 0.0, -0.0, [1], (1,), float("nan"), "1"]
    assert [[same_value(a, b) for b in different] for a in different] == np.eye(len(different), dtype=bool).tolist()
    assert same_value([{"a": 1, "b": 2}], [{"b": 2, "a": 1}])


def test_what_needs_a_pickle_is_refused():
    endless = []
    endless.append(endless)
    for value in (pickle.Pickler, np.array([object()]), endless):
        with pytest.raises(ReshardError):
            encode(value)


@pytest.mark.parametrize(
    ("path", "name", "expected"),
    [
        (("model", "a.weight"), "a.weight", ("a.weight",)),
        (("model", "a.weight"), "model.b.weight", ("model", "b.weight")),
        (
            ("optimizer", "state", "a.w", "exp_avg"),
            "optimizer.state.b.w.exp_avg",
            ("optimizer", "state", "b.w", "exp_avg"),
        ),
        (("optimizer", "param_groups", 0, "lr"), "param_groups.0.lr", ("param_groups", 0, "lr")),
    ],
)
def test_a_renamed_entry_keeps_its_nesting(path, name, expected):
    assert renamed_path(path, name) == expected
