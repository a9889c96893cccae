"""The docs' examples run, and their generated parts are current."""

import re
import runpy
import shlex
import shutil

import pytest

from e2e import exceptions, operator_page, reference_page
from e2e.pages import DOCS
from e2e.runtimes import page as runtimes_page
from onnxscript_nanfix.cli import main
from onnxscript_nanfix.ops import _declaration

ROOT = DOCS.parent
README = (ROOT / "README.md").read_text("utf-8")
BLOCK = re.compile(r"```(python|console)\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(DOCS.glob("*.md")))
    if BLOCK.search(page.read_text("utf-8"))
]


def without_digits(text):
    return re.sub(r"[-\d.]+", "0", text).strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    # Its examples declare a fix and a guard once more.
    if page.name == "contributing.md":
        monkeypatch.setattr(_declaration, "DECLARED", {})
        monkeypatch.setattr("onnxscript_nanfix.guards._declaration.GUARDS", {})
        monkeypatch.setattr("onnxscript_nanfix.guards._declaration.WITNESSES", {})
    scope = {}
    for kind, code in BLOCK.findall(page.read_text("utf-8")):
        if kind == "python":
            exec(code, scope)
            continue
        for command, shown in re.findall(
            r"^\$ onnxscript-nanfix (.*)\n((?:(?!\$ ).*\n)*)", code, re.MULTILINE
        ):
            capsys.readouterr()
            assert main(shlex.split(command)) == bool(re.search("differs|goes wrong", shown)), (
                command
            )
            printed = capsys.readouterr().out.replace(f"{tmp_path}/", "")
            assert not shown or without_digits(printed) == without_digits(shown)


def test_the_readme_shows_what_the_example_prints(capsys):
    runpy.run_path(str(ROOT / "examples/side_by_side.py"), run_name="__main__")
    assert capsys.readouterr().out in README


def test_ci_runs_the_readmes_command():
    commands = [line for line in (ROOT / ".ci/run").read_text().splitlines() if "nox" in line]
    assert commands[0] in README and commands[1].endswith("-s harm samples")


def test_the_table_of_fixes_is_current():
    assert operator_page.text() in (DOCS / "operators.md").read_text("utf-8"), (
        "python -m e2e.operator_page"
    )


def test_the_reference_is_current():
    written = (DOCS / "reference.md").read_text("utf-8")
    assert reference_page.text() in written, "python -m e2e.reference_page"


@pytest.mark.parametrize("section", runtimes_page.SECTIONS)
def test_the_page_of_runtimes_is_that_of_the_shipped_targets(section):
    written = (DOCS / "runtimes.md").read_text("utf-8")
    assert runtimes_page.SECTIONS[section]() in written, "python -m e2e.runtimes.page"


@pytest.mark.parametrize("where", exceptions.PAGES)
def test_the_exceptions_are_current(where):
    written = (DOCS / exceptions.PAGES[where]).read_text("utf-8")
    assert exceptions.table(where) in written, "python -m e2e.exceptions"


@pytest.mark.parametrize("block", [0, 1])
def test_the_examples_of_a_fix_and_a_guard_are_real(block):
    page = (DOCS / "contributing.md").read_text("utf-8")
    source = ROOT / "onnxscript_nanfix" / re.findall(r"This one is in `(.*?)`", page)[block]
    code = BLOCK.findall(page)[block][1]
    assert re.split(r"import .*\n", code)[-1].strip() in source.read_text("utf-8")


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *DOCS.glob("*.md")], ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles], (
            anchor
        )
