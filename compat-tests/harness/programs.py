"""The programs that tests run: the harness's own, such as probe.c, and those from `prepare`."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

from harness import images, settings


@cache
def compiled(name: str) -> Path:
    """Returns the path of a static build of NAME.c, which runs on the host and in any guest."""
    program = settings.user_directory() / name
    source = Path(__file__).with_name(f"{name}.c")
    subprocess.run(["gcc", "-static", "-O2", "-s", "-pthread", "-o", program, source], check=True)
    program.chmod(0o755)
    return program


@cache
def prepared(name: str) -> Path:
    """Returns a copy, which the engine's user can read, of a program or folder from `prepare`."""
    source, copy = settings.CACHE / "clients" / name, settings.user_directory() / name
    if source.is_dir():
        return Path(shutil.copytree(source, copy, symlinks=True))
    return Path(shutil.copy(source, copy))


def layer(name: str) -> images.Layer:
    """Returns a layer that has the program in /bin."""
    program = images.file(f"bin/{name}", compiled(name).read_bytes(), mode=0o755)
    return images.layer(images.directory("bin"), program)
