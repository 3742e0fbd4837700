"""The guest's kernel under QEMU with nothing of Bulkhead, for benchmarks to compare with."""

import itertools
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import processes, settings
from harness.client import Container
from harness.waiting import read_until

# The options of QEMU that describe the machine, as opposed to its devices. A container's `-m` is
# not among them, because it counts all the memory that the VM may yet grow into.
MACHINE_OPTIONS = {"-M", "-accel", "-cpu", "-smp", "-global"}
# The kernel's parameters that say where Bulkhead has put devices and memory.
LAYOUT_PARAMETERS = ("virtio_mmio.device=", "memmap=", "page_array=")


def machine_options(container: Container) -> list[str]:
    """Returns the options with which a plain guest matches a container's, on the same engine."""
    parameters = container.sh("cat /proc/cmdline").split()
    kept = " ".join(one for one in parameters if not one.startswith(LAYOUT_PARAMETERS))
    common = ["-m", str(min(4096, processes.host_memory() >> 20)), "-append", kept]
    family = processes.family(container.state["Pid"])
    for emulator in (pid for pid in family if processes.name(pid).startswith("qemu")):
        pairs = itertools.pairwise(Path(f"/proc/{emulator}/cmdline").read_text().split("\0"))
        options = [word for pair in pairs if pair[0] in MACHINE_OPTIONS for word in pair]
        return [*options, *common]
    return [
        *("-M", "microvm,acpi=off,x-option-roms=off,rtc=on", "-accel", "kvm", "-cpu", "host"),
        *("-smp", container.sh("nproc"), "-global", "virtio-mmio.force-legacy=false", *common),
    ]


def size(options: list[str]) -> str:
    """Describes the CPUs and memory that these options give a guest."""
    cpus, memory = (options[options.index(name) + 1].split(",")[0] for name in ("-smp", "-m"))
    return f"{cpus} vCPUs and {memory} MiB"


def _initramfs(init: str, *files: Path) -> Path:
    """Makes an initramfs that has the script `init`, busybox and the files, all in its root."""
    root = settings.user_directory()
    for file in (Path("/bin/busybox"), *files):
        shutil.copy(file, root)
    (root / "init").write_text(init)
    (root / "init").chmod(0o755)
    command = ["/bin/busybox", "cpio", "-o", "-H", "newc"]
    members = "".join(f"{path.name}\n" for path in root.iterdir()).encode()
    packed = subprocess.run(command, input=members, cwd=root, capture_output=True, check=True)
    (root / "cpio").write_bytes(packed.stdout)
    return root / "cpio"


@contextmanager
def booted(options: list[str], init: str, *files: Path) -> Iterator["subprocess.Popen[bytes]"]:
    """Yields QEMU's process, whose stdio is the console, once `init` has printed "ready"."""
    command = [
        *("qemu-system-x86_64", *options, "-nodefaults", "-no-user-config", "-no-reboot"),
        *("-display", "none", "-serial", "stdio"),
        *("-kernel", f"{settings.BULKHEAD}-vmlinux", "-initrd", str(_initramfs(init, *files))),
    ]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            read_until(process.stdout.fileno(), b"ready\r\n")
            yield process
        finally:
            process.kill()
