"""``reshard.export``: the model in a training checkpoint, as the folder that ``save_pretrained`` would write."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

from reshard.checkpoint.checkpoint import CONFIG
from reshard.distributed.team import Progress
from reshard.endpoints.base_model import Base, tokenizer_in
from reshard.endpoints.export.find import TOP_LEVEL, summary
from reshard.endpoints.export.source import prepared
from reshard.endpoints.reading import ReadOptions, apply_precision, check_reading, open_source, source_places
from reshard.endpoints.recipes import read_config
from reshard.endpoints.target import check_holds_no_source
from reshard.endpoints.writing import Conversion, Destination
from reshard.engine.budget import DEFAULT_MAX_MEMORY
from reshard.errors import InvalidError, ReshardError, warn
from reshard.formats import bundles
from reshard.storage.places import PathLike, locate
from reshard.text import brief, some


@dataclass(frozen=True)
class Export(Conversion):
    """What an export found, beside what it wrote."""

    model: str  # its key in the source, as ``--model`` takes it
    architecture: str | None
    recipe: str | None
    checked_against: str | None
    left_out: list[str]  # the source's keys and files
    filled: list[str]  # from the base
    config_changes: dict[str, tuple[object, object]]  # each key's old and new value, with None for none


def export(
    src: PathLike,
    dst: PathLike,
    *,
    base: PathLike | None = None,
    model: str | None = None,
    fill_from_base: bool = False,
    adapter: bool = False,
    adapter_config: PathLike | None = None,
    allow_unchecked: bool = False,
    max_shard_size: int | str | None = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    overwrite: bool = False,
    resume: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> Export:
    """Write the model that the checkpoint at ``src`` holds as a Hugging Face folder, which transformers loads whole.

    The keywords are the options of ``reshard export``. Every name, shape and tie is checked before anything is
    written. Raises ``ReshardError``.
    """
    config = reading.pop("config", None)  # here it needs no --recipe
    check_reading(reading, export.__kwdefaults__)
    if not isinstance(model, str | None):
        raise InvalidError(f"model must be a key of the checkpoint, such as 'ema', not {brief(model)}.")
    if fill_from_base and base is None:
        raise InvalidError("--fill-from-base needs a base. Add --base DIR or --base hf://org/model.")
    destination = Destination(
        dst,
        to=bundles.AROUND_CHECKED_MODEL,
        max_shard_size=max_shard_size,
        max_memory=max_memory,
        overwrite=overwrite,
        resume=resume,
        dry_run=dry_run,
        progress=progress,
    )
    given = None if config is None else read_config(config)
    stored = open_source(src, reading, bundles.IF_WHOLE)
    inner = bundles.inner_models(stored)
    source = stored.without(inner.entries)
    if inner.entries and not source.entries:
        raise ReshardError(
            f"{stored.location} is a folder of several models. Name the folder of one, or write them all with "
            "'reshard convert --to hf'."
        )
    if not source.assets:  # a lone file has none of its own
        source = replace(source, assets=tokenizer_in(locate(src)[0]))
    destination.keep_apart_from(source_places(src, source, reading))
    basis = None if base is None else Base(base, "--base")
    if basis:
        check_holds_no_source(dst, [read().blob.name for key, read in basis.assets.items() if key == CONFIG])

    from reshard.endpoints.export.lora import PeftRun, is_peft_run
    from reshard.endpoints.export.model import Assembly  # only now, as transformers takes seconds to import

    opened = prepared(source, basis, model, reading, given)
    assembly = partial(Assembly, base=basis, fill_from_base=fill_from_base, allow_unchecked=allow_unchecked)
    if adapter or adapter_config is not None or is_peft_run(opened.search.checkpoint, source, basis):
        run = PeftRun(opened, source, adapter_config, basis)
        found = run.adapter_folder() if adapter else run.merged_model(assembly)
    else:
        found = assembly(opened).found()

    folder = apply_precision(replace(found.folder, entries={**found.folder.entries, **inner.entries}), reading)
    changes = _changes(found.config, folder.config() or {})
    _warn_of_changes(changes, own_tokenizer=any(key.startswith(("tokenizer", "vocab")) for key in source.assets))
    return Export(
        **vars(destination.write(replace(folder, left_out=tuple))),
        model=(opened.prefix + found.prefix).removesuffix(".") or TOP_LEVEL,
        architecture=found.architecture,
        recipe=opened.recipe,
        checked_against=found.checked_against,
        left_out=[*summary(set(source.names) - found.used, found.used), *opened.run_files, *source.left_out()],
        filled=sorted(found.filled),
        config_changes=changes,
    )


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[object, object]]:
    changes: dict[str, tuple[object, object]] = {}
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if key.endswith("_config") and isinstance(before, Mapping) and isinstance(after, Mapping):
            changes |= {f"{key}.{inner}": values for inner, values in _changes(before, after).items()}
        elif before != after:
            changes[key] = before, after
    return changes


def _warn_of_changes(changes: Collection[str], *, own_tokenizer: bool) -> None:
    if (sizes := [key for key in changes if key.endswith("vocab_size")]) and not own_tokenizer:
        warn(
            f"Training changed the vocabulary, and the config's {some(sizes)} now says so. The run saved no "
            "tokenizer: if tokens were added, save the one that it used into the export."
        )
    if "id2label" in changes:
        warn("Training changed the number of labels, and their names are not known. Set id2label in the config.")
