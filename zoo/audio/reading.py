"""Decoding, mixing down and resampling, by FFmpeg's libraries through `av`."""

import io
import itertools
import logging
import numbers
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any, BinaryIO

import av
import numpy as np
import torch
from av.container import InputContainer
from numpy.typing import NDArray

from ..errors import AudioError, reason
from .segment import Segment
from .spool import Spool

Samples = NDArray[np.float32]
Audio = str | os.PathLike[str] | Segment | Spool | bytes | bytearray | memoryview | BinaryIO | np.ndarray | torch.Tensor

_log = logging.getLogger(__name__)

SAMPLE_RATES = range(1_000, 768_001)
MAX_CHANNELS = 64
MAX_GAP_SECONDS = 600
# Before release 19, av refuses a file whose tags are not UTF-8 unless told otherwise.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
HEADERLESS = (".g722", ".gsm")  # telephone formats that only their extension identifies
MAX_SAMPLE = 2.0**32  # floats on the scale of integer PCM pass; much more would overflow when squared


def name_of(audio: Audio) -> str:
    """What to call a recording in results and messages."""
    if isinstance(audio, str | os.PathLike):
        return os.fsdecode(audio)
    if isinstance(audio, Segment):
        return str(audio)
    if isinstance(audio, Spool):
        return audio.name
    name = getattr(audio, "name", None) if hasattr(audio, "read") else None
    return name if isinstance(name, str) else f"<{type(audio).__name__}>"


def read(audio: Audio, rate: int = 16_000, *, sample_rate: int | None = None) -> torch.Tensor:
    """The whole recording at `rate`: float32 [N]. `sample_rate` is an array's own rate."""
    return torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *stream(audio, rate, sample_rate=sample_rate)]))


def stream(audio: Audio, rate: int = 16_000, *, sample_rate: int | None = None) -> Iterator[Samples]:
    """The same samples as `read`, a little at a time."""
    try:
        if isinstance(audio, np.ndarray | torch.Tensor):
            blocks = _resample(_array_frames(audio, sample_rate), rate)
        elif isinstance(audio, Spool):
            frames = (frame for block in audio.blocks() for frame in _array_frames(block, audio.rate))
            blocks = audio.blocks() if audio.rate == rate else _resample(frames, rate)
        else:
            blocks = _decode(audio, rate)
        for block in blocks:
            if not np.abs(block).max(initial=0) <= MAX_SAMPLE:
                raise AudioError("holds NaN, infinite or absurdly large samples")
            yield block
    except av.FFmpegError as error:
        raise AudioError(f"{name_of(audio)}: not audio, or damaged: {reason(error)}") from error
    except (OSError, EOFError, ValueError) as error:
        raise AudioError(f"{name_of(audio)}: {reason(error)}") from error


def stated_seconds(audio: Audio) -> float | None:
    """How long a file says that it is, if it does. Good enough for a progress bar."""
    if isinstance(audio, Segment):
        return audio.duration
    if not (isinstance(audio, bytes) or (isinstance(audio, str | os.PathLike) and os.path.isfile(audio))):
        return None  # a pipe can be read only once
    with suppress(av.FFmpegError, OSError, ValueError), ExitStack() as stack:
        # FFmpeg would search a WAV's samples for a compressed stream, which takes many times as long.
        return (_open(audio, stack, max_probe_packets="1").duration or 0) / av.time_base
    return None


def _resample(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[Samples]:
    # Joined recordings may change form midway, and a resampler takes only one.
    for (_, channels, source_rate), run in itertools.groupby(
        frames, lambda frame: (frame.format.name, frame.layout.nb_channels, frame.sample_rate)
    ):
        _check_rate(source_rate)
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in itertools.chain(run, [None]):
            for out in resampler.resample(frame):
                # FFmpeg's own mix-down weighs channels by their place in the room, and drops some.
                with np.errstate(invalid="ignore", over="ignore"):
                    block = np.einsum("nc->n", out.to_ndarray().reshape(-1, channels)) / channels
                yield block


def _check_rate(rate: Any) -> None:
    if not isinstance(rate, numbers.Real) or rate % 1 or int(rate) not in SAMPLE_RATES:  # type: ignore[call-overload]
        raise AudioError(f"the sample rate {rate!r} is not a whole number from 1000 to 768000")


def _array_frames(array: np.ndarray | torch.Tensor, sample_rate: int | None) -> Iterator[av.AudioFrame]:
    if sample_rate is None:
        raise AudioError("an array needs its rate: pass sample_rate=")
    _check_rate(sample_rate)
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > MAX_CHANNELS):
        raise AudioError(f"expected [samples], [samples, channels] or [channels, samples], not {list(array.shape)}")
    if array.ndim == 1:
        array = array[:, None]
    elif array.shape[0] < array.shape[1]:
        array = array.T

    kind, bits = array.dtype.kind, 8 * array.dtype.itemsize
    if not (kind == "f" or (kind in "iu" and bits <= 32)):
        raise AudioError(f"expected floats or integer PCM of up to 32 bits, not {array.dtype}")
    if kind == "i" and bits == 32 and 0 < max(int(array.max(initial=0)), -int(array.min(initial=0))) <= 2**15:
        raise AudioError("these int32 samples are inaudible as 32-bit PCM; if they are 16-bit, pass them as int16")
    full_scale = 1 if kind == "f" else 2 ** (bits - 1)
    for start in range(0, len(array) if array.size else 0, 1 << 16):
        with np.errstate(invalid="ignore", over="ignore"):
            mono = array[start : start + (1 << 16)].mean(1, dtype=np.float64) / full_scale - (kind == "u")
            frame = av.AudioFrame.from_ndarray(mono.astype(np.float32)[None], format="flt", layout="mono")
        frame.sample_rate = int(sample_rate)
        yield frame


def _open(audio: Any, stack: ExitStack, **options: str) -> InputContainer:
    # FFmpeg never sees the name, in which it would take `http:`, `concat:` or `%d` for an order.
    suffix = os.path.splitext(name_of(audio))[1].lower()
    if isinstance(audio, str | os.PathLike):
        audio = stack.enter_context(open(audio, "rb"))  # noqa: SIM115
    elif isinstance(audio, bytes | bytearray | memoryview):
        audio = io.BytesIO(audio)
    elif not hasattr(audio, "read") or isinstance(audio, io.TextIOBase):
        raise AudioError("expected a path, bytes, a binary file, or a NumPy or torch array")
    if not (hasattr(audio, "seekable") and audio.seekable() and audio.tell() == 0):
        # An MP4 may keep its index at the end, so a pipe is copied first.
        pipe, audio = audio, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(pipe, audio)
    audio.seek(0)
    header, size = audio.read(12), audio.seek(0, os.SEEK_END)
    audio.seek(0)
    if not size:
        raise AudioError("the file is empty, or was already read to its end")
    # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses either.
    options["protocol_whitelist"] = "none"
    if header[:4] + header[8:] == b"RIFFWAVE" and size > int.from_bytes(header[4:8], "little") + (1 << 14):
        options["ignore_length"] = "1"  # a recorder that was cut off leaves its header out of date
    file: Any = SimpleNamespace(read=audio.read, seek=audio.seek, tell=audio.tell)
    file.name = f"audio{suffix}" if suffix in HEADERLESS else "audio"
    return stack.enter_context(av.open(file, "r", container_options=options, **_LENIENT_TAGS))


def _decode(audio: Audio, rate: int) -> Iterator[Samples]:
    segment = audio if isinstance(audio, Segment) else Segment("")
    with ExitStack() as stack:
        container = _open(segment.path if audio is segment else audio, stack)
        track = container.streams.best("audio")
        if not isinstance(track, av.AudioStream):
            raise AudioError("has no audio track")
        start = origin = (container.start_time or 0) / av.time_base
        frames = _frames(container, track, name_of(audio))
        if segment.offset > 2:
            # Land a second early, for codecs that take a while to settle.
            container.seek(round((origin + segment.offset - 1) * av.time_base))
            if (first := next(frames, None)) is not None:
                start, frames = min(first.time or origin, origin + segment.offset), itertools.chain([first], frames)
        stated_end = float(((track.start_time or 0) + (track.duration or 0)) * (track.time_base or 0))
        blocks = _resample(_follow_clock(frames, start, stated_end, name_of(audio)), rate)
        yield from _cut(blocks, round((origin + segment.offset - start) * rate), (segment.duration or np.inf) * rate)


def _frames(container: InputContainer, track: av.AudioStream, name: str) -> Iterator[av.AudioFrame]:
    """Decode as players do, past packets that are not sound: a tag inside an MP3, a phone's silence marker, damage."""
    good = bad = 0
    for packet in container.demux(track):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            bad += 1
            continue
        good += bool(frames)
        yield from frames
    if bad > 4 * good:
        raise AudioError(f"not audio, or damaged: {bad} of its {good + bad} packets do not decode")
    if bad:
        _log.warning("%s: %d of its %d packets do not decode", name, bad, good + bad)


def _follow_clock(
    frames: Iterable[av.AudioFrame], start: float, stated_end: float, name: str
) -> Iterator[av.AudioFrame]:
    """Add silence where the timestamps skip, so that times stay true, and tell of sound that is missing."""
    clock, missing = start, 0.0
    for index, frame in enumerate(frames):
        gap = 0.0 if frame.time is None else frame.time - clock
        if 0.1 < gap < MAX_GAP_SECONDS:
            missing += gap if index else 0  # a video's sound may just start late
            yield from _array_frames(np.zeros(round(gap * frame.sample_rate), np.int8), frame.sample_rate)
        if not -1 < gap <= 0.1:  # past a gap, or the recorder's clock was reset
            clock += gap
        clock += frame.samples / frame.sample_rate
        yield frame
    missing += max(stated_end - clock, 0)
    if missing > 1:
        _log.warning("%s: has no sound for %.1f s of its stated length; it may be damaged or cut short", name, missing)


def _cut(blocks: Iterable[Samples], skip: int, count: float) -> Iterator[Samples]:
    """Up to `count` samples, from sample `skip` on."""
    position = 0
    for block in blocks:
        stop = skip + count - position
        yield block[max(skip - position, 0) : round(min(stop, len(block)))]
        position += len(block)
        if stop <= len(block):
            return
    if position < skip:
        raise AudioError("starts past the end of the recording")
