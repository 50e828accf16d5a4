"""From windows of audio to timed words with Whisper: search, align, and mend what its decoder is known to get wrong.

It invents text for noise, gets stuck in loops, and skips sentences. So a doubtful text must fit the audio better
than the audio played backwards, a window that loops is read again in halves, and sound that no word accounts for is
read on its own. A window with none of these faults gives the plain search's text.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..audio import pauses
from ..decoding import timing
from ..decoding.loops import looping
from ..decoding.search import Hypothesis, Options, Request, search
from ..key_values import Cache
from ..models.whisper import Whisper
from ..transcript import UNSPACED, Transcript, Word
from .task import is_audible
from .whisper_prompts import Prompts, full_scale

TOKENS_PER_SECOND, SPARE_TOKENS = 40, 24  # some scripts take three tokens a letter
FRAMES_PER_TOKEN = 5  # with less sound than this, speech is too deep in noise to be found by its loudness
DOUBTFUL_NO_SPEECH, DOUBTFUL_LOG_PROB = 0.1, -1.0
EVIDENCE, EVIDENCE_PER_TOKEN = 2.0, 0.4  # in nats, for the audio over its reverse
QUICK_SILENCE_SECONDS = 1.0
SURE_OF_PHRASE, LANGUAGE_SECONDS = 0.9, 2.5  # a language is spoken in a window if it is this probable for this long
MIN_SPLIT_SECONDS = 3.0
SKIPPED_SECONDS, WORD_REACH_SECONDS = 1.0, 0.7  # this much sound, this far from any token, was skipped
MAX_REREADS = 6  # deep, which bounds the work on audio that no reading suits


@dataclass(frozen=True)
class Heard:
    """A word, with times in frames."""

    text: str  # after its space, if it has one
    start: int
    end: int
    confidence: float
    language: str
    peaks: tuple[int, ...] = ()  # where the decoder looked for its tokens

    def moved(self, frames: int) -> Self:
        return replace(self, start=self.start + frames, end=self.end + frames)


class WhisperReader:
    """The settings of one call."""

    def __init__(self, model: Whisper, languages: Sequence[str], beam: int) -> None:
        self.model, self.prompts, self.options = model, Prompts(model), Options(beam=beam)
        self.candidates = [self.prompts.languages.index(code) for code in languages]
        self.constraint = self.prompts.constraint()
        self.rate, self.hop = model.encoder.sample_rate, model.encoder.hop

    @torch.inference_mode()
    def read(self, waveform: Tensor, lengths: Tensor) -> list[list[Heard] | None]:
        clips = [row[:length] for row, length in zip(full_scale(waveform), lengths.tolist(), strict=True)]
        turns = [(row, start, end) for row, clip in enumerate(clips) for start, end in self._turns(clip)]
        parts = self._read(
            [clips[row][a * self.hop : b * self.hop] for row, a, b in turns], self.candidates, MAX_REREADS
        )
        found: list[list[Heard] | None] = [[] for _ in clips]
        for (row, start, _), part in zip(turns, parts, strict=True):
            earlier = found[row]
            found[row] = None if part is None or earlier is None else earlier + [word.moved(start) for word in part]
        return found

    def transcript(self, name: str, windows: Iterable[tuple[int, list[Heard]]]) -> Transcript:
        heard, seconds = [word.moved(start) for start, words in windows for word in words], self.hop / self.rate
        words = tuple(
            Word(word.text.strip(), round(word.start * seconds, 3), round(word.end * seconds, 3), word.confidence)
            for word in heard
        )
        spoken = Counter[str]()
        for word in heard:
            spoken[word.language] += word.end - word.start
        language = max(spoken, key=spoken.__getitem__, default=None)
        return Transcript("".join(word.text for word in heard).strip(), words, language)

    def _turns(self, clip: Tensor) -> Iterable[tuple[int, int]]:
        """Frames from one change of language to the next. Told one language, Whisper drops or translates another."""
        frames = -(-len(clip) // self.hop)
        phrases = pauses.phrases(clip.cpu(), self.rate, self.hop, 0, frames) if len(self.candidates) > 1 else []
        if len(phrases) < 2:
            return [(0, frames)]
        logits = [self.prompts.glance(clip[None, a * self.hop : b * self.hop]).languages for a, b in phrases]
        probabilities = torch.cat(logits)[:, self.candidates].softmax(1)  # [phrases, languages]
        sure_frames = torch.tensor([b - a for a, b in phrases]) @ (probabilities >= SURE_OF_PHRASE).long()
        spoken = probabilities * (sure_frames >= self._frames(LANGUAGE_SECONDS))
        chosen = spoken.argmax(1).tolist()
        changes = [start for (start, _), (was, now) in zip(phrases[1:], pairwise(chosen), strict=True) if was != now]
        return pairwise([0, *changes, frames])

    def _read(self, clips: list[Tensor], candidates: list[int], rereads: int) -> list[list[Heard] | None]:
        found: list[list[Heard] | None] = [[] for _ in clips]
        rows = [row for row, clip in enumerate(clips) if is_audible(clip[None], _length(clip), self.rate)]
        drafts = list(self._drafts([clips[row] for row in rows], candidates)) if rows else []
        for row, (words, ran_away) in zip(rows, drafts, strict=True):
            found[row] = self._mended(clips[row], words, ran_away, rereads) if words and rereads else words
        return found

    def _drafts(self, clips: list[Tensor], candidates: list[int]) -> Iterator[tuple[list[Heard] | None, bool]]:
        """Each clip's words, or None for NaN, and whether the decoder failed to stop by itself."""
        # A clip is 30 s to the encoder, so it gains nothing from a batch. The decoder does.
        encoded = zip(*(self.model.encode(clip[None]) for clip in clips), strict=True)
        memory, mask = (pad_sequence([row[0] for row in rows], batch_first=True) for rows in encoded)
        opening = self.prompts.opening(memory, mask, cache := Cache())
        languages = [self.prompts.languages[candidates[best]] for best in opening.languages[:, candidates].argmax(1)]
        requests = [self._request(clip, language) for clip, language in zip(clips, languages, strict=True)]
        found = search(self._decode, memory, mask, requests, self.model.config.end_id, self.options, cache=cache)

        for row, (clip, request, ranked) in enumerate(zip(clips, requests, found, strict=True)):
            if not ranked:
                yield None, False
                continue
            (ids, ran_away), one = _text_ids(ranked[0]), slice(row, row + 1)
            log_probs = self._log_probs(request.prompt, ids, memory[one], mask[one], forced := cache.afresh(one))
            doubtful = opening.no_speech[row] > DOUBTFUL_NO_SPEECH or log_probs.mean() < DOUBTFUL_LOG_PROB
            if not ids or (doubtful and self._is_invented(clip, request.prompt, ids, log_probs)):
                yield [], False
            else:
                attention = self._attention(forced, mask[one], -(-len(clip) // self.hop))[:, -len(ids) - 1 :]
                yield self._words(clip, ids, log_probs, attention, languages[row]), ran_away

    def _request(self, clip: Tensor, language: str) -> Request:
        prompt, plausible = self.prompts.transcribe(language), SPARE_TOKENS + TOKENS_PER_SECOND * len(clip) // self.rate
        return Request(prompt, min(plausible, self.model.config.max_tokens - len(prompt)), self.constraint)

    def _decode(self, *inputs: Any) -> Tensor:
        return self.model.output(self.model.decoder(*inputs))

    def _log_probs(
        self, prompt: tuple[int, ...], ids: tuple[int, ...], memory: Tensor, mask: Tensor, cache: Cache | None = None
    ) -> Tensor:
        """Of each id, and of the end token after them."""
        tokens = torch.tensor([[*prompt, *ids, self.model.config.end_id]], device=memory.device)
        states = self.model.decoder(tokens[:, :-1], memory, mask, cache)[0, len(prompt) - 1 :]
        return self.model.output(states).float().log_softmax(-1).gather(1, tokens[0, len(prompt) :, None])[:, 0].cpu()

    def _is_invented(self, clip: Tensor, prompt: tuple[int, ...], ids: tuple[int, ...], log_probs: Tensor) -> bool:
        """Noise is much the same backwards, and speech is not."""
        needed, quick = EVIDENCE + EVIDENCE_PER_TOKEN * len(log_probs), self._frames(QUICK_SILENCE_SECONDS)

        def fit(samples: Tensor, silence: int | None) -> float:
            return float(self._log_probs(prompt, ids, *self.model.encode(samples[None], None, silence)).sum())

        # With little silence after it, a short clip costs far less, and most speech passes with room to spare.
        is_short = 3 * len(clip) < self.model.encoder.max_samples
        if is_short and fit(clip, quick) - fit(clip.flip(0), quick) > 2 * needed:
            return False
        return float(log_probs.sum()) - fit(clip.flip(0), None) < needed

    def _attention(self, cache: Cache, mask: Tensor, frames: int) -> Tensor:
        """[heads, tokens, frames] of the last pass, in the alignment heads, or else in the upper half of the layers."""
        layers: list[Any] = list(self.model.decoder.layers)
        listed = [(n, head) for n, head in self.model.config.alignment_heads if n < len(layers)]
        chosen = [(n, slice(head, head + 1)) for n, head in listed if head < self.model.config.heads]
        weights = []
        for number, heads in chosen or [(n, slice(None)) for n in range(len(layers) // 2, len(layers))]:
            query, (key, _) = cache.memory[number].query, cache.memory[number].read()
            assert query is not None
            attend = layers[number].cross_attention.attend
            weights.append(attend.weights(query[0, heads].float(), key[0, heads, :frames].float(), mask[0, :frames]))
        return torch.cat(weights).cpu()

    def _words(
        self, clip: Tensor, ids: tuple[int, ...], log_probs: Tensor, attention: Tensor, language: str
    ) -> list[Heard]:
        sound = pauses.sounding(clip.cpu(), self.rate, self.hop)
        reach, last_frame = self._frames(WORD_REACH_SECONDS), len(clip) // self.hop
        # In a long silence the attention is mere noise, which the warping would follow.
        kept = np.flatnonzero(pauses.near(sound, reach).numpy())
        kept = kept if len(kept) >= FRAMES_PER_TOKEN * len(ids) else np.arange(len(sound))
        starts, peaks = (kept[places] for places in timing.token_frames(attention[:, :, torch.from_numpy(kept)]))
        sounding, found = sound.numpy(), list[Heard]()
        for text, first, last in timing.words([self.prompts.tokenizer.spell(token) for token in ids]):
            # The path gives every frame to some token, the pauses too.
            start, end = max(starts[first], peaks[first] - reach), min(starts[last + 1], peaks[last] + reach)
            if len(loud := np.flatnonzero(sounding[start:end])):
                # Sound on the far side of a pause is the edge of another word.
                breaks = np.flatnonzero(np.diff(loud) > self._frames(pauses.PAUSE_SECONDS)) + 1
                loud = max(np.split(loud, breaks), key=len)
                start, end = start + loud[0], start + loud[-1] + 1
            start = min(max(start, found[-1].end if found else 0), last_frame)
            end, confidence = (
                min(max(end, start + 1), last_frame),
                round(log_probs[first : last + 1].min().exp().item(), 4),
            )
            text = text if found or UNSPACED.match(text) else f" {text.lstrip()}"
            found.append(
                Heard(text, int(start), int(end), confidence, language, tuple(peaks[first : last + 1].tolist()))
            )
        return found

    def _mended(self, clip: Tensor, words: list[Heard], ran_away: bool, rereads: int) -> list[Heard]:
        samples = clip.cpu()
        frames = len(sounding := pauses.sounding(samples, self.rate, self.hop))

        def cut(first: int, last: int) -> int:
            return pauses.quietest(samples, self.rate, self.hop, first, last)

        if ran_away:
            if frames < self._frames(MIN_SPLIT_SECONDS):
                return words
            middle = cut(frames // 3, 2 * frames // 3)
            words, spans = [], [(0, middle), (middle, frames)]
        else:
            reach, spans = self._frames(WORD_REACH_SECONDS), []
            for before, after in pairwise([None, *words, None]):
                start = 0 if before is None else before.peaks[-1] + reach
                end = frames if after is None else max(after.peaks[0] - reach, 0)
                if sounding[start:end].sum() >= self._frames(SKIPPED_SECONDS):
                    spans.append((cut(start - reach, start) if before else 0, cut(end, end + reach) if after else end))

        # Part of a window says less of its language than the whole did.
        candidates = [self.prompts.languages.index(words[0].language)] if words else self.candidates
        parts = self._read([clip[start * self.hop : end * self.hop] for start, end in spans], candidates, rereads - 1)
        more = [word.moved(start) for (start, _), part in zip(spans, parts, strict=True) for word in part or ()]
        # Words with next to no duration were misplaced rather than skipped, and have now been read twice.
        again = {word.text for word in more}
        words = [word for word in words if word.end - word.start > 1 or word.text not in again]
        return sorted(words + more, key=lambda word: word.start)

    def _frames(self, seconds: float) -> int:
        return round(seconds * self.rate / self.hop)


def _text_ids(hypothesis: Hypothesis) -> tuple[tuple[int, ...], bool]:
    """Without the end token and a loop's copies; and whether a loop or the length limit ended it."""
    ids = hypothesis.ids if hypothesis.truncated else hypothesis.ids[:-1]
    copies = looping(ids)
    return ids[: len(ids) - copies], hypothesis.truncated or copies > 0


def _length(clip: Tensor) -> Tensor:
    return torch.tensor([len(clip)], device=clip.device)
