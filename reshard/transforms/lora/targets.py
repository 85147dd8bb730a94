"""To which weight each pair of factors belongs, and which way round."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import permutations
from typing import Any, NamedTuple, Protocol

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import ReshardError
from reshard.sharding.box import Shape
from reshard.text import some, suggest
from reshard.transforms.lora.adapter import Adapter, Factors
from reshard.transforms.quantization.claims import encoded_names

# The linear layers of their blocks are transformers' Conv1D, which has a row for each input.
_MADE_OF_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


class Misfit(ReshardError):
    """The same tensors might fit under the names that the model has in memory."""


class Model(Protocol):
    """A model on the meta device."""

    shapes: dict[str, Shape]

    @property
    def module(self) -> Any: ...
    @property
    def ties(self) -> list[list[str]]: ...


AskModel = Callable[[], Model | None]  # called only for what names and shapes leave open, as the answer takes seconds


class Target(NamedTuple):
    weight: str
    factors: Factors
    key: str  # by which the config knows it: its module or, if it is one of ``target_parameters``, its own name
    transposed: bool  # whether it has a row for each input


def find_targets(base: Checkpoint, adapter: Adapter, ask: AskModel) -> list[Target]:
    shapes = {name: tensor.unpadded_shape or tensor.shape for name, tensor in base.tensors.items()}
    parameters: dict[str, list[str]] = {}
    for name, shape in shapes.items():
        if adapter.config.targets_parameter(name) or (len(shape) == 3 and not name.endswith(".weight")):
            parameters.setdefault(name.rpartition(".")[0], []).append(name)

    choices: dict[str, list[list[Target]]] = {}  # for each module, the ways in which its factors fit its weights
    for module, factors in adapter.factors.items():
        weight, own = f"{module}.weight", parameters.get(module, [])
        if weight in shapes and not any(map(adapter.config.targets_parameter, own)):
            names = [weight]
            ways = [[Target(weight, factors[0], module, transposed)] for transposed in (False, True)]
        elif own:
            names, ways = own, list(_pairings(own, factors, shapes))
        else:
            raise Misfit(_absent(base, adapter, weight))
        choices[module] = [way for way in ways if len(way) == len(factors) and all(_fits(t, shapes) for t in way)]
        if not choices[module]:
            raise Misfit(
                f"The factors of {module} are {some(f'{list(f.b.shape)} x {list(f.a.shape)}' for f in factors)}, which "
                f"do not fit {some(f'{name} {list(shapes[name])}' for name in names)}. {_wrong_base(base)}"
            )

    # Which way round the weights lie whose shapes leave no doubt.
    certain = {way[0].transposed for name, (way, *others) in choices.items() if not others and _is_linear(way, name)}
    targets = []
    for module, ways in choices.items():
        if len(ways) > 1 and ways[0][0].key == module:
            ways = [ways[_is_conv1d(base, adapter, module, certain, ask)]]
        targets += ways[0] if len(ways) == 1 else _as_the_model_has_them(adapter, module, ways, ask)
    for target in targets:
        _check_rank(adapter, target, shapes)
    return targets


def experts_in(target: Target, shape: Shape) -> int | None:
    """How many matrices a stack holds. A convolution has more than two dims too, but so do its factors."""
    return shape[0] if len(shape) == 3 and len(target.factors.a.shape) == 2 else None


def _pairings(names: list[str], factors: list[Factors], shapes: Mapping[str, Shape]) -> Iterator[list[Target]]:
    """The stacks of one module all lie the same way round, and a plain matrix is never transposed."""
    for order in permutations(names, len(factors)):
        for transposed in (False, True) if any(len(shapes[name]) == 3 for name in order) else (False,):
            pairs = zip(order, factors, strict=True)
            yield [Target(name, own, name, transposed and len(shapes[name]) == 3) for name, own in pairs]


def _fits(target: Target, shapes: Mapping[str, Shape]) -> bool:
    shape, (a, b, of_embedding, _, _) = shapes[target.weight], target.factors
    if experts := experts_in(target, shape):
        shape = shape[1:]
    if a.shape[0] % (experts or 1) or b.shape[1:] != (a.shape[0], *[1] * (len(a.shape) - 2)):
        return False
    product = (b.shape[0], *a.shape[1:])
    if target.transposed:
        return len(shape) == 2 and shape == product[::-1]
    return shape == product and not of_embedding


def _is_linear(way: list[Target], module: str) -> bool:
    return way[0].key == module and not way[0].factors.of_embedding and len(way[0].factors.a.shape) == 2


def _is_conv1d(base: Checkpoint, adapter: Adapter, module: str, certain: set[bool], ask: AskModel) -> bool:
    """For a square weight. PEFT goes by the module's class, and leaves in fan_in_fan_out only what its last one was."""
    if (base.config() or {}).get("model_type") in _MADE_OF_CONV1D:
        return ".h." in f".{module}"
    if not (adapter.config.fan_in_fan_out or any(certain)):
        return False
    if model := ask():
        return type(_submodule(model, module)).__name__ == "Conv1D"
    if len(certain) > 1:
        raise _undecided(module)
    return any(certain) if certain else adapter.config.fan_in_fan_out


def _as_the_model_has_them(adapter: Adapter, module: str, ways: list[list[Target]], ask: AskModel) -> list[Target]:
    if not (model := ask()):
        raise _undecided(module)
    holder = _submodule(model, module)
    order = [f"{module}.{name}" for name, _ in holder.named_parameters(recurse=False)]
    transposed = adapter.config.took_rows_for_inputs(getattr(holder, "is_transposed", False))
    ways = [way for way in ways if (names := [t.weight for t in way]) == [name for name in order if name in names]]
    if len(ways) > 1:
        ways = [way for way in ways if any(target.transposed for target in way) == transposed]
    if len(ways) != 1:
        raise _undecided(module)
    return ways[0]


def _submodule(model: Model, name: str) -> Any:
    try:
        return model.module.get_submodule(name)
    except AttributeError:
        raise Misfit(f"The model has no module {name}. Use the model that the adapter was trained on.") from None


def _check_rank(adapter: Adapter, target: Target, shapes: Mapping[str, Shape]) -> None:
    rank = target.factors.a.shape[0] // (experts_in(target, shapes[target.weight]) or 1)
    if rank != (declared := adapter.config.rank(target.key)):
        raise ReshardError(
            f"The factors of {target.key} have rank {rank}, but the adapter's config says {declared}, so its alpha "
            "cannot be trusted either. Use the adapter_config.json that PEFT saves for this adapter."
        )


def _undecided(module: str) -> Misfit:
    return Misfit(
        f"The shapes do not tell how the factors of {module} belong to its weights, and transformers cannot build "
        "the model to find out. Give the model's config.json with --assets-from, or merge with PEFT."
    )


def _absent(base: Checkpoint, adapter: Adapter, weight: str) -> str:
    return (
        f"{adapter.location} adapts {weight!r}, which {base.location} lacks.{suggest(weight, base.tensors)} "
        f"{_wrong_base(base)}"
    )


def _wrong_base(base: Checkpoint) -> str:
    if encoded_names(base):
        return "The model is quantised: add --dequantize, or use the model that it was made from."
    return "Use the model that the adapter was trained on, and take off any key around it with --strip-prefix."
