"""One recording, as each model hears it. Results go only into components that show text as text."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import groupby
from typing import Any

import gradio as gr
import numpy as np
import torch

from .. import audio
from ..errors import AudioError, InputError
from ..tagging import OUTSIDE
from ..tasks.cascade import Cascade
from ..tasks.langid import LangID
from ..tasks.nlu import Annotation
from ..tasks.slu import SLU, Semantics
from .spectrogram import RATE, spectrogram

MAX_SECONDS, MAX_UPLOAD = 30, "100mb"
KEPT_SECONDS = 3600  # how long an upload stays on disk, unless the demo ends first

Highlights = list[tuple[str, str | None]]


@dataclass(frozen=True)
class Demo:
    identify: LangID
    cascade: Cascade
    slu: SLU

    def serve(self, host: str, port: int | None) -> tuple[gr.Blocks, str]:
        """The running page and its address. These settings are given here so that none comes from the environment."""
        page = self._page()
        _, address, _ = page.launch(
            server_name=host, server_port=port, share=False, ssr_mode=False, mcp_server=False, enable_monitoring=False,
            max_file_size=MAX_UPLOAD, footer_links=[], quiet=True, prevent_thread_lock=True,
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),  # none to fetch
        )  # fmt: skip
        return page, address

    def _page(self) -> gr.Blocks:
        with gr.Blocks(title="speech-zoo", analytics_enabled=False, delete_cache=(KEPT_SECONDS, KEPT_SECONDS)) as page:
            gr.Markdown("# speech-zoo\nSay a command for a home assistant, in English or French, or upload one.")
            with gr.Row():
                with gr.Column():
                    clip = gr.Audio(
                        sources=["upload", "microphone"], type="filepath", label="Recording", editable=False, buttons=[]
                    )
                    if examples := _examples():
                        gr.Examples(examples, clip, label="Examples, in a synthetic voice", cache_examples=False)
                languages = gr.Label(label="Language", num_top_classes=3, elem_id="languages")
            problem = gr.Textbox(label="Problem", visible=False, elem_id="problem")
            with gr.Row():
                cascade = _column("cascade", "Cascade: speech to text to meaning")
                end_to_end = _column("end-to-end", "End to end: speech to meaning")
            picture = gr.Image(label="Spectrogram", show_label=False, format="png", buttons=[], elem_id="spectrogram")
            clip.change(
                self._results, clip, [problem, languages, picture, *cascade, *end_to_end], trigger_mode="always_last"
            )
        return page

    def _results(self, path: str | None) -> tuple[Any, ...]:
        try:
            samples = None if path is None else _read(path)
        except AudioError as error:
            return _problem(str(error).replace(str(path), os.path.basename(str(path)))), *[None] * 8
        if samples is None:
            return _problem(""), *[None] * 8

        tasks = self.identify, self.cascade, self.slu
        language, annotation, meaning = outcomes = [next(task.each([samples], sample_rate=RATE)) for task in tasks]
        errors = (str(error).partition(": ")[2] for error in outcomes if isinstance(error, InputError))
        return (
            _problem("\n".join(f"The recording: {error}" for error in dict.fromkeys(errors))),
            getattr(language, "probabilities", None) or None,
            spectrogram(samples, getattr(annotation, "words", ())),
            *_shown(annotation),
            *_shown(meaning),
        )


def _column(name: str, title: str) -> Sequence[gr.components.Component]:
    with gr.Column(elem_id=name):
        gr.Markdown(f"### {title}")
        return gr.Textbox(label="Transcript"), gr.Textbox(label="Intent"), gr.HighlightedText(label="Slots")


def _shown(result: Any) -> tuple[str | None, str | None, Highlights | None]:
    """What goes into a column."""
    if isinstance(result, Annotation):
        runs = groupby(zip(result.text.split(), result.tags, strict=True), lambda pair: pair[1])
        spans = [(" ".join(word for word, _ in run) + " ", None if tag == OUTSIDE else tag) for tag, run in runs]
        return result.text, result.intent, spans
    if isinstance(result, Semantics):
        return result.text, result.intent, list(_found_in(result))
    return None, None, None


def _found_in(result: Semantics) -> Iterator[tuple[str, str | None]]:
    """An end-to-end model writes its slots apart from its words. One that is not among them comes where it would be."""
    rest = result.text or ""
    for slot in result.slots:
        if found := re.search(rf"(?<!\w){re.escape(slot.value)}(?!\w)", rest):
            yield rest[: found.start()], None
            rest = rest[found.end() :]
        yield slot.value, slot.type
    yield rest, None


def _problem(message: str) -> gr.Textbox:
    return gr.Textbox(message, visible=bool(message))


def _read(path: str) -> torch.Tensor:
    blocks, count = [], 0
    for block in audio.stream(path, RATE):
        blocks.append(block)
        if (count := count + len(block)) > MAX_SECONDS * RATE:
            raise AudioError(f"{path}: is longer than the demo's {MAX_SECONDS} s; `zoo transcribe` takes any length")
    if count < RATE // 10:
        raise AudioError(f"{path}: is too short to hold a word")
    return torch.from_numpy(np.concatenate(blocks))


def _examples() -> list[str]:
    try:
        return sorted(str(path) for path in resources.files("zoo_samples").iterdir() if path.name.endswith(".wav"))
    except ModuleNotFoundError:  # a copy of this package in another project has no samples
        return []
