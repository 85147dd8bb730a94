"""A live model of transformers as its folder has it: with its config, and under its names on disk."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.checkpoint.computed import agreed
from reshard.errors import ReshardError, warn
from reshard.models.ties import with_all_names
from reshard.text import count, some
from reshard.training.live.state import LiveModule, is_of_transformers

if TYPE_CHECKING:
    from reshard.interop.pretrained import Pretrained


class HfModel:
    """What a module says of itself at the time of a save."""

    def __init__(self, module: LiveModule) -> None:
        live: Any = module.unwrapped
        self.twin: Pretrained | None = None  # the same model on the meta device
        self.files = {
            key: getattr(live, attribute).to_json_string().encode()
            for key, attribute in ((CONFIG, "config"), ("generation_config.json", "generation_config"))
            if hasattr(getattr(live, attribute, None), "to_json_string")
        }
        try:
            if is_of_transformers(live):
                from reshard.interop.pretrained import Pretrained

                self.twin = Pretrained.like(live)
        except ReshardError as error:
            warn(f"The tensors keep the names that they have in memory, which other readers may not know. {error}")
        if self.twin:
            described = {"architectures": [self.twin.name], "dtype": str(live.dtype).removeprefix("torch.")}
            self.files[CONFIG] = f"{json.dumps(json.loads(self.files[CONFIG]) | described, indent=2)}\n".encode()

    def with_own_config(self, checkpoint: Checkpoint) -> Checkpoint:
        """With the model's own config, if training has changed what the checkpoint's says."""
        theirs, own = checkpoint.config() or {}, json.loads(self.files[CONFIG])
        parts = [(theirs, own), (theirs.get("text_config") or {}, own.get("text_config") or {})]
        keys = "architectures", "vocab_size", "id2label", "tie_word_embeddings"
        stale = any(key in b and a.get(key, b[key]) != b[key] for a, b in parts for key in keys)
        return checkpoint.with_config(own) if stale or self._has_other_tensors_than(theirs) else checkpoint

    def _has_other_tensors_than(self, config: Mapping[str, Any]) -> bool:
        from reshard.interop.pretrained import CannotBuild, Pretrained

        assert self.twin is not None
        try:
            described = Pretrained.build(config, self.twin.name)
        except CannotBuild:
            return False
        return (described.shapes, described.ties) != (self.twin.shapes, self.twin.ties)

    def as_saved(self, checkpoint: Checkpoint) -> Checkpoint:
        twin, tensors = self.twin, checkpoint.tensors
        assert twin is not None
        present = with_all_names(checkpoint, twin.ties).tensors
        _warn_of("lacks", [name for name in twin.shapes if name not in present and not twin.does_without(name)], twin)
        _warn_of("has beyond", [name for name in tensors if name not in twin.shapes and not twin.overlooks(name)], twin)
        misshapen = [name for name, tensor in tensors.items() if twin.shapes.get(name, tensor.shape) != tensor.shape]
        _warn_of("has other shapes than its config gives for", misshapen, twin)
        dropped = {name for name in tensors if name in twin.shapes and twin.computes(name)}
        for tied in twin.ties:
            names = [name for name in tied if name in tensors]
            if any(twin.setting("is_encoder_decoder").values()):  # where a config may tie what training has not
                names = [name for name in names if tensors[name] is tensors[names[0]]]
            if len(names) > 1:
                advice = "The config ties them: if they were trained apart, set its tie_word_embeddings to False."
                checkpoint = checkpoint.with_values({names[0]: agreed([tensors[n] for n in names], names, advice)})
                dropped.update(names[1:])
        return twin.as_saved(checkpoint.without(dropped))


def _warn_of(relation: str, names: list[str], twin: Pretrained) -> None:
    if names:
        warn(
            f"The folder {relation} {count(len(names), 'tensor')} of {twin.name}: {some(names, 3)}. "
            "transformers will not load it as the model that was saved. Check include=, exclude= and rename=, and that "
            "the config still describes the model."
        )
