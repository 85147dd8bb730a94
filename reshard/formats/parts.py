"""Checkpoints that are several files or folders, each of which could be read or written on its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint, Entry, as_entries
from reshard.checkpoint.notes import Notes
from reshard.checkpoint.paths import EntryPath, flat_name
from reshard.engine.sink import FilePart, Sink, Slots, SlotTable
from reshard.errors import DamagedError
from reshard.formats.entries import Entries


def joined(format: str, location: str, parts: Iterable[Checkpoint]) -> Checkpoint:
    """The entries of all parts. One that is in two of them is set aside, as nothing says which is meant."""
    entries: dict[str, Entry] = {}
    holders: dict[str, Checkpoint] = {}
    notes = Notes()
    for part in parts:
        notes |= part.stored_notes
        for name, entry in part.entries.items():
            if (other := holders.setdefault(name, part)) is not part:
                problem = f"{other.location} and {part.location} both have the entry {name!r}."
                advice = "Leave it out with --exclude, or read one of them on its own."
                entry = Entry(entry.path, DamagedError(f"{problem} {advice}"))
            entries[name] = entry
    return Checkpoint(format, location, entries, stored_notes=notes)


def under(key: str, part: Checkpoint, *, replaces: int = 0) -> Checkpoint:
    """With ``key`` before each path, in the place of its first ``replaces`` keys."""
    return at_paths(part, lambda path: (key, *path[replaces:]))


def at_paths(part: Checkpoint, new_path: Callable[[EntryPath], EntryPath]) -> Checkpoint:
    """As if it had been stored so."""
    entries, paths = Entries(part.format, part.location), {name: new_path(part.path(name)) for name in part.entries}
    for name, entry in part.entries.items():
        entries.add(paths[name], entry.value)
    entries.notes = part.notes and part.notes.renamed((flat_name(path), name) for name, path in paths.items())
    return entries.checkpoint()


def or_lost(key: str, read: Callable[[], Checkpoint]) -> Checkpoint:
    """A part, or one damaged entry ``key`` in its place: a broken optimizer should not cost the model."""
    try:
        return read()
    except DamagedError as error:
        return Checkpoint("", str(error.file), as_entries({key: error}))


def side_by_side(sinks: Sequence[tuple[str, Sink]], last: Callable[[], Iterable[tuple[str, bytes]]] = tuple) -> Sink:
    """One target of several, each with a prefix for its keys. For one that is a single file, that is its name."""
    slots, firsts = SlotTable(), [0]
    for prefix, sink in sinks:
        own = sink.slots
        files = np.array([slots.file(prefix + key) for key in own.files], np.int64)[own.columns.file]
        frames = np.array([slots.frame(frame) for frame in own.frames])[own.columns.frame]
        for name, tensor, into in own.transfers:
            assert isinstance(into, Slots)
            rows = slice(into.first, into.first + len(into.over.numels))
            slots.add(name, tensor, into.over, files[rows], own.columns.offset[rows], frames[rows])
        firsts.append(slots.count)

    def footer(number: int, make: Callable[[], FilePart]) -> Callable[[], FilePart]:
        def made() -> FilePart:
            prefix, sink = sinks[number]
            start, stop = slots.first_crc[firsts[number : number + 2]]
            sink.slots.crcs = slots.crcs[start:stop]  # which is where its maker looks for them
            key, offset, data = make()
            return FilePart(prefix + key, offset, data)

        return made

    def documents() -> Iterator[tuple[str, bytes]]:
        yield from ((prefix + key, data) for prefix, sink in sinks for key, data in sink.documents())
        yield from last()

    return Sink(
        slots,
        {prefix + key: size for prefix, sink in sinks for key, size in sink.sizes.items()},
        [header._replace(key=prefix + header.key) for prefix, sink in sinks for header in sink.headers],
        [(prefix + key, footer(n, make)) for n, (prefix, sink) in enumerate(sinks) for key, make in sink.footers],
        documents,
    )
