"""Each code's example gives that code, and its fix gives none."""

import re

import pytest
from click.testing import CliRunner

from tilewright.lang.codes import Code
from tilewright.tools.cli import tile
from tilewright.tools.error_codes import entries


def reported(code, without, folder):
    example = re.search(r"```diff\n(.*)```", entries()[code], re.DOTALL)[1]
    text = "\n".join(line[1:] for line in example.split("\n") if not line.startswith(without))
    (path := folder / "example.tile").write_bytes(text.encode().replace(b"<E9>", b"\xe9"))
    target = re.search(r"--target (\w+)|$", text)[1] or "sm_90a"
    command = {"05": ["build", "-o", str(folder / "out.cubin")], "06": ["grad"]}.get(code[1:3], ["check"])
    done = CliRunner().invoke(tile, [*command, str(path), "--target", target], catch_exceptions=False)
    return done.exit_code, set(re.findall(r"\[([EWN]\d{4})\]", done.output)), done.output


def test_every_code_has_an_entry():
    assert list(entries()) == list(Code), "add it to tilewright/tools/error_codes.md"


@pytest.mark.parametrize("code", entries())
def test_the_example_has_the_error_and_the_fix_has_none(code, tmp_path):
    status, codes, output = reported(code, "+", tmp_path)
    assert (status, codes) == (int(code[0] == "E"), {code}), output
    status, codes, output = reported(code, "-", tmp_path)
    assert (status, codes) == (0, set()), output


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [("E0204", 0, "+     store(y, load(x) + load(bias)[None, :])"), ("e204", 0, "broadcast"), ("E9999", 2, "no code")],
)
def test_the_command(code, status, words):
    done = CliRunner().invoke(tile, ["explain", code], catch_exceptions=False)
    assert done.exit_code == status and words in done.output
