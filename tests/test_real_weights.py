"""wav2vec 2.0 and Whisper, on the synthetic sample and on LibriSpeech. These need a download."""

import numpy as np
import pytest
import torch
from conftest import SAMPLE, SAMPLE_TEXT, SLOW, encode, json_lines, slow

import zoo
from zoo.text.metrics import error_rates
from zoo.text.normalize import case_only, whisper_style


@pytest.fixture(scope="module", params=["real_ctc", "real_whisper"])
def asr(request):
    return request.getfixturevalue(request.param)


def spoken(text):
    """Whisper writes the sample's number as a digit, and hears its clipped first word either way."""
    return whisper_style(text).upper().replace("7", "SEVEN").replace("WAIT", "WAKE")


@pytest.mark.parametrize(
    ("name", "rate", "codec", "container"),
    [
        ("8k.wav", 8000, "pcm_s16le", None),
        ("44k.flac", 44_100, "flac", None),
        ("48k.wav", 48_000, "pcm_f32le", None),
        ("clip.m4a", 44_100, "aac", None),
        ("clip.mp3", 44_100, "mp3", None),
        ("clip.webm", 48_000, "libopus", None),
        ("really_mp3.wav", 44_100, "mp3", "mp3"),
        ("really_wav.mp3", 16_000, "pcm_s16le", "wav"),
    ],
)
def test_the_sample_in_any_form(asr, tmp_path, name, rate, codec, container):
    samples = zoo.audio.read(SAMPLE, rate).numpy()
    mono = encode(tmp_path / name, samples, rate, codec, container)
    one_sided = encode(tmp_path / f"stereo_{name}", np.stack([0 * samples, samples]), rate, codec, container)
    assert [spoken(result.text) for result in asr([mono, one_sided])] == [SAMPLE_TEXT] * 2


def test_long_audio_keeps_every_word_and_its_time(asr):
    clip = torch.cat([torch.zeros(3201), zoo.audio.read(SAMPLE)])  # a length that meets each seam elsewhere
    count = 25 if SLOW or isinstance(asr.model, zoo.models.heads.CTC) else 10
    alone, result = asr([clip, clip.repeat(count)], sample_rate=16_000)
    # The model misspells a word now and then in this repetition, also when it runs whole.
    scores = error_rates([(" ".join([SAMPLE_TEXT] * count), spoken(result.text))])
    assert (scores.deletions, scores.insertions) == (0, 0) and scores.cer < 0.01
    expected = [
        (word.word, word.start + repeat * len(clip) / 16_000) for repeat in range(count) for word in alone.words
    ]
    for word, (text, start) in zip(result.words, expected, strict=True):
        assert spoken(word.word) != spoken(text) or word.start == pytest.approx(start, abs=0.1)


@pytest.fixture(scope="module")
def librispeech(asr, data):
    rows = json_lines((data / "librispeech" / "manifest.jsonl").read_text())
    if not (SLOW or isinstance(asr.model, zoo.models.heads.CTC)):
        pytest.skip("to Whisper, each clip costs 30 s; set ZOO_TEST_SLOW")
    rows = rows[:: 1 if SLOW else 4] if isinstance(asr.model, zoo.models.heads.CTC) else rows[:48]
    paths = [data / "librispeech" / row["audio_filepath"] for row in rows]
    return paths, [row["text"] for row in rows], [result.text for result in asr(paths)]


@pytest.mark.parametrize("asr", ["real_ctc"], indirect=True)
def test_librispeech_has_the_errors_that_transformers_has(asr, librispeech):
    _, references, texts = librispeech
    scores = error_rates(zip(references, texts, strict=True), case_only)
    expected = (1780, 6.18, 1.93) if SLOW else (463, 5.18, 1.55)
    assert (scores.words, round(100 * scores.wer, 2), round(100 * scores.cer, 2)) == expected


def test_librispeech_in_padded_batches(asr, librispeech):
    paths, _, texts = librispeech
    step = -6 if SLOW else -3
    assert [result.text for result in asr(paths[::step], batch_size=8)] == texts[::step]


@slow
def test_librispeech_joined(asr, librispeech):
    paths, references, texts = (items[:100] for items in librispeech)
    joined = asr(torch.cat([zoo.audio.read(path) for path in paths]), sample_rate=16_000)
    apart = error_rates(zip(references, texts, strict=True)).wer
    assert error_rates([(" ".join(references), joined.text)]).wer < apart + 0.01


def test_a_quiet_speaker_beside_a_loud_one_is_heard(asr):
    clip = torch.cat([torch.zeros(8000), zoo.audio.read(SAMPLE), torch.zeros(8000)])
    result = asr(torch.cat([clip, clip / 100]).repeat(5), sample_rate=16_000)
    assert spoken(result.text) == " ".join([SAMPLE_TEXT] * 10)
