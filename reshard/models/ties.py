"""Hugging Face's way to tie an output head: the config says so, and the head is not stored."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint, Entry
from reshard.checkpoint.computed import agreed

HEAD = "lm_head.weight"
TIE = "tie_word_embeddings"
LACKS_HEAD = f"The config has an output layer of its own, and the checkpoint has none. Take it too, or set {TIE}."
_EMBEDDINGS = ("shared.weight", "embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embed_in.weight")


def _named(name: str, ending: str) -> bool:
    return name == ending or name.endswith(f".{ending}")


def tie_setting(checkpoint: Checkpoint) -> object:
    config = checkpoint.config() or {}
    text_config = config.get("text_config")
    nested = text_config.get(TIE) if isinstance(text_config, dict) else None
    return config.get(TIE, nested)


def is_tied(checkpoint: Checkpoint) -> bool:
    """A config without the key has its family's default. transformers 4 leaves it out only where that is true."""
    if (config := checkpoint.config()) is None or (setting := tie_setting(checkpoint)) is False:
        return False
    from reshard.models.families.registry import family_of

    family = family_of(config) if setting is None else None
    return family is None or bool(family.defaults.get(TIE))


def embedding_of(checkpoint: Checkpoint) -> str | None:
    for ending in _EMBEDDINGS:
        if found := [name for name in checkpoint.tensors if _named(name, ending)]:
            return found[0] if len(found) == 1 else None
    return None


def with_all_names(checkpoint: Checkpoint, ties: Iterable[Sequence[str]]) -> Checkpoint:
    """Each tensor that a model ties, under those of its names too that are not stored."""
    added: dict[str, Entry] = {}
    for names in ties:
        if stored := next((name for name in names if name in checkpoint.tensors), None):
            entry = Entry((), checkpoint.tensors[stored], checkpoint.origin(stored))
            added |= {name: entry for name in names if name not in checkpoint.entries}
    return replace(checkpoint, entries={**checkpoint.entries, **added})


def with_tied_head(checkpoint: Checkpoint, head: str = HEAD) -> Checkpoint:
    """Add the head under the name ``head``, if the config implies one that is not stored."""
    if not _named(head, HEAD) or any(_named(name, HEAD) for name in checkpoint.names):
        return checkpoint
    if not is_tied(checkpoint) or (embedding := embedding_of(checkpoint)) is None:
        return checkpoint
    return checkpoint.with_values({head: checkpoint.tensors[embedding]})


def without_tied_head(checkpoint: Checkpoint) -> Checkpoint:
    """Leave out a head that the config ties. Where the source stores both, they are compared as they are read."""
    heads = [name for name in checkpoint.tensors if _named(name, HEAD)]
    if len(heads) != 1 or tie_setting(checkpoint) is not True or (embedding := embedding_of(checkpoint)) is None:
        return checkpoint
    head, table = checkpoint.tensors[heads[0]], checkpoint.tensors[embedding]
    if head is not table:
        if (checkpoint.config() or {}).get("is_encoder_decoder"):  # T5's config says tied even where it is not
            return checkpoint
        advice = f"The {CONFIG} ties them: if they were trained apart, set its tie_word_embeddings to false."
        checkpoint = checkpoint.with_values({embedding: agreed((table, head), (embedding, heads[0]), advice)})
    return checkpoint.without(heads)
