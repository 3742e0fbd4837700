"""Whole jobs with BuildKit: projects in three languages, bake, and compose."""

import json

import pytest

from harness import debian, images, settings
from harness.waiting import until

PYTHON = """\
FROM {base} AS build
WORKDIR /src
RUN --mount=type=cache,target=/root/.cache --mount=source=app,target=app <<END
set -e
python3 -m zipapp app --main greeting:main --output /root/.cache/app.pyz
mkdir /out
cp /root/.cache/app.pyz /out/
END
FROM {base}
COPY --from=build --chown=1000 /out /app
USER 1000
ENTRYPOINT ["python3", "/app/app.pyz"]
"""
NODE = """\
FROM {base} AS base
WORKDIR /app
FROM base AS dependencies
RUN --mount=source=package.json,target=package.json --mount=type=cache,target=/root/.npm \\
  mkdir node_modules && cp package.json node_modules/about.json
FROM base
ENV NODE_ENV=production
COPY --link --from=dependencies /app/node_modules ./node_modules
COPY *.js ./
CMD ["node", "index.js"]
"""
C = """\
FROM {base} AS build
ARG TARGETARCH
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/objects,sharing=locked make CC=tcc ARCH=$TARGETARCH
FROM {base} AS final
COPY --from=build --chmod=755 /src/hello /usr/local/bin/
CMD ["hello"]
"""


@pytest.mark.slow
def test_python_project(project, watchers_image):
    project.write({"app/greeting.py": "def main():\n    print('from Python')\n"})
    assert project.run(project.build(PYTHON.format(base=watchers_image))) == "from Python"


@pytest.mark.slow
def test_node_project(project, watchers_image):
    script = "console.log(require('about').name, process.env.NODE_ENV)"
    project.write({"package.json": '{"name": "app"}', "index.js": script})
    assert project.run(project.build(NODE.format(base=watchers_image))) == "app production"


@pytest.mark.slow
def test_c_project(project, registry):
    packages = debian.layers(settings.CACHE / "compiler-layers")
    base = registry.publish(images.Image([*packages, images.busybox_layer()]))
    makefile = "hello: /objects/hello.o\n\t$(CC) -o $@ $<\n"
    makefile += "/objects/%.o: %.c\n\t$(CC) -c '-DARCH=\"$(ARCH)\"' -o $@ $<\n"
    project.write(
        {"Makefile": makefile, "hello.c": "#include <stdio.h>\nint main() { puts(ARCH); }"}
    )
    assert project.run(project.build(C.format(base=base))) == "amd64"


def test_bake_links_targets_and_runs_a_common_step_once(project):
    names = {name: settings.unique(name) for name in ("left", "right", "child")}
    targets = {
        name: {"context": str(project.directory), "target": name, "tags": [tag]}
        for name, tag in names.items()
    }
    targets["child"]["contexts"] = {"parent": "target:left"}
    dockerfile = """\
FROM busybox AS common
RUN cat /proc/sys/kernel/random/uuid >/id # UNIQUE
FROM common AS left
ENV SIDE=left
FROM common AS right
FROM parent AS child
RUN echo $SIDE >/side
"""
    project.write({"Dockerfile": dockerfile, "bake.json": json.dumps({"target": targets})})
    arguments = (f"--file={project.directory}/bake.json", "--allow=fs.read=*", *names)
    project.docker("buildx", "bake", *arguments, timeout_factor=5)
    right = project.docker("run", "--rm", names["right"], "cat", "/id")
    assert project.docker("run", "--rm", names["child"], "cat", "/id", "/side") == f"{right}\nleft"


@pytest.mark.slow
def test_compose_builds_with_secrets_and_rebuilds_on_a_change(compose):
    build = {"context": ".", "secrets": ["word"]}
    watch = [{"path": "./a", "action": "rebuild"}]
    service = {"build": build, "init": True, "develop": {"watch": watch}}
    project = compose(services={"app": service}, secrets={"word": {"file": "./word"}})
    (project.directory / "word").write_text("secret ")
    (project.directory / "a").write_text("one")
    (project.directory / "Dockerfile").write_text(
        "FROM busybox\nCOPY a /\nRUN --mount=type=secret,id=word cat /run/secrets/word /a >/said\n"
        'CMD ["sleep", "999"]'
    )

    def said():
        return project.attempt("exec", "app", "cat", "/said").out

    project("up", "--build", "--detach")
    assert said() == "secret one"
    with project.watching():
        (project.directory / "a").write_text("two")
        until(lambda: said() == "secret two", "the service to be rebuilt")
