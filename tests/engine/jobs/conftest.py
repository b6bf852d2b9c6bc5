import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest

from engine.jobs.deployment import Deployment
from tests.served import free_port
from tests.support import program, relatives, until
from ui.web.server import open_service


@pytest.fixture
def redis_url(tmp_path):
    port = free_port()
    options = ["--port", str(port), "--bind", "127.0.0.1", "--save", "", "--dir", str(tmp_path)]

    def answers():
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([program("redis-server"), *options], stdout=subprocess.DEVNULL) as server:
        until(answers)
        yield f"redis://127.0.0.1:{port}/0"
        server.terminate()


@pytest.fixture(params=["sqlite", "redis"])
def store_settings(request):
    return {"redis_url": request.getfixturevalue("redis_url")} if request.param == "redis" else {}


@pytest.fixture
def serve(tmp_path):
    """Start a service in this process. It stops with the test."""
    with ExitStack() as stack:

        def start(**settings):
            usual = {"data_dir": tmp_path / "data", "cpu_workers": 1, "gpu_workers": 0}
            service = open_service(Deployment.load(**usual | settings))
            stack.enter_context(service.running())
            return service

        yield start


@pytest.fixture
def upload(save):
    """Upload two related models, and return the options of their merge and their tensors."""

    def send(service, seed=0, **options):
        tensors = relatives(2, 4, 6, seed=seed)
        folder = service.paths.incoming / str(seed)
        files = [
            save({"w": t}, folder / f"{x}.safetensors") for x, t in zip("ab", tensors, strict=True)
        ]
        return {"inputs": service.paths.take_uploads(files), "output": "mix", **options}, tensors

    return send


@pytest.fixture
def held(hub, save):
    """The options of a merge that runs until `hub.gate` is set."""
    tensors = relatives(2, 4, 6)
    hub.publish(
        "me/models",
        *(save({"w": t}, f"{x}.safetensors") for x, t in zip("ab", tensors, strict=True)),
    )
    hub.gate.clear()
    return {"inputs": [f"hf://me/models/{x}.safetensors" for x in "ab"], "output": "held"}
