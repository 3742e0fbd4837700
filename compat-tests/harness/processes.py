"""Reads /proc, to observe the engine's processes from outside."""

import os
import re
from contextlib import suppress
from pathlib import Path

# Fields of /proc/PID/stat, numbered from 1 as in proc_pid_stat(5).
STAT_STATE, STAT_UTIME, STAT_STIME, STAT_STARTTIME = 3, 14, 15, 22


def _fields(path: Path) -> dict[str, str]:
    """Parses a file of "key: value" lines. The result is empty if the process has gone."""
    try:
        lines = path.read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def status(pid: int) -> dict[str, str]:
    return _fields(Path(f"/proc/{pid}/status"))


def threads(pid: int) -> list[dict[str, str]]:
    """Returns the `status` of each of the process's threads."""
    found = (_fields(task / "status") for task in Path(f"/proc/{pid}/task").iterdir())
    return [fields for fields in found if fields]


def name(pid: int) -> str:
    return status(pid).get("Name", "")


def alive(pid: int) -> bool:
    """Returns whether the process exists and is not a zombie."""
    return not status(pid).get("State", "Z").startswith("Z")


def _seconds(pid: int, *fields: int) -> float:
    """Returns the sum of these fields of /proc/PID/stat, converted from clock ticks."""
    # The name, in brackets, may hold spaces and brackets. The state is the first field after it.
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    ticks = sum(int(after_name[field - STAT_STATE]) for field in fields)
    return ticks / os.sysconf("SC_CLK_TCK")


def began(pid: int) -> float:
    """Returns the process's start time on CLOCK_BOOTTIME, rounded down to a tick."""
    return _seconds(pid, STAT_STARTTIME)


def cpu_seconds(pids: list[int]) -> float:
    """Returns the user and system time of these processes together."""
    return sum(_seconds(pid, STAT_UTIME, STAT_STIME) for pid in pids)


def all_pids() -> list[int]:
    return [int(entry) for entry in os.listdir("/proc") if entry.isdigit()]


def children(parent: int) -> list[int]:
    return [pid for pid in all_pids() if status(pid).get("PPid") == str(parent) and alive(pid)]


def open_files(pid: int) -> list[str]:
    """Returns what the process's descriptors point to. One that closes meanwhile is left out."""
    found = []
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found.append(os.readlink(f"/proc/{pid}/fd/{number}"))
    return found


def with_open_files_in(directory: Path) -> list[int]:
    """Returns the processes that have a file open below `directory`, whoever their parents are."""
    prefix = f"{directory}/"
    return [pid for pid in all_pids() if any(one.startswith(prefix) for one in open_files(pid))]


def family(pid: int) -> list[int]:
    """Returns the process and then all its descendants."""
    return [pid, *(member for child in children(pid) for member in family(child))]


def mebibytes(pid: int, field: str) -> float:
    """Returns a memory field of /proc/PID/status, such as VmRSS."""
    return int(status(pid).get(field, "0").split()[0]) / 1024


def mebibytes_without_guest(runner: int) -> float:
    """Returns a runner's anonymous memory, less the guest's, which on KVM is in the same process.

    The guest's mappings are those that ask for huge pages (`hg`), and those of a template's file,
    which reserve no swap (`nr`).
    """
    mapping = r"^\S+ \S+ \S+ \S+ (\d+) .*?^Anonymous: +(\d+).*?^VmFlags:(.*?)$"
    smaps = Path(f"/proc/{runner}/smaps").read_text()
    kibibytes = sum(
        int(anonymous)
        for inode, anonymous, flags in re.findall(mapping, smaps, re.DOTALL | re.MULTILINE)
        if "hg" not in flags and (inode == "0" or "nr" not in flags)
    )
    return kibibytes / 1024


def resident_mebibytes(pid: int) -> float:
    """Returns the largest resident size among the process and its descendants.

    They share the guest's memory, so a sum would count it more than once.
    """
    return max(mebibytes(member, "VmRSS") for member in family(pid))


def host_memory() -> int:
    """Returns the host's memory in bytes."""
    return int(_fields(Path("/proc/meminfo"))["MemTotal"].split()[0]) * 1024


def host_has_hardware_virtualization() -> bool:
    return bool({"vmx", "svm"} & set(_fields(Path("/proc/cpuinfo"))["flags"].split()))
