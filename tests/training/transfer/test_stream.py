"""``reshard.stream`` gives whole tensors, from files and from live shards."""

import tracemalloc

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import reshard
from tests.support.corpus import checkpoint_of, expected_tensors
from tests.support.jobs import cut, weights
from tests.support.ranks import run_ranks
from tests.support.tensors import assert_same_tensors
from tests.support.training import Job, error_of


@pytest.mark.parametrize("case", ["dcp-fsdp2-tp", "ranks-partial", "torch-save-zoo"])
def test_a_checkpoint_of_any_format(case):
    if case.endswith("zoo") and not hasattr(torch, "float8_e8m0fnu"):
        pytest.skip("this torch has no float8_e8m0fnu")
    assert_same_tensors(dict(reshard.stream(checkpoint_of(case))), expected_tensors(case))


def test_a_dtype_that_torch_lacks_is_refused_by_name_before_the_first_tensor(monkeypatch):
    monkeypatch.delattr(torch, "float8_e8m0fnu", raising=False)
    with pytest.raises(reshard.ReshardError, match=r"Cannot stream the tensor '.+'.*has no dtype float8_e8m0fnu"):
        reshard.stream(checkpoint_of("torch-save-zoo"))


def test_reading_options_apply():
    found = reshard.stream(checkpoint_of("dcp-fsdp2"), include="model.*", strip_prefix="model.", dtype="bf16")
    model = {name[6:]: tensor for name, tensor in expected_tensors("dcp-fsdp2").items() if name.startswith("model.")}
    assert_same_tensors(dict(found), {name: t.bfloat16() if t.is_floating_point() else t for name, t in model.items()})


def test_lazy_tensors():
    opened, expected = reshard.open(checkpoint_of("dcp-fsdp2")), expected_tensors("dcp-fsdp2")
    assert_same_tensors(dict(reshard.stream(opened)), expected)
    name = next(name for name in expected if name.endswith("weight"))
    assert_same_tensors(dict(reshard.stream({"n": reshard.compute(torch.neg, opened[name])})), {"n": -expected[name]})


def peak_while_streaming(source):
    """NumPy tells tracemalloc of its arrays."""
    tracemalloc.start()
    firsts = [int(tensor[0, 0]) for _, tensor in reshard.stream(source, max_memory="8MiB")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sorted(firsts) == list(range(48))
    return peak


def many():
    return {f"w{n}": torch.full((512, 512), n, dtype=torch.int32) for n in range(48)}


def test_only_a_few_tensors_are_in_memory(tmp_path):
    save_file(many(), path := tmp_path / "model.safetensors")
    peak_while_streaming(path)  # for the imports
    assert 1 << 20 < peak_while_streaming(path) < 10 << 20


def test_a_lost_file_is_refused_before_the_first_tensor(tmp_path):
    reshard.convert(checkpoint_of("dcp-fsdp2"), tmp_path / "dcp", to="dcp", mesh={"dp": 2})
    max((tmp_path / "dcp").glob("*.distcp")).unlink()
    assert ".distcp" in error_of(reshard.stream, tmp_path / "dcp")


def stream_live():
    job, rank = Job({"dp": 2, "tp": 2}).train(1), dist.get_rank()
    assert_same_tensors(dict(reshard.stream(job.state)), job.tensors())
    expected = {
        n[6:].replace("up", "wide"): t.bfloat16() for n, t in job.train(1).tensors().items() if n[:5] == "model"
    }
    found = dict(reshard.stream(job.model, rename="up=wide", dtype="bf16"))
    assert_same_tensors(found, expected)
    assert found["head.weight"] is found["embed.weight"]

    mesh = init_device_mesh("cpu", (4,))
    assert peak_while_streaming({name: cut(tensor, mesh, [Shard(1)]) for name, tensor in many().items()}) < 12 << 20
    stages = dict(reshard.stream({f"stage{rank}": weights(rank, (3,))}))
    assert_same_tensors(stages, {f"stage{n}": weights(n, (3,)) for n in range(4)})
    assert "different values under the name 'w'" in error_of(reshard.stream, {"w": torch.tensor(rank)})
    assert "the same options" in error_of(reshard.stream, job.model, max_memory=(rank + 1) << 30)


def leave_streams():
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()

    def filled_with(value):
        state = {name: cut(torch.full((1024, 1024), value), mesh, [Shard(0)]) for name in "abc"}
        return reshard.stream(state, max_memory="8MiB")

    pairs = zip(filled_with(1.0), filled_with(2.0), strict=True)
    assert [(one.unique().tolist(), two.unique().tolist()) for (_, one), (_, two) in pairs] == [([1], [2])] * 3
    assert "reading different streams" in error_of(dict, [filled_with(1.0), filled_with(2.0)][rank])
    next(begun := filled_with(1.0))
    assert "in the same order" in (error_of(filled_with, 2.0) if rank else error_of(dict, begun))
    assert len(dict(filled_with(3.0))) == 3


def test_a_rank_that_leaves_a_stream_for_another_is_noticed():
    run_ranks(2, leave_streams)


def test_every_rank_gets_the_whole_of_a_live_state():
    run_ranks(4, stream_live)


def test_a_state_without_a_process_group_is_copied():
    model = torch.nn.Linear(3, 2)
    found = dict(reshard.stream(model))
    assert_same_tensors(found, model.state_dict())
    assert found["weight"].data_ptr() != model.weight.data_ptr()
