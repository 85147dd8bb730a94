"""A fingerprint of where every byte of a target comes from. Runs with the same one can finish each other's work.

It is taken of the plan and not of the options, so it also sees an edited layout or recipe file, and it lets pass
what makes no difference, such as the memory budget or the number of workers.
"""

import hashlib
import os
from collections.abc import Sequence

import msgspec

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.pieces import Data, Mapped, Rearranged, Reduced, Strided
from reshard.engine.parcels import Parcel
from reshard.formats.base import Sink
from reshard.storage.blob import Blob
from reshard.storage.places import url_of


def _describe(data: Data, blobs: dict[Blob, int]) -> object:
    if isinstance(data, Strided):
        extent, offset, strides, dtype = data
        if type(blob := extent.blob) is Rearranged:
            return blob.shape, _describe(blob.source, blobs), offset, strides
        return blobs.setdefault(blob, len(blobs)), extent.start, offset, strides, dtype.name
    if isinstance(data, Mapped):
        return data.dtype.name, _describe(data.source, blobs)
    return isinstance(data, Reduced) and data.reduce_op, [_describe(source, blobs) for source in data.sources]


def fingerprint(checkpoint: Checkpoint, sink: Sink, parcels: Sequence[Parcel]) -> str:
    digest = hashlib.sha256()
    blobs: dict[Blob, int] = {}
    for transfer in sink.transfers:
        tensor = transfer.tensor
        slots = [(slot.box, slot.key, slot.offset) for slot in transfer.slots]
        pieces = [(box, _describe(data, blobs)) for box, data in tensor.pieces(tensor.box)]
        digest.update(msgspec.json.encode((slots, pieces)))
    digest.update(msgspec.json.encode([[portion[:2] for portion in parcel] for parcel in parcels]))
    names = (  # these need not be valid Unicode
        url_of(checkpoint.location) or os.path.realpath(checkpoint.location),
        [(blob.name.rpartition("/")[2], blob.version) for blob in blobs],
        [transfer.name for transfer in sink.transfers],
        checkpoint.names,
        [(key, extent().size) for key, extent in checkpoint.assets.items()],
        dict(sink.sizes),
    )
    digest.update(ascii(names).encode())
    return digest.hexdigest()
