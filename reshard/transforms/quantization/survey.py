"""The quantised weights of a checkpoint, each read by the scheme that it is in."""

from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.errors import InvalidError
from reshard.text import some
from reshard.transforms.padding import unpadded
from reshard.transforms.quantization import compressed_tensors
from reshard.transforms.quantization.coded import CodedWeight, coded_weights_of, is_of_activations
from reshard.transforms.quantization.scheme import Meaning, StoredWeight
from reshard.transforms.quantization.schemes import SCHEMES, methods
from reshard.transforms.quantization.settings import Settings, settings_of
from reshard.transforms.quantization.weight import CODES, QuantizedWeight, WeightPart


class Survey(NamedTuple):
    weights: list[QuantizedWeight]
    unread: dict[str, str]  # for the name of any other codes, why they are not understood


def unknown_scheme(settings: Settings) -> str | None:
    """Its name, if the config has one that is not ours to read, however familiar its tensors may look."""
    if settings and (method := settings["quant_method"]) not in methods():
        return str(method)
    further = compressed_tensors.further_change(settings)
    return further and f"{settings['quant_method']} with a {further}"


def survey(checkpoint: Checkpoint) -> Survey:
    found, coded_weights = Survey([], {}), coded_weights_of(checkpoint.tensors)
    settings = settings_of(checkpoint) if coded_weights else {}
    unknown = unknown_scheme(settings)
    for coded in coded_weights:
        try:
            if unknown:
                raise InvalidError(f"its scheme is {unknown!r}, and reshard knows {', '.join(methods())}")
            found.weights.append(_read(checkpoint, coded, settings))
        except InvalidError as error:
            found.unread[coded.codes] = str(error)
    return found


def _read(checkpoint: Checkpoint, coded: CodedWeight, settings: Settings) -> QuantizedWeight:
    names = {CODES: coded.codes, **coded.sides}
    tensors = {role: unpadded(checkpoint.tensors[name]) for role, name in names.items()}
    sides = {role: tensors[role] for role in coded.sides}
    plain, axes = _meaning(StoredWeight(coded.weight, coded.codes.rpartition(".")[2], tensors[CODES], sides, settings))
    if others := [name for role, name in names.items() if role not in axes and not is_of_activations(role)]:
        raise InvalidError(f"reshard does not know what {some(map(repr, others), 3)} does to it")
    parts = {
        role: WeightPart(name, tensors[role], axes.get(role, (None,) * len(tensors[role].shape)))
        for role, name in names.items()
    }
    return QuantizedWeight(coded.weight, plain, parts)


def _meaning(stored: StoredWeight) -> Meaning:
    method, codes = stored.settings.get("quant_method"), stored.codes
    for scheme in SCHEMES if len(codes.shape) > 1 and 0 not in codes.shape else ():
        if (method is None or method in scheme.methods) and (meaning := scheme.read(stored)):
            return meaning
    schemes = "no scheme that reshard knows" if method is None else f"no layout of {method!r} that reshard knows"
    raise InvalidError(f"{schemes} has {codes.dtype} {list(codes.shape)} beside {some(stored.sides) or 'nothing'}")
