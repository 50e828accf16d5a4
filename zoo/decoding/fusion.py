"""What a beam search adds to the acoustic score, word by word: a language model's opinion, and hotwords."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from ..errors import OptionError
from ..vocabulary import Vocabulary, bare, folded

LM_WEIGHT, WORD_BONUS, HOTWORD_WEIGHT = 0.6, 0.5, 1.5
# The log-probability of a word that the language model lacks. Toolkits give <unk> anything from -2 to nothing at all.
# The price of each letter keeps two such words from being cheaper as one.
UNKNOWN, UNKNOWN_LETTER = -16.0, -1.5
UNKNOWN_HOTWORD = -10.0
HOTWORD_LETTERS = 10  # no more earn a bonus, or the start of a long phrase would pay for inventing its end
REMEMBERED = 1 << 16  # answers of each kind

_WORDS_ALONE = re.compile("[\u3001-\u30ff\u3400-\u9fff]")
_ELIDED = re.compile(r"^(\w|qu)'")


class LanguageModel(ABC):
    """Subclass this to decode with a model of your own. Scores are natural logarithms.

    A state is any hashable value. The sooner two histories have equal states, the less the search has to keep.
    """

    @abstractmethod
    def start(self) -> Hashable:
        """The state before the first word."""

    @abstractmethod
    def score(self, state: Any, word: str) -> tuple[float, Hashable]:
        """The word's log-probability in this state, and the state after it."""

    def end(self, state: Any) -> float:
        """The log-probability that the sentence ends here."""
        return 0.0

    def knows(self, word: str) -> bool:
        return True

    def guess(self, letters: str) -> float:
        """Roughly the score of a word that starts so, to rank unfinished words by; -inf if no known word does."""
        return 0.0

    def caseless(self) -> "LanguageModel":
        """The model to use where the letter case of a word means nothing."""
        return self


def apart(text: str) -> str:
    """Chinese and Japanese have no spaces, so to the search each of their characters is a word."""
    return _WORDS_ALONE.sub(r" \g<0> ", text)


class Hotwords:
    """A phrase earns its bonus when its last word is finished. Until then its letters so far are only a promise.

    A state is the phrases under way: what has been said of each, with a space after it.
    """

    def __init__(self, phrases: Iterable[str] | str, vocabulary: Vocabulary, weight: float) -> None:
        self.words, self.phrases, self.beginnings = set[str](), dict[str, float](), dict[str, float]()
        if isinstance(phrases, Mapping):
            raise OptionError("hotwords have no weights of their own; give a list, and one hotword_weight")
        for given in [phrases] if isinstance(phrases, str) else phrases:
            if not isinstance(given, str):
                raise OptionError(f"a hotword must be a string, not {given!r}")
            words = [bare(word) for word in apart(vocabulary.nearest(given)).split()]
            if missing := sorted(set("".join(words)) - vocabulary.letters):
                raise OptionError(f"the model cannot write the hotword {given!r}: it has no {', '.join(missing)}")
            if phrase := " ".join(filter(None, words)):
                self._add(phrase, weight)

    def _add(self, phrase: str, weight: float) -> None:
        # A possessive or a plural earns the same, or the search would cut it off.
        for form in (phrase, f"{phrase}'s", f"{phrase}s"):
            self.words.update(form.split())
            for length in range(1, len(form) + 1):
                bonus = weight * min(length, len(phrase), HOTWORD_LETTERS)
                self.beginnings[form[:length]] = max(bonus, self.beginnings.get(form[:length], 0))
            self.phrases[form] = max(bonus, self.phrases.get(form, 0))

    def __bool__(self) -> bool:
        return bool(self.phrases)

    def __contains__(self, word: str) -> bool:
        return not self.words.isdisjoint(_readings((), word))

    def finish(self, state: tuple[str, ...], word: str) -> tuple[float, tuple[str, ...]]:
        said = _readings(state, word)
        going_on = tuple(f"{text} " for text in said if f"{text} " in self.beginnings)
        return max(self.phrases.get(text, 0.0) for text in said), going_on

    def promise(self, state: tuple[str, ...], letters: str) -> float:
        return max(self.beginnings.get(text, 0.0) for text in _readings(state, letters))


def _readings(under_way: tuple[str, ...], word: str) -> list[str]:
    """A word may go on with a phrase, or start one, also after an elision as in "d'Artagnan"."""
    return [*(before + word for before in under_way), word, *([_ELIDED.sub("", word)] if "'" in word else ())]


class Fusion:
    """A state is the language model's and the hotwords'."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        lm: LanguageModel | None,
        lm_weight: float,
        word_bonus: float,
        hotwords: Iterable[str] | str,
        hotword_weight: float,
    ) -> None:
        if not (lm is None or isinstance(lm, LanguageModel)):
            raise OptionError(f"lm must be a zoo.LanguageModel, as zoo.load_lm gives, not {type(lm).__name__}")
        if not math.isfinite(lm_weight + word_bonus + hotword_weight) or min(lm_weight, hotword_weight) < 0:
            raise OptionError("the weights and the word bonus must be finite, and the weights 0 or more")
        self.lm = None if lm is None or not lm_weight else lm if vocabulary.is_cased else lm.caseless()
        self.lm_weight, self.word_bonus = lm_weight, word_bonus
        self.hotwords = Hotwords(hotwords, vocabulary, hotword_weight)
        self.active = self.lm is not None or bool(self.hotwords or word_bonus)
        self.start = None if self.lm is None else self.lm.start(), ()
        self._remember()

    def _remember(self) -> None:
        self.finish, self.guess = lru_cache(REMEMBERED)(self._finish), lru_cache(REMEMBERED)(self._guess)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("finish", "guess")}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self._remember()

    def _finish(self, state: Any, word: str) -> tuple[float, Any]:
        """What a finished word adds, and the state after it."""
        (history, under_way), gain, lm = state, self.word_bonus, self.lm
        known = lm is not None and lm.knows(word)
        if not known and not (word := bare(word)):
            return 0.0, state  # punctuation
        plain = folded(bare(word)) if self.hotwords else ""
        if lm is not None:
            log_prob, history = lm.score(history, word)
            if not known and not lm.knows(word):
                log_prob = UNKNOWN_HOTWORD if plain in self.hotwords else _unknown(word)
            gain += self.lm_weight * max(log_prob, -1e30)  # infinities could not be added up
        if plain:
            bonus, under_way = self.hotwords.finish(under_way, plain)
            gain += bonus
        return gain, (history, under_way)

    def _guess(self, under_way: tuple[str, ...], letters: str) -> tuple[float, float]:
        """What an unfinished word may add, and the hotwords' part in that. It only ranks, and is no part of a score."""
        word = bare(letters)
        promise = self.hotwords.promise(under_way, folded(word)) if self.hotwords else 0.0
        if self.lm is None or not word:
            return promise, promise
        if (log_prob := self.lm.guess(word)) == -math.inf:
            log_prob = _unknown(word)
            promise += self.lm_weight * (UNKNOWN_HOTWORD - log_prob) if promise else 0
        return promise + self.word_bonus + self.lm_weight * log_prob, promise

    def end(self, state: Any) -> float:
        return 0.0 if self.lm is None else self.lm_weight * max(self.lm.end(state[0]), -1e30)


def _unknown(word: str) -> float:
    return UNKNOWN + UNKNOWN_LETTER * len(word)
