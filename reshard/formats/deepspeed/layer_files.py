"""The files of single layers and experts. Their trained weights are 16-bit copies, and the rest is only there."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from reshard.checkpoint.checkpoint import Checkpoint, Entry, Value
from reshard.checkpoint.tensor import Tensor
from reshard.engine.arrays import read_array
from reshard.errors import damaged
from reshard.formats.deepspeed.files import LAYER_FILE, expert_file
from reshard.formats.pytorch import save_file
from reshard.storage.folder import Folder
from reshard.transforms.cast import cast

_TIED = re.compile(r"model\.(tied_modules\.[^.]+)\.(.+)")
_EXPERT = re.compile(r"(.*\bdeepspeed_experts\.)(\d+)(\..+)")
_SAMPLE = 1 << 14


class LayerFiles:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        matches = list(filter(None, map(LAYER_FILE.fullmatch, folder.files)))
        self._layers = sorted({int(match["layer"]) for match in matches})
        self._is_cut = any(match["rank"] for match in matches)
        self.tensor_ranks = 1 + max((int(match["rank"] or 0) for match in matches), default=0)

    def completed(self, masters: Checkpoint, rank: int, buffers: Iterable[str]) -> Checkpoint:
        """With a tensor-parallel rank's buffers and frozen parameters, in the order of the layers."""
        numbered = (name.split(".")[1] for name in (*masters.entries, *buffers) if name.startswith("model."))
        tied: dict[str, dict[str, Tensor]] = {}
        for match in filter(None, map(_TIED.fullmatch, masters.tensors)):
            tied.setdefault(match[1], {})[match[2]] = masters.tensors[match[0]]
        recorded, model = {int(key) for key in numbered if key.isdecimal()}, dict[str, Entry]()
        for layer in sorted({*self._layers, *recorded}):
            file = f"layer_{layer:02}{f'-model_{rank:02}' if self._is_cut else ''}-model_states.pt"
            saved = save_file.read_file(self._folder.file(file))
            owners = (module for module, own in tied.items() if layer not in recorded and _is_copy(saved.tensors, own))
            module = next(owners, str(layer))
            for key, entry in saved.entries.items():
                model.setdefault(f"model.{module}.{key}", Entry(("model", f"{module}.{key}"), entry.value))
        return replace(masters, entries=model | dict(masters.entries))


def _is_copy(saved: Mapping[str, Tensor], masters: Mapping[str, Tensor]) -> bool:
    """A tied layer's file has its number, its masters have its key, and nothing says which go together.

    A frozen layer may have the same names and shapes, but not the masters' rounded values. Only the largest are
    compared, as stages keep just one weight equal, such as the word embeddings beside those of positions.
    """
    if any(name not in saved or saved[name].shape != master.shape for name, master in masters.items()):
        return False
    name = max(masters, key=lambda name: masters[name].box.numel)
    box = next(saved[name].box.bands(_SAMPLE), saved[name].box)
    copy, rounded = (read_array(name, cast(each[name], saved[name].dtype, name), box) for each in (saved, masters))
    return copy.tobytes() == rounded.tobytes()


class ExpertFiles:
    """In its optimizer file, each rank numbers its own experts from 0. The experts' files number them as a whole."""

    def __init__(self, folder: Folder, counts: Sequence[int]) -> None:
        """``counts`` has the number of experts of each layer that has some."""
        self.saved: dict[str, Value] = {}
        self._counts: dict[str, int] = {}
        for layer, number in enumerate(counts):
            for expert in range(number):
                blob = folder.file(expert_file(layer, expert))
                for name, entry in save_file.read_file(blob).entries.items():
                    if not (match := _EXPERT.fullmatch(name)) or int(match[2]) != expert:
                        raise damaged(blob.name, f"holds {name!r}, which is not of expert {expert}")
                    self.saved[name], self._counts[match[1]] = entry.value, number

    def whole_name(self, name: str, rank: int, ranks: int) -> str:
        """For a parameter of one of so many expert-parallel ranks."""
        match = _EXPERT.fullmatch(name)
        if match is None or self._counts[match[1]] % ranks:
            raise ValueError(f"{name!r} is in a group of experts on {ranks} ranks, and cannot be one of them")
        return f"{match[1]}{rank * self._counts[match[1]] // ranks + int(match[2])}{match[3]}"
