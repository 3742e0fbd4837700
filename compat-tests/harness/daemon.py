"""Starts and stops the engine under test, which is Bulkhead's daemon or dockerd."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from typing import ClassVar

from harness import processes, settings
from harness.client import Docker, Result, execute
from harness.trees import files_below
from harness.waiting import until


def bulkhead(*arguments: str, **environment: str) -> Result:
    """Runs one of the binary's subcommands, with every default path in a new directory."""
    home = str(settings.user_directory())
    defaults = {"PATH": os.environ["PATH"], "HOME": home, "XDG_RUNTIME_DIR": home}
    return execute([str(settings.BULKHEAD), *arguments], {**defaults, **environment})


class Daemon:
    """One daemon with a socket, data root and log of its own. `docker` is a client of it."""

    # The daemons that were started and not yet closed. A failed test's report shows their logs.
    in_use: ClassVar[set["Daemon"]] = set()
    process: "subprocess.Popen[bytes]"

    def __init__(self, *mirrors: str, config: str = "", engine: str = settings.ENGINE) -> None:
        """Prepares a daemon with these registry mirrors, and `config` as its settings file.

        Unless `config` has a [start] table, the warm pool is off, so that a VM starts only for a
        container or an image.
        """
        if "[start]" not in config:
            config += "\n[start]\npool-size = 0\n"
        self.engine = engine
        # Before `start`, a test may change the program, its environment and its data root.
        self.program = [str(settings.BULKHEAD)]
        self.environment: dict[str, str] = {}
        self.home = settings.user_directory()
        self.socket = self.home / "api.sock"
        self.data = self.home / "data"
        self.log = self.home / "daemon.log"
        self.config = self.home / "config.toml"
        self.config.write_text(config)
        self.host = f"unix://{self.socket}"
        self.docker = Docker(self.host)
        self._mirrors = mirrors
        self._bridge = settings.unique("br")
        if engine == "dockerd":
            subprocess.run(["ip", "link", "add", self._bridge, "type", "bridge"], check=True)

    def _command(self) -> list[str]:
        common = ["--data-root", str(self.data)]
        for mirror in self._mirrors:
            common += ["--registry-mirror", mirror]
        if self.engine != "dockerd":
            flags = ["--socket", str(self.socket), "--engine", self.engine]
            flags += ["--config", str(self.config)]
            return [*self.program, "serve", *flags, *common]
        (self.home / "daemon.json").write_text("{}")
        init = shutil.which("docker-init") or shutil.which("tini-static")
        return [
            *("dockerd", "--host", self.host, f"--bridge={self._bridge}", "--iptables=false"),
            f"--config-file={self.home}/daemon.json",
            f"--exec-root=/run/{self.home.name}",
            f"--pidfile={self.home}/pid",
            *([f"--init-path={init}"] if init else []),
            *common,
        ]

    def start(self) -> None:
        """Starts the daemon, or starts it again after `stop`, and waits until it responds."""
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={"PATH": os.environ["PATH"], "HOME": str(self.home), **self.environment},
                **settings.as_user(),
            )
        self.in_use.add(self)
        until(lambda: self.docker.api.answers() or self.process.poll() is not None, "the daemon")
        if self.process.poll() is not None:
            raise RuntimeError(f"the daemon did not start:\n{self.log.read_text()}")

    def stop(self, signal_number: signal.Signals = signal.SIGTERM) -> None:
        """Signals the daemon and waits for it to exit. SIGTERM leaves its containers running."""
        self.process.send_signal(signal_number)
        self.process.wait(settings.TIMEOUT)

    def close(self) -> None:
        """Removes the containers of `docker` and stops the daemon, starting it first if needed."""
        if self.process.poll() is not None:
            self.start()
        try:
            self.docker.remove_containers()
        finally:
            self.in_use.discard(self)
            self.stop()

    def runners(self) -> list[int]:
        """Returns the pids of the runners that this daemon process has started."""
        children = processes.children(self.process.pid)
        return [pid for pid in children if processes.name(pid) == "bulkhead-runner"]

    def files(self, directory: str) -> set[Path]:
        """Returns the files below a directory of the data root.

        Runners' own files are left out, because those of the warm pool come and go.
        """
        return {path for path in files_below(self.data / directory) if path.stem != "runner"}

    def await_pool(self) -> None:
        """Waits until the warm pool is full."""

        def is_full() -> bool:
            status = dict(self.docker.api.get("/info").json["DriverStatus"])["Warm pool"]
            return bool(re.match(r"(\d+) of \1 ready", status))

        until(is_full, "the warm pool to fill")

    def starts(self, container: str = "") -> list[dict[str, str]]:
        """Returns the fields that the daemon logged for each start of one container, or of all.

        They are the source of the VM, and then the time of each phase.
        """
        lines = re.findall(rf"started container {container[:12]}\w*: (.*)", self.log.read_text())
        return [dict(field.split("=") for field in line.split()) for line in lines]

    def source_of(self, container: str) -> str:
        """Returns where the container's latest VM came from: pool, template or cold."""
        return self.starts(container)[-1]["source"]
