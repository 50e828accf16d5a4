"""What lies between Whisper's search and a transcript: pauses, loops, word times, and noise."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch
from conftest import SAMPLE, TEXT_A, WHISPER, A
from hypothesis import given
from hypothesis import strategies as st

import zoo
from zoo.audio import Windowing
from zoo.decoding import timing
from zoo.decoding.loops import looping
from zoo.text import subtitles

RATE = 16_000


@given(rows=st.integers(1, 4), columns=st.integers(1, 5), seed=st.integers(0, 999))
def test_warping_finds_the_best_path(rows, columns, seed):
    scores = np.random.default_rng(seed).normal(size=(rows, columns))

    def best(row, column):
        before = [best(row - up, column - left) for up, left in product((0, 1), repeat=2)
                  if up + left and up <= row and left <= column]  # fmt: skip
        total, starts = max(before, default=(0, []))
        return total + scores[row, column], starts + [column] * (row + 1 - len(starts))

    assert timing.warp(scores).tolist() == best(rows - 1, columns - 1)[1]


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        ([b" He", b"llo", b",", b" ", b"you", b" ?"], [(" Hello,", 0, 1), (" you", 4, 4), (" ?", 5, 5)]),
        ([b" \xc3", b"\xa9t", b"\xc3\xa9"], [(" été", 0, 2)]),
        (["你好".encode(), b"\xe4\xb8", b"\x96", "。".encode()], [("你好", 0, 0), ("世。", 1, 2)]),
        ([b" a\nb", b"\xe4"], [(" a", 0, 0), (" b", 0, 0)]),
    ],
)
def test_tokens_make_words(tokens, words):
    assert list(timing.words(tokens)) == words


def test_a_script_without_spaces_gets_none():
    words = tuple(zoo.Word(text, n, n + 1, 1 / (n + 1)) for n, text in enumerate(["你好", "世界。", "OK"]))
    assert subtitles.srt(words).endswith("\n你好世界。 OK\n\n")
    assert zoo.Transcript("你好世界。 OK", words).spaced_words() == (zoo.Word("你好世界。", 0, 2, 0.5), words[2])


@pytest.mark.parametrize(
    ("ids", "copies"), [((1,) * 12, 0), ((1,) * 13, 12), ((9, *(1, 2, 3) * 5), 12), ((*range(20), *range(20)), 20),
                        ((*range(20), *range(19)), 0), ((*range(8), *range(8)), 0), ((), 0)],
)  # fmt: skip
def test_loops(ids, copies):
    assert looping(ids) == copies


def test_a_decoder_that_only_repeats_itself_is_stopped():
    asr = zoo.ASR(zoo.load(WHISPER / "checkpoint"))
    (word,) = asr.model.tokenizer.encode(" the")
    asr.model.output.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(word), 1e3))
    assert asr(A).text in ("", "the")


@given(seconds=st.floats(0, 100), block=st.integers(10_000, 500_000))
def test_windows_without_overlap_end_in_pauses_and_hold_each_sample_once(seconds, block):
    samples = np.random.default_rng(0).normal(size=round(seconds * RATE)).astype(np.float32)
    samples[np.arange(len(samples)) % (7 * RATE) < 0.4 * RATE] *= 0.01
    blocks = np.split(samples, range(block, len(samples), block))
    frames, windows = zip(*Windowing(whole=30, size=30, overlap=0).cut(blocks, RATE, 320), strict=True)
    assert np.array_equal(np.concatenate(windows), samples) and max(map(len, windows)) <= 30 * RATE
    assert [320 * (b - a) for a, b in pairwise(frames)] == [len(window) for window in windows[:-1]]
    assert all(frame * 320 % (7 * RATE) < 0.4 * RATE for frame in frames)


def test_floats_on_the_scale_of_integers(real_whisper):
    samples = zoo.audio.read(SAMPLE)
    assert real_whisper(samples * 32_768, sample_rate=RATE).text.endswith("turn on the kitchen lights.")


def test_the_language_is_detected_or_given():
    asr = zoo.ASR.load(WHISPER / "checkpoint", device="cpu")
    assert [(found.text, found.language) for found in asr([A, SAMPLE], beam=3)] == [
        (TEXT_A, "fr"),
        ("Wake me up.", "en"),
    ]
    assert asr(A, language="FR-ca") == asr(A, languages="de, fr") == asr(A)
    for options in ({"language": "xx"}, {"language": "fr", "languages": ["fr"]}, {"beam": 0}):
        with pytest.raises(zoo.OptionError):
            asr(A, **options)


def noises():
    time, clicks = torch.arange(8 * RATE) / RATE, torch.zeros(5 * RATE)
    clicks[::9000] = 0.5
    notes = 220 * 2 ** (torch.randint(12, (32,)).repeat_interleave(RATE // 4) / 12)
    tune = 0.1 * torch.sin(2 * torch.pi * notes * time) * torch.exp(-3 * (4 * time % 1))
    return [1e-4 * torch.randn(RATE), 0.1 * torch.randn(40 * RATE), 0.03 * torch.sin(314 * time), clicks, tune]


@pytest.mark.parametrize("language", [None, "fr"])
def test_noise_gives_no_text(real_whisper, language):
    assert set(real_whisper(noises(), sample_rate=RATE, language=language)) == {zoo.Transcript("", ())}


def test_word_times_agree_with_those_of_ctc_and_leave_out_pauses(real_whisper, real_ctc):
    clip = torch.cat([torch.zeros(3 * RATE), zoo.audio.read(SAMPLE), torch.zeros(2 * RATE)])
    ours, theirs = (
        asr(clip + 1e-3 * torch.randn(len(clip)), sample_rate=RATE).words for asr in (real_whisper, real_ctc)
    )
    for word, other in zip(ours, theirs, strict=True):
        assert (word.start, word.end) == pytest.approx((other.start, other.end), abs=0.25)


def test_speech_after_a_long_pause_is_written_once_and_in_its_place(real_whisper, data):
    clip = zoo.audio.read(data / "commands" / "home" / "fr_002.flac")
    late, alone = real_whisper(
        [torch.cat([1e-3 * torch.randn(20 * RATE), clip]), clip], sample_rate=RATE, language="fr"
    )
    assert len(late.words) == len(alone.words) and late.words[0].start >= 20


def test_whispers_windows_never_overlap():
    asr, clip = zoo.ASR.load(WHISPER / "checkpoint", device="cpu"), zoo.audio.read(A).repeat(8)
    asr.windowing = Windowing(whole=5, size=4, overlap=0)
    expected, asr.windowing = asr(clip, sample_rate=RATE), Windowing(whole=5, size=4, overlap=2)
    assert asr(clip, sample_rate=RATE) == expected


def test_french_punctuation_starts_no_cue():
    words = [zoo.Word("Oui", 0, 1, 1), zoo.Word("?", 2, 2.1, 1), zoo.Word("Non", 2.9, 4, 1)]
    assert "\nOui ?\n\n" in subtitles.srt(words)
