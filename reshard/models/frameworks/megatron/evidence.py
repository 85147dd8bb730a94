"""All that a checkpoint and the user say of a model, sorted into Megatron's settings and Hugging Face's config."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from reshard.checkpoint.checkpoint import CONFIG, RUN_CONFIG
from reshard.models.families.config import Config
from reshard.models.frameworks.megatron.hybrid import as_gpt_settings
from reshard.models.frameworks.megatron.settings import IGNORE, OPTIONS, Stated, Statement, is_setting
from reshard.models.names import MEGATRON_EMBEDDING
from reshard.models.translation import parameter_shapes
from reshard.sharding.box import Shape
from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.scope import Scope, is_whole_config

# The recipe's [values] that a recipe which extends it may set, and the key of --config that each stands for.
_VALUES = {
    "layers": "num_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "groups": "num_query_groups",
    "kv_heads": "num_query_groups",
    "head_dim": "kv_channels",
    "ffn": "ffn_hidden_size",
    "experts": "num_experts",
    "top_k": "moe_router_topk",
    "expert_ffn": "moe_ffn_hidden_size",
    "shared_ffn": "moe_shared_expert_intermediate_size",
    "vocab": "vocab_size",
    "padded_vocab": "padded_vocab_size",
    "tied": "tie_word_embeddings",
    "eps": "norm_epsilon",
    "theta": "rotary_base",
    "interleaved": "rotary_interleaved",
    "positions": "max_position_embeddings",
    "window": "sliding_window",
    "renormalised": "norm_topk_prob",
    "family": "model_type",
}
_IN_BOTH = {
    "hidden_size",
    "num_attention_heads",
    "num_experts",
    "vocab_size",
    "max_position_embeddings",
    "rope_scaling",
}
_SHOWN_BY = {
    "add_qkv_bias": "linear_qkv.bias",
    "add_bias_linear": "linear_proj.bias",
    "qk_layernorm": "q_layernorm.weight",
    "multi_latent_attention": "linear_kv_up_proj.weight",
    "moe_shared_expert_gate": "shared_experts.gate_weight",
    "moe_router_enable_expert_bias": "router.expert_bias",
}
_SHOWN_BY_LAYER = {"moe_layer_freq": "mlp.router.weight", "linear_attention_freq": "self_attention.dt_bias"}
_LAYER = re.compile(r"(?:language_model\.)?decoder\.layers\.(?:(\d{1,4})\.)?(.+)")


@dataclass(frozen=True)
class Evidence:
    scope: Scope
    shapes: Mapping[str, Shape]
    optimizer: Collection[str]  # the names of the entries that follow those parameters
    config: Mapping[str, Any] | None  # a whole Hugging Face config, if there is one
    changes: Mapping[str, Any]  # the keys of one that --config sets
    own: Config  # the checkpoint's settings, as they were written
    options: Config  # those, and the user's
    stated: Stated

    @staticmethod
    def of(run: Run) -> Evidence:
        scope, configs = run.scope, run.scope.configs
        given = dict(configs.get("--config", {}))
        config = configs.get(CONFIG)
        if is_whole_config(given):
            config, given = given, {key: given[key] for key in OPTIONS if key in given}
        given |= {key: scope.value(name) for name, key in _VALUES.items() if name in scope.overridden}
        ignored = Config(given).listed(IGNORE) or ()
        saved = {
            label: as_gpt_settings({key: value for key, value in configs.get(label, {}).items() if key not in ignored})
            for label in (RUN_CONFIG, "args")
        }
        own = {**saved[RUN_CONFIG], **saved["args"]}
        settings = {key: value for key, value in given.items() if is_setting(key)}
        changes = {key: value for key, value in given.items() if key not in settings or key in _IN_BOTH}
        stated = Stated()
        for label, each in (*saved.items(), ("--config", settings)):
            stated.update(label, each)
        options = Config(own | settings)
        whole = config and {**config, **changes}
        shapes, optimizer = parameter_shapes(run.checkpoint), run.checkpoint.roles.followers
        return Evidence(scope, shapes, optimizer, whole, changes, Config(own), options, stated)

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.shapes)

    @property
    def looks_whole(self) -> bool:
        """Only then does it mean something that a tensor is absent: a filter may have left it out."""
        return self.has("decoder.final_layernorm.weight") and self.has("self_attention.linear_proj.weight")

    @property
    def rows(self) -> int | None:
        """Of the vocabulary, with its padding."""
        tables = MEGATRON_EMBEDDING, "output_layer.weight"
        return next((shape[0] for name, shape in self.shapes.items() if shape and name.endswith(tables)), None)

    def state_what_tensors_show(self) -> None:
        """Some settings are not saved, and some lie in the layers' spec. The tensors know best."""
        layers = [match for name in self.shapes if (match := _LAYER.fullmatch(name))]
        inner, whole = {match[2] for match in layers}, self.looks_whole

        def state(own: str, value: object) -> None:
            self.stated.set(own, value, Statement("its tensors", own, value))

        for own, ending in _SHOWN_BY.items():
            if (shown := any(name.endswith(ending) for name in inner)) or whole:
                state(own, shown)
        count = max((int(match[1]) + 1 for match in layers if match[1]), default=0)
        for own, name in _SHOWN_BY_LAYER.items():
            if whole and name in inner and count == self.stated.values.get("num_layers"):
                having = {match[1] for match in layers if match[2] == name}
                state(own, [int(str(layer) in having) for layer in range(count)])
