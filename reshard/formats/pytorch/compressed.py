"""The decoders that PyTorch's formats use."""

from reshard.formats.compression.decoded import Decoded
from reshard.formats.compression.decoders import Deflate, Zstd, decode_all, decode_start

__all__ = ["Decoded", "Deflate", "Zstd", "decode_all", "decode_start"]
