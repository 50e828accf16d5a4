"""What the classes of a CTC head spell."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...]
    """One for each class, in order."""
    blank: int = 0
    delimiter: str = "|"
    """Stands for the space between words."""
    unspoken: tuple[int, ...] = ()
    """Classes that spell nothing although they are not the blank, such as `<s>`."""

    def __post_init__(self) -> None:
        for index in (self.blank, *self.unspoken):
            if not 0 <= index < len(self):
                raise ValueError(f"class {index} is not among the vocabulary's {len(self)} tokens")
        if not self.delimiter:
            raise ValueError("the word delimiter is empty")

    def __len__(self) -> int:
        return len(self.tokens)

    def spell(self, index: int) -> str:
        """The text that a class adds to a transcript."""
        if index == self.blank or index in self.unspoken:
            return ""
        return self.tokens[index].replace(self.delimiter, " ")
