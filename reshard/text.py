"""Words for people: sizes, counts, lists and suggestions."""

import difflib
import re
import reprlib
from collections.abc import Iterable

_NUMBER = re.compile(r"([0-9]{1,18})")
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(text: str) -> int | None:
    """Bytes in ``5GB`` (powers of 1000), ``256MiB`` (powers of 1024) or ``4096``; None if it is no size."""
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if match is None:
        return None
    number, unit, binary = match.groups("")
    return int(float(number) * (1024 if binary else 1000) ** _UNITS[unit])


def format_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts ``layers.2`` before ``layers.10``."""
    parts: list[str | int] = _NUMBER.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - limit:,} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def suggest(wanted: str, names: Iterable[str], limit: int = 5) -> str:
    """A sentence with the names that the user may have meant, or else the first few. It has a leading space."""
    known = list(dict.fromkeys(names))
    stem = wanted.strip("*")
    near = [name for name in known if stem and stem in name][:3] or difflib.get_close_matches(stem, known[:20_000], 3)
    if near:
        return f" Did you mean {' or '.join(map(repr, near))}?"
    return f" There are: {some(map(repr, known), limit)}." if known else ""


_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 3, 80, 80


def brief(value: object) -> str:
    """A value on one short line."""
    try:
        return " ".join(_BRIEF.repr(value).splitlines())
    except ValueError:  # Python will not print an integer of thousands of digits
        return f"<{type(value).__name__}>"


def printable(text: str) -> str:
    """Spell out control characters, so that text from a checkpoint cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
