"""Gemma: a Llama with scaled embeddings and norms that are centred on zero."""

from dataclasses import dataclass, replace

from reshard.models.families.blocks import Mlp, Norms
from reshard.models.families.config import Config
from reshard.models.families.declared.llama import ATTENTION, LLAMA
from reshard.models.families.dialect import ATTENTION_BIAS, CENTRED_NORMS, OUTPUT_NORMS, Dialect
from reshard.models.families.family import Model, text_prefixes
from reshard.models.families.features import (
    Basics,
    Feature,
    Fixed,
    HfConfig,
    NotInMegatron,
    Same,
    Settings,
    Window,
    every_other_layer,
)
from reshard.models.families.vllm_class import VllmClass


@dataclass(frozen=True)
class _Attention(Feature):
    local_rope: bool = False  # whether the layers with a window have a rope of their own

    def settings(self, model: Model) -> Settings:
        config = model.config
        settings = {"softmax_scale": config.number("query_pre_attn_scalar", default=256, positive=True) ** -0.5}
        if self.local_rope:
            local = config.table("rope_parameters").table("sliding_attention")
            older = config.number("rope_local_base_freq", default=10000)
            settings["local_rotary_base"] = local.number("rope_theta", default=older)
        return settings

    def config(self, settings: Settings) -> HfConfig:
        scalar = {
            "query_pre_attn_scalar": round(Config(settings).number("softmax_scale", default=1, positive=True) ** -2)
        }
        return scalar | ({"rope_local_base_freq": settings["local_rotary_base"]} if self.local_rope else {})


def _gemma3_slides(config: Config, layer: int) -> bool:
    return (layer + 1) % config.size("sliding_window_pattern", default=6) != 0


_FEATURES = (
    ATTENTION_BIAS,
    CENTRED_NORMS,
    Fixed({"embedding_scaling": True}, needs="embeddings that are scaled by the root of the hidden size"),
    NotInMegatron({"use_bidirectional_attention": False}),
)
_CAPS = Same({key: key for key in ("attn_logit_softcapping", "final_logit_softcapping")})
_SINCE_GEMMA2 = Dialect((*_FEATURES, OUTPUT_NORMS, _CAPS), Basics(activation="hidden_activation"))

GEMMA = LLAMA.like(
    "gemma",
    "GemmaForCausalLM",
    mlp=Mlp(),
    defaults={"tie_word_embeddings": True, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh"},
    megatron=Dialect(_FEATURES, Basics(gelu="gelu_pytorch_tanh")),
    vllm=VllmClass(),
)
GEMMA2 = LLAMA.like(
    "gemma2",
    "Gemma2ForCausalLM",
    mlp=Mlp(),
    norms=Norms(
        "input_layernorm", "pre_feedforward_layernorm", "post_attention_layernorm", "post_feedforward_layernorm"
    ),
    defaults={"tie_word_embeddings": True, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh"}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096}
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    megatron=_SINCE_GEMMA2.plus(_Attention(), Window(slides=every_other_layer)),
    vllm=VllmClass(tied=True),
)
GEMMA3_TEXT = GEMMA2.like(
    "gemma3_text",
    "Gemma3ForCausalLM",
    attention=replace(ATTENTION, qk_norm=True),
    defaults={"vocab_size": 262208, "rope_theta": 1e6, "attn_logit_softcapping": None, "final_logit_softcapping": None},
    megatron=_SINCE_GEMMA2.plus(_Attention(local_rope=True), Window(slides=_gemma3_slides)),
    vllm=VllmClass(),
)
GEMMA3 = GEMMA3_TEXT.like(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    prefixes=text_prefixes("language_model.model.", "model.language_model.", head="language_model."),
    undeclared=("vision_tower.", "multi_modal_projector."),
    megatron=GEMMA3_TEXT.megatron,
)
