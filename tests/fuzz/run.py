"""Runs atheris on one target for some seconds; with no arguments, lists the targets. See scripts/fuzz."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["reshard"], enable_loader_override=False):
    import reshard.cli.app  # noqa: F401
    from tests.fuzz.targets import TARGETS

if len(sys.argv) == 1:
    print(*TARGETS)
    sys.exit()

name, seconds = sys.argv[1:3]
home = Path("build/fuzz") / name
(home / "corpus").mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as scratch:
    target = TARGETS[name](Path(scratch))
    for number, seed in enumerate(target.seeds()):
        (home / "corpus" / f"seed-{number}").write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=2048", "-print_final_stats=1"]
    atheris.Setup([name, *limits, f"-artifact_prefix={home}/", *(sys.argv[3:] or [str(home / "corpus")])], target)
    atheris.Fuzz()
