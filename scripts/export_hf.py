"""Export the model in a training checkpoint as a Hugging Face folder, finding its subtree and its recipe."""

import argparse
import re
from collections.abc import Collection
from typing import Any

import reshard

# A name that only one family has, and the recipe for that family.
LANDMARKS = {
    "model.layers.0.mlp.experts.gate_up_proj": "fused-to-hf",
    "model.embed_tokens.weight": None,
    "transformer.wte.weight": None,
    "tok_embeddings.weight": "torchtitan-to-hf",  # which also reads Meta's names
    "embedding.word_embeddings.weight": "megatron-to-hf",
}
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
TRAINING_STATE = re.compile(
    r"(app\.)?(\w+_)?(optim(izers?)?|schedulers?|scaler|rng|ema|(data)?loader|train|step|epoch|extra)(_\w+)?(\..*)?"
)
MODEL_KEY = re.compile(r"(app\.)?(model|module|state_dict|model_state_dict)\.(module\.)?")


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def find_prefix(names: Collection[str]) -> str:
    """What comes before the model's own names. Only training state may lie outside it."""
    weights = [name for name in names if not TRAINING_STATE.fullmatch(name)]
    prefixes = {name.removesuffix(mark) for name in weights for mark in LANDMARKS if f".{name}".endswith(f".{mark}")}
    if not prefixes:
        keys = {key[0] if (key := MODEL_KEY.match(name)) else "" for name in weights}
        prefixes = keys if len(keys) == 1 else {""}
    if len(prefixes) != 1 or not weights or not all(name.startswith(min(prefixes)) for name in weights):
        keys = {name.split(".")[0] for name in names}
        raise reshard.ReshardError(f"Cannot tell which of {', '.join(sorted(keys))} is the model. Give --prefix.")
    return prefixes.pop()


def export(src: str, dst: str, prefix: str | None, config: str | None, **options: Any) -> None:
    names = list(reshard.open(src))
    prefix = find_prefix([unwrapped(name) for name in names]) if prefix is None else f"{prefix}.".replace("..", ".")
    own = {unwrapped(name).removeprefix(prefix): name for name in names if unwrapped(name).startswith(prefix)}
    model = {name: stored for name, stored in own.items() if prefix or not TRAINING_STATE.fullmatch(name)}
    if not model:
        raise reshard.ReshardError(f"No tensor's name starts with {prefix!r}. See the names with reshard inspect.")
    recipe = next((LANDMARKS[mark] for mark in LANDMARKS if mark in model), None)
    left_out = sorted({name.split(".")[0] for name in set(names).difference(model.values())})
    print(f"Model: {prefix or 'top level'}  Recipe: {recipe or 'none'}  Left out: {', '.join(left_out) or 'nothing'}")

    parts = {part for stored in model.values() for part in stored.split(".")}
    rename = [f"{wrapper}=" for wrapper in WRAPPERS if wrapper in parts] + ([f"{prefix}="] if prefix else [])
    if recipe is None and config is not None:  # with nothing else to do, the config still has to be written
        recipe = reshard.Recipe([{"keep": "*"}])
    include = sorted({re.sub(r"\.\d+\.", ".*.", stored) for stored in model.values()})  # a few patterns, not one a name
    result = reshard.convert(src, dst, to="hf", include=include, rename=rename, recipe=recipe, config=config, **options)
    print(f"Wrote {result.tensors} tensors to {result.target}.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("src", help="a checkpoint of any format, or the run folder around it")
    parser.add_argument("dst", help="the folder to write")
    parser.add_argument("--assets-from", help="the base model's folder, for its config and tokenizer")
    parser.add_argument("--config", help="the model's config.json or params.json, if the checkpoint has no sizes")
    parser.add_argument("--prefix", help="what comes before the model's names, such as ema.")
    parser.add_argument("--dtype", help="bf16, fp16 or fp32 (default: as stored)")
    try:
        export(**vars(parser.parse_args(arguments)))
    except reshard.ReshardError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
