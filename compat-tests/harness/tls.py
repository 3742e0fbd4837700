"""Certificate authorities for the tests, made with openssl."""

import ssl
import subprocess
from pathlib import Path

from harness import mounts, settings


class Authority:
    """A new authority. Its files, and those that it issues, belong to the engine's user."""

    def __init__(self) -> None:
        self.directory = settings.user_directory()
        self.certificate, self._key = self._make("ca", "/CN=test authority")

    def _make(self, name: str, subject: str, *options: str) -> tuple[Path, Path]:
        certificate, key = (self.directory / f"{name}.{kind}" for kind in ("pem", "key"))
        command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", subject, *options]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-keyout", str(key), "-out", str(certificate)]
        subprocess.run(command, check=True, capture_output=True)
        mounts.chown_to_engine_user(self.directory)
        return certificate, key

    def issue(self, subject: str, *alternative_names: str) -> tuple[Path, Path]:
        """Returns a certificate and its key. The names are such as DNS:a.test or IP:192.0.2.1."""
        options = ["-CA", str(self.certificate), "-CAkey", str(self._key)]
        options += ["-addext", "basicConstraints=CA:FALSE"]
        if alternative_names:
            options += ["-addext", f"subjectAltName={','.join(alternative_names)}"]
        return self._make(settings.unique("issued"), subject, *options)

    def server_context(self, *alternative_names: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self.issue("/CN=test server", *alternative_names))
        return context
