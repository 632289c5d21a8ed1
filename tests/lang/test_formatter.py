import random
from pathlib import Path

import pytest

from tilewright.lang import formatter, spacing
from tilewright.lang.errors import CompileError, Error
from tilewright.lang.formatter import format_source, meaning
from tilewright.lang.source import Source
from tilewright.lang.tokens import CLOSERS, OPENERS, TokenKind, scan

ROOT = Path(__file__).parents[2]
FILES = sorted(path for folder in ("examples", "tilewright", "tests") for path in (ROOT / folder).rglob("*.tile"))


def formatted(text):
    once = format_source(Source.of(text))
    assert format_source(Source.of(once)) == once
    return once


@pytest.mark.parametrize("name", ["add", "softmax", "transpose", "matmul", "matmul_hopper", "attention"])
def test_the_first_examples_are_in_the_style(name):
    text = (ROOT / "examples" / f"{name}.tile").read_text()
    assert formatted(text) == text


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("x=f( a,b = -1 ) [ 0+:4 , : ]", "x = f(a, b=-1)[0 +: 4, :]"),
        ("x=a- -b*~c", "x = a - -b * ~c"),
        ("x=not(a)and-b", "x = not (a) and -b"),
        ("x=2 ** n+f(a)**2", "x = 2**n + f(a) ** 2"),
        ("x=y[a : b,a:a+n, :n+1,f(a):b,-1 : -a]", "x = y[a:b, a : a + n, :n + 1, f(a) : b, -1:-a]"),
        ("x = 1 . to(f32) . T", "x = 1 .to(f32).T"),
        ("x = y . role(kernel = 1)", "x = y.role(kernel=1)"),
        ("x:f32[8]@L=y", "x: f32[8] @ L = y"),
        ("launch grid = (a,b) , warps = 4", "launch grid=(a, b), warps=4"),
        ("tune  A = (1,2)", "tune A=(1, 2)"),
        ("tune=(1, )", "tune = (1,)"),
        ("print('a # b', 'say \"a\"')#c  ", "print(\"a # b\", 'say \"a\"')  #c"),
        ("if a:b;c; # d", "if a:\n        b\n        c  # d"),
        ("x = a + \\\n b", "x = a + \\\n            b"),
        ("x = f( # a\n  1,\n\n# b\n[2,\n3],\n# c\n)", "x = f(  # a\n        1,\n        # b\n        [2,\n"
         "            3],\n        # c\n    )"),
    ],
)  # fmt: skip
def test_statements(given, wanted):
    assert formatted(f"fn f():\n {given}") == f"fn f():\n    {wanted}\n"


def test_declarations_comments_and_docstrings():
    given = """

import std
# about f
fn f [ F:fn=g,N=1 ] (mut a,b=1,c:& mut T[N]|None=None)->f32 :

\t'''One.

\tTwo.
\t'''
\tif a:
\t\tb = 1
\t\t# still in the branch
# between


\treturn b
\t# the end of f
struct S:
\tx=0
\tfn g(self): pass
const A=1
  # last"""
    wanted = '''import std

# about f
fn f[F: fn = g, N=1](mut a, b=1, c: &mut T[N] | None = None) -> f32:
    """One.

    Two.
    """
    if a:
        b = 1
        # still in the branch
    # between

    return b
    # the end of f

struct S:
    x = 0

    fn g(self):
        pass

const A = 1
# last
'''
    assert formatted(given) == wanted
    assert formatted("") == formatted("\n \n") == ""


def test_long_lines_are_wrapped():
    parameters = ", ".join(f"tensor_{i}: &f32[M, N]" for i in range(12))
    total = " + ".join(f"load(tensor_{i}[0, 0])" for i in range(12))
    lines = formatted(f"kernel k[B: int = 1]({parameters}) -> (y: f32[1]):\n  store(y[0], {total})").splitlines()
    assert max(map(len, lines)) <= 120
    assert lines[0] == "kernel k[B: int = 1](" and ") -> (y: f32[1]):" in lines


def test_a_change_of_meaning_is_refused(monkeypatch):
    def careless(words, indent):
        return [line.replace("-", "+") for line in spacing.format_statement(words, indent)]

    monkeypatch.setattr(formatter, "format_statement", careless)
    for text in ("const A = 2 - 1", "const A = -1", "const A = 1  # a - b"):
        with pytest.raises(Error, match="left as it is"):
            format_source(Source.of(text))


def with_other_blanks(text, rng, breaks):
    """The same tokens with other blanks, and with `breaks`, line ends and comments wherever they may stand."""
    unit, parts, depth, end, fresh = rng.choice(["\t", " ", "  ", "        "]), [], 0, 0, True
    for token in scan(text):
        gap = text[end : token.start]
        if fresh and not depth:
            gap = gap.replace("    ", unit)
        elif breaks and token.kind not in (TokenKind.NEWLINE, TokenKind.COMMENT) and not fresh and rng.random() < 0.1:
            gap = (
                rng.choice(["\n", " # é 😀\n  ", "\n\n# own\n\t"]) if depth else " " if token.text == "=" else " \\\n "
            )
        elif parts and parts[-1] == "," and not gap.strip():
            gap = rng.choice(["", "   "])
        else:
            gap += rng.choice(["", "", " ", "\t "])
        parts += [gap, token.text.replace("\n    ", "\n" + unit) if breaks else token.text]
        depth += (token.text in OPENERS) - (token.text in CLOSERS)
        end, fresh = token.end, token.kind is TokenKind.NEWLINE
    return "".join(parts).replace("\n", rng.choice(["\n", "\r\n"]))


def spelling(text):
    tokens = (token for token in scan(text) if token.kind not in (TokenKind.NEWLINE, TokenKind.CONTINUATION))
    return ["".join(token.text.split()).replace("'", '"') for token in tokens if token.text != ";"]


def without_docstrings(text):
    return text.split('"""')[::2]


def test_every_file_keeps_its_meaning_whatever_its_blanks(monkeypatch):
    count = 0
    for path in FILES:
        text, rng = path.read_text(encoding="utf-8"), random.Random(path.name)
        try:
            style = formatted(text)
        except CompileError:
            assert "diagnostics" in path.parts
            continue
        count += 1
        assert spelling(style) == spelling(text), path
        if len(text) > 1500:  # the long files add time, and no new forms
            continue
        respaced = format_source(Source.of(with_other_blanks(style, rng, breaks=False)))
        assert without_docstrings(respaced) == without_docstrings(style), path
        broken = Source.of(with_other_blanks(style, rng, breaks=True))
        with monkeypatch.context() as narrow:
            narrow.setattr(spacing, "WIDTH", rng.choice([20, 50, 120]))
            result = formatted(broken.text)
        assert spelling(result) == spelling(broken.text), path
        assert meaning(Source.of(result)) == meaning(broken), path
    assert count > 50
