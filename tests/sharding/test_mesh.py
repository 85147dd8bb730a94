import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reshard import Mesh, ReshardError
from reshard.sharding import nested

nested_shapes = st.recursive(
    st.integers(1, 4), lambda inner: st.lists(inner, min_size=1, max_size=3).map(tuple), max_leaves=5
)


def table(mesh):
    return np.array([mesh.rank(at) for at in mesh.coordinates()]).reshape(mesh.shape)


def assert_ranks(mesh, expected):
    """Both directions, and ranks outside the mesh too."""
    assert table(mesh).tolist() == expected.tolist()
    places = {int(rank): at for at, rank in np.ndenumerate(expected)}
    assert all(mesh.coordinate(rank) == places.get(rank) for rank in range(-2, 2 * expected.max() + 3))
    assert Mesh.from_json(mesh.to_json()) == mesh


@pytest.fixture(scope="module")
def pycute():
    return pytest.importorskip("torch.distributed._pycute", reason="this torch has no CuTe arithmetic")


@settings(max_examples=40)
@given(nested_shapes, st.integers(1, 3))
def test_nested_arithmetic_matches_torch(pycute, shape, step):
    stride = nested.suffix_product(shape, step)
    assert nested.product(shape) == pycute.product(shape)
    assert stride == pycute.suffix_product(shape, step)
    assert nested.inner_product(shape, stride) == pycute.inner_product(shape, stride)
    for index in range(nested.product(shape)):
        coordinate = nested.idx2crd(index, shape)
        assert coordinate == pycute.idx2crd(index, shape)
        assert nested.crd2idx(coordinate, shape) == index
        assert nested.crd2idx(coordinate, shape, stride) == pycute.crd2idx(coordinate, shape, stride)
        assert nested.crd2idx(index, shape, stride) == pycute.crd2idx(index, shape, stride)


@given(nested_shapes, st.integers(1, 12))
def test_shape_div_matches_torch(pycute, shape, divisor):
    try:
        expected = pycute.shape_div(shape, divisor)
    except AssertionError:
        with pytest.raises(ReshardError, match="divides"):
            nested.shape_div(shape, divisor)
    else:
        assert nested.shape_div(shape, divisor) == expected


def test_the_last_index_is_fastest():
    assert nested.idx2crd(7, ((2, 3), 4)) == ((0, 1), 3)
    assert nested.crd2idx((5, 1), ((2, 3), 4), ((4, 8), 1)) == 1 * 4 + 2 * 8 + 1
    with pytest.raises(ReshardError, match="nested in the same way"):
        nested.inner_product((1, 2), (1, (2, 3)))


@st.composite
def meshes(draw):
    """A mesh, and its ranks as NumPy arranges them."""
    sizes = dict(zip("abcd", draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)), strict=False))
    order, size = draw(st.permutations(list(sizes))), int(np.prod(list(sizes.values())))
    spread = st.tuples(st.integers(0, 3), st.integers(1, 3)).map(lambda at: [at[0] + at[1] * i for i in range(size)])
    ranks = draw(st.none() | spread | st.just(list(range(size))[::-1]) | st.permutations(range(size)))
    numbers = np.array(range(size) if ranks is None else ranks).reshape([sizes[name] for name in order])
    return Mesh(sizes, rank_order=order, ranks=ranks), numbers.transpose([order.index(name) for name in sizes])


@settings(max_examples=50)
@given(meshes(), st.data())
def test_parts_of_a_mesh_match_numpy(case, data):
    mesh, ranks = case
    assert_ranks(mesh, ranks)

    axes = data.draw(st.permutations(range(mesh.ndim)))[: data.draw(st.integers(1, mesh.ndim))]
    names, at = [mesh.names[axis] for axis in axes], [data.draw(st.integers(0, size - 1)) for size in mesh.shape]
    others = [axis for axis in range(mesh.ndim) if axis not in axes]
    part, rank = ranks.transpose(others + axes)[tuple(at[axis] for axis in others)], int(ranks[tuple(at)])
    assert_ranks(mesh.submesh(*names, rank=rank), part)

    flat = mesh.flatten(names, "flat")
    assert_ranks(flat.submesh("flat", rank=rank), part.flatten())
    again = flat.split("flat", {name: mesh.sizes[name] for name in names})
    assert_ranks(again.submesh(*mesh.names), ranks)

    indices = range(at[0], mesh.shape[0], data.draw(st.integers(1, 3)))
    assert_ranks(mesh.select("a", indices), ranks[list(indices)])


def test_megatrons_rank_order_has_tp_fastest():
    mesh = Mesh({"tp": 2, "dp": 2, "pp": 2}, rank_order=["pp", "dp", "tp"])
    assert [table(mesh.submesh(name)).tolist() for name in mesh.names] == [[0, 1], [0, 2], [0, 4]]


def test_a_table_that_strides_can_say_is_not_kept():
    assert Mesh({"a": 2, "b": 3}, ranks=[0, 2, 4, 1, 3, 5]) == Mesh({"a": 2, "b": 3}, rank_order=["b", "a"])
    for ranks in itertools.permutations(range(5), 4):
        assert_ranks(Mesh({"a": 2, "b": 2}, ranks=ranks), np.reshape(ranks, (2, 2)))


def test_a_million_ranks_take_no_memory():
    tracemalloc.start()
    mesh = Mesh({"pp": 16, "dp": 8192, "tp": 8}).split("dp", {"node": 1024, "gpu": 8}).flatten(["pp", "tp"], "model")
    found = mesh.coordinate(2**20 - 2), mesh.submesh("gpu", rank=70).rank([1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == ((126, 1023, 7), 78)
    assert peak < 100_000


def test_a_typed_mesh_may_have_spaces_and_capitals():
    assert Mesh.parse(" DP = 2, tp=4, ") == Mesh({"dp": 2, "tp": 4})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mesh({}), "named dimensions"),
        (lambda: Mesh({"dp": 0}), "1 or more"),
        (lambda: Mesh({"dp": True}), "1 or more"),
        (lambda: Mesh({0: 2}), "needs a name"),
        (lambda: Mesh({"dp": 2}, ranks=[0, 0]), "2 different ranks"),
        (lambda: Mesh({"dp": 2}, ranks=[0, -1]), "2 different ranks"),
        (lambda: Mesh({"dp": 2, "tp": 2}, rank_order=["dp"]), "name each"),
        (lambda: Mesh({"dp": 2}, device="rank:0/cpu"), "one for all ranks"),
        (lambda: Mesh.parse("dp:2"), "like dp=2,tp=4"),
        (lambda: Mesh.parse("dp=2,dp=2"), "twice"),
        (lambda: Mesh({"dp": 2}).rank([2]), "not a coordinate"),
        (lambda: Mesh({"dp": 2}).submesh("dpp"), "Did you mean 'dp'"),
        (lambda: Mesh({"dp": 2}).submesh("dp", rank=2), "not in the mesh"),
        (lambda: Mesh({"dp": 2}).select("dp", range(2, 3)), "0 to 1"),
        (lambda: Mesh({"dp": 2}).flatten([], "x"), "Name the dimensions"),
        (lambda: Mesh({"dp": 2, "tp": 2}).flatten(["dp"], "tp"), "different names"),
        (lambda: Mesh({"dp": 4}).split("dp", {"a": 3}), "must multiply"),
        (lambda: Mesh({"a": 2, "b": 2, "c": 3}).flatten(["a", "c"], "x").split("x", {"y": 3, "z": 2}), "cannot split"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ReshardError, match=message):
        make()


def test_meshes_that_differ_print_differently():
    assert repr(Mesh({"dp": 2, "tp": 2})) == "Mesh({'dp': 2, 'tp': 2})"
    other = Mesh({"dp": 2, "tp": 2}, rank_order=["tp", "dp"])
    assert repr(other) == "Mesh({'dp': 2, 'tp': 2}, ranks=[0, 2, 1, 3], device='cpu')"
    assert repr(Mesh({"dp": 1 << 20}, device="cuda")).endswith("14, 15, ...], device='cuda')")
