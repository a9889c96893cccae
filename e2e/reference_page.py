"""Write docs/reference.md from the docstrings and the parser."""

import argparse
import inspect
import re

import onnxscript_nanfix as nanfix
from e2e import pages
from onnxscript_nanfix import cli

ORDER = """export translation_table fixes check assert_matches repair diagnose to_float16 run
    measure Report Finding Target""".split()


def signature(function):
    found = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    plain = [each for each in plain if each.name != "self"]
    return found.replace(parameters=plain, return_annotation=found.empty)


def prose(thing):
    """A Google-style docstring as Markdown."""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(thing))
    text = re.sub(r"^ {4}([\w*]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^Args:$", "Arguments:", text, flags=re.MULTILINE)
    return re.sub(r"^(Arguments|Attributes|Raises):$", r"\1:\n", text, flags=re.MULTILINE)


def public_name(name):
    thing = getattr(nanfix, name)
    if not inspect.isclass(thing):
        return f"### `{name}()`\n\n`{name}{signature(thing)}`\n\n{prose(thing)}"
    methods = [each for each in ("save", "save_reproduction", "to_json") if hasattr(thing, each)]
    parts = [
        f"`{each}{signature(getattr(thing, each))}`: {prose(getattr(thing, each))}"
        for each in methods
    ]
    return "\n\n".join([f"### `{name}`", prose(thing), *parts])


def command(name, parser, summary):
    def row(action):
        value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
        flags = ", ".join(action.option_strings)
        return f"`{f'{flags} {value}'.strip()}`", action.help % vars(action)

    rows = [row(each) for each in parser._actions if each.dest != "help"]
    table = f"\n\n{pages.table(['Argument', 'Meaning'], rows)}" if rows else ""
    return f"### `onnxscript-nanfix {name}`\n\n{summary[0].upper()}{summary[1:]}.{table}"


def text():
    assert sorted(ORDER) == sorted(nanfix.__all__)
    parser = cli._parser()
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    summaries = {each.dest: each.help for each in commands._choices_actions}
    described = [command(name, each, summaries[name]) for name, each in commands.choices.items()]
    return "\n\n".join(
        ["## Python", *map(public_name, ORDER), "## Commands", parser.epilog, *described]
    )


if __name__ == "__main__":
    pages.write_section("reference.md", "reference", text())
