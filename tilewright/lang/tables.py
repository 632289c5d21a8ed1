"""The parser's tables. They take longer to compute than all the rest of `tile check`, so they ship with it.

After editing `grammar.lark`, call `write_tables()`. Until then they are computed in every process.
"""

from __future__ import annotations

import json
import zlib
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lark import Lark, LarkError
from lark.grammar import Rule
from lark.lexer import TerminalDef
from lark.parsers.lalr_analysis import Shift

_GRAMMAR, _TABLES = Path(__file__).with_name("grammar.lark"), Path(__file__).with_name("tables.json.zlib")
_OPTIONS: dict[str, Any] = {"parser": "lalr", "propagate_positions": True, "start": ["start", "test", "statements"]}
ALWAYS_ACCEPTED = ("_NL",)


def computed_parser(postlex: Any) -> Lark:
    return Lark(_GRAMMAR.read_text(encoding="utf-8"), postlex=postlex, **_OPTIONS)


def shipped_parser(postlex: Any) -> Lark | None:
    """None if the tables are of another grammar, or this release of lark cannot read them."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, LarkError, zlib.error):
        stored = json.loads(zlib.decompress(_TABLES.read_bytes()))
        if stored["grammar"] == _checksum():
            data, actions = stored["data"], stored["actions"]
            rows = (dict(zip(tokens, map(actions.__getitem__, chosen))) for tokens, chosen in stored["rows"])
            data["parser"]["parser"]["states"] = dict(enumerate(rows))
            return Lark._load_from_dict(data, dict(enumerate(stored["memo"])), postlex=postlex)
    return None


def write_tables() -> None:
    """In the form of lark's own stand-alone parsers, with each distinct action written once."""
    parser = computed_parser(SimpleNamespace(always_accept=ALWAYS_ACCEPTED))
    _renumber(parser.parser.parser._parse_table)
    data, memo = parser.memo_serialize([TerminalDef, Rule])
    data["options"] = _OPTIONS | {"lexer": "contextual"}
    table, actions = data["parser"]["parser"], dict[str, int]()
    rows = [
        [list(row), [actions.setdefault(json.dumps(action), len(actions)) for action in row.values()]]
        for _, row in sorted(table.pop("states").items())
    ]
    table["tokens"] = _listed(table["tokens"])
    stored = {"grammar": _checksum(), "data": data, "memo": _listed(memo), "rows": rows}
    stored["actions"] = list(map(json.loads, actions))
    _TABLES.write_bytes(zlib.compress(json.dumps(stored, separators=(",", ":")).encode(), 9))


def _renumber(table: Any) -> None:
    """Numbers the states breadth first. Lark's order differs from run to run, and compresses less well."""
    order = [table.start_states[start] for start in _OPTIONS["start"]]
    for state in order:
        shifted = [to for _, (action, to) in sorted(table.states[state].items()) if action is Shift]
        order += [to for to in shifted if to not in order]
    table.states = {
        number: {
            token: (action, order.index(to) if action is Shift else to)
            for token, (action, to) in sorted(table.states[state].items())
        }
        for number, state in enumerate(order)
    }
    for ends in (table.start_states, table.end_states):
        numbered = {start: order.index(ends.pop(start)) for start in _OPTIONS["start"]}
        ends.update(numbered)


def _listed(numbered: dict[int, object]) -> list[object]:
    return [numbered[number] for number in range(len(numbered))]


def _checksum() -> int:
    return zlib.crc32(_GRAMMAR.read_text(encoding="utf-8").encode())
