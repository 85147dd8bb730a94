"""A family as vLLM's class for it holds the weights.

Where several of its modules share a tensor, a sharded state has it under the name that sorts first. That is why a tied
embedding is called ``lm_head``, and why some routers and projections lie inside other modules.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from reshard.models.families.family import EXPERT_GATE_UP
from reshard.models.naming import Pack

ROUTED = "mlp.experts.routed_experts"
INNER_ROUTER = Pack("router", "mlp.experts.gate")


def stacked_experts(module: str = ROUTED, groups: str | int = 1) -> tuple[Pack, ...]:
    return Pack(EXPERT_GATE_UP, f"{module}.w13_{{kind}}", groups), Pack("expert_down", f"{module}.w2_{{kind}}")


@dataclass(frozen=True)
class VllmClass:
    """How it departs from the usual, which ``frameworks/vllm.py`` lists. Any other role keeps Hugging Face's name."""

    packs: tuple[Pack, ...] = ()
    biased: Collection[str] = ()  # the roles that can have a bias
    tied: bool | None = None  # whether it ties the head whatever the config says
    reads_head_dim: bool = True  # or it divides the hidden size by the heads, whatever the config says
    embedding: str = "model.embed_tokens"
    attention: str = "self_attn.attn"  # the module that has the scales of the KV cache
    needed_keys: Mapping[str, str] = field(default_factory=dict)  # what transformers implies, and vLLM must be told
