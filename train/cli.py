"""The `zoo-train` command. It exits with 0, with 1 if the run failed, with 2 for a wrong call, and 130 if stopped."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from zoo.cli import exit_status, heeding_ctrl_c

from .options import described, flag, required
from .settings import RECIPES, Settings, resolve

METAVARS = {int: "N", float: "X", str: "NAME"}


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    recipe, output, preset, config = (options.pop(name, None) for name in ("recipe", "output", "preset", "config"))

    def command() -> int:
        settings = resolve(recipe, preset, config, options)
        with heeding_ctrl_c(at_once=False):
            from .run import run

        logging.getLogger(__package__).setLevel(logging.INFO)
        run(recipe, settings, output)
        return 0

    return exit_status("zoo-train", command)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="zoo-train", description="Train or fine-tune a model.")
    recipes = parser.add_subparsers(dest="recipe", required=True, metavar="RECIPE")
    for name, kind in RECIPES.items():
        recipe = recipes.add_parser(
            name, help=kind.__doc__, description=kind.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )
        recipe.add_argument(
            "-o", "--output", required=True, metavar="DIR", help="loads as a model; a run there resumes"
        )
        recipe.add_argument("--preset", choices=list(kind.presets), help="the published settings")
        recipe.add_argument("--config", metavar="FILE", help="any of the options below, in YAML or JSON")
        for field in fields(kind):
            recipe.add_argument(flag(field.name), **_argument(kind, field.name, required(field.type)))
    return parser


def _argument(settings: type[Settings], name: str, kind: Any) -> dict[str, Any]:
    default, about = getattr(settings(), name), described(settings, name)["about"]
    if default not in (None, (), {}):
        about += f"; default: {' '.join(map(str, default)) if isinstance(default, tuple) else default}"
    if kind is bool:
        return {"help": about, "action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"help": about, "choices": get_args(kind)}
    if get_origin(kind) is tuple:
        return {"help": about, "action": "extend", "nargs": "*", "metavar": METAVARS[get_args(kind)[0]]}
    return {"help": about, "metavar": METAVARS.get(kind, "YAML")}
