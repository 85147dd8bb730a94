"""Move a run, with its optimizer, to another number of data-parallel ranks, and check the result bit for bit."""

import argparse

import reshard

# Formats that a training job resumes from. DeepSpeed's universal one has no shards, and loads at any world size.
RESUMABLE = ("zarr", "dcp", "megatron", "deepspeed", "verl")


def move(src: str, dst: str, world_size: int, tp: int, to: str | None) -> None:
    if tp < 1 or world_size < 1 or world_size % tp:
        raise reshard.ReshardError(f"{world_size} ranks do not divide into groups of --tp {tp}. Choose other sizes.")
    source = reshard.open(src)
    to = to or next((name for name in RESUMABLE if source.format.startswith(name)), "dcp")
    mesh = {"fsdp" if to == "verl" else "dp": world_size // tp} | ({"tp": tp} if tp > 1 else {})
    if not any("optim" in name for name in source):
        print("Note: the checkpoint holds no optimizer state.")
    result = reshard.convert(src, dst, to=to, mesh=None if to == "deepspeed" else mesh)
    # Only tensors are compared: some formats add or rewrite bookkeeping entries.
    if differences := [d for d in reshard.diff(src, dst).differences if d.name in source]:
        raise reshard.ReshardError(f"{dst} differs from the source in {differences[0].name}. Do not resume from it.")
    print(f"Wrote {result.target} ({to}) for {world_size} ranks: {result.tensors} tensors, equal to the source's.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("src", help="a checkpoint of any format, or the run folder around it")
    parser.add_argument("dst", help="the folder to write")
    parser.add_argument("--world-size", type=int, required=True, help="the new number of ranks")
    parser.add_argument("--tp", type=int, default=1, help="how many of them form a tensor-parallel group")
    parser.add_argument("--to", help="the format to write (default: the source's if a job resumes from it, else dcp)")
    try:
        move(**vars(parser.parse_args(arguments)))
    except reshard.ReshardError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
