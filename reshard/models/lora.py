"""A model with its adapter merged in, as by PEFT's ``merge_and_unload``."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain, groupby
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensor import Tensor
from reshard.engine.arrays import read_bits
from reshard.errors import ReshardError, warn
from reshard.models.ties import TIE, with_all_names
from reshard.text import some, suggest
from reshard.transforms.cast import cast
from reshard.transforms.lora.adapter import Adapter
from reshard.transforms.lora.targets import AskModel, Misfit, find_targets
from reshard.transforms.lora.weights import Merger
from reshard.transforms.padding import unpadded
from reshard.transforms.views import Placed, concat, narrow


def merge(base: Checkpoint, adapter: Adapter, ties: list[list[str]], ask: AskModel) -> Checkpoint:
    """``ties`` has the names of each tensor that the model ties. ``base`` may lack all of them but one."""
    whole = with_all_names(base, ties)
    groups = {name: names for names in ties for name in names if name in whole.tensors}

    # Some changes reach all that is tied to a tensor. A trained copy and a pair of factors belong to one module.
    def shared(changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {tied: tensor for name, tensor in changes.items() for tied in groups.get(name, [name])}

    merged = whole.with_values(shared(_replacements(whole, adapter, adapter.weights, ask)))
    merged = merged.with_values(shared(_with_trained_tokens(merged, adapter)))
    copies = _replacements(merged, adapter, adapter.copies, ask)
    merged = merged.with_values(copies := shared(copies) if adapter.config.ensure_weight_tying else copies)
    merged = merged.with_values(updated := _updated(merged, adapter, ask))

    own = updated.keys() | copies.keys()
    apart = [names for names in ties if own.intersection(names) and not _stay_tied(names, adapter)]
    merged = merged.without(whole.entries.keys() - base.entries.keys() - set(chain.from_iterable(apart)))
    if added := [name for name in adapter.copies if name not in whole.tensors]:
        warn(f"Added {some(added)}, which the adapter has trained and the model lacks.")
    if (config := base.config()) is None:
        return merged
    changed = _untied(config, apart[0]) if apart else config
    for name in (adapter.weights.keys() | adapter.copies.keys()) & whole.tensors.keys():
        changed = _with_vocabulary(changed, unpadded(whole.tensors[name]), merged.tensors.get(name))
    return merged if changed == config else merged.with_config(changed)


def _replacements(base: Checkpoint, adapter: Adapter, new: Mapping[str, Tensor], ask: AskModel) -> dict[str, Tensor]:
    """In the dtype of what they replace. Training may have changed the number of tokens or labels, and no other."""
    found = {}
    for name, tensor in new.items():
        if (old := base.tensors.get(name)) is None:
            model = ask() if name in adapter.copies else None
            if name not in adapter.copies or (model and name not in model.shapes):
                raise Misfit(
                    f"{adapter.location} holds {name!r}, which {base.location} lacks.{suggest(name, base.tensors)} "
                    "Use the model that the adapter was trained on, under its own names."
                )
        elif old.shape[1:] != tensor.shape[1:] or len(old.shape) != len(tensor.shape):
            raise Misfit(
                f"{name!r} is {list(tensor.shape)} in {adapter.location}, and {list(old.shape)} in {base.location}. "
                "Use the model that the adapter was trained on."
            )
        elif tensor.dtype.is_castable:
            tensor = cast(tensor, _floats(base, name).dtype, name)
        found[name] = tensor
    return found


def _with_trained_tokens(base: Checkpoint, adapter: Adapter) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for module, rows in adapter.tokens.items():
        name, tokens = f"{module}.weight", adapter.config.tokens_of(module)
        if tokens is None and len(adapter.tokens) > 1:  # a tied head repeats the rows of the embedding
            continue
        table = _floats(base, name)
        if (
            not tokens
            or rows.shape != (len(tokens), *table.shape[1:])
            or not all(0 <= t < table.shape[0] for t in tokens)
        ):
            raise ReshardError(
                f"The adapter has rows {list(rows.shape)} for {name!r} {list(table.shape)}, which its config's "
                "trainable_token_indices do not place. If training added tokens, merge into the resized model."
            )
        rows, pieces, end = cast(rows, table.dtype, name), [], 0
        places = sorted({token: row for row, token in enumerate(tokens)}.items())
        for _, run in groupby(enumerate(places), lambda item: (item[1][0] - item[0], item[1][1] - item[0])):
            (_, (token, row)), *others = run
            pieces += [narrow(table, 0, end, token - end), narrow(rows, 0, row, 1 + len(others))]
            end = token + 1 + len(others)
        pieces.append(narrow(table, 0, end, table.shape[0] - end))
        found[name] = Placed(concat(pieces, 0), table.spec)
    return found


def _updated(base: Checkpoint, adapter: Adapter, ask: AskModel) -> dict[str, Tensor]:
    merger, found = Merger(adapter), {}
    for target in find_targets(base, adapter, ask):
        found[target.weight] = merger.merged(_floats(base, target.weight), target)
        if target.factors.bias:
            found[f"{target.key}.bias"] = merger.merged_bias(_floats(base, f"{target.key}.bias"), target)
    return found


def _floats(base: Checkpoint, name: str) -> Tensor:
    if (tensor := base.tensors.get(name)) is None:
        raise Misfit(
            f"The adapter changes {name!r}, which {base.location} lacks.{suggest(name, base.tensors)} "
            "Use the model that the adapter was trained on, under its own names."
        )
    if not tensor.dtype.is_castable:
        raise ReshardError(f"The adapter changes {name!r}, which holds codes ({tensor.dtype}). Add --dequantize.")
    return unpadded(tensor)


def _stay_tied(names: list[str], adapter: Adapter) -> bool:
    """Whether PEFT has given them all one change. DoRA measures an embedding and a head in different directions."""
    config, modules = adapter.config, [name.rpartition(".")[0] for name in names]
    if not config.ensure_weight_tying or adapter.factors.keys().isdisjoint(modules):
        return config.ensure_weight_tying
    if config.use_dora or not adapter.factors.keys() >= set(modules):
        return False
    # Not every release of PEFT that has the setting applies it to factors, so look at the smaller one of each pair.
    changes = set()
    for module in modules:
        a, b, of_embedding, _, _ = adapter.factors[module][0]
        right = read_bits(module, b).T if of_embedding else read_bits(module, a)
        changes.add((right.tobytes(), config.scale(module)))
    return len(changes) == 1


def _untied(config: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """PEFT would add a head's update to the embedding too, and so give another model than was trained."""
    if config.get("is_encoder_decoder"):  # many of which scale their outputs by that setting
        warn(f"The adapter changes {some(names)} apart, so each is written. transformers 5 then leaves them untied.")
        return config
    warn(f"The adapter changes {some(names)} apart, so each is written, and the config no longer ties them.")
    parts = {key: part | {TIE: False} for key, part in config.items() if key == "text_config" and part}
    return config | parts | {TIE: False}


def _with_vocabulary(config: dict[str, Any], old: Tensor, new: Tensor | None) -> dict[str, Any]:
    if new is None or old.shape == new.shape:
        return config
    parts = {key: _with_vocabulary(part, old, new) for key, part in config.items() if key == "text_config" and part}
    return config | parts | ({"vocab_size": new.shape[0]} if config.get("vocab_size") == old.shape[0] else {})
