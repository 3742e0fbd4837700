"""The harness's own C programs."""

import subprocess
from functools import cache
from pathlib import Path

from harness import images, settings


@cache
def compiled(name: str) -> Path:
    program = settings.user_directory() / name
    source = Path(__file__).with_name(f"{name}.c")
    subprocess.run(["gcc", "-static", "-O2", "-s", "-pthread", "-o", program, source], check=True)
    program.chmod(0o755)
    return program


def layer(name: str) -> images.Layer:
    program = images.file(f"bin/{name}", compiled(name).read_bytes(), mode=0o755)
    return images.layer(images.directory("bin"), program)
