"""Environments for the frameworks whose loaders are test oracles. Each sees this one's packages, torch above all."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from filelock import FileLock

CONSTRAINTS = Path(__file__).with_name("framework_constraints.txt")


def framework_python(name, *requirements, no_deps=()):
    """The interpreter of an environment with these pinned requirements, which is made on first use.

    ``no_deps`` are installed without their own requirements, which would bring another torch or CUDA.
    """
    root = Path(sys.prefix) / "frameworks" / name
    python, stamp = root / "bin" / "python", root / ".installed"
    wanted = repr((*requirements, *no_deps)) + CONSTRAINTS.read_text()
    root.parent.mkdir(exist_ok=True)
    with FileLock(f"{root}.lock"):  # test files run side by side
        if not stamp.exists() or stamp.read_text() != wanted:
            venv.create(root, clear=True, symlinks=True, with_pip=True)
            packages = Path(sysconfig.get_path("purelib", vars={"base": str(root)}))
            (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
            install = [python, "-m", "pip", "install", "--quiet", "--constraint", CONSTRAINTS]
            for flags, names in (((), requirements), (("--no-deps",), no_deps)):
                if names:
                    subprocess.run([*install, *flags, *names], check=True)
            stamp.write_text(wanted)
    return python
