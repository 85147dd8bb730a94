"""A fingerprint of where every byte of a target comes from. Runs with the same one can finish each other's work.

It is taken of the plan and not of the options, so it also sees an edited layout or recipe file, and it lets pass
what makes no difference, such as the memory budget or the number of workers.
"""

import hashlib
import os
from collections.abc import Sequence

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.pieces import Data, Mapped, Rearranged, Reduced, Strided
from reshard.engine.parcels import Parcel
from reshard.formats.base import Sink
from reshard.storage.places import url_of


def _describe(data: Data) -> object:
    if isinstance(data, Strided):
        extent, blob = data.extent, data.extent.blob
        if isinstance(blob, Rearranged):
            return blob.shape, _describe(blob.source), data.offset, data.strides
        file = blob.name.rpartition("/")[2], blob.version
        return file, extent.start, data.offset, data.strides, data.dtype.name
    if isinstance(data, Mapped):
        return data.dtype.name, _describe(data.source)
    return isinstance(data, Reduced) and data.reduce_op, [_describe(source) for source in data.sources]


def fingerprint(checkpoint: Checkpoint, sink: Sink, parcels: Sequence[Parcel]) -> str:
    digest = hashlib.sha256()

    def add(*facts: object) -> None:
        digest.update(ascii(facts).encode())

    add(url_of(checkpoint.location) or os.path.realpath(checkpoint.location))
    add(dict(sink.sizes), [[(number, *box) for number, box, _ in parcel] for parcel in parcels])
    for transfer in sink.transfers:
        tensor = transfer.tensor
        add(transfer.name, [(*slot.box, slot.key, slot.offset) for slot in transfer.slots])
        add([(*piece.box, _describe(piece.data)) for piece in tensor.pieces(tensor.box)])
    add(checkpoint.names, [(key, extent().size) for key, extent in checkpoint.assets.items()])
    return digest.hexdigest()
