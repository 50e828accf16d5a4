import pytest

from zoo import ManifestError, Segment, Word
from zoo.text import manifest, subtitles
from zoo.text.metrics import ErrorRates, error_rates
from zoo.text.normalize import whisper_style


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Hello,   WORLD! ", "hello world"),
        ("Mets l\u2019alarme à 7 h [bruit] (euh) <unk>", "mets l alarme à 7 h"),
        ("cafe\u0301 \ufb01n", "café fin"),
        ("नमस्ते।", "नमस्ते"),
    ],
)
def test_normalisation(text, expected):
    assert whisper_style(text) == expected


def test_error_rates_are_over_the_whole_set():
    scores = error_rates([("A b, c.", "a x c"), ("d", ""), ("", "e")])
    assert scores == ErrorRates(3 / 4, 3 / 6, utterances=3, words=4, substitutions=1, deletions=1, insertions=1)


def test_subtitles_break_at_pauses_and_keep_text_as_text():
    words = [Word("A&B", 0.5, 0.9, 1), Word("-->", 1, 1.2, 1), Word("<b>", 3599.9996, 3601.25, 1)]
    assert subtitles.vtt(words) == (
        "WEBVTT\n\n00:00:00.500 --> 00:00:01.200\nA&amp;B --&gt;\n\n01:00:00.000 --> 01:00:01.250\n&lt;b&gt;\n\n"
    )
    assert subtitles.srt(words) == (
        "1\n00:00:00,500 --> 00:00:01,200\nA&B --\u203a\n\n2\n01:00:00,000 --> 01:00:01,250\n\u2039b\u203a\n\n"
    )


def test_cues_are_short_and_lose_no_word():
    words = [Word(f"word{index}", index * 0.3, index * 0.3 + 0.2, 1) for index in range(100)]
    cues = [cue.splitlines()[2:] for cue in subtitles.srt(words).strip().split("\n\n")]
    assert all(len(lines) <= 2 and max(map(len, lines)) <= 42 for lines in cues)
    assert " ".join(line for lines in cues for line in lines).split() == [word.word for word in words]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.jsonl", '\ufeff{"audio_filepath": "a.wav", "duration": 9, "text": "\\"é, b"}\r\n\r\n'),
        ("m.json", '{"audio_filepath": "a.wav", "text": "\\"é, b"}'),
        ("m.json", '\n[\n{"path": "a.wav",\n "text": "\\"é, b"}]'),
        ("m.csv", 'path,text\r\na.wav,"""é, b"\r\n,\r\n'),
        ("m.CSV", 'My corpus\n\nFile Name;Transcript\n a.wav ;"""é, b"\n'),
        ("m.tsv", 'client_id\tpath\tsentence\n1\ta.wav\t"é, b\n'),
        ("m.tsv", '"path"\t"sentence"\n"a.wav"\t"""é, b"\n'),
    ],
)
def test_manifests_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert [(row.audio, row.text) for row in manifest.read(tmp_path / name)] == [(str(tmp_path / "a.wav"), '"é, b')]


def test_common_voice_clips_and_nemo_offsets(tmp_path):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips" / "a.mp3").touch()
    (tmp_path / "m.csv").write_text("path,offset,duration\na.mp3,,3\na.mp3,1.5,3\n")
    clip = str(tmp_path / "clips" / "a.mp3")
    assert [row.audio for row in manifest.read(tmp_path / "m.csv")] == [clip, Segment(clip, 1.5, 3)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.jsonl", b"", "lists no recordings"),
        ("m.jsonl", b"\n{oops\n", "line 2: not JSON"),
        ("m.jsonl", b'{"text": "a"}', "line 1: names no audio"),
        ("m.jsonl", b'{"path": "a", "offset": -1}', "offset"),
        ("m.csv", b"a,b\n1,2\n", "no header"),
        ("m.csv", b"path,text\na.wav,one, two\n", "line 2: has more cells"),
        ("m.csv", b'path,text\na.wav,"one\nb.wav,two\n', "unexpected end"),
        ("m.csv", b"path;offset\na.wav;1,5\n", "'1,5' is not a number"),
        ("m.csv", "path,text\na.wav,é".encode("cp1252"), "UTF-8"),
    ],
)
def test_bad_manifests_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    (error,) = manifest.read(tmp_path / name)
    assert isinstance(error, ManifestError)
    assert name in str(error) and message in str(error)


def test_segments_in_unknown_units_are_refused(tmp_path):
    (tmp_path / "m.csv").write_text("path,start,end\na.wav,0,10\na.wav,10,20\n")
    assert "line 3: lists a file again" in str(list(manifest.read(tmp_path / "m.csv"))[1])
