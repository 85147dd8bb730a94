"""Noticing where codes would lose their meaning. All goes by names and dtypes, and so holds for any scheme."""

from collections.abc import Callable, Iterator

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.dtypes import DType
from reshard.errors import ReshardError, warn
from reshard.transforms.quantization.coded import coded_weights_of, is_of_activations


def parted_codes(before: Checkpoint, after: Checkpoint) -> Iterator[tuple[str, str]]:
    """Codes that are still there, each with a side tensor that is not, or that has not changed as they have."""
    if not (coded_weights := coded_weights_of(before.tensors)):
        return
    became: dict[str, list[str]] = {}
    for name in after.tensors:
        for origin in after.origin(name):
            became.setdefault(origin, []).append(name)

    def modules(name: str) -> set[str]:
        """Where it has got to."""
        return {new.rpartition(".")[0] for origin in before.origin(name) for new in became.get(origin, ())}

    for _, codes, sides in coded_weights:
        homes = modules(codes)
        for side in sides.values() if homes else ():
            places = modules(side)
            if side.startswith(f"{codes}."):  # bitsandbytes' side tensors lie a level below their codes
                places = {place.rpartition(".")[0] for place in places}
            if not is_of_activations(side) and not homes <= places:
                yield codes, side


def check_together(before: Checkpoint, after: Checkpoint, *, refuse: bool) -> None:
    if not (parted := next(parted_codes(before, after), None)):
        return
    codes, side = parted
    message = (
        f"{codes!r} is quantised, and means nothing without {side!r}, which is left out or renamed apart from it. "
        "Use patterns that take all tensors of a module, as '*.q_proj.*' does."
    )
    if refuse:
        raise ReshardError(message)
    warn(message)


def check_loadable(checkpoint: Checkpoint, wanted: Callable[[str], DType | None]) -> None:
    """``wanted`` gives the dtype of the live tensor that a name would fill, if there is one."""
    tensors = checkpoint.tensors
    for weight, codes, sides in coded_weights_of(tensors):
        live = wanted(codes) or wanted(weight)
        if sides and live and (live is not tensors[codes].dtype or not wanted(codes)):
            raise ReshardError(
                f"{weight!r} is quantised in the checkpoint, as {tensors[codes].dtype} codes with scales, and is "
                f"{live} in the state. To load the values that the codes stand for, pass dequantize=True."
            )
        for name in sides.values() if live else ():
            if (own := wanted(name)) and own is not (stored := tensors[name].dtype) and own.itemsize <= stored.itemsize:
                raise ReshardError(
                    f"{name!r} holds the scales of a quantised weight as {stored}, and the state's {own} would round "
                    f"them. Give that tensor the dtype {stored}."
                )
