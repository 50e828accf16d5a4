"""Language codes as users write them."""

from collections.abc import Iterable, Sequence

from ..errors import OptionError
from ..text import language_metrics

Languages = Iterable[str] | str

OTHERS = "*"  # in a mapping from languages to models


def find(code: str, known: Iterable[str]) -> str | None:
    """The known code that this one means: itself in any letter case, or else with no region, as `fr` for `fr-CA`."""
    folded = {_folded(other): other for other in known} | {other: other for other in known}
    return folded.get(code) or folded.get(_folded(code)) or folded.get(primary(code))


def primary(code: str) -> str:
    return _folded(code).partition("-")[0]


def chosen(languages: Languages | None, known: Sequence[str]) -> list[str]:
    """The candidates, in the model's own order and spelling: by default all."""
    if languages is None:
        return list(known)
    codes = [str(code).strip() for code in (languages.split(",") if isinstance(languages, str) else languages)]
    found = {code: find(code, known) for code in codes}
    if (unknown := [code for code in codes if found[code] is None]) or not codes:
        problem = f"does not know {', '.join(map(repr, unknown))}" if codes else "was given no candidates"
        raise OptionError(f"the model {problem}; its languages are {', '.join(known)}")
    return [code for code in known if code in found.values()]


def _folded(code: str) -> str:
    return language_metrics.folded(code.strip())
