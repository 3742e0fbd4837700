"""What /proc tells of the engine's processes."""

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


def children(parent: int) -> list[int]:
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return [pid for pid in pids if status(pid).get("PPid") == str(parent) and alive(pid)]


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
