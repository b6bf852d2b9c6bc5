"""The app in a real browser."""

import json
import re
import sqlite3
import tomllib
from contextlib import closing

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import load_file

from engine.methods.cwb.settings import load_menu
from tests import loras, reference
from tests.editanything.clips import frames_of
from tests.mock_hub import MockHub
from tests.served import App
from tests.support import assert_near, metadata_of, noise, program, relatives, settings_with, until

A, B = relatives(2, 4, 6)
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def app(tmp_path_factory, tiny):
    program("chromium")
    folder = tmp_path_factory.mktemp("app")
    served = App(folder, edit_model=tiny.model, edit_lora=tiny.continuation, cpu_workers=1)
    with MockHub() as served.hub:
        served.variables |= {"HF_ENDPOINT": served.hub.url, "HF_HOME": str(folder / "hub")}
        with served:
            yield served


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


class Tab:
    def __init__(self, page, title, name):
        self.page, self.name = page, name
        page.get_by_role("tab", name=title).click()
        self.check, self.job = page.locator(f"#{name}-check"), page.locator(f"#{name}-job")

    def control(self, label):
        return self.page.get_by_label(re.compile(rf"^\s*{label}")).locator("visible=true").first

    def button(self, name):
        return self.page.get_by_role("button", name=name).first

    def upload(self, field, *paths):
        self.page.locator(f"#{self.name}-{field} input[type=file]").set_input_files(paths)

    def expect_state(self, state):
        expect(self.job.locator(".state")).to_have_text(state)

    def run(self):
        expect(self.check).to_contain_text("Would write")
        self.page.locator(f"#{self.name}-start").click()

    def download(self, name):
        with self.page.expect_download(timeout=120_000) as download:
            self.page.get_by_role("link", name=name).click(timeout=120_000)
        return download.value.path()


@pytest.fixture
def visit(app, browser):
    """Open a tab as a new visitor. No page may raise an error or fetch from elsewhere."""
    contexts, faults = [], []

    def open_tab(title="Merge", name="merge"):
        contexts.append(browser.new_context(viewport={"width": 1400, "height": 1000}))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("response", lambda response: response.status >= 500 and faults.append(response.url))
        page.goto(app.url)
        page.wait_for_function("localStorage.consensusKey")
        return Tab(page, title, name)

    yield open_tab
    for context in contexts:
        context.close()
    assert not faults


def test_merge_with_markup_in_every_name(visit, save):
    tab, markup = visit(), "<img src=x> ${1+1} {{value}} [a](b) ../"
    first = save({"w": A, markup: A[0]}, "<img src=y> *a*.safetensors", {"<img src=z>": markup})
    tab.upload("inputs", first)
    expect(tab.check).to_contain_text("Add at least one more")
    tab.upload("inputs", save({"w": B}))
    tab.control("Name of the result").fill("my <img> #1")
    tab.run()
    result = tab.download("my <img> #1.safetensors")
    assert_near(load_file(result)["w"], reference.blend_tensor([A, B], settings_with()))
    expect(tab.job).to_contain_text(markup)
    report = tab.download("report.html").read_text()
    Tab(tab.page, "Jobs", "jobs")
    expect(tab.page.locator(".job-row")).to_contain_text("my <img> #1")
    assert tab.page.locator("main img").count() == 0
    assert "<img" not in report


def test_the_form_follows_loras_and_a_configuration_replaces_the_preset(visit, save, tmp_path):
    tab, pairs = visit(), [loras.pair(seed=seed) for seed in (0, 5)]
    tab.upload(
        "inputs",
        *(
            save(loras.lora({"unet.x": p}), f"{x}.safetensors")
            for x, p in zip("ab", pairs, strict=True)
        ),
    )
    expect(tab.control("spectral")).to_be_checked()
    tab.control("components").check()
    expect(tab.control("Preset")).to_have_value("broad_sim_medn_rn_softcb (default)")
    tab.button("Make the next one Model A").click()
    expect(tab.check.get_by_role("row").nth(1)).to_contain_text("b.safetensors")
    tab.control("A1111 or Forge").check()
    tab.button("Checks and machine").click()
    tab.control(r"Force\s*$").check()  # these layers are of no known family
    tab.control("Custom configuration").check()
    expect(tab.page.get_by_role("combobox", name="Preset")).to_have_count(0)
    expect(tab.control("Diversity beta")).to_have_value("4")
    wanted = settings_with(power_alpha=3, rescale_norm=True)
    (tmp_path / "mine.json").write_text(wanted.model_dump_json())
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Load a configuration").click()
    chooser.value.set_files(tmp_path / "mine.json")
    link = tab.page.get_by_role("link", name="Save as cwb.toml")
    expect(link).to_have_attribute("href", re.compile("power_alpha%20%3D%203"))
    assert tomllib.loads(tab.download("Save as").read_text()) == {
        "schema_version": 1,
        **dict(wanted),
    }
    tab.run()
    tensors = load_file(tab.download("merged.safetensors"))
    down, up = reference.blend_pairs(pairs[::-1], wanted)
    assert_near(
        tensors["lora_unet_x.lora_up.weight"] @ tensors["lora_unet_x.lora_down.weight"], up @ down
    )


def test_filters_mismatch_and_precision_reach_the_merge(visit, save):
    tab, names = visit(), ("a.weight", "kept.weight", "gone.weight")
    tab.upload(
        "inputs", save(dict.fromkeys((*names, "lone.weight"), A)), save(dict.fromkeys(names, B))
    )
    tab.button("Weights and layers").click()
    tab.control("zeros").check()
    tab.control("Exclude").fill("nothing*\nkept.*")
    tab.control("Discard").fill("g*")
    tab.control("Glob").check()
    tab.button("Precision").click()
    tab.control("fp16").check()
    tab.control("Override dtype").check()
    tab.run()
    tensors = load_file(tab.download("merged.safetensors"))
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    assert dtypes == {"a.weight": torch.half, "lone.weight": torch.half, "kept.weight": torch.float}
    assert_near(tensors["lone.weight"], reference.blend_tensor([A, 0 * A], settings_with()), 1e-3)


def test_the_sweep_and_1d_changes_of_loras(visit, save):
    tab, inputs = visit(), (loras.lora({"x": loras.pair(seed=seed)}) for seed in (0, 5))
    tab.upload("inputs", *(save(x | {"x.diff_b": noise(8) * i}) for i, x in enumerate(inputs)))
    tab.control("components").check()
    tab.button("Options of the method").click()
    tab.control(r"on\s*$").check()  # Include 1d diffs
    tab.control("Sweep grid").fill('{"power_alpha": [0.3]}')
    tab.run()
    assert_near(load_file(tab.download("merged.safetensors"))["x.diff_b"], noise(8) / 2)
    sweep = json.loads(tab.download("report.json").read_text())["lora"]["sweep"]
    assert {row["settings"]["power_alpha"] for row in sweep} == {0.3}


def test_the_search_for_vision_boundaries(visit, save):
    tab, rows = visit("Coalesce embeddings", "coalesce"), noise(7, 768)
    tab.upload("inputs", save({"emb_params": rows[[0, 1, 2, 2, 3, 4, 5]]}))
    tab.control("Window").fill("1")
    tab.button("Vision boundaries").click()
    tab.upload("boundary_reference", save({"emb_params": rows[[1, 6, 4]]}, "clean.safetensors"))
    expect(tab.control("Boundary reference")).to_have_value(re.compile("clean"))
    tab.run()
    assert_near(load_file(tab.download("coalesced.safetensors"))["emb_params"], rows[1:5])


def test_a_refusal_names_the_file_and_not_the_server_path(visit, save, tmp_path):
    tab = visit()
    (tmp_path / "other.safetensors").write_bytes(b"GGUF" + bytes(20))
    tab.upload("inputs", save({"w": A}), tmp_path / "other.safetensors")
    expect(tab.check).to_have_text(re.compile(r"^\s*other.safetensors: is a GGUF file"))


def test_coalesce(visit, save):
    tab, rows = visit("Coalesce embeddings", "coalesce"), noise(3, 768)
    tab.upload("inputs", save({"emb_params": rows.repeat_interleave(2, 0)}))
    tab.control("Window").fill("1")
    tab.run()
    assert_near(load_file(tab.download("coalesced.safetensors"))["emb_params"], rows)
    expect(tab.job.locator("svg[role=img]")).to_have_count(1)


def test_split(visit, tiny):
    tab = visit("Split LoRA", "split")
    tab.upload("checkpoint", tiny.continuation)
    tab.run()
    standard, module = (
        load_file(tab.download(f".{half}.safetensors")) for half in ("standard", "module")
    )
    torch.testing.assert_close(standard | module, load_file(tiny.continuation), rtol=0, atol=0)


def test_edit(visit, tiny, cli, tmp_path):
    tab = visit("EditAnything", "edit")
    tab.upload("guide", tiny.guide)
    tab.upload("reference", tiny.reference)
    expect(tab.page.locator("#preview img")).to_have_js_property("naturalWidth", 64)
    tab.button("Knobs").click()
    tab.control("Adaln scale").fill("9")
    tab.button("Reset to the training values").click()
    expect(tab.control("Adaln scale")).to_have_value("2")
    tab.control("Strength model").fill("0.5")
    tab.control("Prompt").fill("Add a cat")
    tab.page.keyboard.press("Tab")
    tab.run()
    frames = frames_of(tab.download("edited.mp4"))
    expect(tab.job.locator("video")).to_have_count(2)
    inputs = ["--guide", tiny.guide, "--reference", tiny.reference, "--lora", tiny.continuation]
    cli(
        "edit",
        *inputs,
        "--model",
        tiny.model,
        "--prompt",
        "Add a cat",
        "--strength-model",
        0.5,
        "-o",
        tmp_path / "own",
    )
    assert (frames == frames_of(tmp_path / "own.mp4")).all()


@pytest.mark.parametrize(
    ("title", "name", "example"),
    [
        ("Merge", "merge", "Synthetic models"),
        ("Merge", "merge", "Synthetic LoRAs"),
        ("Coalesce embeddings", "coalesce", "Synthetic embedding"),
        ("Split LoRA", "split", "Synthetic checkpoint"),
    ],
)
def test_an_example_takes_one_click(visit, title, name, example):
    tab = visit(title, name)
    tab.button(example).click()
    tab.expect_state("done")


def test_reload_cancel_again_delete_and_a_second_visitor(app, visit, save):
    tab, hub = visit(), app.hub
    hub.publish("me/models", save({"w": A}, "a.safetensors"), save({"w": B}, "b.safetensors"))
    hub.gate.clear()
    for name in "ab":
        tab.control("Models to merge").fill(f"hf://me/models/{name}.safetensors")
        tab.page.keyboard.press("Enter")
    tab.page.keyboard.press("Tab")
    tab.run()
    until(lambda: tab.page.wait_for_timeout(20) or hub.downloads)
    tab.page.reload()
    tab.expect_state("running")
    tab.button("Cancel").click()
    tab.expect_state("cancelled")
    tab.button("Run again").click()
    tab.expect_state("running")
    hub.gate.set()
    assert_near(
        load_file(tab.download("merged.safetensors"))["w"],
        reference.blend_tensor([A, B], settings_with()),
    )
    link = tab.job.get_by_role("link", name="merged").get_attribute("href")
    job_id = link.split("/")[2].partition("-")[0]
    tab.control("Models to merge").click()
    expect(tab.page.get_by_role("option")).to_contain_text("merged.safetensors (job")
    tab.page.keyboard.press("Tab")

    other = visit()
    other.control("Models to merge").fill(f"job://{job_id}/merged.safetensors")
    other.page.keyboard.press("Enter")
    expect(other.check).to_contain_text("You have no such job")
    expect(other.job.locator(".state")).to_have_count(0)
    Tab(other.page, "Jobs", "jobs")
    expect(other.page.locator("#job-list")).to_contain_text("You have no jobs yet")
    assert app.get(f"/files/{job_id}/result/merged.safetensors").status == 404

    jobs = Tab(tab.page, "Jobs", "jobs")
    tab.page.locator(".job-row").first.click()
    jobs.expect_state("done")
    tab.page.once("dialog", lambda dialog: dialog.dismiss())
    jobs.button("Delete").click()
    tab.page.wait_for_timeout(300)
    assert app.get(link).status == 200
    tab.page.once("dialog", lambda dialog: dialog.accept())
    jobs.button("Delete").click()
    expect(tab.page.locator(".job-row")).to_have_count(1)
    assert app.get(link).status == 404


def test_the_merge_tab_catches_up_with_the_other_tabs(visit):
    tab = visit()
    tab.button("Synthetic models").click()
    tab.expect_state("done")
    other = Tab(tab.page, "Coalesce embeddings", "coalesce")
    other.button("Synthetic embedding").click()
    other.expect_state("done")
    jobs = Tab(tab.page, "Jobs", "jobs")
    tab.page.locator(".job-row", has_text="synthetic_mix").click()
    tab.page.once("dialog", lambda dialog: dialog.accept())
    jobs.button("Delete").click()
    expect(tab.page.locator(".job-row")).to_have_count(1)
    Tab(tab.page, "Merge", "merge")
    expect(tab.job.locator(".state")).to_have_count(0)
    tab.control("Models to merge").click()
    expect(tab.page.get_by_role("option", name="synthetic_short")).to_be_visible()


def test_a_refusal_goes_when_another_job_starts(app, visit, save):
    tab, paths = visit(), [save({"w": A}, "a.safetensors"), save({"w": B}, "b.safetensors")]
    tab.button("Synthetic models").click()
    tab.button("Push to the Hub").click()
    tab.job.get_by_role("button", name="Push", exact=True).click()
    expect(tab.job.get_by_role("alert")).to_contain_text("give the repository as owner/name")
    tab.page.locator("#merge-inputs .remove-all").click()
    for path in paths:
        tab.control("Models to merge").fill(f"hf://me/later/{path.name}")
        tab.page.keyboard.press("Enter")
    tab.page.keyboard.press("Tab")
    expect(tab.check).to_contain_text("no such repository")
    app.hub.publish("me/later", *paths)
    tab.page.locator("#merge-start").click()
    expect(tab.job.locator(".command")).to_contain_text("hf://me/later")
    expect(tab.check).to_contain_text("Would write")
    expect(tab.job.get_by_role("alert")).to_have_count(0)


def test_a_refused_upload_does_not_block_the_next(visit, save, tiny):
    tab = visit("Split LoRA", "split")
    tab.upload("checkpoint", save({"w": A}, ".hidden.safetensors"))
    expect(tab.check).to_contain_text("begins with a dot")
    tab.upload("checkpoint", tiny.first, tiny.continuation)
    expect(tab.check).to_contain_text("takes one file, not 2")
    tab.upload("checkpoint", tiny.continuation)
    expect(tab.check).to_contain_text("Would write")


def test_a_reference_can_be_taken_away_or_be_on_the_hub(visit, tiny):
    tab = visit("EditAnything", "edit")
    preview = tab.page.locator("#preview")
    tab.upload("reference", tiny.reference)
    expect(preview.locator("img")).to_have_count(1)
    tab.control("Reference picture").click()
    tab.page.get_by_role("option", name="(none)").click()
    expect(preview.locator("img")).to_have_count(0)
    tab.control("Reference picture").fill("hf://me/pictures/cat.png")
    tab.page.keyboard.press("Enter")
    expect(preview).to_contain_text("no preview")


def test_the_jobs_tab_says_when_the_store_does_not_answer(app, visit):
    page = visit().page
    with closing(sqlite3.connect(app.data / "jobs.db", isolation_level=None)) as store:
        store.execute("alter table kv rename to away")
        try:
            Tab(page, "Jobs", "jobs")
            expect(page.locator("#job-list")).to_contain_text("The job store does not answer")
        finally:
            store.execute("alter table away rename to kv")


def test_the_guide_shows_the_manual(visit):
    tab = visit("Guide", "guide")
    tab.control("The method").check()
    expect(tab.page.locator("#manual h1")).to_have_text("The method")
    expect(tab.page.get_by_text("no result and no report")).to_be_visible()


def test_the_form_follows_the_method(visit, save):
    tab, pairs = visit(), [loras.pair(seed=seed) for seed in (0, 5)]
    tab.upload("inputs", *(save(loras.lora({"x": factors})) for factors in pairs))
    tab.control("delta").check()
    expect(tab.control("Preset")).to_have_value(f"{next(iter(load_menu('delta')))} (default)")
    expect(tab.page.get_by_role("textbox", name="Textbox")).to_have_count(0)
    tab.control("stack").check()
    expect(tab.page.get_by_role("combobox", name="Preset")).to_have_count(0)
    tab.control("Strength").fill("2 -1")
    tab.run()
    found = loras.changes(load_file(tab.download("merged.safetensors")))["x"]
    assert_near(found, 2 * loras.change(*pairs[0]) - loras.change(*pairs[1]))


def test_a_method_for_models_comes_from_the_registry(visit, save):
    tab = visit()
    tab.upload("inputs", save({"w": A}), save({"w": B}))
    tab.control("linear").check()
    expect(tab.check).to_contain_text("averaged")
    expect(tab.page.get_by_role("combobox", name="Preset")).to_have_count(0)
    tab.run()
    assert_near(load_file(tab.download("merged.safetensors"))["w"], (A + B) / 2)
    expect(tab.job).to_contain_text("Share")


def test_a_merged_file_fills_the_form(visit, merge, save):
    paths = [save(loras.lora({"x": loras.pair(seed=seed)})) for seed in (0, 5)]
    earlier, tab = merge(*paths, method="delta", weight=[7, 3], exclude=["q", "z"]), visit()
    tab.upload("inputs", *paths)
    expect(tab.control("spectral")).to_be_checked()
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Load a configuration").click()
    chooser.value.set_files(earlier.path)
    expect(tab.control("delta")).to_be_checked()
    expect(tab.check).to_contain_text("custom configuration")
    tab.run()
    again = tab.download("merged.safetensors")
    assert metadata_of(again) == metadata_of(earlier.path)


def test_bake(visit, save):
    tab, factors = Tab(visit().page, "Bake LoRAs into a model", "bake"), loras.pair(4, 6)
    tab.upload("inputs", save({"x.weight": A}), save(loras.lora({"x": factors})))
    tab.run()
    assert_near(
        load_file(tab.download("baked.safetensors"))["x.weight"], A + loras.change(*factors)
    )
    tab.button("Synthetic model and LoRA").click()
    expect(tab.job).to_contain_text("36 tensors changed")
