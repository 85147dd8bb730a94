"""A family of models, and the model that one config makes of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, Unpack

from reshard.models.families.blocks import Block, Norms, hidden_axis
from reshard.models.families.config import Config, Switch
from reshard.models.families.weights import Axis, Weight, linear, norm
from reshard.models.naming import Naming, Pack, Prefixes, Section

if TYPE_CHECKING:
    from reshard.models.families.dialect import Dialect
    from reshard.models.families.vllm_class import VllmClass

QKV = ("q", "k", "v")
FUSED_QKV = Pack(QKV, "self_attn.qkv_proj")
FUSED_MLP = Pack(("gate", "up"), "mlp.gate_up_proj")
EXPERT_GATE_UP = ("expert_gate", "expert_up")
STACKED_EXPERTS = (
    Pack(EXPERT_GATE_UP, "mlp.experts.gate_up_proj{_bias}"),
    Pack("expert_down", "mlp.experts.down_proj{_bias}"),
)
# As transformers 5 holds experts in memory, and so as a trainer saves them.
_IN_MEMORY = (
    *STACKED_EXPERTS,
    Pack("router", "mlp.gate"),
    Pack("router", "mlp.router"),
    Pack("router_balance", "mlp.e_score_correction_bias"),
)


class Extra(Protocol):
    """Sections beside the text model's, and their Hugging Face prefixes."""

    @property
    def prefixes(self) -> Prefixes: ...

    def __call__(self, family: Family, whole: Config, config: Config) -> Iterable[Section]: ...


class _Differences(TypedDict, total=False):
    attention: Block
    mlp: Block
    norms: Norms
    extras: tuple[Extra, ...]
    head_bias: Switch
    packs: tuple[Pack, ...]
    prefixes: Prefixes
    defaults: Mapping[str, Any]
    undeclared: tuple[str, ...]
    megatron: Dialect | None
    torchtitan: bool
    vllm: VllmClass | None


def text_prefixes(*models: str, head: str = "") -> Prefixes:
    """Those of a text model that lies under the first of ``models``, or in other folders under another."""
    return {"text": models, "layer": tuple(f"{model}layers.{{layer}}." for model in models), "head": (head, "")}


@dataclass(frozen=True)
class Family:
    """Declare a framework only once its own code has loaded the family. Each refuses one that does not declare it."""

    model_type: str
    architecture: str
    attention: Block
    mlp: Block
    norms: Norms = field(default_factory=Norms)
    extras: tuple[Extra, ...] = ()
    head_bias: Switch = False
    packs: tuple[Pack, ...] = ()  # where Hugging Face's files depart from the names in the blocks
    prefixes: Prefixes = field(default_factory=lambda: text_prefixes("model."))
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers takes for a key that is left out
    undeclared: tuple[str, ...] = ()  # how the names start in parts that no block describes, such as a tower
    megatron: Dialect | None = None
    torchtitan: bool = False
    vllm: VllmClass | None = None

    def like(self, model_type: str, architecture: str = "", **differences: Unpack[_Differences]) -> Family:
        """Another family. Its ``defaults`` add to this one's, all else replaces, and it inherits no framework."""
        differences["defaults"] = {**self.defaults, **differences.get("defaults", {})}
        unproved = replace(self, megatron=None, torchtitan=False, vllm=None)
        return replace(unproved, model_type=model_type, architecture=architecture or self.architecture, **differences)

    def layer(self, config: Config, number: int) -> tuple[Weight, ...]:
        return (*self.norms(config, number), *self.attention(config, number), *self.mlp(config, number))


class Model:
    """A family at the sizes of one config. ``config`` is the text model's part of ``whole``."""

    def __init__(self, family: Family, values: Mapping[str, Any]) -> None:
        self.family, self.whole = family, Config(values, family.defaults)
        self.config = Config(self.whole.table("text_config").values or values, family.defaults)
        self.layers = self.config.count("num_hidden_layers")
        self.tied = (self.whole if "tie_word_embeddings" in values else self.config).on("tie_word_embeddings")
        self.sections = tuple(self._sections())

    def _sections(self) -> Iterator[Section]:
        family, config = self.family, self.config
        vocab, hidden = Axis("vocab", config.size("vocab_size")), hidden_axis(config)
        final_norm = norm("final_norm", "norm", hidden, bias=config.on(family.norms.bias))
        yield Section("text", None, (Weight("embedding", "embed_tokens", (vocab, hidden), tp=0), *final_norm))
        yield from (Section("layer", number, family.layer(config, number)) for number in range(self.layers))
        head, *bias = linear("head", "lm_head", vocab, hidden, tp=0, bias=config.on(family.head_bias))
        yield Section("head", None, (head._replace(copy_of="embedding" if self.tied else None), *bias))
        for extra in family.extras:
            yield from extra(family, self.whole, config)

    @cached_property
    def weights(self) -> Mapping[tuple[str, str], Weight]:
        """One weight of each role and kind."""
        return {(w.role, w.kind): w for section in reversed(self.sections) for w in section.weights}

    def has(self, role: str, kind: str | None = None) -> bool:
        return any((role, each) in self.weights for each in (("weight", "") if kind is None else (kind,)))

    def layers_with(self, role: str) -> list[bool]:
        return [role in section.roles for section in self.sections if section.name == "layer"]

    @cached_property
    def axes(self) -> Mapping[str, Axis]:
        """The first axis of each name: ``heads`` is that of the queries."""
        return {axis.name: axis for s in reversed(self.sections) for w in reversed(s.weights) for axis in w.axes}

    @cached_property
    def hf(self) -> Naming:
        """What ``save_pretrained`` writes. It also reads the names that transformers has in memory."""
        prefixes = {name: texts for extra in self.family.extras for name, texts in extra.prefixes.items()}
        own = dict.fromkeys(Pack(weight.role, weight.hf) for section in self.sections for weight in section.weights)
        packs = (*self.family.packs, *own, *_IN_MEMORY)
        return Naming("Hugging Face", packs, {**self.family.prefixes, **prefixes}, copies={"mtp_embedding", "mtp_head"})
