"""Markdown as HTML for the chat page. markdown-it escapes any HTML in the text, and nh3 sanitizes what it makes."""

import threading
import time
from typing import ClassVar

import nh3
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from drafttree.errors import Cancelled
from drafttree.runtime import Runtime
from drafttree.server.bodies import Query
from drafttree.server.failure import Failure
from drafttree.server.settings import Defaults
from drafttree.server.writer import Json

MAX_CHARACTERS = 100_000
MAX_PARTS = 50_000  # markdown-it's tokens. A table of a few hundred characters can have this many empty cells.
MAX_NESTING = 32
MAX_SECONDS = 1.0  # Of the processor.

SCHEMES = {"http", "https", "mailto"}
TAGS = {
    *("p", "br", "hr", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "pre", "ul", "ol", "li"),
    *("a", "code", "em", "strong", "s", "table", "thead", "tbody", "tr", "th", "td"),
}
ATTRIBUTES = {"a": {"href", "title"}, "ol": {"start"}, "code": {"class"}, "th": {"align"}, "td": {"align"}}


def _check_limits(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that matches nothing. The parser tries it before each block and each inline element."""
    Cancelled.check(state.env["cancel"])
    if len(state.tokens) > MAX_PARTS or state.level > MAX_NESTING or time.thread_time() > state.env["deadline"]:
        raise Failure(400, "text is too intricate to render; show it as plain text.", "text")
    return False


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        # Past its own limit of nesting it would drop text in silence, so ours comes first.
        super().__init__("js-default", {"breaks": True, "maxNesting": 2 * MAX_NESTING})
        # An image would be fetched, so it becomes a link. A reference would be hidden, and copied for each use.
        self.disable(["image", "reference"])
        self.block.ruler.before("table", "limits", _check_limits)
        self.inline.ruler.before("text", "limits", _check_limits)

    def validateLink(self, url: str) -> bool:
        """Any other link stays text."""
        scheme, colon, _ = url.partition(":")
        return bool(colon) and scheme.lower() in SCHEMES


PARSER = _Parser()


def sanitize(html: str) -> str:
    return nh3.clean(
        html,
        tags=TAGS,
        attributes=ATTRIBUTES | {"*": set()},
        url_schemes=SCHEMES,
        set_tag_attribute_values={"a": {"target": "_blank"}},
    )


def render(text: str, cancel: threading.Event | None = None) -> str:
    if len(text) > MAX_CHARACTERS:
        raise Failure(400, f"text has more than {MAX_CHARACTERS} characters; show it as plain text.", "text")
    env = {"cancel": cancel, "deadline": time.thread_time() + MAX_SECONDS}
    tokens = PARSER.parse(text, env)
    for token in tokens:
        if style := token.attrs.pop("style", None):  # A column's alignment. The page allows no inline style.
            token.attrs["align"] = str(style).removeprefix("text-align:")
    return sanitize(PARSER.renderer.render(tokens, PARSER.options, env))


class MarkdownBody(Query):
    is_logged: ClassVar[bool] = False  # The page sends several a second while an answer streams.

    text: str

    def answer(self, runtime: Runtime, defaults: Defaults, cancel: threading.Event) -> Json:
        return {"html": render(self.text, cancel)}
