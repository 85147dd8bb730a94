"""The manual's examples. tests/test_manual_pages.py finds the calls of ``blocks`` and ``command``, to see that each
example is run, so give them literal arguments."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_PROGRAM = re.compile(
    r"(\$ )?(\w+=\S+ )*((reshard|python3?|pip|pytest|torchrun|srun|vllm|git|eval) |(scripts|\.ci)/[\w-]+( |$))"
)


def all_blocks(page):
    return _FENCED.findall((ROOT / page).read_text().replace("\\\n", ""))


def blocks(page, *languages):
    """The language and the text of each such block. The caller must run them all."""
    found = [(language, text) for language, text in all_blocks(page) if language in languages]
    assert {language for language, _ in found} == set(languages)
    return found


def loose_commands(page):
    """Those in inline code, and in the blocks that claim to be mere drawings or output."""
    lines = [line for language, text in all_blocks(page) if language in ("", "text") for line in text.splitlines()]
    spans = re.findall(r"`([^`]+)`", _FENCED.sub("", (ROOT / page).read_text()))
    return [shlex.split(each, comments=True) for each in (*lines, *spans) if _PROGRAM.match(each)]


def command(page, start):
    """The words of the page's one command that has a word with this start. The caller must run it."""
    in_blocks = [words for language, text in all_blocks(page) if language == "sh" for words in commands_in(text)]
    [found] = [words for words in in_blocks + loose_commands(page) if any(word.startswith(start) for word in words)]
    return found


def commands_in(text):
    return [words for line in text.splitlines() if (words := shlex.split(line, comments=True))]


def succeed(cli, words):
    assert words[0] == "reshard"
    outcome = cli(*words[1:])
    assert outcome.status == 0, outcome.err
    return outcome.out


def follow(cli, examples, **names):
    """Runs blocks in their order, as a reader would. Returns the names that their Python has left."""
    for language, text in examples:
        if language == "python":
            exec(text, names)
        elif language == "console":
            assert text.startswith("$ ")
            for line, printed in re.findall(r"^\$ (.*)\n([^$]*)", text, re.MULTILINE):
                assert printed in succeed(cli, shlex.split(line, comments=True))
        else:
            for words in commands_in(text):
                succeed(cli, words)
    return names
