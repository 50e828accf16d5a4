"""Where a run stands, apart from its tensors, and what must stay the same for it to go on."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from zoo.errors import CheckpointError, OptionError

from .options import described, flag
from .settings import Settings

VERSION = 1


@dataclass
class State:
    identity: dict[str, Any]
    notes: dict[str, str] = field(default_factory=dict)
    """The recipe's."""
    step: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    """Of the recipe's figures since the last evaluation."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """Each evaluation's figures."""
    best: list[list[float]] = field(default_factory=list)
    """The merit and the step of each checkpoint that is kept, best first."""
    scaler: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] | None = None
    """Once the run has finished."""

    def metadata(self) -> dict[str, str]:
        return {"training_state_version": str(VERSION), "state": json.dumps(asdict(self))}

    @classmethod
    def parse(cls, metadata: dict[str, str], where: Path) -> Self:
        if (version := metadata.get("training_state_version")) != str(VERSION):
            raise CheckpointError(f"{where}: training state version {version} is not {VERSION}; upgrade speech-zoo")
        try:
            return cls(**json.loads(metadata["state"]))
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{where}: is damaged") from error

    def insist_on(self, identity: dict[str, Any], where: Path) -> None:
        """An option that is newer than this state is not held against it."""
        if changed := [name for name, value in identity.items() if self.identity.get(name, value) != value]:
            told = (f"{name} was {self.identity[name]}, not {identity[name]}" for name in changed)
            raise OptionError(f"{where}: holds another run ({'; '.join(told)}); choose another folder")
        self.identity |= identity


def identity(recipe: str, settings: Settings, processes: int) -> dict[str, Any]:
    """The settings that decide the result. A step may be divided among processes and passes in any way."""
    values, passes = json.loads(json.dumps(asdict(settings))), processes * settings.accumulate
    fixed = {flag(f.name): values[f.name] for f in fields(settings) if not described(type(settings), f.name)["free"]}
    sizes = (name for name in ("batch_size", "batch_seconds") if name in values)
    whole = {f"{flag(name)} times passes and processes": values[name] * passes for name in sizes}
    return {"the recipe": recipe} | fixed | whole
