"""The reference is generated from the builtins and the standard library, and the manual has every limit and code.

`UPDATE_SNAPSHOTS=1 pytest tests/checker` writes the reference anew.
"""

import inspect
import os
import re
from pathlib import Path

from tilewright.lang import limits, syntax
from tilewright.lang.codes import Code
from tilewright.lang.parser import parse
from tilewright.library import standard_source
from tilewright.semantic.checker.builtins import ALIASES, BUILTINS, METHODS, SECTIONS

DOCS = Path(__file__).parents[2] / "docs"
OPENING = """# Reference

Every builtin, and the standard library. [The manual](language.md) has the rules that they share. This page is generated
from their declarations by `UPDATE_SNAPSHOTS=1 pytest tests/checker/test_language_docs.py`.

Parameters after `*` go by name only. A builtin marked as a method can also be written `x.name(...)`."""


def builtin_entries():
    for section in SECTIONS:
        yield f"## {section}"
        for builtin in (x for x in BUILTINS.values() if x.section == section):
            signature = str(builtin.signature).replace("'", '"')
            yield f"### `{builtin.name}{signature}`{', a method' * (builtin.name in METHODS)}\n\n{builtin.doc}"
    rows = (f"| `{alias}` | `{name}` |" for alias, name in ALIASES.items())
    yield "## Other names for parameters\n\n| As in Triton, Gluon or NumPy | Stands for |\n|---|---|\n" + "\n".join(
        rows
    )


def function_entry(node, owner=""):
    header = node.span.source.text[node.span.start : node.body[0].span.start].strip().removesuffix(":")
    return f"### `{owner}{header}`\n\n{inspect.cleandoc(syntax.docstring(node.body))}"


def library_entries():
    for path in dict.fromkeys(node.path for node in parse(standard_source("std")).declarations):
        source = standard_source(path)
        yield f"## `{path}`\n\n" + source.text.split('"""')[1].strip()
        for node in (x for x in parse(source).declarations if not x.name.startswith("_")):
            if isinstance(node, syntax.Function):
                yield function_entry(node)
                continue
            yield f"### `{node.name}`\n\n" + inspect.cleandoc(source.text[node.span.end :].split('"""')[1])
            yield from (function_entry(x, f"{node.name}.") for x in node.methods if not x.name.startswith("_"))


def test_the_reference_is_current():
    text = "\n\n".join([OPENING, *builtin_entries(), *library_entries()]) + "\n"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        (DOCS / "reference.md").write_text(text)
    assert (DOCS / "reference.md").read_text() == text
    assert all(builtin.doc for builtin in BUILTINS.values())


def test_the_manual_gives_every_limit():
    table = (DOCS / "language.md").read_text().partition("## Limits")[2]
    assert not [name for name, value in vars(limits).items() if name.isupper() and f"| {value:,} |" not in table]


def test_every_code_is_explained():
    assert re.findall(r"^\| `(\w\d{4})`", (DOCS / "errors.md").read_text(), re.MULTILINE) == list(Code)
