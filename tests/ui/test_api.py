"""The app over HTTP."""

import io
import json
import os
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import psutil
import pytest
from gradio_client.exceptions import AppError
from safetensors.torch import load, load_file

from tests import reference
from tests.editanything.clips import frames_of
from tests.served import COMMAND, App, Caller
from tests.support import ROOT, assert_near, relatives, settings_with, until

KEY = {"key": "a secret of my own"}
# As the real one does, it pickles the arguments and the result, and runs the call in a fork.
FAKE_SPACES = """
import concurrent.futures, multiprocessing, pathlib
FORK = multiprocessing.get_context("fork")
def GPU(duration):
    def decorate(function):
        def call(*arguments):
            pathlib.Path(__file__).with_name("asked").write_text(str(duration))
            with concurrent.futures.ProcessPoolExecutor(1, FORK) as p:
                return p.submit(function, *arguments).result()
        return call
    return decorate
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    with App(tmp_path_factory.mktemp("app"), max_upload_gb=0.001, gpu_workers=0) as served:
        yield served


@pytest.fixture
def pair(save):
    def make(seed=0):
        tensors = relatives(2, 4, 6, seed=seed)
        paths = [
            save({"w": t}, f"{seed}/{x}.safetensors") for x, t in zip("ab", tensors, strict=True)
        ]
        return paths, reference.blend_tensor(tensors, settings_with())

    return make


def submit(caller, paths, **key):
    return caller("submit", "merge", {"inputs": caller.upload(*paths), "output": "mix"}, **key)


def result(app, job):
    return load(app.get(job["files"]["mix.safetensors"]).read())["w"]


def test_the_manuals_program(app, pair):
    paths, expected = pair()
    program = re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1]
    command = [sys.executable, "-c", program.replace("7860", str(app.port))]
    subprocess.run(command, cwd=paths[0].parent, check=True)
    assert_near(load_file(paths[0].with_name("mix.safetensors"))["w"], expected)


def test_a_block_list_as_its_numbers(app, save):
    caller, (a, b) = Caller(app.url), relatives(2, 4, 6)
    paths = [save({"layers.0.weight": t, "layers.1.weight": t}) for t in (a, b)]
    options = {"inputs": caller.upload(*paths), "output": "mix", "method": "linear"}
    job = caller.wait(caller("submit", "merge", options | {"blocks": [0, 0.25]}))
    merged = load(app.get(job["files"]["mix.safetensors"]).read())
    assert_near(merged["layers.0.weight"], a)
    assert_near(merged["layers.1.weight"], 0.75 * a + 0.25 * b)


def test_a_part_is_taken_from_an_upload_and_located_as_an_input(app, save):
    caller, (old, new) = Caller(app.url), relatives(2, 4, 6)
    model = save({"model.diffusion_model.w": old, "vae.decoder.w.weight": old})
    vae = save({"decoder.w.weight": new})
    first, second = caller.upload(model, vae)
    options = {"inputs": [first], "output": "mix", "take": [f"vae={second}"]}
    job = caller.wait(caller("submit", "convert", options))
    assert_near(load(app.get(job["files"]["mix.safetensors"]).read())["vae.decoder.w.weight"], new)
    with pytest.raises(AppError, match="names no input"):
        caller("submit", "convert", options | {"take": [f"vae={vae.name}"]})


def test_extracting_a_lora(app, save):
    caller, tensors = Caller(app.url), relatives(2, 4, 6)
    tuned, base = caller.upload(*(save({"x.weight": tensor}) for tensor in tensors))
    job = caller("submit", "extract", {"inputs": [tuned], "base": base, "output": "x", "energy": 1})
    found = load(app.get(caller.wait(job)["files"]["x.safetensors"]).read())
    assert_near(found["x.lora_B.weight"] @ found["x.lora_A.weight"], tensors[0] - tensors[1])


def test_a_method_by_its_name(app, save):
    caller, tensors = Caller(app.url), relatives(2, 4, 6)
    inputs = caller.upload(*(save({"w": tensor}) for tensor in tensors))
    options = {"inputs": inputs, "output": "mix", "method": "linear", "weight": [3, 1]}
    job = caller.wait(caller("submit", "merge", options))
    assert_near(result(app, job), 0.75 * tensors[0] + 0.25 * tensors[1])
    assert json.load(app.get(job["reports"]["report.json"]))["method"] == "linear"


def test_a_recipe_with_ratios_and_one_of_its_results_again(app, pair):
    caller, [paths, _] = Caller(app.url), pair()
    a, b = (load_file(path)["w"] for path in paths)
    [recipe] = caller.upload(ROOT / "docs/recipes/five-ratios.toml")
    first, second = caller.upload(*paths)
    options = {"recipe": recipe, "output": "mix"}
    assert caller("check", "run", options)["refusal"].endswith("--input A=FILE --input B=FILE")
    job = caller.wait(caller("submit", "run", options | {"input": [f"A={first}", f"B={second}"]}))
    assert len(job["files"]) == len(job["references"]) == 5
    assert "--ratio 0.3" in job["command"]
    made = load(app.get(job["files"]["mix/mix-0.3.safetensors"]).read())
    assert_near(made["w"], 0.7 * a + 0.3 * b)
    options |= {"recipe": job["references"][0], "input": [f"A={second}", f"B={first}"]}
    assert_near(result(app, caller.wait(caller("submit", "run", options))), 0.9 * b + 0.1 * a)


def test_each_ratios_folder_is_a_reference(app, save):
    inputs = []
    for name, w in zip("ab", relatives(2, 4, 6), strict=True):
        inputs.append(save({"w": w}, f"{name}/model.safetensors").parent)
        (inputs[-1] / "config.json").write_text("{}")
    caller, options = Caller(app.url), {"output": "mix", "ratio": [0.2, 0.8]}
    job = caller.wait(caller("submit", "merge", options | {"inputs": list(map(str, inputs))}))
    assert job["references"] == [f"job://{job['id']}/mix/mix-{r}" for r in options["ratio"]]


def test_twenty_clients_at_once(app, pair):
    def visit(own):
        caller = Caller(app.url)
        job = caller.wait(submit(caller, own[0]))
        assert [found["id"] for found in caller("jobs")] == [job["id"]]
        assert_near(result(app, job), own[1])

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(visit, [pair(10 * seed) for seed in range(20)]))


def test_downloads_resume_and_need_the_jobs_secret(app, pair):
    caller = Caller(app.url)
    job = caller.wait(submit(caller, pair()[0]))
    link = job["files"]["mix.safetensors"]
    whole, root = app.get(link).read(), link.partition("/result/")[0]
    assert app.get(link, Range="bytes=100-").read() == whole[100:]
    assert app.get(link, "HEAD").headers["Content-Length"] == str(len(whole))
    assert (
        zipfile.ZipFile(io.BytesIO(app.get(f"{root}/result.zip").read())).read("mix.safetensors")
        == whole
    )
    assert "sandbox" in app.get(job["reports"]["report.html"]).headers["Content-Security-Policy"]
    for path in (
        f"{root[:-1]}x/result/mix.safetensors",
        f"{root}/result/../../../jobs.db",
        f"{root}/%2e%2e/%2e%2e/jobs.db",
    ):
        assert app.get(path).status == 404
    caller("delete", job["id"])
    assert app.get(link).status == 404


def test_gradios_own_routes_give_nothing_away(app, pair):
    caller, [path, _] = Caller(app.url), pair()[0]
    caller.upload(path)
    arrived = next((app.data / "incoming").glob("*/a.safetensors"))
    assert {app.get(f"/gradio_api/file{sign}{arrived}").status for sign in "=/"} == {404}
    assert app.get("/", Host="rebound.example").status == 400
    file = {"path": str(path), "meta": {"_type": "gradio.FileData"}}
    body = json.dumps({"data": [[file]]}).encode()
    address, kind = f"{app.url}/gradio_api/call/upload", {"Content-Type": "application/json"}
    event = json.load(urlopen(Request(address, body, kind)))["event_id"]
    assert b"event: error" in urlopen(f"{address}/{event}").read()


def test_refusals(app, pair, tmp_path):
    caller = Caller(app.url)
    (large := tmp_path / "large.safetensors").write_bytes(bytes(1_100_000))
    with pytest.raises(ValueError, match="exceeds the maximum file size"):
        caller.upload(large)
    with pytest.raises(AppError, match="give 2 to 8 inputs"):
        submit(caller, pair()[0][:1])
    assert app.get("/gradio_api/upload", "POST", **{"Content-Length": str(10**17)}).status == 507
    assert "no job named 'melt'" in caller("check", "melt", {})["refusal"]


def test_arguments_of_the_wrong_type_are_named(app, pair):
    caller = Caller(app.url)
    job = submit(caller, pair()[0], key=None, token=None)
    for name, call in {
        "job_id": ("job", job),
        "files": ("upload", ["a.safetensors"]),
        "operation": ("submit", ["merge"], {}),
    }.items():
        with pytest.raises(AppError, match=f"Check the arguments: {name}"):
            caller(*call)


def test_the_web_process_loads_neither_torch_nor_numba(app):
    libraries = " ".join(region.path for region in psutil.Process(app.process.pid).memory_maps())
    assert "pydantic_core" in libraries
    assert not re.search("libtorch|llvmlite", libraries)


def test_killing_the_app_loses_no_waiting_job_and_no_result(tmp_path, pair, hub):
    paths, expected = pair()
    hub.publish("me/models", *paths)
    hub.gate.clear()
    remote = {"inputs": [f"hf://me/models/{path.name}" for path in paths], "output": "mix"}
    with App(tmp_path / "app", cpu_workers=1, gpu_workers=0, lease_s=2) as app:
        caller = Caller(app.url)
        finished = caller.wait(submit(caller, paths, **KEY), **KEY)
        running = caller("submit", "merge", remote, **KEY)
        until(lambda: hub.downloads)
        waiting = submit(caller, paths, **KEY)
        assert waiting["position"] == 1
        app.process.kill()
    with app:
        caller = Caller(app.url)
        for job in (finished, waiting):
            assert_near(result(app, caller.wait(job, **KEY)), expected)
        assert caller.wait(running, **KEY)["message"].startswith("Interrupted")


def test_with_logins_jobs_belong_to_the_login(tmp_path, pair):
    with App(tmp_path / "app", logins="ada:one,ben:two", cpu_workers=0, gpu_workers=0) as app:
        assert app.get("/config").status == 401
        job = submit(Caller(app.url, auth=("ada", "one")), pair()[0], **KEY)
        assert Caller(app.url, auth=("ben", "two"))("jobs", **KEY) == []
        assert Caller(app.url, auth=("ada", "one"))("cancel", job["id"])["state"] == "cancelled"


def test_on_zero_gpu_an_edit_runs_within_its_request(tmp_path, tiny, monkeypatch):
    (tmp_path / "spaces.py").write_text(FAKE_SPACES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("SPACES_ZERO_GPU", "true")
    own = {"edit_model": tiny.model, "edit_lora": tiny.first, "cpu_workers": 0, "zero_gpu_s": 77}
    with App(tmp_path / "app", [sys.executable, str(ROOT / "app.py")], **own) as app:
        caller = Caller(app.url)
        options = {"guide": caller.upload(tiny.guide)[0], "prompt": "Remove it", "output": "new"}
        job = caller("submit", "edit", options)
        assert (job["state"], (tmp_path / "asked").read_text()) == ("done", "77"), job["message"]
        (tmp_path / "new.mp4").write_bytes(app.get(job["files"]["new.mp4"]).read())
    assert frames_of(tmp_path / "new.mp4").shape == (9, 32, 64, 3)


def test_the_app_starts_behind_a_proxy_and_opens_one_port(tmp_path, hub):
    served = App(tmp_path, cpu_workers=0, gpu_workers=0)
    served.variables |= {"http_proxy": hub.url, "no_proxy": ""}
    served.variables["GRADIO_NUM_WORKERS"] = "1"
    with served:
        assert Caller(served.url)("jobs", **KEY) == []
        main = psutil.Process(served.process.pid)
        sockets = (s for p in (main, *main.children(recursive=True)) for s in p.net_connections())
        assert {s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN} == {served.port}


def test_a_port_that_is_taken(app, tmp_path):
    variables = os.environ | {"CONSENSUS_DATA_DIR": str(tmp_path)}
    command = [COMMAND, "serve", "--port", str(app.port)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.stderr.startswith(f"Error: The app cannot listen on port {app.port} ")
