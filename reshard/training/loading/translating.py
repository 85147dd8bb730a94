"""A checkpoint in the names and forms of a live state. transformers, PEFT and Megatron have others on disk."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.shards import in_memory
from reshard.errors import InvalidError, ReshardError, warn
from reshard.formats import hf
from reshard.formats.megatron.args import read_args
from reshard.models.ties import with_all_names
from reshard.training.live.memory import copy_of
from reshard.training.live.state import LiveModule, State, is_of_transformers
from reshard.transforms.moves import Move, apply_moves, renamed, with_followers
from reshard.transforms.optimizer_forms import in_torch_form, megatron_states

if TYPE_CHECKING:
    from reshard.interop.pretrained import Pretrained


def with_torch_optimizer(checkpoint: Checkpoint, state: State) -> Checkpoint:
    """Megatron's optimizer in torch's form, under the key of the state's, if the state has just one."""
    if len(state.optimizers) != 1 or not megatron_states(checkpoint):
        return checkpoint
    ((path, (optimizer, _)),) = state.optimizers.items()
    return in_torch_form(checkpoint, read_args(checkpoint), path=path, one_group=len(optimizer.param_groups) == 1)


def with_names_in_memory(checkpoint: Checkpoint, state: State) -> Checkpoint:
    """Each model's tensors as ``from_pretrained`` would read them, unless more of them fit as they are."""
    is_saved_model, checkpoint = hf.is_saved_model(checkpoint), _with_adapters_names(checkpoint, state)
    for module in (module for module in state.modules if is_of_transformers(module.unwrapped)):
        prefixes = [module.prefix]
        if len(state.modules) == 1 and module.path:
            # A folder has no key for its model. Its own "model." must not pass for one, or the head would be lost.
            prefixes.insert(0 if is_saved_model else 1, "")
        found = max(sum(prefix + name in checkpoint.entries for name in module.state) for prefix in prefixes)
        if found == len(module.state) and not is_saved_model:
            continue
        stored, to_beat = checkpoint, found - is_saved_model
        for prefix, read in _as_from_pretrained(
            stored, module, prefixes, any_prefix=is_saved_model, follow=bool(state.optimizers)
        ):
            if (fitting := sum(prefix + name in read.entries for name in module.state)) > to_beat:
                checkpoint, to_beat = read, fitting
    return checkpoint


def _with_adapters_names(checkpoint: Checkpoint, state: State) -> Checkpoint:
    """PEFT leaves the adapter's own name out of what it saves, also under FSDP."""
    for module in (module for module in state.modules if hasattr(module.unwrapped, "peft_config")):
        from reshard.formats.trainer.adapters import on_disk

        names = (prefix + name for prefix in {module.prefix, ""} for name in module.state)
        lacking = {on_disk(name): name for name in names if name not in checkpoint.entries}
        checkpoint = renamed(checkpoint, {old: new for old, new in lacking.items() if old in checkpoint.entries})
    return checkpoint


def _as_from_pretrained(
    checkpoint: Checkpoint, module: LiveModule, prefixes: Iterable[str], **options: bool
) -> Iterator[tuple[str, Checkpoint]]:
    """The checkpoint as it reads with the model under each prefix."""
    from reshard.interop.pretrained import Pretrained

    twin = None
    with suppress(ReshardError):  # what does not fit as it is will then be refused by name
        twin = Pretrained.like(module.unwrapped)
    for prefix in prefixes:
        try:
            yield prefix, _read_as(checkpoint, twin, prefix, **options) if twin else checkpoint
        except InvalidError as error:
            warn(f"The tensors of {checkpoint.location} keep the names that they have on disk. {error}")


def _read_as(checkpoint: Checkpoint, twin: Pretrained, prefix: str, *, any_prefix: bool, follow: bool) -> Checkpoint:
    """With ``follow``, an optimizer's state is renamed and fused like its parameters."""
    own = {name.removeprefix(prefix): t for name, t in checkpoint.tensors.items() if name.startswith(prefix)}

    def in_state(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(prefix + name for name in names)

    moves = twin.moves_to_memory(own, any_prefix=any_prefix)
    moves = [Move(in_state(move.sources), in_state(move.targets), move.change) for move in moves]
    # State that already has a name in memory was saved from there, and so has that form too.
    renaming = [move for move in moves if follow and move.sources != move.targets]
    moves += with_followers(checkpoint, renaming)[len(renaming) :] if renaming else ()
    read = with_all_names(apply_moves(checkpoint, moves), map(in_state, twin.ties))
    absent = [name for name in twin.shapes if own and prefix + name not in read.entries and twin.does_without(name)]
    made = {name: tensor for name in absent if (tensor := twin.computed(name)) is not None}
    return read.with_values({prefix + name: in_memory(copy_of(tensor)) for name, tensor in made.items()})
