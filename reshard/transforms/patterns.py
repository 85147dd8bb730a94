"""Name patterns whose captures fill other patterns."""

import re
from collections.abc import Mapping

from reshard.errors import InvalidError

Captures = Mapping[str, str]

_HOLE = re.compile(r"(\*+|\{\w+(?:,\s*\w+)*\})")


class Pattern:
    """``*`` is any text, ``{layer}`` is a number, ``{weight,bias}`` is one of those words; all else is literal.

    Another pattern takes the first ``*`` for its first ``*``, and braces by their content.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        parts = _HOLE.split(text)
        self._literals = parts[::2]
        self.stars = 0
        self._holes: list[str] = []
        groups = []
        for hole in parts[1::2]:
            if hole.startswith("*"):
                self._holes.append(f"*{self.stars}")
                self.stars += 1
                groups.append("(.*?)")
            else:
                words = [word.strip() for word in hole[1:-1].split(",")]
                self._holes.append("{" + ",".join(sorted(words)) + "}")
                groups.append(f"({'|'.join(words)})" if len(words) > 1 else "([0-9]{1,18})")
        self.holes = frozenset(self._holes)
        self._regex = re.compile(_woven([re.escape(literal) for literal in self._literals], groups), re.DOTALL)

    def match(self, name: str) -> Captures | None:
        if (match := self._regex.fullmatch(name)) is None:
            return None
        found = list(zip(self._holes, match.groups(), strict=True))
        captures = dict(found)
        return captures if all(captures[hole] == text for hole, text in found) else None

    def fill(self, captures: Captures) -> str:
        return _woven(self._literals, [captures[hole] for hole in self._holes])

    def check_fills(self, other: "Pattern") -> None:
        """Refuse a pattern that this one's captures cannot fill, or could in several ways."""
        if other.stars not in (0, self.stars):
            raise InvalidError(
                f"{self} has {self.stars} * and {other} has {other.stars}, so it is unclear what each stands for. "
                "Give both the same number."
            )
        if unknown := other.holes - self.holes:
            raise InvalidError(f"{other} uses {min(unknown)}, which {self} does not capture. Write it in both.")

    def __str__(self) -> str:
        return repr(self.text)


def _woven(literals: list[str], fillers: list[str]) -> str:
    return "".join(literal + filler for literal, filler in zip(literals, [*fillers, ""], strict=True))
