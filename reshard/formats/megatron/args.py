"""``args``: the command line of Megatron-LM's run, an ``argparse.Namespace`` with the model's sizes."""

from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.objects import Opaque
from reshard.errors import parsing
from reshard.formats.pytorch.pickles.inert import Global, Inert, fields
from reshard.formats.pytorch.saved.values import opaque_node

ARGS = "args"


def read_args(checkpoint: Checkpoint) -> dict[str, Any]:
    """The fields of ``args``, if there are any. Values of Megatron's own classes are inert."""
    if ARGS not in checkpoint.objects:
        paths = {name: checkpoint.path(name) for name in checkpoint.objects}
        return {str(p[1]): checkpoint.objects[name]() for name, p in paths.items() if len(p) == 2 and p[0] == ARGS}
    value = checkpoint.objects[ARGS]()
    with parsing(checkpoint.location, "a checkpoint with Megatron's args"):
        return args_fields(opaque_node(value) if isinstance(value, Opaque) else value)


def args_fields(node: object) -> dict[str, Any]:
    return fields(node) if isinstance(node, Inert) else dict(node) if isinstance(node, Mapping) else {}


def namespace(values: Mapping[str, Any]) -> Inert:
    return Global("argparse", "Namespace").instance(dict(values))
