import io
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from conftest import SAMPLE, A, assert_close, encode, json_lines
from hypothesis import given
from hypothesis import strategies as st

from zoo import AudioError, Segment
from zoo.audio import read
from zoo.audio.levelling import level
from zoo.audio.windows import Windowing, join

SPEECH = read(A)


def tone(rate, hertz=440, seconds=1):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate * seconds) / rate)


def test_paths_bytes_and_files_are_alike():
    content = Path(A).read_bytes()
    assert len(SPEECH) == 24_677
    for audio in (Path(A), content, bytearray(content), io.BytesIO(content)):
        assert torch.equal(read(audio), SPEECH)


def test_a_pipe_with_its_index_at_the_end(tmp_path):
    path = encode(tmp_path / "long.m4a", np.tile(SPEECH, 20), codec="aac")
    reader, writer = os.pipe()

    def feed():
        with open(writer, "wb") as pipe:
            pipe.write(Path(path).read_bytes())

    threading.Thread(target=feed).start()
    with open(reader, "rb") as pipe:
        assert torch.equal(read(pipe), read(path))


@pytest.mark.parametrize(
    ("array", "tolerance"),
    [
        (SPEECH.double().requires_grad_(), 0),
        (SPEECH.bfloat16(), 4e-3),
        ((SPEECH * 2**15).short(), 0),
        ((SPEECH * 2**31).int().numpy(), 0),
        ((SPEECH * 2**15).numpy().astype(">i2"), 0),
        ((SPEECH * 128 + 128).byte(), 1 / 128),
        (SPEECH[None], 0),
        (torch.stack([2 * SPEECH, 0 * SPEECH]), 0),
        (torch.stack([2 * SPEECH, 0 * SPEECH], 1).numpy(), 0),
    ],
)
def test_arrays(array, tolerance):
    assert_close(read(array, sample_rate=16_000), SPEECH, tolerance)


@pytest.mark.parametrize("rate", [8000, 11_025, 44_100, 48_000])
def test_resampling_keeps_time_and_pitch(rate, tmp_path):
    for samples in (read(tone(rate), sample_rate=rate), read(encode(tmp_path / "tone.wav", tone(rate), rate))):
        assert len(samples) == 16_000
        assert_close(samples[100:-100], torch.tensor(tone(16_000)[100:-100]).float(), 1e-3)


def test_resampling_does_not_alias():
    assert read(tone(48_000, hertz=12_000), sample_rate=48_000)[100:-100].abs().max() < 1e-3


@pytest.mark.parametrize("channel", range(6))
def test_every_channel_counts_the_same(channel, tmp_path):
    surround = np.zeros((6, len(SPEECH)))
    surround[channel] = SPEECH
    assert_close(read(encode(tmp_path / "surround.wav", surround)), SPEECH / 6, 1e-6)


def test_tags_that_are_not_utf8():
    content, info = Path(A).read_bytes(), b"LIST\x10\0\0\0INFOINAM\x04\0\0\0\xe9t\xe9\0"
    assert torch.equal(read(content[:36] + info + content[36:]), SPEECH)


def test_a_wav_whose_header_is_out_of_date():
    content = Path(A).read_bytes()
    stale = (
        content[:4] + (36 + 2000).to_bytes(4, "little") + content[8:40] + (2000).to_bytes(4, "little") + content[44:]
    )
    assert torch.equal(read(stale), SPEECH)


@pytest.mark.parametrize("codec", ["flac", "mp3"])
def test_damage_is_reported_and_the_rest_is_read(tmp_path, caplog, codec):
    content = Path(encode(tmp_path / f"long.{codec}", np.tile(SPEECH, 10), codec=codec)).read_bytes()
    whole, third = read(content), len(content) // 3
    assert not caplog.text
    assert len(read(content[:third] + bytes(third) + content[2 * third :])) > 0.6 * len(whole)
    assert "has no sound for" in caplog.text


def test_joined_mp3s_of_different_rates(tmp_path):
    parts = [encode(tmp_path / f"{rate}.mp3", tone(rate, seconds=2), rate, "mp3") for rate in (44_100, 32_000)]
    assert len(read(b"".join(Path(part).read_bytes() for part in parts))) / 16_000 == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize(("name", "codec"), [("long.wav", "pcm_s16le"), ("long.flac", "flac")])
@given(start=st.integers(0, 140_000), count=st.none() | st.integers(1, 200_000))
def test_a_segment_is_a_slice(name, codec, tmp_path, start, count):
    path = encode(tmp_path / name, np.tile(SPEECH, 6), codec=codec)
    assert torch.equal(read(Segment(path, start / 16_000, count and count / 16_000)), read(path)[start:][:count])


def test_gaps_in_the_timestamps_become_silence(tmp_path):
    with av.open(tmp_path / "gap.mkv", "w") as output:
        track = output.add_stream("pcm_s16le", rate=16_000, layout="mono")
        for start in (0, 48_000):
            frame = av.AudioFrame.from_ndarray(np.full((1, 16_000), 2**14, np.int16), layout="mono")
            frame.sample_rate, frame.pts = 16_000, start
            output.mux(track.encode(frame))
    assert torch.equal(read(tmp_path / "gap.mkv"), torch.tensor([0.5, 0, 0, 0.5]).repeat_interleave(16_000))


def test_a_segment_past_the_end():
    with pytest.raises(AudioError, match=r"a\.wav#t=100"):
        read(Segment(A, 100))


@pytest.mark.parametrize("name", ["concat:a|b", "pipe:0", "file:x.wav", "data:,x", "-", "a%03d.png", "x.m3u8", "x.raw"])
def test_any_name_is_a_local_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).write_bytes(Path(A).read_bytes())
    assert torch.equal(read(name), SPEECH)


def test_nothing_else_is_opened(tmp_path, monkeypatch):
    requests = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    monkeypatch.chdir(tmp_path)
    encode("other.mp3", SPEECH, codec="mp3")
    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/other.mp3"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
        Path("remote.m3u8").write_text(playlist.format(url))
        Path("local.m3u8").write_text(playlist.format("other.mp3"))
        Path("list.wav").write_text("ffconcat version 1.0\nfile other.mp3\n")
        for name in (url, "remote.m3u8", "local.m3u8", "list.wav"):
            with pytest.raises(AudioError):
                read(name)
        server.shutdown()
    assert not requests


@pytest.mark.parametrize("suffix", [".wav", ".mp3", ".flac", ".m4a", ".ogg", ".aac", ".txt"])
@pytest.mark.parametrize("content", [b"", b"Meeting notes\n" * 500, np.random.default_rng(0).bytes(50_000)], ids=len)
def test_what_is_not_audio_is_refused(tmp_path, suffix, content):
    (tmp_path / f"bad{suffix}").write_bytes(content)
    with pytest.raises(AudioError, match=f"bad{suffix}: "):
        read(tmp_path / f"bad{suffix}")


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (SPEECH, None, "sample_rate="),
        (SPEECH, 16, "sample rate 16 "),
        (SPEECH, "16000", "sample rate"),
        (torch.tensor([0.0, torch.nan] * 500), 44_100, "NaN"),
        (np.full(500, 1e300), 16_000, "large"),
        (np.arange(500), 16_000, "int64"),
        (np.arange(500, dtype=np.int32), 16_000, "as int16"),
        (np.zeros((100, 100)), 16_000, r"\[100, 100\]"),
        (None, None, "expected a path"),
        ("no\nsuch.wav", None, "no such.wav: No such file"),
    ],
)
def test_bad_input_is_named(audio, rate, message):
    with pytest.raises(AudioError, match=message):
        read(audio, sample_rate=rate)


def test_every_format(data):
    for row in json_lines((data / "formats" / "manifest.jsonl").read_text()):
        samples = read(data / "formats" / row["audio_filepath"])
        assert len(samples) / 16_000 == pytest.approx(row["duration"], abs=0.05), row["form"]


@given(samples=st.integers(0, 3000), block=st.integers(1, 3000), seam=st.floats(0.25, 0.75))
def test_windows_give_each_frame_once(samples, block, seam):
    def frames(x):  # a model whose frames see 5 samples, 4 apart
        return torch.as_tensor(x)[:-4:4]

    signal = np.arange(samples, dtype=np.float32)
    blocks = [signal[start : start + block] for start in range(0, samples, block)]
    windows = list(Windowing(whole=4, size=2, overlap=0.5).cut(blocks, 100, 4))
    assert (len(windows) == 1) == (samples <= 400)
    outputs = [(frame, frames(window)) for frame, window in windows]
    assert torch.equal(torch.cat(list(join(outputs, lambda earlier, _: int(seam * len(earlier))))), frames(signal))


def test_levelling_raises_quiet_speech_but_not_a_pause():
    loud, hiss = read(SAMPLE), 1e-2 * torch.randn(48_000)
    assert level(torch.cat([loud, loud / 30]), 16_000)[-len(SPEECH) :].std() > loud.std() / 3
    assert level(torch.cat([loud, hiss]), 16_000)[-16_000:].std() < 2e-2
