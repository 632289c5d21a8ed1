"""`tile lsp` as a process of its own, driven by the client that comes with pygls."""

import asyncio
import random
import sys
from pathlib import Path

import pytest

pytest.importorskip("pygls")

from lsprotocol import types
from pygls.lsp.client import LanguageClient

from tilewright.lang.source import Source
from tilewright.tools.lsp.positions import PositionCodec

EXAMPLES = Path(__file__).parents[2] / "examples"
SOFTMAX = (EXAMPLES / "softmax.tile").read_text()
RING = '''import std
from std.activations import relu
from shapes import ROWS

struct Pair:
    """Two things."""
    first
    second

    fn total(self):
        """Adds them."""
        return self.first + self.second

kernel k(x: &f32[M, N]) -> (y: f32[M, N]):
    staged = shared(f32[ROWS, 32])
    t = load(x[0 +: ROWS, 0 +: 32])
    store(staged, t)
    pair = Pair(relu(load(staged)), std.silu(t))
    store(y[0 +: ROWS, 0 +: 32], pair.total())
'''


class Editor:
    def __init__(self, folder):
        self.folder, self.texts, self.version = folder, {}, 0
        self.loop, self.client = asyncio.new_event_loop(), LanguageClient("test", "1")
        self.published, self.messages = {}, []

        @self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def published(event):
            self.published[event.uri] = event

        @self.client.feature(types.WINDOW_SHOW_MESSAGE)
        def shown(event):
            self.messages.append(event.message)

        self.run(self.client.start_io(sys.executable, "-m", "tilewright", "lsp", "--target", "sm_90a", "--stdio"))
        self.run(self.client.initialize_async(types.InitializeParams(types.ClientCapabilities())))
        self.notify("initialized", types.InitializedParams())

    def run(self, work):
        return self.loop.run_until_complete(asyncio.wait_for(work, 120))

    def notify(self, method, event):
        async def send():
            getattr(self.client, method)(event)

        self.run(send())

    def type(self, text, name="main.tile"):
        self.uri, self.version = (self.folder / name).as_uri(), self.version + 1
        self.published.pop(self.uri, None)
        if self.uri in self.texts:
            document = types.VersionedTextDocumentIdentifier(self.version, self.uri)
            change = types.TextDocumentContentChangeWholeDocument(text)
            self.notify("text_document_did_change", types.DidChangeTextDocumentParams(document, [change]))
        else:
            document = types.TextDocumentItem(self.uri, "tile", self.version, text)
            self.notify("text_document_did_open", types.DidOpenTextDocumentParams(document))
        self.texts[self.uri] = text
        return self

    def diagnostics(self, uri=None):
        async def arrival():
            while (found := self.published.get(uri or self.uri)) is None or not (uri or found.version == self.version):
                await asyncio.sleep(0.01)
            return list(found.diagnostics)

        return self.run(arrival())

    def position(self, after):
        """Just after the first place where the text has `after`, or at an offset."""
        text = self.texts[self.uri]
        before = text[: after if isinstance(after, int) else text.index(after) + len(after)]
        return types.Position(before.count("\n"), len(before.rpartition("\n")[2].encode("utf-16-le")) // 2)

    def ask(self, method, kind, **given):
        request = kind(text_document=types.TextDocumentIdentifier(self.uri), **given)
        return self.run(getattr(self.client, f"text_document_{method}_async")(request))

    def hover(self, after):
        found = self.ask("hover", types.HoverParams, position=self.position(after))
        return found and found.contents.value

    def complete(self, after):
        return [item.label for item in self.ask("completion", types.CompletionParams, position=self.position(after))]

    def signature(self, after):
        return self.ask("signature_help", types.SignatureHelpParams, position=self.position(after))

    def definition(self, after):
        found = self.ask("definition", types.DefinitionParams, position=self.position(after))
        return found and (found.uri.rpartition("/")[2], found.range.start.line, found.range.start.character)

    def hints(self):
        found = self.ask(
            "inlay_hint", types.InlayHintParams, range=types.Range(self.position(0), types.Position(999, 0))
        )
        return [(hint.position.line, hint.position.character, hint.label) for hint in found]

    def format(self):
        return self.ask("formatting", types.DocumentFormattingParams, options=types.FormattingOptions(2, False))

    def outline(self):
        return self.ask("document_symbol", types.DocumentSymbolParams)


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a project")
    (folder / "shapes.tile").write_text("\nconst ROWS = 16\n")
    editor = Editor(folder)
    yield editor
    editor.run(editor.client.shutdown_async(None))
    editor.notify("exit", None)
    editor.run(editor.client.stop())
    editor.loop.close()
    assert editor.client._server.returncode == 0
    assert not editor.messages


def test_diagnostics_come_and_go_while_typing(editor):
    (found,) = editor.type(SOFTMAX.replace("exp(", "expp(")).diagnostics()
    assert (found.code, found.range.start, found.range.end) == ("E0101", types.Position(5, 8), types.Position(5, 12))
    assert "did you mean `exp" in found.message
    assert editor.type(SOFTMAX).diagnostics() == []
    (found,) = editor.type(
        "kernel k():\n    b = shared(f32[512, 512])\n    store(b, 1)\n    print(load(b[0, 0]))"
    ).diagnostics()
    assert found.code == "E0404"


def test_positions_count_utf16_units_and_only_real_line_ends(editor):
    text = '# \u2028 \f\r\nkernel k():\r\n    print("😀😀", arange(4)); t = arange(8); print(nope, t)\r\n'
    (found,) = editor.type(text).diagnostics()
    assert found.range.end == editor.position("nope") == types.Position(2, 55)
    editor.type(text.replace("nope, ", ""))
    assert "t: i32[8]" in editor.hover("print(t")
    assert editor.definition("print(t") == ("main.tile", 2, 30)


@pytest.mark.parametrize(("encoding", "column"), [("utf-8", 6), ("utf-16", 3), ("utf-32", 2)])
def test_each_encoding_that_a_client_may_choose(encoding, column):
    source, positions = Source.of("a\né😀b"), PositionCodec(encoding)
    assert positions.position(source, 4) == types.Position(1, column)
    assert positions.offset(source, types.Position(1, column)) == 4
    assert positions.offset(source, types.Position(0, 99)) == 1


def test_hover_gives_types_layouts_and_documentation(editor):
    editor.type(SOFTMAX)
    assert "e: f32[1024] @ blocked([4], [32], [4], [0])" in editor.hover("(e")
    assert "row: i64" in editor.hover("x[row")
    assert "BLOCK: int = next_pow2(N)" in editor.hover("<= BLOCK") and "1024" in editor.hover("<= BLOCK")
    assert "load(view" in editor.hover("load") and "`other`" in editor.hover("load")
    assert editor.hover("launch") is None
    editor.type(RING)
    assert "fn total(self)" in editor.hover("pair.total") and "Adds them." in editor.hover("pair.total")
    assert "Two things." in editor.hover("= Pair")
    assert "f32[16, 32] @ " in editor.hover("store(staged")


def test_hints_give_the_inferred_layouts(editor):
    assert editor.type(SOFTMAX).hints() == [(line, 5, ": f32[1024] @ blocked([4], [32], [4], [0])") for line in (4, 5)]
    hints = {line: label for line, _, label in editor.type((EXAMPLES / "matmul.tile").read_text()).hints()}
    assert ": f32[128, 256] @ mma_layout(" in hints[5]


def test_definitions(editor):
    editor.type(RING)
    assert editor.definition("store(staged") == ("main.tile", 14, 4)
    assert editor.definition("y: f32[M") == ("main.tile", 13, 17)
    assert editor.definition("pair.total") == ("main.tile", 9, 7)
    assert editor.definition("self.second") == ("main.tile", 7, 4)
    assert editor.definition("f32[ROWS") == ("shapes.tile", 1, 6)
    assert editor.definition("from shapes") == ("shapes.tile", 0, 0)
    assert editor.definition("Pair(relu")[0] == editor.definition("std.silu")[0] == "activations.tile"
    assert editor.definition("load") is None


@pytest.mark.parametrize(
    ("typed", "offered", "absent"),
    [
        ("u = lo", {"t", "x", "M", "ROWS", "load", "relu", "f32", "if"}, {"k", "first"}),
        ("pair.", {"first", "total"}, {"to", "load"}),
        ("u = t.", {"to", "T", "dtype"}, {"first"}),
        ("u = exp(std.s", {"silu", "Ring"}, {"load"}),
        ("u = load(x[0, 0], ", {"other=", "t"}, set()),
        ("launch grid=1, ", {"warps="}, {"grid=", "load"}),
        ("# lo", set(), {"load"}),
    ],
)
def test_completion_on_a_half_typed_line(editor, typed, offered, absent):
    labels = set(editor.type(RING.replace("    store(y", f"    {typed}\n    store(y")).complete(f"(t))\n    {typed}"))
    assert offered <= labels and not absent & labels


def test_completion_of_imports(editor):
    assert {"std", "shapes"} <= set(editor.type("import ").complete("import "))
    assert "ring" in editor.type("from std.").complete("std.")
    assert editor.type("from shapes import R").complete("import R") == ["ROWS"]


def test_half_typed_source_still_has_types_and_signatures(editor):
    editor.type(SOFTMAX.replace("    store(", "    s = sum(e, \n    store("))
    assert [found.code for found in editor.diagnostics()] == ["E0001"]
    assert "v: f32[1024]" in editor.hover("exp(v")
    found = editor.signature("s = sum(e, ")
    assert found.signatures[0].parameters[found.active_parameter].label.startswith("axis")


def test_an_unsaved_import_is_seen_and_its_errors_are_shown_at_the_import(editor):
    importer = editor.type("\nfrom draft import A\n", "importer.tile").uri
    assert [found.code for found in editor.diagnostics()] == ["E0103"]
    editor.published.clear()
    editor.type("const A = B\n", "draft.tile")
    (found,) = editor.diagnostics(importer)
    assert (found.code, found.range.start.line) == ("E0101", 1)
    assert found.related_information[0].location.uri == editor.uri
    editor.published.clear()
    editor.type("const A = 1\n", "draft.tile")
    assert editor.diagnostics(importer) == []


def test_formatting_and_the_outline(editor):
    (edit,) = editor.type("const A=1\r\nconst B = 2 #😀").format()
    assert (edit.new_text, edit.range.end) == ("const A = 1\r\nconst B = 2  #😀\r\n", types.Position(1, 15))
    assert not editor.type("const A=").format()
    found = editor.type(RING).outline()
    assert [(x.name, [y.name for y in x.children or ()]) for x in found] == [("Pair", ["total"]), ("k", [])]


def test_no_half_typed_text_breaks_a_request(editor):
    """A handler that raises makes its request raise here."""
    rng = random.Random(0)
    for _ in range(20):
        text = rng.choice([RING, SOFTMAX])
        at = rng.randrange(len(text))
        rest = text[at + rng.choice([0, 1, 5, 30, 999]) :]
        editor.type(text[:at] + rng.choice(["", "", ".", "(", "]", '"', '"""', "\t", "\\", "😀", "\0", "\n"]) + rest)
        for ask in (editor.hover, editor.complete, editor.definition, editor.signature):
            ask(at)
        editor.hints(), editor.format(), editor.outline()
        assert not [found for found in editor.diagnostics() if "Tilewright itself" in found.message]
