"""Cut a Hugging Face model into one safetensors file a tensor-parallel rank, so that each reads only its own."""

import argparse

import reshard


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("src", help="a Hugging Face folder")
    parser.add_argument("dst", help="the folder to write")
    parser.add_argument("--tp", type=int, required=True, help="the number of ranks")
    parser.add_argument("--fuse", action="store_true", help="give each rank its qkv_proj and gate_up_proj in one piece")
    parser.add_argument("--dtype", help="bf16, fp16 or fp32 (default: as stored)")
    options = parser.parse_args(arguments)
    fusing = {"recipe": "hf-to-fused", "config": {"fuse_projections": True}} if options.fuse else {}
    try:
        result = reshard.convert(
            options.src, options.dst, to="ranks", mesh={"tp": options.tp}, dtype=options.dtype, **fusing
        )
    except reshard.ReshardError as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Wrote {result.target}: {result.tensors} tensors on {options.tp} ranks.")


if __name__ == "__main__":
    main()
