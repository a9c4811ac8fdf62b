"""Runs each page's examples in order, in one empty folder, and checks its links."""

import re
import shlex
from pathlib import Path

import pytest

from zoo.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    blocks = re.findall(r"^```(python|bash)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [(kind, code) for kind, code in blocks if kind == "python" or re.search("^zoo ", code, re.M)]


def run_commands(script, capsys):
    for line in script.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if program != "zoo":
            continue
        arguments, redirect = (arguments[:-2], arguments[-1]) if ">" in arguments else (arguments, None)
        capsys.readouterr()
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        assert not status, f"{line}\n{printed.err}"
        if redirect:
            Path(redirect).write_text(printed.out)


@pytest.mark.parametrize("page", filter(examples, PAGES), ids=lambda page: page.name)
def test_examples_run(page, capsys):
    names = {"__name__": "__main__"}
    for kind, code in examples(page):
        if kind == "python":
            exec(compile(code, str(page), "exec"), names)
        else:
            run_commands(code, capsys)


def test_links_lead_somewhere():
    links = [
        (page, target) for page in PAGES for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert [(page.name, target) for page, target in links if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
