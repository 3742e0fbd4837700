"""Serves a Git repository over HTTP, at an address that containers can reach."""

import os
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import network, settings


class GitServer(ThreadingHTTPServer):
    """One repository, at `url`. With an `authorization`, each request needs that header.

    With a `context` it speaks TLS.
    """

    def __init__(
        self, authorization: str | None = None, context: ssl.SSLContext | None = None
    ) -> None:
        super().__init__((network.OUTSIDE, 0), _Handler)
        if context:
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.authorization = authorization
        self.root = settings.WORK / settings.unique("git")
        self.tree = self.root / "project.git"
        self.tree.mkdir(parents=True)
        self.url = (
            f"{'https' if context else 'http'}://{network.OUTSIDE}:{self.server_port}/project.git"
        )
        self.git("init", "--initial-branch=trunk")
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def git(self, *arguments: str) -> str:
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.test", *arguments]
        return subprocess.check_output(command, cwd=self.tree, text=True).strip()

    def commit(self, files: dict[str, str]) -> str:
        """Commits files, and returns the commit's hash."""
        for name, text in files.items():
            (self.tree / name).parent.mkdir(exist_ok=True)
            (self.tree / name).write_text(text)
        self.git("add", ".")
        self.git("commit", "--message=change")
        return self.git("rev-parse", "HEAD")

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    """Passes each request to Git's own CGI program."""

    server: GitServer

    def do_GET(self) -> None:
        wanted = self.server.authorization
        if wanted and self.headers.get("Authorization", "").lower() != wanted.lower():
            if "Authorization" in self.headers:
                self.send_error(403)
            else:
                self.wfile.write(b"HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic\r\n\r\n")
            return
        path, _, query = self.path.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
        }
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        done = subprocess.run(
            ["git", "http-backend"], input=body, env=variables, capture_output=True
        )
        status = b"404 Not Found" if done.stdout.startswith(b"Status: 4") else b"200 OK"
        self.wfile.write(b"HTTP/1.0 " + status + b"\r\n" + done.stdout)

    def do_POST(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: object) -> None:
        pass
