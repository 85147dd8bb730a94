"""Tensor-parallel cuts by the usual names, for tensors that no declaration describes."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from math import prod
from typing import Any, NamedTuple

from reshard.models.names import EMBEDDINGS, HEADS, module_of, tower_of, unnumbered
from reshard.sharding.box import Shape
from reshard.sharding.placements import Cut, Fused, Shard

# Column-parallel layers are cut along their outputs, row-parallel ones along their inputs.
_QUERY = {"q_proj", "wq", "q_attn", "q_b_proj", "kv_b_proj", "wq_b", "wkv_b"}
_KEY_VALUE = {"k_proj", "v_proj", "wk", "wv"}
_FUSED_ATTENTION = {"qkv_proj", "c_attn"}
_ATTENTION = _QUERY | _KEY_VALUE | _FUSED_ATTENTION
_COLUMN = {"gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "c_fc"} | _ATTENTION
_ROW = {"o_proj", "wo", "down_proj", "w2", "c_proj"}
_CONV1D = {"c_attn", "q_attn", "c_fc", "c_proj"}  # GPT-2 stores these as (inputs, outputs)
_MEGATRON = {"linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"}
_LOW_RANK = {"q_a_proj", "kv_a_proj_with_mqa", "wq_a", "wkv_a"}
_NO_WEIGHT = re.compile(r"(attn\.bias|inv_freq|_extra_state|layer_norm_weight|layer_norm_bias)$")


def may_stay_whole(name: str, shape: Shape, cut_lengths: Collection[int]) -> bool:
    """Whether a tensor is of a kind that works beside others that are cut, along dims of these lengths."""
    module = module_of(name)[1]
    if prod(shape) <= 1 or module in _LOW_RANK or _NO_WEIGHT.search(name):
        return True
    if name.endswith(".bias") and module in _ROW | _MEGATRON:
        return True
    return "norm" in module and shape[-1] not in cut_lengths and prod(shape) not in cut_lengths


class _Heads(NamedTuple):
    queries: int
    keys: int


class GuessedCuts:
    """``notes`` has what the user should be told about a tensor's cut, and ``headless`` those that may split a head."""

    def __init__(self, ranks: int, shapes: Mapping[str, Shape], config: Mapping[str, Any] | None) -> None:
        self._ranks, self._shapes, self._config = ranks, shapes, config or {}
        self.notes: dict[str, str] = {}
        self.headless: set[str] = set()
        # nanoGPT and Qwen 1 have GPT-2's names on ordinary linear layers. These two widen their input, and so tell.
        widening = [s for name, s in shapes.items() if name.endswith(("c_attn.weight", "c_fc.weight")) and len(s) == 2]
        self._conv1d = all(shape[0] < shape[1] for shape in widening)

    def cut(self, name: str) -> Cut | None:
        """None for a tensor whose name suggests no cut."""
        shape = self._shapes[name]
        (parent, module), last = module_of(name), name.rpartition(".")[2]
        if module in _MEGATRON and last in ("weight", "bias"):
            return self._megatron_cut(parent, module, last == "bias", shape)
        if len(shape) == 3 and f".{parent}".endswith(".experts."):
            return self._stacked_cut(parent, module, shape, name.removeprefix(parent + module))
        if (last, len(shape)) not in (("weight", 2), ("bias", 1)) or 0 in shape:
            return None

        outputs = 1 if last == "weight" and module in _CONV1D and self._conv1d else 0
        if module in EMBEDDINGS or (module in HEADS and not re.search(r"\.\d+\.", parent)):
            return Shard(0)
        if module in _COLUMN or (module == "w2" and f"{parent}c_proj.weight" in self._shapes):  # Qwen 1's gate
            return self._column_cut(name, parent, module, outputs)
        if module in _ROW and last == "weight":
            inputs = 1 - outputs
            attends = module in ("o_proj", "wo") or f"{parent}c_attn.weight" in self._shapes
            heads = self._heads(name) if attends else None
            return self._head_cut(name, inputs, heads, heads.queries) if heads else Shard(inputs)
        return None

    def _column_cut(self, name: str, parent: str, module: str, dim: int) -> Cut | None:
        length = self._shapes[name][dim]
        if module == "gate_up_proj":
            return _halves(dim, length)
        if module not in _ATTENTION:
            return Shard(dim)
        if (heads := self._heads(name)) is None:
            self.headless.add(name)
        if module in _FUSED_ATTENTION:
            return self._fused_attention_cut(name, parent, dim, heads)
        if heads is None:
            return Shard(dim)
        return self._head_cut(name, dim, heads, heads.queries if module in _QUERY else heads.keys)

    def _stacked_cut(self, parent: str, module: str, shape: Shape, suffix: str) -> Cut | None:
        """Experts as one (experts, outputs, inputs) tensor, or with the last two swapped as in Llama 4."""
        gate_up, down = (self._shapes.get(f"{parent}{other}{suffix}", ()) for other in ("gate_up_proj", "down_proj"))
        if f"{parent}gate_up_proj_bias" in self._shapes:  # gpt-oss, whose gate and up columns alternate
            return None
        outputs = 2 if len(gate_up) == len(down) == 3 and gate_up[1:] == (down[2], 2 * down[1]) else 1
        if module == "gate_up_proj":
            return _halves(outputs, shape[outputs])
        return Shard(outputs) if module in _COLUMN else Shard(3 - outputs) if module in _ROW else None

    def _megatron_cut(self, parent: str, module: str, is_bias: bool, shape: Shape) -> Cut | None:
        """Layers and experts may be stacked in front. Q, K and V lie group by group, so a plain cut is right."""
        outputs = len(shape) - (1 if is_bias else 2)
        if outputs < 0:
            return None
        if module in ("linear_proj", "linear_fc2"):
            return None if is_bias else Shard(outputs + 1)
        inner = self._shapes.get(f"{parent}linear_fc2.weight", ())[-1:]
        gated = module == "linear_fc1" and [shape[outputs]] == [2 * length for length in inner]
        return _halves(outputs, shape[outputs]) if gated else Shard(outputs)

    def _section(self, name: str) -> Mapping[str, Any]:
        """The part of the config that describes this tensor."""
        tower = tower_of(name)
        section = self._config.get(f"{tower or 'text'}_config")
        return section if isinstance(section, Mapping) else {} if tower else self._config

    def _heads(self, name: str) -> _Heads | None:
        config = self._section(name)
        queries = _count(config, "num_attention_heads", "n_head", "n_heads")
        if queries is None:
            return None
        keys = 1 if config.get("multi_query") is True else _count(config, "num_key_value_heads", "n_kv_heads")
        heads = _Heads(queries, keys or queries)
        if self._ranks > heads.keys and (self._ranks % heads.keys or queries % self._ranks):
            self.notes[name] = (
                f"tp={self._ranks} does not divide {queries} query heads and {heads.keys} KV heads. Each rank gets "
                "whole heads, but not a share that it can compute attention with. To run the model, choose another tp."
            )
        return heads

    def _head_cut(self, name: str, dim: int, heads: _Heads, count: int) -> Cut:
        length = self._shapes[name][dim]
        if length % count:
            self.notes[name] = (
                f"The config's heads do not fit tensors such as {unnumbered(name)}, so tp cuts them plainly. "
                "Use the config of this very model."
            )
            return Shard(dim)
        # Query heads go with their KV head, which matters where the ranks get different numbers of those.
        if heads.keys > self._ranks and count % heads.keys == 0:
            count = heads.keys
        return Shard(dim) if count % self._ranks == 0 else Fused(dim, [length], length // count)

    def _fused_attention_cut(self, name: str, parent: str, dim: int, heads: _Heads | None) -> Cut | None:
        length = self._shapes[name][dim]
        if f"{parent}q_attn.weight" in self._shapes:  # GPT-2's cross attention fuses only K and V
            return _halves(dim, length, length // (2 * heads.keys) if heads and length % (2 * heads.keys) == 0 else 1)
        if heads and length % (heads.queries + 2 * heads.keys) == 0:
            size = length // (heads.queries + 2 * heads.keys)
            if heads.queries != heads.keys > self._ranks and heads.keys % self._ranks:
                self.notes[name] = (
                    f"tp={self._ranks} does not divide {heads.keys} KV heads, so some query heads of "
                    f"{unnumbered(name)} lie on another rank than their KV head. To run the model, choose another tp."
                )
            return Fused(dim, [heads.queries * size, heads.keys * size, heads.keys * size], size)
        # The output projection takes in what the queries give, and so tells where they end.
        out = self._shapes.get(f"{parent}o_proj.weight") or self._shapes.get(f"{parent}c_proj.weight", ())
        keys, odd = divmod(length - out[1], 2) if len(out) == 2 and out[1] else (0, 0)
        return Fused(dim, [out[1], keys, keys]) if keys > 0 and not odd else None


def _halves(dim: int, length: int, unit: int = 1) -> Fused | None:
    return None if length % 2 or not length else Fused(dim, [length // 2] * 2, unit)


def _count(config: Mapping[str, Any], *keys: str) -> int | None:
    return next((value for key in keys if type(value := config.get(key)) is int and value > 0), None)
