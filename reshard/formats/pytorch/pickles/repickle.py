"""Writes plain values and inert nodes as a pickle, without the classes that it names.

The protocol is 2, the only one that ``torch.load(weights_only=True)`` takes.
"""

from __future__ import annotations

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from reshard.errors import InvalidError
from reshard.formats.pytorch.pickles.inert import Global, Inert, PersistentId, Size

Translate = Callable[[Any], object]  # from any other value to one that can be written

_ATOMS = frozenset({type(None), bool, int, float})
_SMALL_TUPLES = (pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
_CALLS: dict[type, Callable[[Any], Inert]] = {
    Size: lambda size: Global("torch", "Size")(tuple(size)),
    bytes: lambda data: Global("_codecs", "encode")(data.decode("latin1"), "latin1"),
    bytearray: lambda data: Global("builtins", "bytearray")(bytes(data)),
    complex: lambda number: Global("builtins", "complex")(number.real, number.imag),
    set: lambda items: Global("builtins", "set")(_in_order(items)),
    frozenset: lambda items: Global("builtins", "frozenset")(_in_order(items)),
    Counter: lambda counts: Global("collections", "Counter")(dict(counts)),
}


def refuse(value: object) -> object:
    raise InvalidError(f"A value of type {type(value).__name__} cannot be written for torch. Leave its entry out.")


def dump_inert(value: object, translate: Translate = refuse) -> bytes:
    """Shared parts stay shared, and cycles stay cycles. Equal input gives equal bytes."""
    pickler = Pickler(translate)
    pickler.add(value)
    return pickler.finish()


def _in_order(items: Iterable[Any]) -> list[Any]:
    """A set's own order changes from run to run."""
    return sorted(items, key=repr)


def _atom(value: float | None) -> bytes:
    if value is None:
        return pickle.NONE
    if isinstance(value, bool):
        return pickle.NEWTRUE if value else pickle.NEWFALSE
    if isinstance(value, float):
        return pickle.BINFLOAT + struct.pack(">d", value)
    if 0 <= value < 256:
        return pickle.BININT1 + value.to_bytes()
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + value.to_bytes(4, "little", signed=True)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    length = pickle.LONG1 + len(data).to_bytes() if len(data) < 256 else pickle.LONG4 + struct.pack("<i", len(data))
    return length + data


def _key(node: object) -> object:
    """The memo knows text and globals by their value, and all else by its identity."""
    return node if type(node) is str or type(node) is Global else id(node)


class Pickler:
    """Between nodes, a caller may add opcodes of its own to ``out``."""

    def __init__(self, translate: Translate = refuse) -> None:
        self.out = bytearray(pickle.PROTO + b"\2")
        self._translate = translate
        self._memo: dict[object, bytes] = {}  # the opcode that recalls a node
        self._kept: list[object] = []  # so that no identity is used twice

    def add(self, node: object) -> None:
        """Put a node on the loader's stack."""
        # Each generator writes one node and yields its children, so depth costs no recursion.
        pending = [iter((node,))]
        while pending:
            for child in pending[-1]:
                if (children := self._start(child)) is not None:
                    pending.append(children)
                    break
            else:
                pending.pop()

    def recall(self, node: object) -> bytes:
        """The opcode that fetches a node from the loader's memo. A new node is first put there."""
        if (key := _key(node)) not in self._memo:
            self.add(node)
            self.out += pickle.POP
        return self._memo[key]

    def remember(self, node: object) -> int:
        """Like ``recall``, but gives only the node's number in the memo."""
        return int.from_bytes(self.recall(node)[1:], "little")

    def finish(self) -> bytes:
        self.out += pickle.STOP
        return bytes(self.out)

    def _start(self, node: Any) -> Iterator[Any] | None:
        """Write a node, or return the generator that will."""
        kind = type(node)
        if kind in _ATOMS:
            self.out += _atom(node)
            return None
        key = _key(node)
        if recall := self._memo.get(key):
            self.out += recall
            return None
        if kind is str:
            data = node.encode("utf-8", "surrogatepass")
            self.out += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
            self._put(key, node)
            return None
        return self._write(key, node, kind)

    def _put(self, key: object, node: object) -> None:
        if recall := self._memo.get(key):  # the node holds itself, and was written on the way: keep that one
            self.out += pickle.POP + recall
            return
        number = len(self._memo)
        put, get = (pickle.BINPUT, pickle.BINGET) if number < 256 else (pickle.LONG_BINPUT, pickle.LONG_BINGET)
        index = number.to_bytes(1 if number < 256 else 4, "little")
        self.out += put + index
        self._memo[key] = get + index
        self._kept.append(node)

    def _write(self, key: object, node: Any, kind: type) -> Iterator[Any]:
        if kind is Inert:
            yield from self._inert(key, node)
            return
        if kind is list or kind is dict or kind is OrderedDict:
            if kind is OrderedDict:
                yield Global("collections", "OrderedDict")()
            else:
                self.out += pickle.EMPTY_LIST if kind is list else pickle.EMPTY_DICT
            self._put(key, node)
            items, pairs = (node, ()) if kind is list else ((), node.items())
            yield from self._fill(items, pairs, getattr(node, "state", None))
            return
        if kind is tuple:
            self.out += pickle.MARK * (len(node) > 3)
            yield from node
            self.out += pickle.TUPLE if len(node) > 3 else _SMALL_TUPLES[len(node)]
        elif kind is Global and "." not in node.name:
            module = "__builtin__" if node.module == "builtins" else node.module
            self.out += pickle.GLOBAL + f"{module}\n{node.name}\n".encode()
        elif kind is Global:
            outer, _, name = node.name.rpartition(".")
            yield Global("builtins", "getattr")(Global(node.module, outer), name)
        elif kind is PersistentId:
            yield node.content
            self.out += pickle.BINPERSID
        else:
            yield _CALLS.get(kind, self._translate)(node)
        self._put(key, node)

    def _inert(self, key: object, node: Inert) -> Iterator[Any]:
        yield node.maker
        yield node.args
        if node.kwargs is None:
            self.out += pickle.REDUCE if node.called else pickle.NEWOBJ
        else:
            yield node.kwargs
            self.out += pickle.NEWOBJ_EX
        written = key in self._memo
        self._put(key, node)
        if not written:
            yield from self._fill(node.list_items, node.dict_items, node.state)

    def _fill(self, items: Any, pairs: Any, state: object) -> Iterator[Any]:
        if items:
            self.out += pickle.MARK
            yield from items
            self.out += pickle.APPENDS
        if pairs:
            self.out += pickle.MARK
            yield from chain.from_iterable(pairs)
            self.out += pickle.SETITEMS
        if state is not None:
            yield state
            self.out += pickle.BUILD
