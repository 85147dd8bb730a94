"""Llama, and the families that differ from it only in a few blocks."""

from dataclasses import replace

from reshard.models.families.blocks import Either, Experts, GroupedAttention, Mlp, Norms, SharedExperts
from reshard.models.families.config import Config
from reshard.models.families.dialect import ATTENTION_BIAS, CENTRED_NORMS, OUTPUT_NORMS, PARTIAL_ROPE, Dialect
from reshard.models.families.family import (
    EXPERT_GATE_UP,
    FUSED_MLP,
    FUSED_QKV,
    QKV,
    STACKED_EXPERTS,
    Family,
    text_prefixes,
)
from reshard.models.families.features import (
    Basics,
    ExpertKeys,
    Fixed,
    HfConfig,
    LayersWithoutRope,
    NotInMegatron,
    Rope,
    Same,
    SoftmaxRouter,
    Switches,
    Window,
    every_other_layer,
)
from reshard.models.families.vllm_class import VllmClass, stacked_experts
from reshard.models.naming import Pack

ATTENTION = GroupedAttention(qkv_bias="attention_bias", output_bias="attention_bias")
_ALL_BIASES = Switches({"attention_bias": "add_bias_linear", "mlp_bias": "add_bias_linear"})
_WIDE_NORMS = Fixed(needs="query and key norms that span all heads")

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    ATTENTION,
    Mlp(bias="mlp_bias"),
    defaults={"rms_norm_eps": 1e-6},
    megatron=Dialect((_ALL_BIASES,)),
    torchtitan=True,
    vllm=VllmClass(biased=(*QKV, "o", "gate", "up", "down")),
)
SMOLLM3 = LLAMA.like(
    "smollm3",
    "SmolLM3ForCausalLM",
    defaults={"tie_word_embeddings": True, "rope_theta": 2e6, "no_rope_layer_interval": 4},
    megatron=Dialect((_ALL_BIASES, LayersWithoutRope(), NotInMegatron({"use_sliding_window": False}))),
)
PHI3 = Family(
    "phi3",
    "Phi3ForCausalLM",
    GroupedAttention(),
    Mlp(),
    packs=(FUSED_QKV, FUSED_MLP),
    defaults={"rms_norm_eps": 1e-5},
    megatron=Dialect((Window(),), rope=PARTIAL_ROPE),
)
NEMOTRON = Family(
    "nemotron",
    "NemotronForCausalLM",
    ATTENTION,
    Mlp(gated=False, bias="mlp_bias"),
    Norms(bias=True),
    defaults={"norm_eps": 1e-5, "hidden_act": "relu2", "partial_rotary_factor": 0.5},
    megatron=Dialect((_ALL_BIASES, CENTRED_NORMS), Basics(epsilon="norm_eps"), PARTIAL_ROPE),
)

MISTRAL = LLAMA.like(
    "mistral",
    "MistralForCausalLM",
    attention=GroupedAttention(),
    mlp=Mlp(),
    defaults={"sliding_window": 4096, "num_key_value_heads": 8},
    megatron=Dialect((Window(),)),
    torchtitan=True,
    vllm=VllmClass(),
)
_NUMBERED_PROJECTIONS = tuple(
    Pack(f"expert_{part}", f"block_sparse_moe.experts.{{expert}}.{name}")
    for part, name in {"gate": "w1", "down": "w2", "up": "w3"}.items()
)
MIXTRAL = MISTRAL.like(
    "mixtral",
    "MixtralForCausalLM",
    mlp=Experts("intermediate_size", "block_sparse_moe"),
    packs=_NUMBERED_PROJECTIONS,
    defaults={"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
    megatron=Dialect((Window(), ExpertKeys(), SoftmaxRouter(True))),
    vllm=VllmClass(stacked_experts("block_sparse_moe.experts.routed_experts")),
)
PHIMOE = MIXTRAL.like(
    "phimoe", "PhimoeForCausalLM", attention=ATTENTION, norms=Norms(bias=True), head_bias="lm_head_bias"
)
MINIMAX_M2 = MIXTRAL.like(
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    attention=GroupedAttention(qk_norm=True, norm_over="all heads"),
    mlp=Experts("intermediate_size", "block_sparse_moe", balance="e_score_correction_bias"),
    defaults={"head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 5e6, "num_experts_per_tok": 8},
    megatron=Dialect((_WIDE_NORMS, ExpertKeys(), Fixed({"moe_router_score_function": "sigmoid"})), rope=PARTIAL_ROPE),
)

OLMO2 = Family(
    "olmo2",
    "Olmo2ForCausalLM",
    replace(ATTENTION, qk_norm=True, norm_over="all heads"),
    Mlp(),
    Norms(None, None, "post_attention_layernorm", "post_feedforward_layernorm"),
    defaults={"rms_norm_eps": 1e-5},
    megatron=Dialect((ATTENTION_BIAS, OUTPUT_NORMS, _WIDE_NORMS), mcore_bridge_norms=True),
)
OLMOE = OLMO2.like(
    "olmoe",
    "OlmoeForCausalLM",
    mlp=Experts("intermediate_size"),
    norms=Norms(),
    defaults={"num_experts_per_tok": 8},
    megatron=Dialect(
        (
            ATTENTION_BIAS,
            _WIDE_NORMS,
            ExpertKeys("num_experts"),
            SoftmaxRouter("norm_topk_prob"),
            NotInMegatron({"clip_qkv": None}),
        )
    ),
)

_OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
GPT_OSS = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    replace(ATTENTION, sinks=True),
    Experts("intermediate_size", router="router", bias=True),
    packs=(
        STACKED_EXPERTS[0]._replace(groups="expert_ffn", transposed=True),
        STACKED_EXPERTS[1]._replace(transposed=True),
    ),
    defaults={"attention_bias": True, "head_dim": 64, "sliding_window": 128, "num_experts_per_tok": 4}
    | {"rms_norm_eps": 1e-5, "rope_theta": 150000.0, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}
    | {"rope_parameters": _OSS_YARN},
    megatron=Dialect(
        (
            ATTENTION_BIAS,
            Window(slides=every_other_layer),
            ExpertKeys(),
            SoftmaxRouter(True),
            Same({"swiglu_limit": "activation_func_clamp_value"}),
            Fixed({"softmax_type": "learnable", "activation_func": "quick_gelu", "glu_linear_offset": 1.0}),
            NotInMegatron({"swiglu_alpha": 1.702}),
        ),
        rope=Rope(scaled_by_default=True),
    ),
    torchtitan=True,
    vllm=VllmClass(
        (
            Pack(QKV, "attn.qkv_proj"),
            Pack("o", "attn.o_proj"),
            Pack("sinks", "attn.sinks"),
            *stacked_experts(groups="expert_ffn"),
        ),
        biased=(*QKV, "o", "router", *EXPERT_GATE_UP, "expert_down"),
        tied=False,
        embedding="model.embedding",
        attention="attn.attn",
    ),
)


def _llama4_has_experts(config: Config, layer: int) -> bool:
    if (listed := config.listed("moe_layers")) is not None:
        return layer in listed
    return (layer + 1) % config.size("interleave_moe_layer_step", default=1) == 0


def _llama4_expert_layers(flags: list[int]) -> HfConfig:
    return {"moe_layers": [layer for layer, flag in enumerate(flags) if flag]}


LLAMA4_TEXT = Family(
    "llama4_text",
    "Llama4ForCausalLM",
    ATTENTION,
    Either(
        _llama4_has_experts,
        Experts(
            "intermediate_size",
            "feed_forward",
            router="router",
            shared=SharedExperts("feed_forward.shared_expert", "intermediate_size"),
        ),
        Mlp(size="intermediate_size_mlp", hf="feed_forward"),
    ),
    packs=(
        Pack(EXPERT_GATE_UP, "feed_forward.experts.gate_up_proj{_bias}", transposed=True),
        Pack("expert_down", "feed_forward.experts.down_proj{_bias}", transposed=True),
    ),
    defaults={"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 500000.0, "num_experts_per_tok": 1}
    | {"use_qk_norm": True, "no_rope_layer_interval": 4, "attention_chunk_size": 8192, "attn_temperature_tuning": True},
    megatron=Dialect(
        (
            LayersWithoutRope(),
            ExpertKeys(placed=_llama4_expert_layers),
            Same({"use_qk_norm": "qk_l2_norm"}),
            Fixed({"moe_router_score_function": "sigmoid", "moe_apply_probs_on_input": True}),
            Fixed(needs="query and key norms in only the layers with rope"),
            NotInMegatron({"attention_chunk_size": None, "attn_temperature_tuning": False}),
        ),
        Basics(ffn="intermediate_size_mlp"),
        Rope(in_pairs=True),
    ),
    torchtitan=True,
)
LLAMA4 = LLAMA4_TEXT.like(
    "llama4",
    "Llama4ForConditionalGeneration",
    prefixes=text_prefixes("language_model.model.", head="language_model."),
    undeclared=("vision_model.", "multi_modal_projector."),
    megatron=LLAMA4_TEXT.megatron,
    torchtitan=True,
)
