"""The README and the docs: their links lead somewhere, and their commands and code run as written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, slow

from zoo.cli.arguments import parse

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(sh|python)\n(.*?)```", re.DOTALL)
MEASUREMENTS = ("performance.md", "training-results.md")  # their commands need corpora, and take hours


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each([*PAGES, *sorted(ROOT.glob("checkpoints/*/README.md"))])
def test_links_and_commands_are_sound(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    for _, language, code in BLOCK.findall(text):
        if language == "sh":
            for command in re.findall(r"(?:^|&& |\| |-m )zoo (.*)", code, re.MULTILINE):
                assert parse(shlex.split(command, comments=True)).command
            assert all((ROOT / script).exists() for script in re.findall(r"\b(?:benchmarks|examples)/\S+", code))


@slow
@each([page for page in PAGES if page.name not in MEASUREMENTS and "```" in page.read_text("utf-8")])
def test_every_block_runs(page, tmp_path):
    for name in ("samples", "tests", "examples", "zoo"):
        (tmp_path / name).symlink_to(ROOT / name)
    blocks = [(language, code) for skipped, language, code in BLOCK.findall(page.read_text("utf-8")) if not skipped]
    # Installing and testing are what brought us here.
    shell = "pip() { :; }; pytest() { :; }\n" + "".join(code for language, code in blocks if language == "sh")
    python = "".join(code for language, code in blocks if language == "python")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command in (["bash", "-euo", "pipefail", "-c", shell], [sys.executable, "-c", python]):
        assert subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}).returncode == 0
