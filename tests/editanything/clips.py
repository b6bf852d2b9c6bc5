"""Making and reading videos with sound."""

from fractions import Fraction

import av
import numpy as np


def write_clip(path, frames, *, times_ms=None, rate=24, sound=None, rotation=0, **stream):
    """`sound` names the codec of a 440 Hz tone. `stream` is set on the video's codec."""
    codec = stream.pop("codec", "libvpx-vp9" if path.suffix == ".webm" else "libx264")
    mirrored = stream.pop("mirrored", False)
    with av.open(path, "w") as file:
        video = file.add_stream(codec, rate, {"crf": "10"})
        video.height, video.width = frames.shape[1:3]
        if times_ms:
            video.codec_context.time_base = Fraction(1, 1000)
        for name, value in stream.items():
            setattr(video.codec_context, name, value)
        if rotation or mirrored:
            video.set_display_rotation(rotation, hflip=mirrored)
        if sound:
            audio = file.add_stream(sound, 48_000, layout="mono")
            tone = np.sin(np.arange(48_000 * len(frames) // rate) * 2 * np.pi * 440 / 48_000) / 2
            samples = av.AudioFrame.from_ndarray(tone[None].astype("f4"), "flt", "mono")
            samples.sample_rate, samples.pts = 48_000, 0
            file.mux([*audio.encode(samples), *audio.encode(None)])
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            if times_ms:
                frame.pts, frame.time_base = times_ms[number], Fraction(1, 1000)
            file.mux(video.encode(frame))
        file.mux(video.encode(None))
    return path


def write_tones(path, frames, codec, layout, starts_s):
    """A clip whose sound is a quarter of a second of tone at each of the times."""
    with av.open(path, "w") as file:
        video = file.add_stream("libx264", 24, width=frames.shape[2], height=frames.shape[1])
        audio = file.add_stream(codec, 48_000, layout=layout)
        tone = np.sin(np.arange(12_000, dtype="f4") / 17)[None] / 2
        for start in starts_s:
            samples = av.AudioFrame.from_ndarray(tone, "flt", "mono")
            samples.sample_rate, samples.pts = 48_000, round(start * 48_000)
            file.mux(audio.encode(samples))
        for pixels in frames:
            file.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux([*audio.encode(None), *video.encode(None)])
    return path


def frames_of(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def sound_of(path):
    """The codec, the length in seconds and the pitch."""
    with av.open(path) as file:
        if not file.streams.audio:
            return None
        stream = file.streams.audio[0]
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(stream)])
        seconds = len(samples) / stream.rate
        return stream.codec_context.name, seconds, np.abs(np.fft.rfft(samples)).argmax() / seconds
