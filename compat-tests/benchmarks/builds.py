"""Times `docker build` with buildx beside dockerd. scripts/bench-builds runs this through `run`."""

import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from harness import settings
from harness.buildx import Project
from harness.daemon import Daemon
from harness.registry import Registry

ROUNDS = 5
FILES = 20_000
# Each case has a Dockerfile, and the file that is changed before each build.
TEN_STEPS = "".join(f"\nRUN echo {number} >/file" for number in range(10))
CASES = {
    "fully cached": ("FROM busybox\nCOPY . /app\nRUN true", None),
    "one changed file, in a last COPY of its own": (
        "FROM busybox\nCOPY tree /app\nRUN true\nCOPY changed /app/",
        "changed",
    ),
    "one changed file, in a last COPY of all": ("FROM busybox\nRUN true\nCOPY . /app", "changed"),
    "ten RUN steps": (f"FROM busybox\nARG ROUND{TEN_STEPS}", None),
}
CACHE_MOUNT = """\
FROM busybox
RUN --mount=source=tree,target=/tree --mount=type=cache,target=/cache tar -cf /tree.tar /tree/1? \
 && mkdir /own && for round in 1 2 3; do for place in own cache; do sync && time -f "$place %e" \
   sh -c "cd /$place && tar -xf /tree.tar && sync && cat tree/*/* | wc -c && rm -r tree"; done; done
"""


def timed(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def test_builds(registry: Registry) -> None:
    with ExitStack() as stack:
        projects = []
        for engine in (settings.ENGINE, "dockerd"):
            daemon = Daemon(registry.url, config="[start]", engine=engine)
            daemon.start()
            project = Project(stack.enter_context(closing(daemon)).docker)
            project.docker("pull", "busybox")
            project.write({f"tree/{n % 100}/{n}": f"{n:1000}" for n in range(FILES)})
            project.write({"changed": ""})
            projects.append(project)
        counter = itertools.count()

        def rebuild(project: Project, changed: str | None) -> float:
            if changed:
                project.write({changed: str(next(counter))})
            return timed(lambda: project.build(None, f"--build-arg=ROUND={next(counter)}"))

        print(f"\nMedian seconds of {ROUNDS} builds, with {FILES} files of 1 kB in the context:")
        for name, (dockerfile, changed) in CASES.items():
            for project in projects:
                project.build(dockerfile)
            rounds = [[rebuild(project, changed) for project in projects] for _ in range(ROUNDS)]
            ours, dockers = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name}: {ours:.2f}, dockerd {dockers:.2f}, ratio {ours / dockers:.2f}")

        lines = [line.split() for line in projects[0].build(CACHE_MOUNT).lines_of("RUN")]
        own, cache = (
            statistics.median(float(line[2]) for line in lines if line[1:2] == [place])
            for place in ("own", "cache")
        )
        print(f"2,000 files, cache mount: {cache:.2f}, own disk {own:.2f}, ratio {cache / own:.2f}")
