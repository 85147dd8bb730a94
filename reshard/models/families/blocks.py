"""The kinds of attention, MLP and norm that layers are made of. Each lists its weights for one layer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from reshard.models.families.config import Config, Switch
from reshard.models.families.weights import Axis, Weight, linear, norm, parameter

Block = Callable[[Config, int], Iterable[Weight]]
LayerTest = Callable[[Config, int], bool]

EXPERT_COUNT = ("num_local_experts", "num_experts", "n_routed_experts")  # transformers takes each for the others


def hidden_axis(config: Config) -> Axis:
    return Axis("hidden", config.size("hidden_size"))


def head_axes(config: Config) -> tuple[Axis, Axis]:
    """Those of the queries, and of the keys and values."""
    heads = config.size("num_attention_heads")
    width = config.size("head_dim", default=config.size("hidden_size") // heads or None)
    return Axis("heads", heads, width), Axis("kv_heads", config.size("num_key_value_heads", default=heads), width)


@dataclass(frozen=True)
class Either:
    """One block in some layers, and another in the rest."""

    test: LayerTest
    then: Block
    otherwise: Block

    def __call__(self, config: Config, layer: int) -> Iterable[Weight]:
        return (self.then if self.test(config, layer) else self.otherwise)(config, layer)


@dataclass(frozen=True)
class Norms:
    """A layer's norms, by their Hugging Face names: those of the inputs of attention and MLP, and of their outputs."""

    attention: str | None = "input_layernorm"
    mlp: str | None = "post_attention_layernorm"
    after_attention: str | None = None
    after_mlp: str | None = None
    bias: Switch = False

    def __call__(self, config: Config, layer: int) -> Iterator[Weight]:
        roles = "attention_norm", "mlp_norm", "after_attention_norm", "after_mlp_norm"
        for role, hf in zip(roles, (self.attention, self.mlp, self.after_attention, self.after_mlp), strict=True):
            if hf:
                yield from norm(role, hf, hidden_axis(config), bias=config.on(self.bias))


@dataclass(frozen=True)
class GroupedAttention:
    qkv_bias: Switch = False
    output_bias: Switch = False
    qk_norm: Switch = False
    norm_over: Literal["head", "all heads"] = "head"
    gated: bool = False  # each head's output is scaled by a gate that is projected like its query
    sinks: bool = False

    def __call__(self, config: Config, layer: int) -> Iterator[Weight]:
        hidden, (heads, kv_heads), bias = hidden_axis(config), head_axes(config), config.on(self.qkv_bias)
        yield from linear("q", "self_attn.q_proj", heads, hidden, tp=0, bias=bias)
        if self.gated:
            yield from linear("q_gate", "self_attn.gate_proj", heads, hidden, tp=0, bias=bias)
        yield from linear("k", "self_attn.k_proj", kv_heads, hidden, tp=0, bias=bias)
        yield from linear("v", "self_attn.v_proj", kv_heads, hidden, tp=0, bias=bias)
        yield from linear("o", "self_attn.o_proj", hidden, heads, tp=1, bias=config.on(self.output_bias))
        for role, axis in (("q_norm", heads), ("k_norm", kv_heads)) if config.on(self.qk_norm) else ():
            if self.norm_over == "head":
                yield from norm(role, f"self_attn.{role}", Axis("head_dim", axis.width))
            else:
                yield from norm(role, f"self_attn.{role}", axis, tp=0)
        if self.sinks:
            yield parameter("sinks", "self_attn.sinks", Axis("heads", heads.units), tp=0)


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's: queries, keys and values are projected down to a low rank, and up again."""

    indexer: bool = False  # of sparse attention: it picks the tokens to attend to

    def __call__(self, config: Config, layer: int) -> Iterator[Weight]:
        hidden, heads, bias = hidden_axis(config), config.size("num_attention_heads"), config.on("attention_bias")
        plain, rotary, value = map(config.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        queries, kv_rank = Axis("heads", heads, plain + rotary), Axis("kv_rank", config.size("kv_lora_rank"))
        q_rank = Axis("q_rank", config.size("q_lora_rank", default=0, least=0))
        if q_rank.units:
            yield from linear("q_down", "self_attn.q_a_proj", q_rank, hidden, bias=bias)
            yield from norm("q_down_norm", "self_attn.q_a_layernorm", q_rank)
            yield from linear("q_up", "self_attn.q_b_proj", queries, q_rank, tp=0)
        else:
            yield from linear("q", "self_attn.q_proj", queries, hidden, tp=0)
        latent = Axis("kv_rank_and_rotary", kv_rank.units + rotary)
        yield from linear("kv_down", "self_attn.kv_a_proj_with_mqa", latent, hidden, bias=bias)
        yield from norm("kv_down_norm", "self_attn.kv_a_layernorm", kv_rank)
        yield from linear("kv_up", "self_attn.kv_b_proj", Axis("heads", heads, plain + value), kv_rank, tp=0)
        yield from linear("o", "self_attn.o_proj", hidden, Axis("heads", heads, value), tp=1, bias=bias)
        if self.indexer:
            index = Axis("index_heads", config.size("index_n_heads"), config.size("index_head_dim"))
            key = Axis("index_head_dim", index.width)
            yield from linear("index_q", "self_attn.indexer.wq_b", index, q_rank)
            yield from linear("index_k", "self_attn.indexer.wk", key, hidden)
            yield from norm("index_k_norm", "self_attn.indexer.k_norm", key, bias=True)
            yield from linear("index_weights", "self_attn.indexer.weights_proj", index._replace(width=1), hidden)


def gated_delta_net(config: Config, layer: int) -> Iterator[Weight]:
    """Linear attention. Families fuse its projections in different ways, and all fuse its convolutions."""
    hidden, kernel = hidden_axis(config), Axis("kernel", config.size("linear_conv_kernel_dim"))
    keys = Axis("linear_key_heads", config.size("linear_num_key_heads"), config.size("linear_key_head_dim"))
    values = Axis("linear_value_heads", config.size("linear_num_value_heads"), config.size("linear_value_head_dim"))
    scalars = values._replace(width=1)
    for part, axis in {"q": keys, "k": keys, "v": values, "z": values, "b": scalars, "a": scalars}.items():
        yield from linear(f"linear_{part}", f"linear_attn.in_proj_{part}", axis, hidden, tp=0)
    for part, axis in {"q": keys, "k": keys, "v": values}.items():
        yield Weight(f"conv_{part}", f"linear_attn.{part}_conv1d", (axis, Axis("channel", 1), kernel), tp=0)
    yield parameter("linear_dt_bias", "linear_attn.dt_bias", scalars, tp=0)
    yield parameter("linear_a_log", "linear_attn.A_log", scalars, tp=0)
    yield from norm("linear_norm", "linear_attn.norm", Axis("linear_value_head_dim", values.width))
    yield from linear("linear_o", "linear_attn.out_proj", hidden, values, tp=1)


def mlp_weights(
    prefix: str, hf: str, inner: Axis, hidden: Axis, *, gated: bool = True, bias: bool = False, experts: int = 0
) -> Iterator[Weight]:
    """The roles are ``gate``, ``up`` and ``down``, each after ``prefix``."""
    for part in ("gate", "up") if gated else ("up",):
        yield from linear(prefix + part, f"{hf}.{part}_proj", inner, hidden, tp=0, bias=bias, experts=experts)
    yield from linear(f"{prefix}down", f"{hf}.down_proj", hidden, inner, tp=1, bias=bias, experts=experts)


@dataclass(frozen=True)
class Mlp:
    gated: bool = True
    bias: Switch = False
    size: str = "intermediate_size"
    hf: str = "mlp"

    def __call__(self, config: Config, layer: int) -> Iterator[Weight]:
        inner = Axis("ffn", config.size(self.size))
        return mlp_weights("", self.hf, inner, hidden_axis(config), gated=self.gated, bias=config.on(self.bias))


@dataclass(frozen=True)
class SharedExperts:
    """The MLP that every token passes beside its routed experts."""

    hf: str
    size: str
    count: str | None = None  # the key for how many of that size are joined into one
    gate: str | None = None  # the Hugging Face name of a gate on its output

    def __call__(self, config: Config, layer: int) -> Iterator[Weight]:
        hidden, count = hidden_axis(config), config.size(self.count, default=0, least=0) if self.count else 1
        if count:
            yield from mlp_weights("shared_", self.hf, Axis("shared_ffn", count * config.size(self.size)), hidden)
        if self.gate:
            yield from linear("shared_output_gate", self.gate, Axis("one", 1), hidden)


@dataclass(frozen=True)
class Experts:
    size: str = "moe_intermediate_size"
    hf: str = "mlp"
    router: str = "gate"
    balance: str | None = None  # the Hugging Face name of a bias that only sways the choice of experts
    bias: bool = False  # of the router and of each projection
    shared: SharedExperts | None = None

    def __call__(self, config: Config, layer: int) -> Iterator[Weight]:
        hidden, experts = hidden_axis(config), Axis("experts", config.count(*EXPERT_COUNT))
        yield from linear("router", f"{self.hf}.{self.router}", experts, hidden, bias=self.bias)
        if self.balance:
            yield parameter("router_balance", f"{self.hf}.{self.balance}", experts)
        inner, hf = Axis("expert_ffn", config.size(self.size)), f"{self.hf}.experts.{{expert}}"
        yield from mlp_weights("expert_", hf, inner, hidden, bias=self.bias, experts=experts.units)
        if self.shared:
            yield from self.shared(config, layer)
