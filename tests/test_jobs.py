"""Commands over many inputs: stopped, run again, and shared out."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import av
import pytest
from conftest import MT5, ORACLE, TEXT_A, TEXT_B, A, encode, json_lines, write_lines
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from zoo import Segment
from zoo.cli import exit_status, results
from zoo.cli.inputs import Inputs
from zoo.cli.journal import Journal, Row
from zoo.tasks.inputs import Input

MODEL = f"--model={ORACLE / 'checkpoint'}"
INPUTS = ["a.wav", "gone.wav", "b.wav", "a.wav", "b.wav"]
ZOO = [sys.executable, "-m", "zoo"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "zoo"]


@pytest.fixture
def stopped(zoo, monkeypatch):
    """Run a command, with Ctrl-C after so many rows."""

    def run(rows, *words):
        add, left = Journal.add, iter(range(rows))
        with monkeypatch.context() as patch:
            patch.setattr(Journal, "add", lambda *x: signal.raise_signal(2) if next(left, None) is None else add(*x))
            return zoo(*words, status=130)

    return run


def many(count):
    encode("short.flac", [0.1, -0.1] * 800, codec="flac")
    write_lines("many.jsonl", *({"path": "short.flac", "offset": n / 1e6} for n in range(count)))
    return [str(Segment("short.flac", n / 1e6)) for n in range(count)]


@pytest.mark.parametrize("rows", [0, 1, 2, 4])
@pytest.mark.parametrize("output", ["out.txt", "out.jsonl"])
def test_a_rerun_finishes(zoo, stopped, rows, output):
    command = ["transcribe", *INPUTS, MODEL, "-o", output]
    whole = zoo(*command[:-1], "-", f"--format={'text' if 'txt' in output else 'jsonl'}", status=1).out
    stopped(rows, *command)
    zoo(*command, "--batch-size=8", status=1)
    assert Path(output).read_text("utf-8") == whole
    assert sorted(os.listdir()) == ["a.wav", "b.wav", output]
    assert "already exists" in zoo(*command, status=2).err


@given(texts=st.lists(st.text(max_size=5), min_size=2, max_size=6), data=st.data())
def test_both_files_may_be_cut_anywhere(tmp_path_factory, texts, data):
    output = tmp_path_factory.mktemp("job") / "out"
    rows = [Row(str(number), f"{number}{text}\n", False) for number, text in enumerate(texts)]
    with Journal(folder := output.with_suffix(".unfinished"), "job", output) as journal:
        for row in rows:
            journal.add(row)
    for path in (output, folder / "log"):
        os.truncate(path, data.draw(st.integers(len(b"job\n"), max(path.stat().st_size, 4))))

    with Journal(folder, "job", output) as journal:
        remaining = iter(rows)
        journal.resume(row.source for row in remaining)
        for row in remaining:
            journal.add(row)
        journal.finish()
    assert output.read_bytes().decode() == "".join(row.text for row in rows)


def test_only_the_same_job_goes_on(zoo, stopped, source):
    write_lines("m.jsonl", *({"path": name} for name in ("a.wav", "b.wav", "a.wav")))
    command = ["transcribe", "m.jsonl", f"--model={source}", "-o", "out.txt"]
    stopped(2, *command)
    begun = Path("out.txt").read_bytes()
    assert "other options" in zoo(*command, "--beam=2", status=2).err
    with FileLock("out.txt.unfinished/lock"):
        assert "another run" in zoo(*command, "--overwrite", status=2).err

    Path("out.txt").write_bytes(begun.upper())
    assert "row 1" in zoo(*command, status=2).err
    Path("out.txt").write_bytes(begun)
    write_lines("m.jsonl", *({"path": name} for name in ("a.wav", "a.wav", "b.wav")))
    assert "row 2" in zoo(*command, status=2).err
    (source / "model.safetensors").touch()
    assert "another model" in zoo(*command, status=2).err
    assert Path("out.txt").read_bytes() == begun
    zoo(*command, "--overwrite")
    assert Path("out.txt").read_text("utf-8") == 2 * f"a.wav\t{TEXT_A}\n" + f"b.wav\t{TEXT_B}\n"


@pytest.mark.parametrize("torn", ["", "12 3"])
def test_lines_that_the_job_did_not_log_are_kept_aside(zoo, stopped, torn):
    command = ["transcribe", "a.wav", "b.wav", MODEL, "-o", "out.txt"]
    stopped(1, *command)
    with open("out.txt", "a") as file, open("out.txt.unfinished/log", "a") as log:
        file.write("mine\n")
        log.write(torn)
    zoo(*command)
    assert Path("out.txt.cut").read_text() == "mine\n" and len(Path("out.txt").read_bytes().splitlines()) == 2


def test_an_old_output_stays_until_the_new_one_is_whole(zoo, stopped):
    Path("out.txt").write_text("old")
    command = ["transcribe", "a.wav", "b.wav", MODEL, "-o", "out.txt"]
    stopped(1, *command, "--overwrite")
    assert Path("out.txt").read_text() == "old"
    zoo(*command)
    assert Path("out.txt").read_text("utf-8") == f"a.wav\t{TEXT_A}\nb.wav\t{TEXT_B}\n"


def test_a_folder_of_files_is_finished(zoo, stopped):
    command = ["features", "a.wav", "b.wav", MODEL, "-o", "out"]
    stopped(1, *command)
    first = os.stat("out/a.safetensors")
    assert zoo(*command).out == "out/b.safetensors\n"
    assert sorted(os.listdir("out")) == ["a.safetensors", "b.safetensors"]
    assert os.path.samestat(first, os.stat("out/a.safetensors"))


def test_a_folder_job_replaces_only_its_own_files(zoo, stopped):
    command = ["features", "a.wav", "b.wav", MODEL, "-o", "out"]
    stopped(0, *command)  # after the first file, and before its row
    zoo("features", "b.wav", MODEL, "-o", "out", "--layers=1")
    assert "b.safetensors: already exists" in zoo(*command, status=2).err
    os.remove("out/b.safetensors")
    stopped(1, *command)

    stopped(1, *command, "--layers=1", "--overwrite")
    zoo(*command, "--layers=1")
    assert "already exists" in zoo(*command, status=2).err
    assert [list(load_file(path)) for path in Path("out").iterdir()] == 2 * [["layer_1"]]


def test_piped_texts_are_finished(zoo, stopped, monkeypatch):
    command = ["annotate", "-", f"--model={MT5 / 'checkpoint'}", "-o", "out.jsonl"]
    texts = [TEXT_A, "", TEXT_B, TEXT_A]
    for run in (lambda: stopped(2, *command), lambda: zoo(*command)):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(texts)))
        run()
    assert [row["source"] for row in json_lines(Path("out.jsonl").read_text("utf-8"))] == texts


def test_inputs_keep_their_texts_across_calls(zoo, monkeypatch):
    write_lines("m.jsonl", *({"path": p, "text": t} for p, t in [("a.wav", TEXT_A), ("", ""), ("b.wav", TEXT_B)] * 2))
    whole = zoo("align", "m.jsonl", MODEL, status=1)
    monkeypatch.setattr(results, "CALL", 2)
    assert zoo("align", "m.jsonl", MODEL, status=1) == whole


def test_listed_inputs_can_be_gone_through_twice_at_once():
    items = [Input(str(number), Segment(A, number), "text") for number in range(1000)]
    listed = Inputs(iter(items))
    assert len(listed) == 1000 and list(zip(listed, listed, strict=True)) == list(zip(items, items, strict=True))


@pytest.mark.skipif(os.name != "posix", reason="needs signals and pipes")
class TestProcesses:
    def started(self, command):
        process = subprocess.Popen(command, stderr=subprocess.PIPE)
        before = os.path.getsize("out.jsonl") if os.path.exists("out.jsonl") else 0
        while process.poll() is None and not (os.path.exists("out.jsonl") and os.path.getsize("out.jsonl") > before):
            time.sleep(0.005)
        return process

    def test_a_kill_then_ctrl_c_then_torchrun(self, zoo):
        sources, words = many(3200), ["transcribe", "many.jsonl", MODEL, "-o", "out.jsonl"]
        with self.started(ZOO + words) as process:
            process.kill()
        with self.started(ZOO + words) as process:
            process.send_signal(signal.SIGINT)
            (message,) = process.stderr.read().splitlines()
        assert process.returncode == 130 and b"going on after" in message
        assert 0 < len(Path("out.jsonl").read_bytes().splitlines()) < len(sources)
        subprocess.run(TORCHRUN + words, check=True, timeout=120)
        assert [row["source"] for row in json_lines(Path("out.jsonl").read_text("utf-8"))] == sources

    def test_torchrun_merges_piped_texts_and_their_errors(self, zoo):
        words, texts = ["annotate", f"--model={MT5 / 'checkpoint'}"], [TEXT_A, "\0", TEXT_B]
        done = subprocess.run(
            [*TORCHRUN, *words, "-"], input="\n".join(texts).encode(), capture_output=True, timeout=120
        )
        assert done.returncode == 1 and done.stdout.decode() == zoo(*words, *texts, status=1).out

    def test_a_closed_pipe_ends_quietly(self, zoo):
        many(4000)
        with subprocess.Popen([*ZOO, "transcribe", "many.jsonl", MODEL], stdout=-1, stderr=-1) as process:
            process.stdout.readline()
            process.stdout.close()
            assert process.stderr.read() == b""
        assert process.returncode == 141


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("instead", [None, ValueError])
def test_ctrl_c_counts_when_a_library_hides_it(ctrl_c, instead):
    def command():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            if instead:
                raise instead from None
        return 0

    assert exit_status("zoo", command) == 130


def test_no_row_is_written_after_a_ctrl_c_that_the_decoder_hides(ctrl_c, zoo, monkeypatch):
    def hiding(*inputs, open=av.open, **options):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return open(*inputs, **options)

    monkeypatch.setattr(av, "open", hiding)
    assert zoo("transcribe", "a.wav", MODEL, status=130) == ("", "")
