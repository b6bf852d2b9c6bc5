import errno
from contextlib import ExitStack
from itertools import chain

import av
import numpy as np
import pytest
import torch
from PIL import Image

from editanything.clip import choose_size
from editanything.media.guide import open_guide, read_frames
from editanything.media.images import load_reference
from editanything.media.mp4 import write_mp4
from engine.errors import StudioError
from engine.progress import unwatched
from tests.editanything.clips import frames_of, sound_of, write_clip, write_tones
from tests.ltx import moving_pattern

PICTURE = moving_pattern(1, 33, 100)[0]
CLIP = moving_pattern(24, 96, 64)


def read_all(path):
    guide = open_guide(path, 100)
    return guide, read_frames(guide, guide.width, guide.height, guide.frames, unwatched)


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).mean()


def bilinear(pixels, height, width):
    planes = torch.tensor(pixels / 255).permute(2, 0, 1)[None]
    scaled = torch.nn.functional.interpolate(planes, (height, width), mode="bilinear")
    return scaled[0].permute(1, 2, 0).numpy()


def test_the_three_resize_modes(tmp_path):
    Image.fromarray(PICTURE).save(path := tmp_path / "p.png")
    padded = np.full((64, 96, 3), 0.5)
    padded[:, 37:58] = bilinear(PICTURE, 64, 21)
    expected = {"pad_to_fit": padded, "stretch": bilinear(PICTURE, 64, 96)}
    expected["center_crop"] = bilinear(PICTURE[39:61], 64, 96)
    for mode, pixels in expected.items():
        np.testing.assert_allclose(load_reference(path, 96, 64, mode), pixels, atol=1e-5)


def rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(path, "JPEG", exif=exif, quality=98, subsampling=0)


@pytest.mark.parametrize(
    "write",
    [
        rotated,
        lambda image, path: image.convert("CMYK").save(path, "JPEG", quality=98),
        lambda image, path: image.save(path, "WEBP", lossless=True),
        lambda image, path: image.convert("RGBA").save(path, "PNG", icc_profile=b"broken"),
    ],
)
def test_pictures_as_people_save_them(tmp_path, write):
    write(Image.fromarray(PICTURE), path := tmp_path / "picture")
    assert error(load_reference(path, 33, 100, "stretch") * 255, PICTURE) < 2


def test_what_is_transparent_is_grey_and_sixteen_bits_are_scaled(tmp_path):
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    assert (load_reference(tmp_path / "clear.png", 32, 32, "stretch") == 0.5).all()
    Image.fromarray(np.full((4, 4), 51 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert load_reference(tmp_path / "deep.png", 32, 32, "stretch") == pytest.approx(0.2)


@pytest.mark.parametrize(("dtype", "value"), [("f4", 0.2), ("i4", 51), ("i4", 51 * 257)])
def test_grey_tiffs_of_32_bits_are_not_black(tmp_path, dtype, value):
    Image.fromarray(np.full((4, 4), value, dtype)).save(tmp_path / "deep.tif")
    assert load_reference(tmp_path / "deep.tif", 32, 32, "stretch") == pytest.approx(0.2)


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_a_sound_picture_with_broken_exif(tmp_path, name):
    Image.fromarray(PICTURE).save(tmp_path / name, exif=b"Exif\0\0nonsense", lossless=True)
    assert error(load_reference(tmp_path / name, 33, 100, "stretch") * 255, PICTURE) < 2


def test_bad_pictures(tmp_path):
    Image.new("1", (8001, 8000)).save(tmp_path / "huge.png")
    Image.fromarray(PICTURE).save(cut := tmp_path / "cut.png")
    cut.write_bytes(cut.read_bytes()[:300])
    for name, cause in {
        "huge.png": "64 megapixels",
        "cut.png": "damaged",
        "no.png": "read",
    }.items():
        with pytest.raises(StudioError, match=f"{name}: .*{cause}"):
            load_reference(tmp_path / name, 32, 32, "stretch")


@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "a.mkv", "a.ts", "a.avi", "é: b.mov"])
def test_containers(tmp_path, name):
    guide, pixels = read_all(write_clip(tmp_path / name, CLIP))
    assert (guide.rate, guide.has_sound) == (24, False)
    assert error(pixels, CLIP) < 4


@pytest.mark.parametrize("turns", [1, 2, -1])
def test_phone_rotation(tmp_path, turns):
    _, pixels = read_all(write_clip(tmp_path / "a.mp4", CLIP, rotation=90 * turns))
    assert error(pixels, np.rot90(CLIP, turns, (1, 2))) < 4


@pytest.mark.parametrize("turns", [0, 1, 2, -1])
def test_a_mirrored_clip(tmp_path, turns):
    _, pixels = read_all(write_clip(tmp_path / "a.mp4", CLIP, rotation=90 * turns, mirrored=True))
    assert error(pixels, np.rot90(CLIP, turns, (1, 2))[:, :, ::-1]) < 4


def test_a_pause_in_a_screen_recording_keeps_the_motion(tmp_path):
    times = [*range(0, 23 * 50, 50), 20_000]
    guide, pixels = read_all(write_clip(tmp_path / "a.mp4", CLIP, times_ms=times))
    assert guide.rate == 20
    assert error(pixels[:23], CLIP[:23]) < 4


def test_a_variable_frame_rate_keeps_time(tmp_path):
    times = [*range(0, 1000, 25), *range(1000, 2001, 100)]
    clock = np.broadcast_to(
        (np.array(times) // 10).astype("u1")[:, None, None, None], (51, 32, 32, 3)
    )
    guide, pixels = read_all(write_clip(tmp_path / "a.mp4", clock.copy(), times_ms=times))
    assert guide.rate == 25
    assert np.abs(pixels[:50].mean((1, 2, 3)) * 10 - np.arange(50) * 40).max() <= 100


def test_slow_motion_and_hdr(tmp_path):
    guide, pixels = read_all(write_clip(tmp_path / "slow.mp4", CLIP, rate=240))
    assert (guide.rate, len(pixels)) == (60, 6)
    # In PQ, the code at 58% is white paper, and must not stay a middle grey.
    pq = {"pix_fmt": "yuv420p10le", "color_trc": 16, "color_primaries": 9, "colorspace": 9}
    _, pixels = read_all(write_clip(tmp_path / "hdr.mp4", np.full_like(CLIP, 148), **pq))
    assert 153 < pixels.mean() < 255


def test_bad_videos(tmp_path):
    whole = write_clip(tmp_path / "whole.mp4", CLIP).read_bytes()
    playlist = b"ffconcat version 1.0\nfile whole.mp4\n"
    for name, content in {"cut.mp4": whole[:3000], "empty.mp4": b"", "list.mp4": playlist}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(StudioError, match=f"{name}: .*Export it"):
            read_all(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "aac"), ("a.webm", "libopus"), ("a.mov", "pcm_s16le"), ("a.ts", "aac")],
)
def test_the_result_has_the_guides_sound_cut_to_its_length(tmp_path, name, codec):
    guide = open_guide(write_clip(tmp_path / name, CLIP, sound=codec), 100)
    write_mp4(out := tmp_path / "out.part", [CLIP[:10], CLIP[10:17]], (96, 64), 17, guide)
    assert sound_of(out) == ("aac", pytest.approx(17 / 24, abs=0.05), pytest.approx(440, abs=3))
    assert error(frames_of(out), CLIP[:17]) < 4
    with av.open(out) as file:
        video = file.streams.video[0]
        assert (video.codec_context.name, video.pix_fmt, video.average_rate) == (
            "h264",
            "yuv420p",
            24,
        )
    assert out.read_bytes().index(b"moov") < out.read_bytes().index(b"mdat")


def result_of(path, frames=24):
    out = path.with_name("out.mp4")
    write_mp4(out, [moving_pattern(frames, 96, 64)], (96, 64), frames, open_guide(path, 100))
    return out


def test_a_gap_in_the_sound_stays_a_gap(tmp_path):
    path = write_tones(tmp_path / "a.mkv", CLIP, "pcm_s16le", "mono", [0, 0.75])
    with av.open(result_of(path)) as file:
        loud = [frame.time for frame in file.decode(audio=0) if frame.to_ndarray().std() > 0.1]
    assert max(loud) > 0.9
    assert not any(0.3 < moment < 0.7 for moment in loud)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "ac3"), ("a.ts", "aac"), ("a.mp4", "aac")])
def test_a_damaged_packet_of_sound_does_not_cost_the_edit(tmp_path, name, codec):
    path = write_clip(tmp_path / name, CLIP, sound=codec)
    with av.open(path) as file:
        packet = [bytes(packet) for packet in file.demux(audio=0)][5][:40]
    path.write_bytes(path.read_bytes().replace(packet, bytes(len(packet)), 1))
    assert sound_of(result_of(path))[1] == pytest.approx(1, abs=0.06)


def test_sound_that_changes_its_layout(tmp_path):
    parts = [
        write_tones(tmp_path / "part.ts", CLIP, "ac3", layout, [0, 0.25]).read_bytes()
        for layout in ("stereo", "5.1")
    ]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert sound_of(result_of(path))[1] > 0.45


@pytest.mark.parametrize(
    ("shown", "given", "size"),
    [
        ((3840, 2160), (None, None), (1280, 704)),
        ((1080, 1920), (None, None), (704, 1280)),
        ((100, 70), (None, None), (96, 64)),
        ((10, 10), (None, None), (32, 32)),
        ((1920, 1080), (768, None), (768, 416)),
        ((1920, 1080), (500, 500), (512, 512)),
    ],
)
def test_sizes(shown, given, size):
    assert choose_size(shown, *given) == size


@pytest.mark.parametrize(("name", "copies"), [("twice.mkv", 2), ("never.ts", 0)])
def test_sound_that_is_repeated_or_only_announced_does_not_cost_the_edit(tmp_path, name, copies):
    whole = write_clip(tmp_path / f"whole_{name}", CLIP, sound="aac")
    with ExitStack() as stack:
        first, *others = (stack.enter_context(av.open(whole)) for _ in range(1 + copies))
        file = stack.enter_context(av.open(tmp_path / name, "w"))
        video, sound = (file.add_stream_from_template(s, opaque=True) for s in first.streams)
        repeated = chain(*zip(*(other.demux(audio=0) for other in others), strict=True))
        for stream, packets in ((video, first.demux(video=0)), (sound, repeated)):
            for packet in filter(lambda packet: packet.size, packets):
                packet.stream = stream
                file.mux(packet)
    assert len(frames_of(result_of(tmp_path / name))) == 24


def test_a_disk_that_fails_within_the_guide(tmp_path, monkeypatch):
    def fail(*_):
        raise av.error.OSError(errno.EIO, "Input/output error")

    guide = open_guide(write_clip(tmp_path / "a.mp4", CLIP), 100)
    monkeypatch.setattr("editanything.media.guide._picture_stream", fail)
    with pytest.raises(StudioError, match=r"a\.mp4: cannot be read \(Input/output"):
        open_guide(guide.path, 100)
    with pytest.raises(StudioError, match=r"a\.mp4: cannot be read"):
        read_frames(guide, 32, 32, 1, unwatched)
