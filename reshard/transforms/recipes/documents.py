"""Recipe and config files."""

import json
import tomllib
from pathlib import Path
from typing import Any

from reshard.errors import ReshardError
from reshard.text import format_size

_MAX_BYTES = 16 << 20


def read_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ReshardError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > _MAX_BYTES:
        raise ReshardError(f"{path} has over {format_size(_MAX_BYTES)}, so it is no recipe or config. Check the path.")
    return parse_document(data, str(path))


def parse_document(data: bytes, name: str) -> dict[str, Any]:
    """JSON if its name or its first character says so, and else TOML."""
    is_json = name.lower().endswith(".json")
    try:
        text = data.decode(json.detect_encoding(data))
        is_json = is_json or text.lstrip().startswith("{")
        document = json.loads(text) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ReshardError(
            f"{name} is not valid {'JSON' if is_json else 'TOML'} ({error}). Correct the file."
        ) from None
    if not isinstance(document, dict):
        raise ReshardError(f"{name} must hold a JSON object, in braces. Correct the file.")
    return document
