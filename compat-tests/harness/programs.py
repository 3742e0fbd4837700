"""Compiles the harness's C programs, such as probe.c."""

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


def layer(name: str) -> images.Layer:
    """Returns a layer that has the program in /bin."""
    program = images.file(f"bin/{name}", compiled(name).read_bytes(), mode=0o755)
    return images.layer(images.directory("bin"), program)
