"""The app as a process on loopback, and a client of its API."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any, Self

from gradio_client import Client, handle_file

COMMAND = str(Path(sys.executable).with_name("consensus"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port


class Caller:
    """One visitor of the HTTP API."""

    def __init__(self, url: str, **options: Any) -> None:
        self._client = Client(url, verbose=False, analytics_enabled=False, **options)

    def __call__(self, endpoint: str, *arguments: Any, **named: Any) -> Any:
        return self._client.predict(*arguments, api_name=f"/{endpoint}", **named)

    def upload(self, *paths: Path | str) -> Any:
        return self("upload", [handle_file(path) for path in paths])

    def wait(
        self, job: Any, states: Sequence[str] = ("done", "failed", "cancelled"), **key: str
    ) -> Any:
        deadline = time.monotonic() + 300
        while job["state"] not in states:
            if job["state"] not in {"waiting", "running"} or time.monotonic() > deadline:
                raise RuntimeError(f"the job is {job['state']}: {job['message']}")
            time.sleep(0.02)
            job = self("job", job["id"], **key)
        return job


class App:
    """`settings` are CONSENSUS_* variables, in lower case."""

    def __init__(
        self, data: Path, command: Sequence[str] = (COMMAND, "serve"), **settings: object
    ) -> None:
        self.data, self.port, self._command = data, free_port(), command
        self.url = f"http://127.0.0.1:{self.port}"
        own = {"data_dir": data, "port": self.port, **settings}
        self.variables = {f"CONSENSUS_{name.upper()}": str(value) for name, value in own.items()}

    def __enter__(self) -> Self:
        self.process = subprocess.Popen(
            self._command, env=os.environ | self.variables, stdout=subprocess.DEVNULL
        )
        while self.process.poll() is None:
            with suppress(ConnectionError):
                if self.get("/").status == 200:
                    return self
            time.sleep(0.1)
        raise RuntimeError("the app did not start")

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait(60)

    def get(self, path: str, method: str = "GET", **headers: str) -> HTTPResponse:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(method, path, headers={"Connection": "close", **headers})
        return connection.getresponse()
