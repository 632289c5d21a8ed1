"""Each program in `diagnostics/` has its codes marked on their lines, and its full messages stored beside it.

`UPDATE_SNAPSHOTS=1 pytest tests/checker` stores the messages anew. Read what changes.
"""

import os
import re
from pathlib import Path

import pytest
from running import check

from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError

PROGRAMS = sorted((Path(__file__).parent / "diagnostics").glob("*.tile"))


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_the_marked_errors_and_no_others_are_reported(path):
    text = path.read_text()
    target = re.match(r"# target: (\w+)", text)
    with pytest.raises(CompileError) as caught:
        check(text, path.name, target[1] if target else "sm_90a")
    marked = [(i, code) for i, line in enumerate(text.split("\n"), 1) for code in re.findall(r" (E\d{4})", line)]
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.with_suffix(".txt").write_text(f"{caught.value}\n")
    assert sorted((fault.line, fault.code) for fault in caught.value.diagnostics) == sorted(marked), str(caught.value)
    assert f"{caught.value}\n" == path.with_suffix(".txt").read_text()


def test_static_print_is_a_note_for_each_value():
    source = "kernel k():\n    for i in static_range(2):\n        static_print('trip', i, arange(8), f32[2, 4])\n"
    notes = check(source)[0].notes
    assert [(note.code, note.line, note.message) for note in notes] == [
        (Code.STATIC_PRINT, 3, f"trip {i} i32[8] f32[2, 4]") for i in range(2)
    ]
