"""What a finished work unit leaves behind: for the leader of its team, and for a run that resumes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
from zlib_ng.zlib_ng import crc32

from reshard.engine.checksums import Fragment
from reshard.engine.writer import Written


class Unchecked(NamedTuple):
    """What one unit read of a checksum block, in a form that can go to another process."""

    block: int  # among the plan's divided blocks
    tensor: str
    fragments: list[Fragment]


class Receipt(msgspec.Struct, array_like=True):
    """Of one unit. It is a line of the journal, behind its own CRC."""

    unit: int
    written: Written
    unchecked: list[Unchecked]

    def line(self) -> bytes:
        text = msgspec.json.encode(self)
        return b"%08x%s" % (crc32(text), text)

    @staticmethod
    def parse(lines: Iterable[bytes]) -> Iterator[Receipt]:
        """Passes over the line that a crash has cut short."""
        whole = (line[8:] for line in lines if line[:8] == b"%08x" % crc32(line[8:]))
        return (msgspec.json.decode(text, type=Receipt) for text in whole if text)
