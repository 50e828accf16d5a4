"""A grammar for the strings of `zoo.semantics`, which always closes them within the length limit.

It is an automaton over bytes, so the string may be split into pieces in any way.
"""

import math
import string
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..byte_pairs import BytePairTokenizer
from ..errors import OptionError, ZooError
from ..semantics import flatten
from ..tagging import Tagging
from ..tokenizer import Tokenizer

LABEL_BYTES = (string.ascii_letters + string.digits + "_.-").encode()  # with no label set
FILLER_BYTES = bytes(byte for byte in range(32, 256) if byte not in b"\\\x7f")


class _Automaton:
    """State 0 is the start. `edges[state][byte]` is the next state."""

    def __init__(self, tagging: Tagging) -> None:
        self.edges: list[dict[int, int]] = [{}]
        if tagging.transcribes:
            start = self.text(self.spaced_run(0, FILLER_BYTES.replace(b"{", b"")), "{")
        else:
            start = self.text(0, " {")
            self.edges[0][ord("{")] = start  # the first piece may have no space

        scenario, action_closed = self.text(start, "'scenario': '"), self.new()
        actions = defaultdict(list)
        for intent in tagging.intents:
            name, _, action = intent.partition("_")
            actions[name].append(action)
        for name in actions or [""]:
            closed = self.label(scenario, [name] if actions else [], self.new())
            self.label(self.comma(closed, " 'action': '"), actions.get(name, []), action_closed)

        entities, list_closed, filler_closed = self.comma(action_closed, " 'entities': ["), self.new(), self.new()
        self.text(entities, "]", list_closed)
        if tagging.slots or not tagging.intents:
            entity = self.text(entities, "{")
            kind_closed = self.label(self.text(entity, "'type': '"), tagging.slots, self.new())
            filler = self.comma(kind_closed, " 'filler': ")
            for quote in "'\"":  # a filler with an apostrophe stands in double quotes
                inside = FILLER_BYTES.replace(quote.encode(), b"")
                opened, run = self.text(filler, quote), self.spaced_run if tagging.transcribes else self.run
                self.text(run(opened, inside), quote, filler_closed)
            entity_closed = self.text(filler_closed, "}")
            self.comma(entity_closed, " {", entity)
            self.text(entity_closed, "]", list_closed)
        self.final = self.text(list_closed, "}")

    def new(self) -> int:
        self.edges.append({})
        return len(self.edges) - 1

    def text(self, state: int, text: str, end: int | None = None) -> int:
        """Spell a text from a state, and give the state after it, which is `end` if that is given."""
        *body, last = text.encode()
        for byte in body if end is not None else (*body, last):
            if byte not in self.edges[state]:
                self.edges[state][byte] = self.new()
            state = self.edges[state][byte]
        return state if end is None else self.edges[state].setdefault(last, end)

    def comma(self, state: int, then: str, end: int | None = None) -> int:
        return self.text(self.text(state, "|", self.text(state, ",")), then, end)

    def run(self, state: int, letters: bytes) -> int:
        """One or more of these, of which the first is no space."""
        inside = self.new()
        self.edges[state].update(dict.fromkeys(letters.replace(b" ", b""), inside))
        self.edges[inside].update(dict.fromkeys(letters, inside))
        return inside

    def spaced_run(self, state: int, letters: bytes) -> int:
        return self.run(self.text(state, " "), letters)

    def label(self, state: int, labels: Sequence[str], end: int) -> int:
        """One of the labels, or any if there are none, and its closing quote."""
        for label in labels:
            self.text(state, f"{label}'", end)
        return end if labels else self.text(self.run(state, LABEL_BYTES), "'", end)

    def walk(self, state: int, piece: bytes) -> int | None:
        for byte in piece:
            if byte not in self.edges[state]:
                return None
            state = self.edges[state][byte]
        return state


class EntityGrammar:
    """A scenario, an action and any number of entities, with known labels where the model has a label set."""

    def __init__(self, tagging: Tagging, tokenizer: Tokenizer | BytePairTokenizer, end: int) -> None:
        if bad := [label for label in (*tagging.intents, *tagging.slots) if set(label) & set("'\\|")]:
            raise ZooError(f"the label {bad[0]!r} has a quote, backslash or bar")
        automaton, by_start = _Automaton(tagging), defaultdict(list)
        for token, piece in enumerate(tokenizer.spellings):
            if piece and token != end:
                by_start[tuple(piece[:2])].append((token, piece))

        self.moves: list[dict[int, int]] = []  # for each state, from a token to the next state
        for state, edges in enumerate(automaton.edges):
            pairs = ((first, second) for first, after in edges.items() for second in automaton.edges[after])
            pieces = (found for start in (*zip(edges), *pairs) for found in by_start.get(start, ()))
            walks = ((token, automaton.walk(state, piece)) for token, piece in pieces)
            self.moves.append({token: after for token, after in sorted(walks) if after is not None})
        self.moves[automaton.final] = {end: automaton.new()}
        self.moves.append({})

        needed = self._tokens_to_finish()
        if math.isinf(needed[0]):
            raise ZooError("the tokenizer has no pieces to spell {'scenario': ..., 'action': ..., 'entities': []}")
        self.shortest = int(needed[0])
        self.moves = [{token: to for token, to in moves.items() if needed[to] < math.inf} for moves in self.moves]
        self.tokens = [np.array(list(moves), np.int64) for moves in self.moves]
        # How many tokens it takes to finish by each move.
        self.costs = [np.array([1 + needed[to] for to in moves.values()]) for moves in self.moves]
        self.max_cost = [max(costs, default=0) for costs in self.costs]
        self.usual = self._usual_pieces(automaton, tagging, tokenizer)

    def start(self, max_tokens: int | None) -> "Place":
        if max_tokens is not None and max_tokens < self.shortest:
            raise OptionError(f"the limit is {max_tokens} tokens, and the shortest valid output has {self.shortest}")
        return Place(self, 0, math.inf if max_tokens is None else max_tokens)

    def _tokens_to_finish(self) -> list[float]:
        sources = defaultdict(set)
        for state, moves in enumerate(self.moves):
            for after in moves.values():
                sources[after].add(state)
        needed = [math.inf] * (len(self.moves) - 1) + [0]
        queue = deque([len(needed) - 1])
        while queue:
            for state in sources[after := queue.popleft()]:
                if math.isinf(needed[state]):
                    needed[state] = needed[after] + 1
                    queue.append(state)
        return needed

    def _usual_pieces(
        self, automaton: _Automaton, tagging: Tagging, tokenizer: Tokenizer | BytePairTokenizer
    ) -> dict[int, int]:
        """The tokenizer's own next piece, in the states where the format leaves no choice of letter."""
        usual: dict[int, int] = {}
        intents, slots = tagging.intents or ("a_a",), tagging.slots or (() if tagging.intents else ("a",))
        words = "a" if tagging.transcribes else None
        examples = [flatten(*intent.partition("_")[::2], [], words) for intent in intents]
        examples += [flatten(*intents[0].partition("_")[::2], [(slot, "a")] * 2, words) for slot in slots]
        for example in (text.replace(",", separator) for separator in ",|" for text in examples):
            state = 0
            for token in tokenizer.encode(example):
                if token not in self.moves[state]:
                    break
                letters = automaton.edges[state].keys()
                made_up = tokenizer.spellings[token] == b" a"  # only its space is forced
                if not made_up and (state == 0 or len(letters) == 1 or letters == set(b",|")):
                    usual.setdefault(state, token)
                state = self.moves[state][token]
        return usual


@dataclass(frozen=True, slots=True)
class Place:
    """A `Constraint`: a state of the grammar, and how many tokens may still come."""

    grammar: EntityGrammar
    state: int
    left: float

    def allowed(self) -> np.ndarray:
        tokens = self.grammar.tokens[self.state]
        return tokens if self._has_room() else tokens[self.grammar.costs[self.state] <= self.left]

    def after(self, token: int) -> "Place":
        return Place(self.grammar, self.grammar.moves[self.state][token], self.left - 1)

    def guess(self) -> int | None:
        return self.grammar.usual.get(self.state) if self._has_room() else None

    def _has_room(self) -> bool:
        return self.left >= self.grammar.max_cost[self.state]
