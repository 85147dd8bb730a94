"""What the usual names suggest about a tensor's place in a model."""

import re
from collections.abc import Iterator

EMBEDDINGS = frozenset({"embed_tokens", "tok_embeddings", "wte", "word_embeddings"})
HEADS = frozenset({"lm_head", "output", "output_layer"})
MEGATRON_EMBEDDING = "embedding.word_embeddings.weight"
EXTRA_STATE = "_extra_state"  # torch's key for what a module saves beside its tensors
_TOWER = re.compile(r"\.(vis(?:ion|ual)|audio)\w*\.")


def tower_of(name: str) -> str | None:
    """The part of a multimodal model that a name lies in, unless that is the text model."""
    match = _TOWER.search(f".{name}")
    return match and ("audio" if match[1] == "audio" else "vision")


def module_of(name: str) -> tuple[str, str]:
    """``mlp.`` and ``up_proj`` for ``mlp.up_proj.weight``. A bare parameter stands for its own module."""
    path, _, last = name.rpartition(".")
    parent, dot, module = (path if last in ("weight", "bias") else name).rpartition(".")
    return parent + dot, module


def enclosing(name: str) -> Iterator[str]:
    """The prefixes of the modules around a name, from the nearest: ``a.b.``, ``a.`` and the empty one for ``a.b.c``."""
    while "." in name:
        name = name.rpartition(".")[0]
        yield f"{name}."
    yield ""


def prefixes_of(name: str) -> Iterator[str]:
    """The same, from the outermost."""
    return reversed(list(enclosing(name)))


def unnumbered(name: str) -> str:
    """One spelling for a tensor of each layer and expert, so that the user is told of it once."""
    return re.sub(r"\.\d+(?=\.)", ".*", name)
