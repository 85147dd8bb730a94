"""Saves and restores, with the real Orbax, what training states hold besides plain arrays.

python zoo_job.py save FOLDER        writes several checkpoints of one tree into FOLDER
python zoo_job.py restore TREE RUN   restores a tree, and the step 5 of a run, in each of Orbax's ways
python zoo_job.py dump TREE OUT      restores a tree without a target, and pickles it
"""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import v1


def make_tree(mesh_shape, first=0):
    mesh = Mesh(np.array(jax.devices()[::-1]).reshape(mesh_shape), ("data", "model"))

    def put(values, *spec):
        return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*spec)))

    kernel = np.arange(first, first + 16 * 64, dtype=np.float32).reshape(16, 64)
    return {
        "mlp/~/linear_0": {"w": put(kernel, ("model", "data"))},
        "wide": put(kernel, None, "model"),
        "rng": put(jax.random.key(first + 7)),
        "lr": first + 0.25,
        "empty": ({}, [], None),
    }


def save(folder):
    tree = make_tree((2, 4))
    small_chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=128), tree)
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True)
    ocp.Checkpointer(handler).save(folder / "ocdbt3", args=ocp.args.PyTreeSave(tree, save_args=small_chunks))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_compression=False)
    ocp.Checkpointer(handler).save(folder / "raw", {**tree, "notes/of": {"run": "first"}})
    context = v1.Context()
    context.checkpointables.registry = v1.handlers.local_registry().add(
        v1.handlers.JsonHandler, checkpointable_name="config"
    )
    with context:
        v1.save_checkpointables(folder / "v1", {"state": tree, "config": {"dim": 16}}, custom_metadata={"by": "v1"})
    options = ocp.CheckpointManagerOptions(step_prefix="checkpoint", best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(folder / "run", options=options) as manager:
        for step in (9, 10):
            items = {"params": ocp.args.StandardSave(make_tree((2, 4), step)), "ema": ocp.args.StandardSave(tree)}
            manager.save(step, args=ocp.args.Composite(**items), metrics={"loss": step / 2})


def plain(tree):
    def values(leaf):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return ("key", jax.random.key_data(leaf).tolist()) if is_key else np.asarray(leaf).tolist()

    return jax.tree.map(values, tree)


def restore(path, run):
    target, expected = make_tree((4, 2), first=1000), plain(make_tree((2, 4)))
    with ocp.CheckpointManager(run) as manager:
        assert manager.latest_step() == 5
        by_manager = manager.restore(5, args=ocp.args.StandardRestore(target))
    for tree in (by_manager, ocp.StandardCheckpointer().restore(path, target), v1.load(path, target)):
        assert plain(tree) == expected
        assert tree["wide"].sharding == target["wide"].sharding


def dump(path, out):
    out.write_bytes(pickle.dumps(ocp.PyTreeCheckpointer().restore(path)))


if __name__ == "__main__":
    {"save": save, "restore": restore, "dump": dump}[sys.argv[1]](*map(Path, sys.argv[2:]))
