"""Experts that a plain model stacks in two tensors, and that its quantised form has one by one."""

import re
from collections.abc import Sequence
from functools import partial

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.errors import ReshardError, warn
from reshard.text import some
from reshard.transforms.moves import Move, apply_moves
from reshard.transforms.recipes import geometry
from reshard.transforms.reshape import reshape
from reshard.transforms.views import concat, permute

_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_FIRST_OF_A_STACK = re.compile(r"(.*\.experts\.)0\.down_proj\.weight")

# These stacks hold the gate and then the up projection, as do those of a family that stores its experts apart. Others
# may interleave them. vLLM takes the experts of them all one by one.
LLAMA4 = ("llama4", "llama4_text")  # one by one under compressed-tensors, and otherwise stacked and transposed
ONLY_STACKED = ("qwen3_vl_moe", "gemma4", "gemma4_text")


def model_type(checkpoint: Checkpoint) -> str:
    return str((checkpoint.config() or {}).get("model_type") or "")


def is_stack(name: str, tensor: Tensor) -> bool:
    return len(tensor.shape) == 3 and f".{name}".endswith(tuple(f".experts.{stack}" for stack in _STACKS))


def unstacking(checkpoint: Checkpoint, name: str) -> Move:
    module, _, stack = name.rpartition(".")
    experts = range(checkpoint.tensors[name].shape[0])
    targets = tuple(f"{module}.{expert}.{leaf}.weight" for expert in experts for leaf in _STACKS[stack])
    return Move((name,), targets, partial(_unstack, len(_STACKS[stack]), _is_transposed(checkpoint, module)))


def _is_transposed(checkpoint: Checkpoint, module: str) -> bool:
    """Whether the matrices lie as (inputs, outputs). The two stacks together always tell."""
    gate_up, down = ([*t.shape] if (t := checkpoint.tensors.get(f"{module}.{stack}")) else [] for stack in _STACKS)
    if len(gate_up) == len(down) == 3:
        if gate_up[1:] == [down[2], 2 * down[1]]:
            return True
        if gate_up[1:] == [2 * down[2], down[1]]:
            return False
    raise ReshardError(
        f"{module} has gate_up_proj {gate_up} and down_proj {down}, which do not tell its inputs from its "
        "outputs. Keep both tensors, or leave them as they are with --keep-dtype."
    )


def _unstack(projections: int, transposed: bool, sources: Sequence[Tensor]) -> list[Tensor]:
    stack = permute(sources[0], (0, 2, 1)) if transposed else sources[0]
    sizes = [stack.shape[1] // projections] * projections
    return [part for matrix in geometry.unstack(stack, 0) for part in geometry.split(matrix, 0, sizes)]


def as_the_plain_model_has_them(checkpoint: Checkpoint) -> Checkpoint:
    """Stacked again, where transformers takes a plain model's experts in no other way."""
    if (family := model_type(checkpoint)) not in (*LLAMA4, *ONLY_STACKED):
        return checkpoint
    tensors, moves = checkpoint.tensors, []
    for module in (match[1] for match in map(_FIRST_OF_A_STACK.fullmatch, tensors) if match):
        experts = range(len({name.split(module)[1].partition(".")[0] for name in tensors if name.startswith(module)}))
        for stack, leaves in _STACKS.items():
            sources = tuple(f"{module}{expert}.{leaf}.weight" for expert in experts for leaf in leaves)
            if missing := sorted(set(sources) - tensors.keys()):
                warn(
                    f"The plain model stacks its experts, but these stay apart for lack of {some(missing, 3)}. Take "
                    "all experts of a layer."
                )
            else:
                moves.append(Move(sources, (module + stack,), partial(_stack, len(experts), family in LLAMA4)))
    return apply_moves(checkpoint, moves)


def _stack(experts: int, transposed: bool, matrices: Sequence[Tensor]) -> list[Tensor]:
    rows = concat(matrices, 0)
    stack = reshape(rows, (experts, rows.shape[0] // experts, rows.shape[1]))
    return [permute(stack, (0, 2, 1)) if transposed else stack]
