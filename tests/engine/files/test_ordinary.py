"""Files as people have them: other suffixes, other spaces, and older containers."""

import pytest
import torch
from safetensors.torch import load_file

from editanything.keys import parse_file_name
from engine.errors import StudioError
from engine.files.model import open_model
from engine.jobs.paths import JobPaths, check_name
from tests.loras import lora, pair
from tests.support import assert_near, metadata_of, noise, relatives

A, B = ({"w.weight": tensor} for tensor in relatives(2, 4, 6))
SPACED = ["画風\u3000v2", "my\u00a0mix", "10.15\u202fAM", "half\u200cspace"]


def test_sft_files_are_found_in_folders_shards_and_the_models_folder(save, tmp_path):
    for number, name in enumerate("ab", 1):
        save({name: noise(2)}, f"vae/sharded/ae-0000{number}-of-00002.sft")
    save(A, "vae/AE.SFT")
    assert open_model(tmp_path / "vae/sharded").tensors.keys() == {"a", "b"}
    listed = JobPaths(tmp_path / "data", tmp_path).list_models(["vae"])
    assert listed == ["models://vae/AE.SFT", "models://vae/sharded"]
    assert parse_file_name("edit.standard.sft") == ("edit", "", "standard")


def test_an_sft_result_keeps_its_name_and_serves_as_a_configuration(cli, save, tmp_path):
    inputs, first, again = (save(A, "a.sft"), save(B)), tmp_path / "m.sft", tmp_path / "n.sft"
    cli("merge", *inputs, "-o", first, "--preset", "varied_mean_rn_softcb")
    cli("merge", *inputs, "-o", again, "--config", first)
    assert torch.equal(load_file(again)["w.weight"], load_file(first)["w.weight"])


@pytest.mark.parametrize("name", SPACED)
def test_any_space_may_be_in_a_name(cli, save, tmp_path, name):
    paths = JobPaths(tmp_path, tmp_path)
    path = save(A, f"loras/{name}.safetensors")
    assert paths.list_models(["loras"]) == [f"models://loras/{path.name}"]
    files = [paths.incoming / "config.json", save(A, f"incoming/{name}.sft")]
    files[0].write_text("{}")
    [upload] = paths.take_uploads(files)
    assert upload.endswith(f"/{name}")
    check_name(name)
    assert path.name in cli("merge", path, save(B), "-o", tmp_path / name).stdout
    assert (tmp_path / path.name).is_file()


@pytest.mark.parametrize("name", ["a\nb", "a\u2028b", "a\u202eb"])
def test_what_breaks_or_turns_a_line_may_not(name):
    with pytest.raises(StudioError, match="cannot name a result"):
        check_name(name)


@pytest.mark.parametrize("key", ["reference_downscale_factor", "reference_temporal_scale_factor"])
def test_reference_factors_count_with_kohyas_prefix_too(merge, save, key):
    first, same, other = (
        save(lora({"net.x": pair()}), metadata=metadata)
        for metadata in ({f"ss_{key}": "2"}, {key: "2"}, {f"ss_{key}": "4"})
    )
    merged = merge(first, same)
    assert metadata_of(merged.path).items() >= {key: "2", f"ss_{key}": "2"}.items()
    assert key not in merged.warnings
    with pytest.raises(StudioError, match=f"different values of {key}"):
        merge(same, other)


@pytest.mark.parametrize("has_key_list", [True, False])  # PyTorch added it in 1.12
def test_the_original_textual_inversion_format(merge, tmp_path, has_key_list):
    vectors = torch.nn.ParameterDict({"*": noise(2, 768)})
    if not has_key_list:
        del vectors._keys
    path = tmp_path / "embeddings.pt"
    torch.save({"string_to_token": {"*": torch.tensor(265)}, "string_to_param": vectors}, path)
    assert_near(merge(path, path)["emb_params"], noise(2, 768))
    torch.save({"string_to_param": torch.nn.ParameterList([noise(2, 768)])}, path)
    with pytest.raises(StudioError, match="could run code"):
        open_model(path)
