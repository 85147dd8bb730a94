"""Environments for the frameworks whose loaders are test oracles. Each sees this one's packages, torch above all."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path


def framework_python(name, *requirements):
    """The interpreter of an environment with these pinned requirements, which is made on first use."""
    root = Path(sys.prefix) / "frameworks" / name
    python, stamp = root / "bin" / "python", root / ".installed"
    if not stamp.exists() or stamp.read_text() != repr(requirements):
        venv.create(root, clear=True, symlinks=True, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": str(root)}))
        (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text(repr(requirements))
    return python
