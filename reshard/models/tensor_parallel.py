"""How tensor parallelism cuts a checkpoint: as its family declares, or else by the usual names.

A block is the module around tensors that work together, such as an attention or an MLP. If one of its tensors is not
understood or cannot be dealt out, no cut of the others would be of any use, so the whole block is replicated.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from math import prod

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import InvalidError, warn
from reshard.models.declared_cuts import Indivisible, cut_of, declared_tensors, model_to_cut
from reshard.models.guessed_cuts import GuessedCuts, may_stay_whole
from reshard.models.names import EMBEDDINGS, HEADS, enclosing, module_of, tower_of, unnumbered
from reshard.sharding.box import Shape
from reshard.sharding.placements import Cut
from reshard.text import brief, count, some
from reshard.transforms.quantization.cuts import cut_of_part
from reshard.transforms.quantization.survey import survey
from reshard.transforms.quantization.weight import QuantizedWeight

_LARGE_MATRIX = 1 << 20  # elements
_MOST_KINDS = 60  # of tensor in one warning
_VOCABULARIES = EMBEDDINGS | HEADS
_FIRST_MODULES = EMBEDDINGS | {"embed", "embedding"}
_ADVICE = "Give them rules in a layout file."


class TensorParallel:
    """The cuts of some parameters on ``ranks`` ranks. Those in ``ruled`` have a rule of the user's, who knows them."""

    def __init__(self, ranks: int, checkpoint: Checkpoint, shapes: Mapping[str, Shape], ruled: Container[str]) -> None:
        self._ranks, self._config, quantized = ranks, checkpoint.config() or {}, survey(checkpoint)
        self._parts = {part.name: (weight, part) for weight in quantized.weights for part in weight.parts.values()}
        self._shapes = {name: shape for name, shape in shapes.items() if name not in self._parts}
        self._shapes |= {weight.name: weight.plain.shape for weight in quantized.weights}
        self._ruled = {self._parts[name][0].name if name in self._parts else name for name in shapes if name in ruled}
        self._cuts: dict[str, Cut] = {}
        self._obstacles: dict[str, str] = {}  # why a tensor that should be cut is not, nor any other of its block
        self._unknown: list[str] = []  # matrices outside all blocks

        understood = {name: shape for name, shape in self._shapes.items() if name not in quantized.unread}
        model, self._guesses = model_to_cut(self._config), GuessedCuts(ranks, self._shapes, self._config)
        self._declared = declared_tensors(model, understood) if model else {}
        for name in understood:
            stored = self._declared.get(name)
            try:
                if cut := cut_of(model, stored, ranks) if model and stored else self._guesses.cut(name):
                    self._cuts[name] = cut
            except Indivisible as error:
                self._obstacles[name] = str(error)
        self._obstacles |= dict.fromkeys(quantized.unread, "tp does not know how some weights are quantised")
        for weight in quantized.weights:
            self._check_packed(weight)
        self._find_unexplained()
        self._keep_blocks_together()

    def cut(self, name: str) -> Cut | None:
        """None for a tensor that each rank has whole."""
        if name not in self._parts:
            return self._cuts.get(name)
        weight, part = self._parts[name]
        return cut_of_part(weight, part, self._cuts.get(weight.name), self._ranks)

    def _check_packed(self, weight: QuantizedWeight) -> None:
        """A split block of FP8 is refused, but codes under a name of their own have always been let through whole."""
        names = [part.name for part in weight.parts.values()]
        try:
            for name in () if weight.name in names else names:
                self.cut(name)
        except InvalidError:
            self._obstacles[weight.name] = f"tp={self._ranks} would split a block of quantised weights"

    def _find_unexplained(self) -> None:
        """By the family and by their names alike."""
        explained = self._declared.keys() | self._cuts.keys() | self._obstacles.keys() | self._ruled
        unexplained = {name: shape for name, shape in self._shapes.items() if name not in explained}
        cut_lengths: dict[str, set[int]] = defaultdict(set)
        for name, cut in self._cuts.items() if unexplained else ():
            cut_lengths[_block_of(name)].add(self._shapes[name][cut.dim])
        for name in self._shapes if unexplained else ():
            parent, module = module_of(name)
            if module in _FIRST_MODULES:  # its parent is the whole model, whose parts need not work together
                cut_lengths.pop(parent, None)
        for name, shape in unexplained.items():
            block = next((outer for outer in enclosing(name) if outer in cut_lengths), None)
            if block is not None and not may_stay_whole(name, shape, cut_lengths[block]):
                self._obstacles[name] = "tp does not know every tensor of some blocks"
            elif block is None and len(shape) > 1:
                self._unknown.append(name)

    def _keep_blocks_together(self) -> None:
        blocks = {name: _block_of(name) for name in self._cuts} if self._obstacles else {}
        known, reasons = set(blocks.values()), {}
        for name, reason in self._obstacles.items():
            reasons[next((outer for outer in enclosing(name) if outer in known), None)] = reason
        for name, block in blocks.items():
            if block in reasons:
                del self._cuts[name]
                self._obstacles.setdefault(name, reasons[block])

    def report(self, *, computes: bool) -> None:
        """A split head matters only where each rank ``computes`` with its shards as they are."""
        if self._ranks == 1:
            return
        guessed = [name for name in self._cuts if name not in self._declared and name not in self._ruled]
        family = self._config.get("model_type")
        if family and guessed:
            warn(
                f"reshard has no declaration of {brief(family)} that fits every tensor, so tp goes by names alone, "
                f"and may be wrong for: {_kinds(guessed)}. Check these, or give them rules in a layout file."
            )
        elif computes and (headless := [name for name in guessed if name in self._guesses.headless]):
            warn(
                f"No config gives the number of heads, so tp may cut one in two: {_kinds(headless)}. Add the model's "
                "config with --assets-from, or give them rules in a layout file."
            )
        for note in dict.fromkeys(self._guesses.notes[name] for name in guessed if name in self._guesses.notes):
            warn(note)
        for reason in dict.fromkeys(self._obstacles.values()):
            if held := [name for name, why in self._obstacles.items() if why == reason and name not in self._ruled]:
                warn(f"{reason}, so these are replicated with their blocks: {_kinds(held)}. {_ADVICE}")
        if family and self._unknown:
            warn(f"tp does not know these tensors, and replicates them: {_kinds(self._unknown)}. {_ADVICE}")
        elif large := [name for name in self._unknown if prod(self._shapes[name]) >= _LARGE_MATRIX]:
            warn(
                f"tp does not know {count(len(large), 'large matrix', 'large matrices')}, and replicates: "
                f"{some(large, 3)}. To cut them, give them rules in a layout file."
            )


def _block_of(name: str) -> str:
    """An embedding or a head is a block by itself."""
    parent, module = module_of(name)
    return f"{parent}{module}." if module in _VOCABULARIES else parent


def _kinds(names: Iterable[str]) -> str:
    """One short spelling for the tensors of all layers and experts, such as ``self_attn.q_proj``."""

    def kind(name: str) -> str:
        words = re.split(r"\.(?!\*)", "".join(module_of(name)))
        return f"{tower_of(name) or ''} {'.'.join(words[-2:])}".lstrip()

    return some(dict.fromkeys(map(kind, dict.fromkeys(map(unnumbered, names)))), _MOST_KINDS)
