"""The protocol: keeps the open documents, checks them on a thread of their own, and answers from the results."""

from __future__ import annotations

import asyncio
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from lsprotocol import types
from pygls import uris
from pygls.lsp.server import LanguageServer

from tilewright import __version__
from tilewright.lang import syntax
from tilewright.lang.diagnostics import Diagnostic
from tilewright.lang.errors import CompileError, Error
from tilewright.lang.formatter import format_source
from tilewright.lang.source import Source, Span
from tilewright.lowering.pipeline import Options
from tilewright.runtime.settings import Settings
from tilewright.tools.lsp import completion, hover
from tilewright.tools.lsp.analysis import Analysis, analyse
from tilewright.tools.lsp.files import Files, path_of
from tilewright.tools.lsp.positions import PositionCodec
from tilewright.tools.lsp.symbols import Cursor, definition_span

_DEBOUNCE_SECONDS = 0.2
"""The delay between a keystroke and the check."""
_CHECK_TIMEOUT_SECONDS = 3.0
"""How long a request waits for the check, before it is answered from the text alone."""
_SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
    "note": types.DiagnosticSeverity.Information,
}
_SYMBOL_KINDS: dict[type, types.SymbolKind] = {
    syntax.Const: types.SymbolKind.Constant,
    syntax.Function: types.SymbolKind.Function,
    syntax.Kernel: types.SymbolKind.Function,
    syntax.Struct: types.SymbolKind.Struct,
}
_AtPosition = types.HoverParams | types.DefinitionParams | types.CompletionParams | types.SignatureHelpParams


@dataclass(eq=False)
class _Document:
    """One version of an open file, among the other files as they were then."""

    uri: str
    version: int
    source: Source
    files: Files
    analysis: asyncio.Future[Analysis] | None = None


class _Server(LanguageServer):
    def __init__(self, settings: Settings) -> None:
        super().__init__("tilewright", __version__, types.TextDocumentSyncKind.Full)
        self.settings = settings
        self.documents: dict[str, _Document] = {}
        self._checker = ThreadPoolExecutor(1)
        self._timer: asyncio.TimerHandle | None = None

    @property
    def positions(self) -> PositionCodec:
        encoding = self.workspace.position_encoding or types.PositionEncodingKind.Utf16
        return PositionCodec(types.PositionEncodingKind(encoding).value)

    def update(self, uri: str, version: int, text: str) -> None:
        source = Source.of(text, (uris.to_fs_path(uri) if uri.startswith("file:") else None) or uri)
        self.documents.pop(uri, None)
        self.documents[uri] = _Document(uri, version, source, Files([]))
        self.refresh(uri)

    def refresh(self, changed: str) -> None:
        """Checks a document again after a pause, and then those that may import it."""
        files = Files(document.source for document in self.documents.values())
        module = os.path.splitext(os.path.basename(uris.to_fs_path(changed) or changed))[0]
        stale, names = {changed}, [module]
        for name in names:
            for uri, document in self.documents.items():
                if uri not in stale and _may_import(document.source, name):
                    stale.add(uri)
                    names.append(os.path.splitext(os.path.basename(document.source.name))[0])
        for uri in stale & self.documents.keys():
            self.documents[uri] = _Document(uri, self.documents[uri].version, self.documents[uri].source, files)
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_DEBOUNCE_SECONDS, self._check_all)

    def _check_all(self) -> None:
        for document in reversed(self.documents.values()):
            self.check(document)

    def check(self, document: _Document) -> asyncio.Future[Analysis]:
        def is_stale() -> bool:
            return self.documents.get(document.uri) is not document

        def run() -> Analysis:
            return Analysis() if is_stale() else analyse(document.source, document.files, self.settings, is_stale)

        def publish(done: asyncio.Future[Analysis]) -> None:
            if not done.cancelled() and not is_stale():
                unique = {str(each): each for each in done.result().diagnostics}
                found = [self._diagnostic(document.source, each) for each in unique.values()]
                self.text_document_publish_diagnostics(
                    types.PublishDiagnosticsParams(document.uri, found, document.version)
                )

        if document.analysis is None:
            document.analysis = asyncio.get_running_loop().run_in_executor(self._checker, run)
            document.analysis.add_done_callback(publish)
        return document.analysis

    async def cursor(self, request: _AtPosition, needs_values: bool = True) -> Cursor | None:
        if not (document := self.documents.get(request.text_document.uri)):
            return None
        analysis = Analysis()
        if needs_values:
            done, _ = await asyncio.wait([self.check(document)], timeout=_CHECK_TIMEOUT_SECONDS)
            analysis = done.pop().result() if done else analysis
        offset = self.positions.offset(document.source, request.position)
        return Cursor(document.source, offset, document.files, analysis)

    def location(self, span: Span) -> types.Location:
        """A span may be in a repaired copy of a document, where other characters stand before it on its line."""
        for document in self.documents.values():
            if document.source.name == span.source.name:
                return types.Location(document.uri, self.positions.range(Span(document.source, span.start, span.end)))
        return types.Location(
            uris.from_fs_path(os.path.abspath(path_of(span.source))) or "", self.positions.range(span)
        )

    def _diagnostic(self, source: Source, diagnostic: Diagnostic) -> types.Diagnostic:
        lines = [diagnostic.message, diagnostic.primary.text, *(f"note: {note}" for note in diagnostic.notes)]
        lines.append(f"help: {diagnostic.help}" if diagnostic.help else "")
        related = [(label.span.in_user_code(), label.text or "here") for label in diagnostic.related]
        span = diagnostic.span
        while span.source is not source and span.caller:
            span = span.caller
        if span.source is not source:
            span = _import_of(source, span.source)
        if span is not diagnostic.span:
            lines[0] = f"{diagnostic.span}: {diagnostic.message}"
            related.insert(0, (diagnostic.span, "the error is here"))
        elif span.caller:
            related.append((span.caller.in_user_code(), "in this call"))
        return types.Diagnostic(
            self.positions.range(span),
            "\n".join(filter(None, lines)),
            _SEVERITIES[diagnostic.severity],
            code=str(diagnostic.code),
            source="tile",
            related_information=[types.DiagnosticRelatedInformation(self.location(at), text) for at, text in related],
        )


def _may_import(source: Source, module: str) -> bool:
    return any(line.startswith(("import", "from")) and module in line for line in source.text.split("\n"))


def _import_of(source: Source, imported: Source) -> Span:
    """The line that names the file, or else the first import, through which it may have come."""
    module, start, spans = os.path.splitext(os.path.basename(imported.name))[0], 0, []
    for line in source.text.split("\n"):
        if line.startswith(("import", "from")):
            spans.append(Span(source, start, start + len(line)))
        start += len(line) + 1
    return min(spans, key=lambda span: module not in span.text, default=Span(source, 0, 0))


def _opened(ls: _Server, event: types.DidOpenTextDocumentParams) -> None:
    ls.update(event.text_document.uri, event.text_document.version, event.text_document.text)


def _changed(ls: _Server, event: types.DidChangeTextDocumentParams) -> None:
    if event.content_changes:
        ls.update(event.text_document.uri, event.text_document.version, event.content_changes[-1].text)


def _saved(ls: _Server, event: types.DidSaveTextDocumentParams) -> None:
    ls.refresh(event.text_document.uri)


def _changed_on_disk(ls: _Server, event: types.DidChangeWatchedFilesParams) -> None:
    for change in event.changes:
        ls.refresh(change.uri)


def _closed(ls: _Server, event: types.DidCloseTextDocumentParams) -> None:
    ls.documents.pop(event.text_document.uri, None)
    ls.text_document_publish_diagnostics(types.PublishDiagnosticsParams(event.text_document.uri, []))
    ls.refresh(event.text_document.uri)


def _shutting_down(ls: _Server, _: None) -> None:
    ls.documents.clear()  # which makes every pending check stale


async def _hover(ls: _Server, request: types.HoverParams) -> types.Hover | None:
    if (cursor := await ls.cursor(request)) and (found := hover.hover(cursor)):
        return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, found[0]), ls.positions.range(found[1]))
    return None


async def _definition(ls: _Server, request: types.DefinitionParams) -> types.Location | None:
    cursor = await ls.cursor(request)
    symbol = cursor.symbol(cursor.word) if cursor and cursor.word is not None else None
    return ls.location(span) if symbol and (span := definition_span(symbol)) else None


async def _completion(ls: _Server, request: types.CompletionParams) -> list[types.CompletionItem]:
    cursor = await ls.cursor(request, needs_values=False)
    if cursor and any(token.text == "." for token in cursor.tokens[-3:]):
        cursor = await ls.cursor(request)
    return completion.completions(cursor) if cursor else []


async def _signature(ls: _Server, request: types.SignatureHelpParams) -> types.SignatureHelp | None:
    cursor = await ls.cursor(request)
    return completion.signature_help(cursor) if cursor else None


async def _hints(ls: _Server, request: types.InlayHintParams) -> list[types.InlayHint]:
    if not (document := ls.documents.get(request.text_document.uri)):
        return []
    source, positions, analysis = document.source, ls.positions, await asyncio.shield(ls.check(document))
    start, end = positions.offset(source, request.range.start), positions.offset(source, request.range.end)
    return [
        types.InlayHint(
            positions.position(source, offset),
            label,
            types.InlayHintKind.Type,
            tooltip=types.MarkupContent(types.MarkupKind.Markdown, tooltip),
        )
        for offset, label, tooltip in hover.hints(document.files.tree(source), analysis)
        if start <= offset <= end
    ]


def _format(ls: _Server, request: types.DocumentFormattingParams) -> list[types.TextEdit] | None:
    if not (document := ls.documents.get(request.text_document.uri)):
        return None
    source = document.source
    try:
        text = format_source(source)
    except CompileError:  # The diagnostics say why already.
        return None
    except Error as error:
        ls.window_show_message(types.ShowMessageParams(types.MessageType.Warning, str(error)))
        return None
    if text == source.text:
        return []
    ending = "\r\n" if "\r\n" in ls.workspace.get_text_document(document.uri).source else "\n"
    return [types.TextEdit(ls.positions.range(Span(source, 0, len(source.text))), text.replace("\n", ending))]


def _outline(ls: _Server, request: types.DocumentSymbolParams) -> list[types.DocumentSymbol]:
    def entry(node: syntax.Declaration) -> types.DocumentSymbol:
        last = max(inner.span.end for inner in node.walk())
        whole, name = (ls.location(Span(node.span.source, node.span.start, end)).range for end in (last, node.span.end))
        methods = [entry(method) for method in node.methods] if isinstance(node, syntax.Struct) else None
        return types.DocumentSymbol(node.name, _SYMBOL_KINDS[type(node)], whole, name, children=methods)

    document = ls.documents.get(request.text_document.uri)
    declarations = document.files.tree(document.source).declarations if document else ()
    return [entry(node) for node in declarations if type(node) in _SYMBOL_KINDS]


def serve(target: str | None, strict: bool) -> None:
    server = _Server(Settings.of(target, Options(strict=strict)))
    server.feature(types.TEXT_DOCUMENT_DID_OPEN)(_opened)
    server.feature(types.TEXT_DOCUMENT_DID_CHANGE)(_changed)
    server.feature(types.TEXT_DOCUMENT_DID_SAVE)(_saved)
    server.feature(types.TEXT_DOCUMENT_DID_CLOSE)(_closed)
    server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)(_changed_on_disk)
    server.feature(types.SHUTDOWN)(_shutting_down)
    server.feature(types.TEXT_DOCUMENT_HOVER)(_hover)
    server.feature(types.TEXT_DOCUMENT_DEFINITION)(_definition)
    server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=["."]))(_completion)
    server.feature(types.TEXT_DOCUMENT_SIGNATURE_HELP, types.SignatureHelpOptions(["(", ","]))(_signature)
    server.feature(types.TEXT_DOCUMENT_INLAY_HINT)(_hints)
    server.feature(types.TEXT_DOCUMENT_FORMATTING)(_format)
    server.feature(types.TEXT_DOCUMENT_DOCUMENT_SYMBOL)(_outline)
    logging.basicConfig(level=logging.ERROR)
    # Standard output carries the protocol, and a stray `print` would break it.
    wire, sys.stdout = sys.stdout.buffer, sys.stderr
    try:
        server.start_io(sys.stdin.buffer, wire)
    finally:
        server.documents.clear()
