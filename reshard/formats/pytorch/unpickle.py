"""Reads a pickle without running it.

Nothing that a pickle names is imported or called. Python's own containers are built by the functions below;
every other global becomes an ``Inert`` class, which only remembers what the pickle did with it.
"""

from __future__ import annotations

import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, ClassVar, NamedTuple, Self, TypeGuard


class Inert:
    """What a pickle made from an unknown global. The global itself is a subclass, with its ``module`` and ``name``."""

    module: ClassVar[str]
    name: ClassVar[str]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    called = False  # by REDUCE; otherwise made by NEWOBJ
    state: Any = None
    list_items: tuple[Any, ...] | list[Any] = ()
    dict_items: tuple[Any, ...] | list[tuple[Any, Any]] = ()

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        self = object.__new__(cls)
        self.args, self.kwargs = args, kwargs
        return self

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Iterable[Any]) -> None:
        vars(self).setdefault("list_items", []).extend(items)

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("dict_items", []).append((key, value))

    def __repr__(self) -> str:
        return f"<{global_name(self)}>"


def is_global(node: object) -> TypeGuard[type[Inert]]:
    """Whether ``node`` is a class, function or constant that the pickle named, and not something made from one."""
    return isinstance(node, type) and issubclass(node, Inert)


def global_name(node: object) -> str | None:
    """``module.name`` of an inert global, or of the global that made an inert object; None for anything else."""
    return f"{node.module}.{node.name}" if isinstance(node, Inert) or is_global(node) else None


def inert_global(module: str, name: str) -> type[Inert]:
    return type("Inert", (Inert,), {"module": module, "name": name})


def fields(node: Inert) -> dict[str, Any]:
    """An object's attributes, from its ``__dict__`` and its slots."""
    parts = node.state if isinstance(node.state, tuple) else (node.state,)
    return {key: value for part in parts for key, value in (part or {}).items()}


class Size(tuple[int, ...]):
    """A ``torch.Size``."""

    __slots__ = ()


class PersistentId(NamedTuple):
    """A reference to data outside the pickle: for torch, a storage."""

    content: Any


class _Builder(NamedTuple):
    """A function of ours in a wrapper on which a pickle cannot set attributes."""

    build: Callable[..., object]

    def __call__(self, *args: Any) -> object:
        return self.build(*args)


def _bytes(data: object = b"", encoding: str = "latin1") -> bytes:
    """Protocol 2 spells bytes as text. A number, which would allocate that many bytes, is refused."""
    if isinstance(data, str) and encoding in ("latin1", "latin-1"):
        return data.encode("latin1")
    if isinstance(data, bytes | list):
        return bytes(data)
    raise ValueError("bytes made of something else")


_BUILDERS = {
    ("builtins", "set"): _Builder(set),
    ("builtins", "frozenset"): _Builder(frozenset),
    ("builtins", "complex"): _Builder(complex),
    ("builtins", "bytes"): _Builder(_bytes),
    ("builtins", "bytearray"): _Builder(lambda *args: bytearray(_bytes(*args))),
    ("_codecs", "encode"): _Builder(_bytes),
    ("collections", "OrderedDict"): _Builder(OrderedDict),
    ("collections", "Counter"): _Builder(Counter),
    ("torch", "Size"): _Builder(Size),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = "builtins" if module == "__builtin__" else module
        if (module, name) == ("builtins", "getattr"):
            return _Builder(_attribute)
        return _BUILDERS.get((module, name)) or inert_global(module, name)

    def persistent_load(self, content: Any) -> PersistentId:
        return PersistentId(content)


def _attribute(owner: object, name: str) -> object:
    """Protocol 2 names a nested class as an attribute of the outer one."""
    if is_global(owner) and isinstance(name, str):
        return inert_global(owner.module, f"{owner.name}.{name}")
    return inert_global("builtins", "getattr")(owner, name)


def load_inert(data: bytes | BinaryIO) -> Any:
    """The next pickle, as plain containers and inert objects. Raises ValueError or EOFError if it is malformed."""
    try:
        return _Unpickler(io.BytesIO(data) if isinstance(data, bytes) else data, encoding="utf-8").load()
    except pickle.UnpicklingError as error:
        raise ValueError(str(error)) from None
