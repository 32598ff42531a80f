"""The manual's pages, and the code blocks in them."""

import re
from dataclasses import dataclass
from functools import cache

from markdown_it import MarkdownIt

from support.shared import REPOSITORY

PAGES = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    *sorted(f"docs/{path.name}" for path in (REPOSITORY / "docs").glob("*.md")),
]


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    line: int
    """That of the opening fence."""
    not_run: str | None
    """The reason in a `<!-- not run: REASON -->` just above it."""
    output: str | None
    """The `text` block just below it."""


@cache
def text_of(page):
    return (REPOSITORY / page).read_text("utf-8")


@cache
def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(text_of(page))


def inline_tokens_of(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def blocks_of(page, language):
    tokens = [None, *tokens_of(page), None]
    blocks = []
    for above, token, below in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if token.type == "fence" and token.info == language:
            mark = above and re.fullmatch(r"<!-- not run: (.+) -->", above.content.strip())
            output = below.content if below and below.info == "text" else None
            blocks.append(
                Block(language, token.content, token.map[0] + 1, mark and mark[1], output)
            )
    return blocks


def compiled(page, block):
    """A traceback then shows the page's own lines."""
    return compile("\n" * block.line + block.code, str(REPOSITORY / page), "exec")
