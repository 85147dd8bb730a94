"""Reads a large ``.metadata`` without making objects for each chunk, and with nothing run.

Nearly all of it is two runs of records. Like tensors are described by the same bytes, which are read only once. The
places of the items differ only in a few operands, which a pattern takes straight into columns. All else goes through
the inert unpickler, opcode by opcode.
"""

from __future__ import annotations

import pickle
import re
from array import array
from bisect import bisect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from reshard.formats.pytorch.dcp.metadata_places import INDEX, STORAGE_INFO, TENSOR, Places, hashable
from reshard.formats.pytorch.pickles.inert import Global, Inert
from reshard.formats.pytorch.pickles.unpickle import InertUnpickler, load_inert

_SIZE = Global("torch", "Size")
_PLACE_WORDS = {INDEX, STORAGE_INFO, _SIZE, (), "fqn", "index", "offset", "relative_path", "length"}
_FRAME = re.compile(rb"\x95...\0{5}", re.DOTALL)  # may stand anywhere, and means nothing
_ENTRY_END = re.compile(rb"ub(?<=[ea]ub)")  # of the list of chunks, and of the object around it
_NEW_TEXT = re.compile(rb"(\x8c.|X....)([ -~]{0,255}?)(?:\x94|r(...\0))", re.DOTALL)  # in ASCII, as is usual
_GETS = pickle.BINGET + pickle.LONG_BINGET
_NEVER, _RECALLED, _INTEGER = rb"(?!)", rb"h.|j....", rb"(?:K.|M..|J....|\x8a\x05.{5})"
_COUNT = (  # an integer that is not negative. The byte before its operand gives the width
    rb"(?:[KMJ]|\x8a[\x05\x06\x08])"
    rb"((?<=K).|(?<=M)..|(?:(?<=J).{3}|(?<=\x05).{4}|(?<=\x06).{5}|(?<=\x08).{7})[\0-\x7f])"
)


def load_metadata(data: bytes, file: str) -> tuple[Any, Places]:
    """The pickle's object, and the places that were taken out of its ``storage_data``."""
    with suppress(Exception):  # load_inert then reads it, or says what is wrong
        return skim(data)
    return load_inert(data, file), Places()


def skim(data: bytes) -> tuple[Any, Places]:
    skimmer = _Skimmer(data)
    metadata = skimmer.run()
    if any(owner is not metadata.state["storage_data"] for owner in skimmer.owners_of_places):
        raise ValueError("places lie outside storage_data")
    return metadata, skimmer.places


class _Memo(dict[int, Any]):
    """Keeps runs of skipped slots in little space, for the few that are recalled."""

    def __init__(self) -> None:
        self.firsts = array("q")
        self.runs: list[Sequence[Any]] = []

    def __missing__(self, slot: int) -> Any:
        if not (after := bisect(self.firsts, slot)):
            raise KeyError(slot)
        return self.runs[after - 1][slot - self.firsts[after - 1]]


class _Skimmer(InertUnpickler):
    memo: _Memo

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.memo, self.places = _Memo(), Places()
        self.owners_of_places: list[object] = []
        self._entries: dict[bytes, tuple[Inert, list[Any]]] = {}  # by their bytes, with what they put into the memo
        self._entry_end = 0
        self._new_entry = b"", 0, 0  # its bytes, its first slot, and the height of the stack with it on top

    @property
    def _next_slot(self) -> int:
        return len(self.memo) + self.skipped_slots

    def after_build(self, position: int) -> int:
        name = getattr(self.stack[-1], "name", None)
        if name == TENSOR.name and position >= self._entry_end:
            return self._take_entries(position)
        if name == STORAGE_INFO.name and self.marks and (len(self.stack) - self.marks[-1]) % 2 == 0:
            return self._take_places(position)
        return position

    def _take_entries(self, position: int) -> int:
        """Note the entry that ends here, and take those after it for as long as they repeat known ones."""
        data, memo = self.data, self.memo
        body, first, height = self._new_entry
        if position == self._entry_end and len(self.stack) == height:
            self._entries[body] = self.stack[-1], [memo[slot] for slot in range(first, self._next_slot)]
        self._new_entry = b"", 0, 0
        while (start := self._take_name(position)) > position:
            end = _ENTRY_END.search(data, start)
            position = self._entry_end = end.end() if end else len(data)
            body = _FRAME.sub(b"", data[start:position])
            if (known := self._entries.get(body)) is None:
                self._new_entry = body, self._next_slot, len(self.stack) + 1
                return start
            self.stack.append(known[0])
            memo.firsts.append(self._next_slot)
            memo.runs.append(known[1])
            self.skipped_slots += len(known[1])
        return position

    def _take_name(self, position: int) -> int:
        if not (match := _NEW_TEXT.match(self.data, position)):
            return position
        length, text, slot = match.groups()
        if int.from_bytes(length[1:], "little") != len(text):
            return position
        self.stack.append(text.decode())
        self.memo[int.from_bytes(slot, "little") if slot else self._next_slot] = self.stack[-1]
        return match.end()

    def _take_places(self, start: int) -> int:
        match_place, name_of, corner_of, file_of = self._place_readers
        data, memo, slot, position = self.data, self.memo, self._next_slot, start
        add_row, number = self.places.rows.extend, int.from_bytes
        while match := match_place(data, position):
            name, made, recalled, file, offset, length = match.groups()
            (name, new_text), (corner, slots) = name_of(name), corner_of(made or recalled)
            if new_text:  # the rank's next chunk of this tensor will recall it
                memo.firsts.append(slot + 2)
                memo.runs.append(new_text)
                slot += 1
            slot += slots
            add_row((name, corner, file_of(file), number(offset, "little"), number(length, "little"), 0))
            position = match.end()
        if position > start:
            self.owners_of_places.append(self.stack[self.marks[-1] - 1])
            self.skipped_slots = slot - len(memo)
        return position

    @cached_property
    def _place_readers(self) -> tuple[Callable[..., Any], ...]:
        """Finds the operands of a place, and numbers them."""
        memo, places = self.memo, self.places
        counted = self.data[1] >= 4  # an older protocol gives the number of each slot that it fills

        def recall(opcodes: bytes) -> Any:
            return hashable(memo[int.from_bytes(opcodes[1:], "little")])

        def name(opcodes: bytes) -> tuple[int, tuple[str, ...]]:
            """Also gives what it puts into the memo."""
            is_new = opcodes[0] not in _GETS
            text = opcodes[2:-1].decode() if is_new else recall(opcodes)
            if type(text) is not str or (is_new and opcodes[1] != len(opcodes) - 3):
                raise ValueError("a name is no text")
            return places.names[text], (text,) * is_new

        def corner(opcodes: bytes | None) -> tuple[int, int]:
            """Also counts the place's slots: two objects, their dicts, and the parts of a new size."""
            if not opcodes or opcodes[0] in _GETS:
                return places.corners[opcodes and recall(opcodes)], 4 * counted
            offsets = hashable(load_inert(opcodes + b"."))
            return places.corners[offsets], 7 if offsets else 6

        file = cache(lambda opcodes: places.files[recall(opcodes)])
        return _place_pattern(memo, counted).match, cache(name), cache(corner), file


def _place_pattern(memo: dict[int, Any], counted: bool) -> re.Pattern[bytes]:
    """A ``MetadataIndex`` and its ``_StorageInfo``, whose classes and attribute names come from the memo."""
    recall = dict.fromkeys(_PLACE_WORDS, _NEVER)
    for slot, node in memo.items():
        if (type(node) in (str, Global) or (type(node) is tuple and not node)) and node in recall:
            short = rb"|h\x%02x" % slot if slot < 256 else b""
            recall[node] = b"(?:j%b%b)" % (re.escape(slot.to_bytes(4, "little")), short)

    def instance(maker: Global, attributes: bytes) -> bytes:
        put = rb"\x94" if counted else rb"(?:q.|r....)?"
        return rb"%b(?:\)|%b)\x81%b}%b\(%bub" % (recall[maker], recall[()], put, put, attributes)

    text = rb"\x8c.[^\x94]{0,255}\x94" if counted else _NEVER
    size = rb"%b(\)|\(?%b{1,64}[\x85-\x87t]\x94)\x85\x94R\x94" % (recall[_SIZE], _INTEGER) if counted else b"(?!)()"
    key = rb"%b(%b|%b)%b(?:%b|N)" % (recall["fqn"], text, _RECALLED, recall["index"], _INTEGER)
    key += rb"(?:%b(?:%b|(%b)))?" % (recall["offset"], size, _RECALLED)
    place = rb"%b(%b)" % (recall["relative_path"], _RECALLED) + recall["offset"] + _COUNT + recall["length"] + _COUNT
    return re.compile(instance(INDEX, key) + instance(STORAGE_INFO, place), re.DOTALL)
