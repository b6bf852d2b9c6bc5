"""The app in a real browser."""

import os
import shutil
import socket
import subprocess
import time
from http.client import HTTPConnection

import pytest
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import load_file

from tests import reference
from tests.support import COMMAND, assert_near, relatives, settings_with

A, B = relatives(2, 4, 6)
expect.set_options(timeout=60_000)


def status_of(port, path):
    connection = HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    except ConnectionError:
        return None
    finally:
        connection.close()


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        number = probe.getsockname()[1]
    folder = tmp_path_factory.mktemp("app")
    (folder / "secret").write_text("secret")
    places = {"CONSENSUS_DATA_DIR": str(folder), "GRADIO_TEMP_DIR": str(folder / "uploads")}
    with subprocess.Popen(
        [COMMAND, "serve", "--port", str(number)], env=os.environ | places
    ) as server:
        while status_of(number, "/") != 200:
            assert server.poll() is None
            time.sleep(0.2)
        yield number
        server.terminate()


@pytest.fixture
def page(port):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(f"http://127.0.0.1:{port}")
        yield page


def submit(page, paths):
    page.locator("#inputs input[type=file]").set_input_files(paths)
    expect(page.locator("#inputs .file-preview tr")).to_have_count(len(paths))
    page.locator("#merge").click()


def test_upload_merge_download(page, save):
    markup = "<img src=x> ${1+1} {{value}}"
    page.get_by_label("Name of the result").fill("my <b> #1")
    submit(page, [save({"w": A, markup: A[0]}), save({"w": B})])
    expect(page.locator("#outcome")).to_contain_text(markup)
    assert page.locator("#outcome img").count() == 0
    with page.expect_download() as download:
        page.get_by_role("link", name="my <b> #1.safetensors").click()
    assert_near(
        load_file(download.value.path())["w"], reference.blend_tensor([A, B], settings_with())
    )


def test_a_refusal_names_the_file_and_not_the_server_path(page, save, tmp_path):
    (tmp_path / "empty.safetensors").write_bytes(b"GGUF" + bytes(20))
    submit(page, [save({"w": A}), tmp_path / "empty.safetensors"])
    expect(page.locator("#outcome")).to_contain_text("Not merged empty.safetensors: is a GGUF file")


@pytest.mark.parametrize("path", ["../secret", "%2e%2e/secret", f"{'0' * 32}/x"])
def test_the_download_route_serves_results_only(port, path):
    assert status_of(port, f"/results/{path}") == 404
