"""Small limits for the cache of decoded bytes."""

from weakref import WeakValueDictionary

from reshard.formats.compression import decoded


def limit_decoding(monkeypatch, **limits):
    """Streams that are made from now on get a cache of their own, with these limits."""
    monkeypatch.setattr(decoded, "_SHARED", WeakValueDictionary())
    for name, limit in limits.items():
        monkeypatch.setattr(decoded, name, limit)
