"""Experts that a plain model stacks in two tensors, and that its quantised form has one by one."""

import re
from collections.abc import Sequence
from functools import partial

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.errors import ReshardError, warn
from reshard.text import some
from reshard.transforms.moves import Move, apply_moves
from reshard.transforms.reshape import reshape
from reshard.transforms.views import concat, narrow, permute

STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_FIRST_OF_A_STACK = re.compile(r"(.*\.experts\.)0\.down_proj\.weight")

# These stacks hold the gate and then the up projection, as do those of a family that stores its experts apart. Others
# may interleave them. vLLM takes the experts of them all one by one.
LLAMA4 = ("llama4", "llama4_text")  # one by one under compressed-tensors, and otherwise stacked and transposed
ONLY_STACKED = ("qwen3_vl_moe", "gemma4", "gemma4_text")


def model_type(checkpoint: Checkpoint) -> str:
    return str((checkpoint.config() or {}).get("model_type") or "")


def is_stack(name: str, tensor: Tensor) -> bool:
    return len(tensor.shape) == 3 and f".{name}".endswith(tuple(f".experts.{stack}" for stack in STACKS))


def unstacking(checkpoint: Checkpoint, name: str) -> Move:
    module, _, stack = name.rpartition(".")
    experts = range(checkpoint.tensors[name].shape[0])
    targets = tuple(f"{module}.{expert}.{leaf}.weight" for expert in experts for leaf in STACKS[stack])
    return Move((name,), targets, partial(_unstack, len(STACKS[stack]), _is_turned(checkpoint, module)))


def _is_turned(checkpoint: Checkpoint, module: str) -> bool:
    """Whether the matrices lie as (inputs, outputs). The two stacks together always tell."""
    gate_up, down = ([*t.shape] if (t := checkpoint.tensors.get(f"{module}.{stack}")) else [] for stack in STACKS)
    if len(gate_up) == len(down) == 3 and gate_up[1:] in ((turned := [down[2], 2 * down[1]]), [2 * down[2], down[1]]):
        return gate_up[1:] == turned
    raise ReshardError(
        f"{module} has gate_up_proj {gate_up} and down_proj {down}, which do not tell its inputs from its "
        "outputs. Keep both tensors, or leave them as they are with --keep-dtype."
    )


def _unstack(halves: int, turned: bool, sources: Sequence[Tensor]) -> list[Tensor]:
    stack = permute(sources[0], (0, 2, 1)) if turned else sources[0]
    matrices = (reshape(narrow(stack, 0, expert, 1), stack.shape[1:]) for expert in range(stack.shape[0]))
    rows = stack.shape[1] // halves
    return [narrow(matrix, 0, half * rows, rows) for matrix in matrices for half in range(halves)]


def as_the_plain_model_has_them(checkpoint: Checkpoint) -> Checkpoint:
    """Stacked again, where transformers takes a plain model's experts in no other way."""
    if (family := model_type(checkpoint)) not in (*LLAMA4, *ONLY_STACKED):
        return checkpoint
    tensors, moves = checkpoint.tensors, []
    for module in (match[1] for match in map(_FIRST_OF_A_STACK.fullmatch, tensors) if match):
        experts = range(len({name.split(module)[1].partition(".")[0] for name in tensors if name.startswith(module)}))
        for stack, leaves in STACKS.items():
            sources = tuple(f"{module}{expert}.{leaf}.weight" for expert in experts for leaf in leaves)
            if missing := sorted(set(sources) - tensors.keys()):
                warn(f"The plain model stacks its experts, but these stay apart for lack of {some(missing, 3)}.")
            else:
                moves.append(Move(sources, (module + stack,), partial(_stack, len(experts), family in LLAMA4)))
    return apply_moves(checkpoint, moves)


def _stack(experts: int, turned: bool, matrices: Sequence[Tensor]) -> list[Tensor]:
    rows = concat(matrices, 0)
    stack = reshape(rows, (experts, rows.shape[0] // experts, rows.shape[1]))
    return [permute(stack, (0, 2, 1)) if turned else stack]
