"""Prints Markdown as it streams.

A block that more text cannot change is printed once, into the scrollback. The open block is redrawn below it.
"""

import time
from bisect import bisect_left
from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from ringlet.cli.terminal import harmless
from ringlet.server.markdown.formulas import formulas

MAX_DEPTH = 16  # The indentation of deeper blocks would leave their text no room.
MIN_PAUSE = 0.04  # seconds between two redraws
PAUSE_FACTOR = 19  # The model waits while the screen is drawn, so that gets a twentieth of the time at most.

# Rich's own parser would drop what looks like HTML, such as the end of `vector<int>`, and link definitions.
_PARSER = MarkdownIt("js-default").disable("reference").use(formulas)
_BLOCKS = MarkdownIt("js-default").disable(["reference", "inline"]).use(formulas)
_THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})  # Any background colour suits these.
_MARGIN = "│ "


class MarkdownStream:
    def __init__(self, *, thinking: bool = False, console: Console | None = None) -> None:
        self._console, self._thinking = console or Console(theme=_THEME), thinking
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._open: list[str] = []  # the text that is not printed for good
        self._gap = False  # whether a blank line comes before it
        self._due = 0.0
        if thinking:
            self._console.print(Text(_MARGIN + "Thinking", "dim bold"))
        self._live.start()

    def write(self, text: str) -> None:
        self._open.append(harmless(text))
        if (started := time.perf_counter()) >= self._due:
            self._draw()
            self._due = (now := time.perf_counter()) + max(MIN_PAUSE, PAUSE_FACTOR * (now - started))

    def close(self) -> None:
        self._live.update("")
        self._live.stop()
        self._print("".join(self._open))

    def _draw(self) -> None:
        lines = "".join(self._open).split("\n")
        starts = _block_starts(_BLOCKS.parse("\n".join(lines)))
        # A block that starts in the unfinished last line may yet turn out to continue the one before it.
        if (settled := bisect_left([*starts], len(lines) - 1) - 1) > 0:
            cut = [*starts][settled]
            done, lines = lines[:cut], lines[cut:]
            self._open = ["\n".join(lines)]
            self._live.update("")
            self._print("\n".join(done))
            self._gap = starts[cut] != "list_item_open" or not done[-1].strip()
        # Only a screenful can be redrawn. The first two lines hold a fence or a table's head.
        height = max(self._console.height - 2, 1)
        shown = self._render("\n".join(lines[:2] + lines[2:][-height:]))[-height:]
        self._live.update(Text("\n").join(shown), refresh=True)

    def _print(self, source: str) -> None:
        if lines := self._render(source):
            self._console.print(Text("\n").join(lines))

    def _render(self, source: str) -> list[Text]:
        """Return the screen's lines, without the padding that would be copied with them."""
        margin = _MARGIN * self._thinking
        options = self._console.options.update_width(max(self._console.width - len(margin), 8))
        rows = self._console.render_lines(_Markdown(source), options, pad=False)
        lines = [Text.assemble(*((part.text, part.style or "") for part in row)) for row in rows]
        if not (filled := [at for at, line in enumerate(lines) if line.plain.strip()]):
            return []
        lines = [Text()] * self._gap + lines[filled[0] : filled[-1] + 1]
        lines = [Text.assemble(margin, line, style="dim" if self._thinking else "") for line in lines]
        for line in lines:
            line.rstrip()
        return lines


def _block_starts(tokens: list[Token]) -> dict[int, str]:
    """Map the first line of each outer block to its type. Items count, as a list can outgrow the screen."""
    starts: dict[int, str] = {}
    for token in tokens:
        if token.map and (token.level == 0 or (token.level == 1 and token.type == "list_item_open")):
            starts.setdefault(token.map[0], token.type)
    return starts


class _Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=self.theme, word_wrap=True)


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "left"
        yield self.text


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.show_edge = False
            for column in table.columns:
                column.overflow = "fold"  # Rich would cut a long word short.
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar[dict[str, type[markdown.MarkdownElement]]] = markdown.Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "table_open": _Table,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", code_theme="ansi_dark", hyperlinks=False)  # A link shows its address.
        self.parsed = [*_adapted(_PARSER.parse(source))]
        if any(token.level > MAX_DEPTH for token in self.parsed):
            self.parsed = [Token("fence", "code", 0, content=source)]


def _adapted(tokens: list[Token]) -> Iterator[Token]:
    """Keep line breaks, show a formula's source as code, and show a picture as its address."""
    for token in tokens:
        if token.type == "softbreak":
            yield Token("hardbreak", "br", 0)
        elif token.type == "math":
            yield Token(
                "fence" if token.map else "code_inline", "code", 0, content=token.content, info="latex"
            )
        elif token.type == "image":
            yield Token("text", "", 0, content=f"{token.content} ({token.attrs['src']})")
        else:
            yield token.copy(children=token.children and [*_adapted(token.children)])
