"""Reads a pickle without running it.

Nothing that a pickle names is imported or called: Python's own containers are built here, and all else stays inert.
The standard unpickler will not do even with ``find_class`` replaced. Six bytes make it allocate gigabytes for its
memo, and a nested tuple as a dict's key makes it hash for years or overflow the stack.
Here, time and memory grow in line with the pickle's size.
"""

from __future__ import annotations

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from reshard.errors import damaged, parsing
from reshard.formats.pytorch.pickles.inert import Global, Inert, PersistentId, Size
from reshard.storage.blob import Blob
from reshard.text import format_size

MAX_UNBOUNDED_BYTES = 256 << 20  # of a pickle, or of compressed metadata, whose length is not recorded
_CUT_SHORT = "is cut short: it ends inside a pickle"
_MAX_KEY_DEPTH = 32
_MAX_NAME_LENGTH = 1024
_INT32, _UINT32, _DOUBLE = struct.Struct("<i"), struct.Struct("<I"), struct.Struct(">d")

Resolve = Callable[[Any], object]  # from a persistent id to what stands for it


def load_inert(data: bytes, file: str = "The file", resolve: Resolve = PersistentId) -> Any:
    """A pickle as plain containers and inert nodes. Raises ``DamagedError`` if it is malformed."""
    with parsing(file, "a whole pickle"):
        try:
            return InertUnpickler(data, resolve).run()
        except EOFError:
            raise damaged(file, _CUT_SHORT) from None


def load_inert_at(blob: Blob, start: int, resolve: Resolve = PersistentId) -> tuple[Any, int]:
    """The pickle that starts at a byte of a blob, and where it ends."""
    wanted = 4096
    with parsing(blob.name, "a whole pickle"):
        while wanted <= MAX_UNBOUNDED_BYTES:
            unpickler = InertUnpickler(blob.read(start, min(wanted, blob.size - start)), resolve)
            try:
                return unpickler.run(), start + unpickler.position
            except EOFError:
                if start + wanted >= blob.size:
                    raise damaged(blob.name, _CUT_SHORT) from None
            wanted *= 4
    raise damaged(blob.name, f"has a pickle that does not end within {format_size(MAX_UNBOUNDED_BYTES)}")


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _python2_text(data: bytes) -> str | bytes:
    """Python 2 had one type for text and bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _long(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


# Opcodes that are followed by a length and that many bytes: the width of the length, and what the bytes become.
_COUNTED: dict[bytes, tuple[int, Callable[[bytes], object]]] = {
    pickle.SHORT_BINUNICODE: (1, _text),
    pickle.BINUNICODE: (4, _text),
    pickle.BINUNICODE8: (8, _text),
    pickle.SHORT_BINBYTES: (1, bytes),
    pickle.BINBYTES: (4, bytes),
    pickle.BINBYTES8: (8, bytes),
    pickle.BYTEARRAY8: (8, bytearray),
    pickle.SHORT_BINSTRING: (1, _python2_text),
    pickle.BINSTRING: (4, _python2_text),
    pickle.LONG1: (1, _long),
    pickle.LONG4: (4, _long),
}
_CONSTANTS: dict[bytes, object] = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False}
_SIMPLE_KEYS = frozenset({str, bytes, float, bool, type(None), Inert, Global})  # hashed in one step, or only once


class InertUnpickler:
    def __init__(self, data: bytes, resolve: Resolve = PersistentId) -> None:
        self.data, self.position = data, 0
        self._resolve = resolve
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.skipped_slots = 0  # of the memo, by ``after_build``
        self._allowance = 16 * len(data) + (1 << 16)  # of elements to copy or hash: the memo lets a pickle repeat both

    def run(self) -> Any:
        """Handles the most frequent opcodes in place, as the metadata of a large checkpoint has millions."""
        data, stack, position = self.data, self.stack, 0
        push, pop = stack.append, stack.pop
        memo = self.memo
        try:
            while True:
                op = data[position]
                position += 1
                if op == 0x94:  # MEMOIZE
                    memo[len(memo) + self.skipped_slots] = stack[-1]
                elif op == 0x68:  # BINGET
                    push(memo[data[position]])
                    position += 1
                elif op == 0x6A:  # LONG_BINGET
                    push(memo[_UINT32.unpack_from(data, position)[0]])
                    position += 4
                elif op == 0x4B:  # BININT1
                    push(data[position])
                    position += 1
                elif op == 0x4D:  # BININT2
                    push(data[position] | data[position + 1] << 8)
                    position += 2
                elif op == 0x28:  # MARK
                    self.marks.append(len(stack))
                elif op == 0x29:  # EMPTY_TUPLE
                    push(())
                elif op == 0x7D:  # EMPTY_DICT
                    push({})
                elif op == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif op == 0x86:  # TUPLE2
                    last = pop()
                    stack[-1] = (stack[-1], last)
                elif op == 0x81:  # NEWOBJ
                    args = pop()
                    stack[-1] = _made(stack[-1], args, False)
                elif op == 0x52:  # REDUCE
                    args = pop()
                    stack[-1] = self._call(stack[-1], args)
                elif op == 0x62:  # BUILD
                    state = pop()
                    stack[-1].state = state  # only an inert object and an OrderedDict can take it
                    position = self.after_build(position)
                elif op == 0x75:  # SETITEMS
                    self._set_items(self._pop_to_mark())
                elif op == 0x4A:  # BININT
                    push(_INT32.unpack_from(data, position)[0])
                    position += 4
                elif op == 0x71:  # BINPUT
                    memo[data[position]] = stack[-1]
                    position += 1
                elif op == 0x72:  # LONG_BINPUT
                    memo[_UINT32.unpack_from(data, position)[0]] = stack[-1]
                    position += 4
                else:
                    self.position = position
                    if op == 0x2E:  # STOP
                        [value] = stack
                        return value
                    self._step(data[position - 1 : position])
                    position = self.position
        except (IndexError, struct.error):
            if position + 4 > len(data):
                raise EOFError from None
            raise

    def after_build(self, position: int) -> int:
        """Where to go on once an object has its state. A subclass may take the opcodes that follow in its own way."""
        return position

    def _step(self, op: bytes) -> None:
        stack = self.stack
        if op in _COUNTED:
            width, make = _COUNTED[op]
            stack.append(make(self._take(int.from_bytes(self._take(width), "little"))))
            return
        if op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
            return
        match op:
            case pickle.TUPLE:
                stack.append(tuple(self._pop_to_mark()))
            case pickle.TUPLE3:
                stack.append(tuple(self._pop(3)))
            case pickle.EMPTY_LIST:
                stack.append([])
            case pickle.APPENDS | pickle.APPEND:
                self._append(self._pop_to_mark() if op == pickle.APPENDS else self._pop(1))
            case pickle.BINPERSID:
                stack.append(self._resolve(stack.pop()))
            case pickle.BINFLOAT:
                stack.append(_DOUBLE.unpack(self._take(8))[0])
            case pickle.SETITEM:
                self._set_items(self._pop(2))
            case pickle.GLOBAL:
                stack.append(_checked_global(self._line(), self._line()))
            case pickle.STACK_GLOBAL:
                stack.append(_checked_global(*self._pop(2)))
            case pickle.PROTO | pickle.FRAME:
                self._take(1 if op == pickle.PROTO else 8)
            case pickle.EMPTY_SET:
                stack.append(set())
            case pickle.ADDITEMS:
                items = self._keys(self._pop_to_mark())
                set.update(stack[-1], items)
            case pickle.FROZENSET:
                stack.append(frozenset(self._keys(self._pop_to_mark())))
            case pickle.NEWOBJ_EX:
                maker, args, kwargs = self._pop(3)
                stack.append(_made(maker, args, False))
                stack[-1].kwargs = kwargs
            case pickle.OBJ:
                maker, *args = self._pop_to_mark()
                stack.append(_made(maker, tuple(args), bool(args)))
            case pickle.INT | pickle.LONG:
                line = self._line().removesuffix("L")
                stack.append(line == "01" if line in ("00", "01") else int(line))
            case pickle.POP:
                stack.pop()
            case pickle.POP_MARK:
                self._pop_to_mark()
            case pickle.DUP:
                stack.append(stack[-1])
            case _:
                raise ValueError(f"byte {self.position - 1:,} is no opcode of a binary pickle")

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise EOFError
        return self.data[start : self.position]

    def _line(self) -> str:
        end = self.data.find(b"\n", self.position)
        return self._take((len(self.data) if end < 0 else end) + 1 - self.position)[:-1].decode()

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def _append(self, items: list[Any]) -> None:
        target = self.stack[-1]
        list.extend(vars(target).setdefault("list_items", []) if type(target) is Inert else target, items)

    def _set_items(self, items: list[Any]) -> None:
        target = self.stack[-1]
        pairs = zip(self._keys(items[::2]), items[1::2], strict=True)
        if type(target) is Inert:
            vars(target).setdefault("dict_items", []).extend(pairs)
        elif type(target) in (dict, OrderedDict):
            expected = len(target) + len(items) // 2
            target.update(pairs)
            if len(target) != expected:
                raise ValueError("a dict has the same key twice")
        else:
            raise TypeError(f"a {type(target).__name__} is used as a dict")

    def _spend(self, elements: int) -> None:
        self._allowance -= elements
        if self._allowance < 0:
            raise ValueError("it repeats its own parts more than any real pickle does")

    def _keys(self, keys: Any, depth: int = 0) -> Any:
        """``keys``, once it is certain that they can be hashed in good time."""
        if _SIMPLE_KEYS.issuperset(map(type, keys)):
            return keys
        if depth > _MAX_KEY_DEPTH:
            raise ValueError(f"a key is nested more than {_MAX_KEY_DEPTH} deep")
        for key in keys:
            if isinstance(key, tuple | frozenset):
                self._spend(len(key))
                self._keys(key, depth + 1)
            elif isinstance(key, int):
                self._spend(key.bit_length() // 64)
        return keys

    def _copied(self, items: Iterable[Any]) -> list[Any]:
        copy = list(items)
        self._spend(len(copy))
        return copy

    def _call(self, maker: Any, args: Any) -> object:
        """Build what one of Python's own types would, if the arguments are the ones that it pickles."""
        match (maker.module, maker.name) if type(maker) is Global else None, args:
            case ("torch", "Size"), [tuple(lengths)]:
                self._spend(len(lengths))
                return Size(map(int.__index__, lengths))
            case ("collections", "OrderedDict"), []:
                return OrderedDict()
            case ("collections", "OrderedDict"), [list(pairs)]:  # from Python 2
                self._keys([key for key, _ in self._copied(pairs)])
                return OrderedDict(pairs)
            case ("collections", "Counter"), [dict(counts)]:
                return Counter({key: counts[key] for key in self._keys(self._copied(counts))})
            case ("_codecs", "encode"), [str(text), "latin1"]:  # how protocol 2 spells bytes
                self._spend(len(text))
                return text.encode("latin1")
            case ("builtins", "bytes" | "bytearray" as kind), [] | [bytes()]:
                self._spend(sum(map(len, args)))
                return bytes(*args) if kind == "bytes" else bytearray(*args)
            case ("builtins", "set" | "frozenset" as kind), [list(items)]:
                return (set if kind == "set" else frozenset)(self._keys(self._copied(items)))
            case ("builtins", "complex"), [float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ("builtins", "getattr"), [Global(module, outer), str(name)]:  # how protocol 2 names a nested class
                return _checked_global(module, f"{outer}.{name}")
        return _made(maker, args, True)


def _made(maker: object, args: object, called: bool) -> Inert:
    if not isinstance(maker, (Global, Inert)) or type(args) is not tuple:
        raise TypeError(f"a {type(maker).__name__} is called with a {type(args).__name__}")
    return Inert(maker, args, called)


def _checked_global(module: str, name: str) -> Global:
    if len(module) + len(name) > _MAX_NAME_LENGTH or not str.isprintable(module + name):
        raise ValueError("it names a global that cannot exist")
    return Global("builtins" if module == "__builtin__" else module, name)
