"""Writing the result as an MP4 that browsers play, with the guide's sound."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby, takewhile
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer, OutputContainer

from editanything.media.guide import Guide, Pixels, opened

_BT709, _LIMITED_RANGE = 1, 1
_SAMPLE_RATE = 48_000
_LONGEST_SLIP = _SAMPLE_RATE // 50  # more than this is a gap, and not a rounded timestamp


def _time_of(packet: av.Packet[Any]) -> float:
    return float((packet.pts or 0) * packet.time_base)


def _intact(
    source: InputContainer, sound: AudioStream
) -> Iterator[tuple[av.Packet[Any], list[av.AudioFrame]]]:
    """Damaged packets are passed over, as players do: the edit is already made."""
    for packet in source.demux(sound):
        with suppress(av.FFmpegError):
            yield packet, packet.decode()


def _copied(
    source: InputContainer, sound: AudioStream, out: AudioStream, start_s: float
) -> Iterator[av.Packet[Any]]:
    """The muxer refuses a packet that is not later than the last."""
    latest = None
    for packet, _ in _intact(source, sound):
        if packet.pts is not None and (latest is None or packet.pts > latest):
            latest = packet.pts
            packet.pts = packet.dts = packet.pts - round(start_s / packet.time_base)
            packet.stream = out
            yield packet


def _silence(samples: int) -> Iterator[av.AudioFrame]:
    for start in range(0, samples, _LONGEST_SLIP):
        zeros = np.zeros((2, min(samples - start, _LONGEST_SLIP)), np.float32)
        frame = av.AudioFrame.from_ndarray(zeros, "fltp", "stereo")
        frame.sample_rate = _SAMPLE_RATE
        yield frame


def _encoded(
    source: InputContainer, sound: AudioStream, out: AudioStream, start_s: float
) -> Iterator[av.Packet[Any]]:
    """Gaps are filled, so that what follows stays in time. A broadcast may change its layout."""
    position, decoded = None, (frame for _, frames in _intact(source, sound) for frame in frames)
    for _, frames in groupby(decoded, lambda f: (f.format.name, f.layout.name, f.rate)):
        resampler = av.AudioResampler("fltp", "stereo", _SAMPLE_RATE)
        for frame in frames:
            due = round(((frame.time or 0) - start_s) * _SAMPLE_RATE)
            position, frame.pts = due if position is None else position, None
            gap = due - position if due - position > _LONGEST_SLIP else 0
            for part in chain(_silence(gap), resampler.resample(frame)):
                part.pts, part.time_base = position, Fraction(1, _SAMPLE_RATE)
                position += part.samples
                yield from out.encode(part)
    yield from out.encode(None)


def _sound(
    source: InputContainer, file: OutputContainer, start_s: float
) -> Iterator[av.Packet[Any]]:
    """AAC is copied as it is. Browsers need anything else converted."""
    sound = next((stream for stream in source.streams.audio if stream.codec_context), None)
    if sound is None:
        return iter(())
    # Sound that starts late in a broadcast has no rate yet, without which it cannot be copied.
    if sound.codec_context.name == "aac" and sound.codec_context.sample_rate:
        return _copied(source, sound, file.add_stream_from_template(sound), start_s)
    out = file.add_stream("aac", _SAMPLE_RATE, layout="stereo", bit_rate=192_000)
    return _encoded(source, sound, out, start_s)


def write_mp4(
    path: Path, pieces: Iterable[Pixels], size: tuple[int, int], count: int, guide: Guide
) -> None:
    """`pieces` are the `count` frames, in order."""
    options = {"movflags": "+faststart"}
    with (
        opened(guide.path) as source,
        av.open(f"file:{path}", "w", format="mp4", container_options=options) as file,
    ):
        video = file.add_stream("libx264", guide.rate, {"crf": "16", "preset": "fast"})
        video.width, video.height, video.pix_fmt = *size, "yuv420p"
        codec = video.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        sound = _sound(source, file, guide.start_s)
        sound = takewhile(lambda packet: _time_of(packet) < count / guide.rate, sound)
        for number, pixels in enumerate(chain.from_iterable(pieces)):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
                format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            frame.pts, frame.time_base = number, 1 / guide.rate
            file.mux(video.encode(frame))
            for packet in sound:
                ahead = _time_of(packet) > number / guide.rate
                file.mux(packet)
                if ahead:
                    break
        file.mux(video.encode(None))
        file.mux(list(sound))
