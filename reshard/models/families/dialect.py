"""A family as Megatron's settings describe it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from reshard.models.families.family import Model
from reshard.models.families.features import Basics, Feature, Fixed, HfConfig, Rope, Settings, Switches

# The features that several families share.
ATTENTION_BIAS = Switches({"attention_bias": "add_bias_linear"})
CENTRED_NORMS = Fixed({"layernorm_zero_centered_gamma": True})
OUTPUT_NORMS = Fixed(needs="norms of the outputs of attention and MLP")
PARTIAL_ROPE = Rope(partial=True)


@dataclass(frozen=True)
class Dialect:
    """``features`` are the keys that turn weights on, and what no weight shows, such as a window or a router."""

    features: tuple[Feature, ...] = ()
    basics: Basics = field(default_factory=Basics)
    rope: Rope = field(default_factory=Rope)
    mcore_bridge_norms: bool = False  # the norms of outputs have mcore-bridge's names, and not Megatron-Bridge's

    def plus(self, *features: Feature) -> Dialect:
        return replace(self, features=(*self.features, *features))

    @property
    def _all(self) -> tuple[Feature, ...]:
        return self.basics, self.rope, *self.features

    def settings(self, model: Model) -> Settings:
        return {key: value for feature in self._all for key, value in feature.settings(model).items()}

    def config(self, settings: Settings) -> HfConfig:
        return {key: value for feature in self._all for key, value in feature.config(settings).items()}

    def departures(self, model: Model) -> list[str]:
        """What this model's config asks for, and no setting makes Megatron compute."""
        return [what for feature in self._all for what in feature.departures(model)]

    def beyond_megatron(self, model: Model) -> list[str]:
        """Those, and the layers that every model of the family needs beside Megatron-Core's own."""
        return [*self.departures(model), *(f.needs for f in self.features if isinstance(f, Fixed) and f.needs)]


def dialect_of(model: Model) -> Dialect:
    """Of a model whose family is known to have one."""
    assert model.family.megatron is not None
    return model.family.megatron
