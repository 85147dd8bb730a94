"""The files that people write by hand: layouts, recipes and configs, in TOML or JSON."""

import io
import json
import os
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from reshard.errors import InvalidError, ReshardError

_MAX_BYTES = 64 << 20


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Put the file, rule or tensor at fault in front of a refusal."""
    try:
        yield
    except InvalidError as error:
        raise InvalidError(f"{where}: {error}") from None


def read_document(
    path: str | os.PathLike[str], advice: str = "Give the path of a TOML or JSON file."
) -> dict[str, Any]:
    name = os.fspath(path)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ReshardError(f"Cannot read {name}: {getattr(error, 'strerror', error)}. {advice}") from None
    if len(data) > _MAX_BYTES:
        raise InvalidError(f"{name} is past the limit of 64 MiB. {advice}")
    return parse_document(data, name)


def parse_document(data: bytes, name: str) -> dict[str, Any]:
    """TOML, or JSON if it is named so or starts with a brace."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError:
        raise InvalidError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    is_json = name.lower().endswith(".json") or text.lstrip().startswith("{")
    try:
        with blaming(name):
            document = json.loads(text, object_pairs_hook=without_repeats) if is_json else tomllib.loads(text)
    except InvalidError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidError(
            f"{name} is not valid {'JSON' if is_json else 'TOML'} ({error}). Correct the file."
        ) from None
    if not isinstance(document, dict):
        raise InvalidError(f"{name} must hold a JSON object, in braces. Correct the file.")
    return document


def without_repeats(pairs: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if (name := str(key).strip()) in table:
            raise InvalidError(f"The key {name!r} is given twice. Keep one.")
        table[name] = value
    return table
