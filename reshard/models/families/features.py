"""What a Hugging Face config and Megatron's settings say of one feature of a model, and how each gives the other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from reshard.models.families.blocks import head_axes
from reshard.models.families.config import Config, Switch
from reshard.models.families.family import Model

HfConfig = dict[str, Any]
Settings = dict[str, Any]  # Megatron's, under the names of its TransformerConfig

_ACTIVATIONS = {"silu": "silu", "gelu_pytorch_tanh": "fast_gelu", "relu2": "squared_relu", "gelu": "gelu"}
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


class Feature:
    """Without a config, a model is accepted only if ``settings`` gives back what ``config`` was made from."""

    def settings(self, model: Model) -> Settings:
        return {}

    def config(self, settings: Settings) -> HfConfig:
        """``settings`` are those in effect. What the family cannot express is left out, and is then missed."""
        return {}

    def departures(self, model: Model) -> Iterable[str]:
        """What the model computes, and no setting makes Megatron compute."""
        return ()


@dataclass(frozen=True)
class Fixed(Feature):
    """What all models of a family have. ``needs`` is what only layers beyond Megatron-Core's own can do."""

    values: Settings = field(default_factory=dict)
    needs: str | None = None

    def settings(self, model: Model) -> Settings:
        return self.values


@dataclass(frozen=True)
class Same(Feature):
    names: Mapping[str, str]  # Megatron's, by Hugging Face's

    def settings(self, model: Model) -> Settings:
        return {own: model.config.get(key) for key, own in self.names.items()}

    def config(self, settings: Settings) -> HfConfig:
        return {key: settings[own] for key, own in self.names.items()}


@dataclass(frozen=True)
class Switches(Feature):
    """Keys that turn weights on. Megatron's settings for those follow from the weights."""

    names: Mapping[str, str]

    def config(self, settings: Settings) -> HfConfig:
        return {key: settings[own] for key, own in self.names.items()}


@dataclass(frozen=True)
class NotInMegatron(Feature):
    """Keys that Megatron has no setting for, each with the value at which it does nothing."""

    plain: HfConfig

    def config(self, settings: Settings) -> HfConfig:
        return self.plain

    def departures(self, model: Model) -> Iterable[str]:
        values = {key: model.config.get(key) for key in self.plain}
        return [f"{key} = {value}" for key, value in values.items() if value and value != self.plain[key]]


@dataclass(frozen=True)
class Basics(Feature):
    """What every family has. Most of it shows in the weights."""

    activation: str = "hidden_act"
    epsilon: str = "rms_norm_eps"
    ffn: str = "intermediate_size"
    gelu: str = "gelu"  # the activation that the family means by that word

    def settings(self, model: Model) -> Settings:
        config, axes = model.config, model.axes
        name = str(config.get(self.activation) or "silu")
        name = self.gelu if name == "gelu" else name
        settings = {
            "num_layers": model.layers,
            "hidden_size": axes["hidden"].units,
            "ffn_hidden_size": axes["ffn" if "ffn" in axes else "expert_ffn"].units,
            "num_attention_heads": config.size("num_attention_heads"),
            "activation_func": _ACTIVATIONS.get(name, name),
            "gated_linear_unit": model.has("gate") or model.has("expert_gate"),
            "normalization": "LayerNorm" if model.has("final_norm", "bias") else "RMSNorm",
            "layernorm_epsilon": config.number(self.epsilon, default=1e-5),
            "add_bias_linear": model.has("o", "bias"),
            "share_embeddings_and_output_weights": model.tied,
        }
        if not model.has("kv_up"):
            heads, kv_heads = head_axes(config)
            settings |= {"num_query_groups": kv_heads.units, "kv_channels": heads.width}
            settings |= {"add_qkv_bias": model.has("q", "bias"), "qk_layernorm": model.has("q_norm")}
            settings |= {"attention_output_gate": True} if model.has("q_gate") else {}
        return settings | (_expert_sizes(model) if model.has("router") else {})

    def config(self, settings: Settings) -> HfConfig:
        activations = {own: name for name, own in _ACTIVATIONS.items()}
        config = {
            "hidden_size": settings["hidden_size"],
            self.ffn: settings["ffn_hidden_size"],
            "num_hidden_layers": settings["num_layers"],
            "num_attention_heads": settings["num_attention_heads"],
            "num_key_value_heads": settings["num_query_groups"] or settings["num_attention_heads"],
            self.activation: activations.get(str(settings["activation_func"]), "silu"),
            self.epsilon: settings["layernorm_epsilon"],
            "tie_word_embeddings": settings["share_embeddings_and_output_weights"],
        }
        return config | ({"head_dim": settings["kv_channels"]} if settings["kv_channels"] else {})


def _expert_sizes(model: Model) -> Settings:
    layers, shared = model.layers_with("router"), model.axes.get("shared_ffn")
    return {
        "num_moe_experts": model.axes["experts"].units,
        "moe_layer_freq": 1 if all(layers) else list(map(int, layers)),
        "moe_ffn_hidden_size": model.axes["expert_ffn"].units,
        "moe_shared_expert_intermediate_size": shared and shared.units,
        "moe_shared_expert_gate": model.has("shared_output_gate"),
        "moe_router_enable_expert_bias": model.has("router_balance"),
        "moe_router_topk": model.config.size("num_experts_per_tok", default=2),
    }


@dataclass(frozen=True)
class Rope(Feature):
    partial: bool = False  # whether the family's code can rotate only a part of each head
    in_pairs: Switch = False  # whether Hugging Face's rows that rotate together are neighbours
    scaled_by_default: bool = False  # then a config must say so if it has no scaling

    def settings(self, model: Model) -> Settings:
        rope, latent = model.config.rope(), model.has("kv_up")
        kind, base = rope.get("rope_type"), rope.number("rope_theta", default=10000)
        settings: Settings = {"position_embedding_type": "rope", "rotary_base": int(base) if base % 1 == 0 else base}
        if latent:
            settings |= {"rope_type": "yarn" if kind == "yarn" else "rope", "rotary_scaling_factor": 1.0}
        else:
            settings |= {"rotary_percent": self._share(model), "rotary_interleaved": model.config.on(self.in_pairs)}
            settings |= {"use_rope_scaling": kind == "llama3"}
            settings["rope_scaling_factor"] = rope.number("factor", default=8) if kind == "llama3" else 8.0
        if kind == "yarn":
            settings |= _yarn_settings(model, rope) | ({} if latent else {"position_embedding_type": "yarn"})
        elif kind == "linear" and not latent:
            settings["seq_len_interpolation_factor"] = rope.number("factor", default=1)
        elif model.has("patches"):
            settings |= {"position_embedding_type": "mrope", "mrope_section": rope.listed("mrope_section")}
        return settings

    def _share(self, model: Model) -> float:
        if not self.partial:
            return 1.0
        width = head_axes(model.config)[0].width  # MiniMax-M2 counts the rows instead
        rows = model.config.size("rotary_dim", default=width)
        return model.config.rope().number("partial_rotary_factor", default=rows / width)

    def config(self, settings: Settings) -> HfConfig:
        config = {"rope_theta": Config(settings).number("rotary_base", default=0)}
        if self.partial:
            config["partial_rotary_factor"] = settings["rotary_percent"]
        if scaling := _scaling(settings) or (self.scaled_by_default and {"rope_type": "default"}):
            return config | {"rope_scaling": scaling}
        return config

    def departures(self, model: Model) -> Iterator[str]:
        rope = model.config.rope()
        kind = rope.get("rope_type")
        if kind not in ("default", "yarn", *(() if model.has("kv_up") else ("llama3", "linear", "mrope"))):
            yield f"the rope type {kind}"
        fixed: HfConfig = LLAMA3_ROPE if kind == "llama3" else {"attention_factor": None} if kind == "yarn" else {}
        yield from (f"the rope's {key} = {rope.get(key)}" for key in fixed if rope.get(key) != fixed[key])


def _yarn_settings(model: Model, rope: Config) -> Settings:
    positions = model.config.size("max_position_embeddings", default=4096)
    original = rope.size("original_max_position_embeddings", default=positions)
    all_dims = rope.number("mscale_all_dim", default=0)
    return {
        "rotary_scaling_factor": rope.number("factor", default=positions / original),
        "original_max_position_embeddings": original,
        "beta_fast": rope.number("beta_fast", default=32),
        "beta_slow": rope.number("beta_slow", default=1),
        "mscale": rope.number("mscale", default=1) if all_dims else 1.0,  # transformers takes both, or neither
        "mscale_all_dim": all_dims,
        "yarn_correction_range_round_to_int": rope.get("truncate") is not False,
    }


def _scaling(settings: Settings) -> HfConfig | None:
    config = Config(settings)
    if "yarn" in (settings["rope_type"], settings["position_embedding_type"]):
        keys = ("beta_fast", "beta_slow", *(("mscale", "mscale_all_dim") if settings["mscale_all_dim"] else ()))
        return {
            "rope_type": "yarn",
            "factor": config.number("rotary_scaling_factor", default=1),
            "original_max_position_embeddings": settings["original_max_position_embeddings"],
            **{key: config.number(key, default=1) for key in keys},
            **({} if settings["yarn_correction_range_round_to_int"] else {"truncate": False}),
        }
    if settings["use_rope_scaling"]:
        return {"rope_type": "llama3", "factor": config.number("rope_scaling_factor", default=8), **LLAMA3_ROPE}
    if factor := config.number("seq_len_interpolation_factor", default=0):
        return {"rope_type": "linear", "factor": factor}
    return None


class LayersWithoutRope(Feature):
    def settings(self, model: Model) -> Settings:
        config = model.config  # despite its name, no_rope_layers has 1 for a layer with rope
        every = [(layer + 1) % config.size("no_rope_layer_interval") for layer in range(model.layers)]
        return {"no_rope_freq": [int(not has_rope) for has_rope in config.listed("no_rope_layers") or every]}

    def config(self, settings: Settings) -> HfConfig:
        return {"no_rope_layers": [1 - flag for flag in settings["no_rope_freq"] or [0] * settings["num_layers"]]}


@dataclass(frozen=True)
class Window(Feature):
    """Megatron counts the tokens before the present one, and Hugging Face includes it."""

    switch: str | None = None
    slides: Callable[[Config, int], bool] | None = None  # where layers may differ: which do, short of layer_types

    def settings(self, model: Model) -> Settings:
        config = model.config
        if not config.on(self.switch or True) or not (window := config.size("sliding_window", default=0, least=0)):
            return {"window_size": None}
        if self.slides is None:
            return {"window_size": [window - 1, 0]}
        kinds = [config.of_layer("layer_types", layer) for layer in range(model.layers)]
        layers = [kind == "sliding_attention" if kind else self.slides(config, i) for i, kind in enumerate(kinds)]
        return {"window_size": [window - 1, 0], "window_attn_skip_freq": list(map(int, layers))}

    def config(self, settings: Settings) -> HfConfig:
        match settings["window_size"]:
            case [int(before), 0]:
                config: HfConfig = {"sliding_window": before + 1} | ({self.switch: True} if self.switch else {})
            case _:
                config = {} if self.switch else {"sliding_window": None}
        if self.slides and config:
            flags = settings["window_attn_skip_freq"] or [0] * settings["num_layers"]
            config["layer_types"] = ["sliding_attention" if flag else "full_attention" for flag in flags]
        return config


def every_other_layer(config: Config, layer: int) -> bool:
    return layer % 2 == 0


@dataclass(frozen=True)
class ExpertKeys(Feature):
    """The keys for their sizes, and for the layers that have them."""

    count: str = "num_local_experts"
    size: str = "intermediate_size"
    placed: Callable[[list[int]], HfConfig] = lambda layers: {}  # from a flag for each layer

    def config(self, settings: Settings) -> HfConfig:
        layers = settings["moe_layer_freq"] if settings["num_moe_experts"] else []
        sizes = {self.count: settings["num_moe_experts"], self.size: settings["moe_ffn_hidden_size"]}
        return sizes | {"num_experts_per_tok": settings["moe_router_topk"]} | self.placed(layers)


@dataclass(frozen=True)
class SoftmaxRouter(Feature):
    renormalised: Switch

    def settings(self, model: Model) -> Settings:
        return {"moe_router_pre_softmax": not model.config.on(self.renormalised)}

    def config(self, settings: Settings) -> HfConfig:
        key = self.renormalised
        return {key: not settings["moe_router_pre_softmax"]} if isinstance(key, str) else {}


@dataclass(frozen=True)
class DeepSeekRouter(Feature):
    """It may first choose some groups of experts, and it scales the weights of the chosen."""

    sigmoid: bool

    def _groups(self, config: Config) -> tuple[int, int] | None:
        groups, chosen = config.size("n_group", default=1), config.size("topk_group", default=1)
        limited = self.sigmoid or config.get("topk_method") == "group_limited_greedy"
        return (groups, chosen) if limited and chosen < groups else None

    def settings(self, model: Model) -> Settings:
        groups, chosen = self._groups(model.config) or (None, None)
        return {
            "moe_router_score_function": "sigmoid" if self.sigmoid else "softmax",
            "moe_router_pre_softmax": not self.sigmoid,
            "moe_router_topk_scaling_factor": model.config.number("routed_scaling_factor", default=1),
            "moe_router_num_groups": groups,
            "moe_router_group_topk": chosen,
        }

    def config(self, settings: Settings) -> HfConfig:
        config, groups = Config(settings), settings["moe_router_num_groups"]
        shared = config.size("moe_shared_expert_intermediate_size", default=0)
        return {
            "n_shared_experts": shared // config.size("moe_ffn_hidden_size"),
            "scoring_func": "sigmoid" if self.sigmoid else "softmax",
            "topk_method": "noaux_tc" if self.sigmoid else "group_limited_greedy" if groups else "greedy",
            "norm_topk_prob": self.sigmoid and config.size("moe_router_topk") > 1,
            "routed_scaling_factor": config.number("moe_router_topk_scaling_factor", default=1),
            "n_group": groups or 1,
            "topk_group": settings["moe_router_group_topk"] or 1,
        }

    def departures(self, model: Model) -> Iterator[str]:
        config, best = model.config, 2 if self.sigmoid else 1
        top = config.size("num_experts_per_tok", default=2)
        if self.sigmoid and config.on("norm_topk_prob") != (top > 1):
            yield f"norm_topk_prob = {config.on('norm_topk_prob')} with {top} experts for a token"
        if (groups := self._groups(config)) and top // groups[1] != best:
            yield f"groups of experts that are scored by their best {best} (Megatron takes {top // groups[1]})"


class LatentSizes(Feature):
    _SIZES = Same(
        {key: key for key in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
        | {"qk_nope_head_dim": "qk_head_dim", "qk_rope_head_dim": "qk_pos_emb_head_dim"}
    )

    def settings(self, model: Model) -> Settings:
        fixed = {"multi_latent_attention": True, "qk_layernorm": True, "attention_latent_norm_epsilon": 1e-6}
        return self._SIZES.settings(model) | fixed

    def config(self, settings: Settings) -> HfConfig:
        return self._SIZES.config(settings)


class LinearSizes(Feature):
    _SIZES = Same(
        {f"linear_{key}": f"linear_{key}" for key in ("conv_kernel_dim", "key_head_dim", "value_head_dim")}
        | {f"linear_num_{key}_heads": f"linear_num_{key}_heads" for key in ("key", "value")}
    )

    def settings(self, model: Model) -> Settings:
        layers = list(map(int, model.layers_with("linear_o")))
        variant = {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": layers}
        return self._SIZES.settings(model) | variant

    def config(self, settings: Settings) -> HfConfig:
        flags = settings["linear_attention_freq"] or [0] * settings["num_layers"]
        kinds = ["linear_attention" if flag else "full_attention" for flag in flags]
        return self._SIZES.config(settings) | {"layer_types": kinds}
