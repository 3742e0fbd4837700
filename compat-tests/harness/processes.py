"""What /proc tells of the engine's processes."""

import os
from contextlib import suppress
from pathlib import Path


def _fields(path: Path) -> dict[str, str]:
    try:
        lines = path.read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def status(pid: int) -> dict[str, str]:
    return _fields(Path(f"/proc/{pid}/status"))


def threads(pid: int) -> list[dict[str, str]]:
    found = (_fields(task / "status") for task in Path(f"/proc/{pid}/task").iterdir())
    return [fields for fields in found if fields]


def name(pid: int) -> str:
    return status(pid).get("Name", "")


def alive(pid: int) -> bool:
    return not status(pid).get("State", "Z").startswith("Z")


def _seconds(pid: int, *fields: int) -> float:
    """The sum of these fields of /proc/PID/stat, which are counted from the one after the name."""
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(int(after_name[field]) for field in fields) / os.sysconf("SC_CLK_TCK")


def began(pid: int) -> float:
    """On CLOCK_BOOTTIME, rounded down to a tick."""
    return _seconds(pid, 19)


def cpu_seconds(pids: list[int]) -> float:
    return sum(_seconds(pid, 11, 12) for pid in pids)


def all_pids() -> list[int]:
    return [int(entry) for entry in os.listdir("/proc") if entry.isdigit()]


def children(parent: int) -> list[int]:
    return [pid for pid in all_pids() if status(pid).get("PPid") == str(parent) and alive(pid)]


def open_files(pid: int) -> list[str]:
    found = []
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found.append(os.readlink(f"/proc/{pid}/fd/{number}"))
    return found


def with_open_files_in(directory: Path) -> list[int]:
    """Those that have a file below it open, whoever their parents are by now."""
    prefix = f"{directory}/"
    return [pid for pid in all_pids() if any(one.startswith(prefix) for one in open_files(pid))]


def family(pid: int) -> list[int]:
    return [pid, *(member for child in children(pid) for member in family(child))]


def mebibytes(pid: int, field: str) -> float:
    return int(status(pid).get(field, "0").split()[0]) / 1024


def resident_mebibytes(pid: int) -> float:
    """Guest memory is shared within a family, so its largest member stands for it."""
    return max(mebibytes(member, "VmRSS") for member in family(pid))


def host_memory() -> int:
    return int(_fields(Path("/proc/meminfo"))["MemTotal"].split()[0]) * 1024


def host_has_hardware_virtualization() -> bool:
    return bool({"vmx", "svm"} & set(_fields(Path("/proc/cpuinfo"))["flags"].split()))
