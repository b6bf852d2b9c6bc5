"""Reading the guide: upright, at a steady frame rate, and in ordinary colours."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import dropwhile, islice

import av
import numpy as np
from av.container import InputContainer
from av.filter import Graph
from av.sidedata.sidedata import Type
from av.video.stream import VideoStream
from numpy.typing import NDArray

from engine.errors import StudioError, reading
from engine.files.source import InputPath, open_file
from engine.progress import Progress, Watcher

Pixels = NDArray[np.uint8]  # (frames, height, width, 3)

# Playlists are left out: they would have the library open other files and addresses.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,apng"
_FASTEST, _MOST_SKIPPED = 60, 16  # frames a second; frames of slow motion for each that is kept
_USUAL_RATE = 24
_HDR_TRANSFERS, _UNSTATED = {16, 18}, 2


@dataclass(frozen=True)
class Guide:
    """The size is as shown. `frames` counts at `rate`, and stops soon after what was asked."""

    path: InputPath
    width: int
    height: int
    rate: Fraction
    frames: int
    start_s: float
    has_sound: bool


def _unreadable(path: InputPath, cause: object) -> StudioError:
    return StudioError(
        f"{path}: is damaged, or no video that can be read ({cause}). Export it as MP4 or WebM."
    )


@contextmanager
def opened(path: InputPath) -> Iterator[InputContainer]:
    with reading(path):
        file = open_file(path)
    with file:
        try:
            options = {"format_whitelist": _CONTAINERS}
            source = av.open(file, "r", container_options=options, metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            raise _unreadable(path, error.strerror) from error
        try:
            with source:
                yield source
        except av.FFmpegError as error:
            if isinstance(error, OSError):
                raise  # such as a full disk, while the result is written
            raise _unreadable(path, error.strerror) from error


def _picture_stream(path: InputPath, source: InputContainer) -> VideoStream:
    for stream in source.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:
            return stream
    raise _unreadable(path, "it has no moving picture")


def _rate(stream: VideoStream, times: list[float]) -> Fraction:
    """The stated rate, unless the frames come at another: phones vary theirs."""
    stated = stream.guessed_rate or Fraction(_USUAL_RATE)
    if times[-1] > times[0]:
        mean = (len(times) - 1) / (times[-1] - times[0])
        if abs(mean / stated - 1) > 0.02:
            # A screen recording has no frames while nothing moves, which says nothing of its pace.
            pace = 1 / max(float(np.median(np.diff(times))), 1 / _USUAL_RATE)
            stated = Fraction(round(max(mean, pace, 1)))
    return min(stated, Fraction(_FASTEST))


def open_guide(path: InputPath, most_frames: int) -> Guide:
    with reading(path), opened(path) as source:
        stream, times = _picture_stream(path, source), list[float]()
        first, last_s = None, 0.0
        # A recording may start between key frames, with pictures that cannot be decoded.
        packets = dropwhile(lambda packet: not packet.is_keyframe, source.demux(stream))
        for packet in islice(packets, _MOST_SKIPPED * (most_frames + 1)):
            first = first or next(iter(packet.decode()), None)
            moment = packet.dts if packet.pts is None else packet.pts
            if moment is not None and not packet.is_discard:
                times.append(float(moment * packet.time_base))
                last_s = max(last_s, float((moment + (packet.duration or 0)) * packet.time_base))
        if not (first and times):
            raise _unreadable(path, "no frame can be decoded")
        times = sorted(moment for moment in times if moment >= times[0])
        rate = _rate(stream, times)
        frames = round(((last_s if last_s > times[-1] else last_s + 1 / rate) - times[0]) * rate)
        size = round(first.width * (stream.sample_aspect_ratio or 1)), first.height
        width, height = size[::-1] if round(first.rotation / 90) % 2 else size
        return Guide(
            path, width, height, rate, max(frames, 1), times[0], bool(source.streams.audio)
        )


def _converter(frame: av.VideoFrame, width: int, height: int) -> Graph:
    options = f"{width}:{height}:flags=bilinear+accurate_rnd+full_chroma_int"
    if frame.color_trc in _HDR_TRANSFERS:
        options += ":out_transfer=bt709:out_primaries=bt709:intent=perceptual"
    if frame.colorspace == _UNSTATED and min(frame.width, frame.height) >= 720:
        options += ":in_color_matrix=bt709"  # what players assume of HD
    graph = Graph()
    source = graph.add(
        "buffer",
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1000"
        f":colorspace={frame.colorspace}:range={frame.color_range}",
    )
    steps = graph.add("scale", options), graph.add("format", "rgb24"), graph.add("buffersink")
    graph.link_nodes(source, *steps).configure()
    return graph


def _is_mirrored(frame: av.VideoFrame) -> bool:
    """If so, its `rotation` holds for the picture flipped from top to bottom."""
    if (stored := frame.side_data.get(Type.DISPLAYMATRIX)) is None:
        return False
    matrix = np.frombuffer(bytes(stored), np.int32).reshape(3, 3)
    return bool(np.linalg.det(matrix[:2, :2]) < 0)


def _timed(source: InputContainer, stream: VideoStream) -> Iterator[tuple[av.VideoFrame, float]]:
    """Each frame with its time. AVI stores none, and those that are guessed come out of order."""
    period, start = float(1 / (stream.guessed_rate or _USUAL_RATE)), None
    for number, frame in enumerate(source.decode(stream)):
        moment = number * period if frame.pts is None or source.format.name == "avi" else frame.time
        start = moment if start is None else start
        yield frame, moment - start


def _at_steady_rate(
    frames: Iterator[tuple[av.VideoFrame, float]], rate: Fraction
) -> Iterator[av.VideoFrame]:
    """For each tick, the frame that is on the screen half a tick later."""
    tick, shown, shown_at = 0, None, 0.0
    for frame, moment in frames:
        while shown and tick + 0.5 <= moment * rate:
            yield shown
            tick += 1
        shown, shown_at = frame, moment
    if shown:
        end = shown_at + float((shown.duration or 0) * (shown.time_base or 0))
        yield from [shown] * (round(end * rate) + 2 - tick)  # two more, for rounding


def read_frames(guide: Guide, width: int, height: int, count: int, watch: Watcher) -> Pixels:
    """The first `count` frames, stretched to the size."""
    pixels, done = np.empty((count, height, width, 3), np.uint8), 0
    with reading(guide.path), opened(guide.path) as source:
        stream, graph = _picture_stream(guide.path, source), None
        stream.thread_type = "AUTO"
        for frame in islice(_at_steady_rate(_timed(source, stream), guide.rate), count):
            if graph is None:
                turns, down = round(frame.rotation / 90), -1 if _is_mirrored(frame) else 1
                graph = _converter(frame, *((height, width) if turns % 2 else (width, height)))
            graph.vpush(frame)
            pixels[done] = np.rot90(graph.vpull().to_ndarray()[::down], turns)
            watch(Progress("Reading the guide", done := done + 1, count, "frames"))
    if done < count:
        raise _unreadable(guide.path, f"it breaks off after {done} frames")
    return pixels
