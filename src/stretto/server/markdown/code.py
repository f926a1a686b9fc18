"""Blocks of code, highlighted by Pygments."""

from functools import cache
from html import escape
from itertools import groupby

from pygments import token
from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name

from stretto.server.markdown.budget import Budget

# A lexer's regular expression holds the GIL until it ends, and some take quadratic time or worse.
# So only the widely used lexers run, and only on code of a modest size.
MAX_HIGHLIGHTED = 16_000  # characters
MAX_HIGHLIGHTED_LINE = 400
_LANGUAGES = """
    bash batch c clojure cmake console cpp csharp css cuda dart diff docker elixir erlang fortran
    go graphql haskell html ini java javascript json jsx julia kotlin lua make markdown matlab nasm
    nginx nix objective-c ocaml perl php powershell protobuf pycon python r ruby rust scala scheme
    sql swift terraform tex toml tsx typescript xml yaml zig
"""
# The first entry that includes a token's type gives its class in the style sheet.
_CLASSES = (
    (token.Comment.Preproc, "keyword"),
    (token.Comment.PreprocFile, "string"),
    (token.Comment, "comment"),
    (token.Keyword, "keyword"),
    (token.Operator.Word, "keyword"),
    (token.String, "string"),
    (token.Number, "number"),
    (token.Name.Builtin, "number"),
    (token.Name.Attribute, "number"),
    (token.Name.Function, "name"),
    (token.Name.Class, "name"),
    (token.Name.Decorator, "name"),
    (token.Name.Tag, "name"),
    (token.Generic.Inserted, "string"),
    (token.Generic.Deleted, "keyword"),
    (token.Generic.Heading, "name"),
    (token.Generic.Subheading, "name"),
    (token.Generic.Prompt, "comment"),
)


@cache
def _lexer_names() -> dict[str, str]:
    """The lexer's name for each spelling of a language, such as "py" or "c++"."""
    names = {"yml": "yaml", "jsonc": "json"}
    for _, aliases, _, _ in get_all_lexers(plugins=False):
        if set(aliases) & set(_LANGUAGES.split()):
            names |= dict.fromkeys(aliases, aliases[0])
    return names


@cache
def _lexer(name: str) -> Lexer:
    return get_lexer_by_name(name, startinline=True)  # PHP comes without its "<?php" too.


@cache
def _class_of(kind: token._TokenType) -> str:
    parents = kind.split()
    return next((name for parent, name in _CLASSES if parent in parents), "")


def _highlighted(code: str, language: str, budget: Budget) -> str:
    name = _lexer_names().get(language.lower())
    is_modest = len(code) <= MAX_HIGHLIGHTED and all(
        len(line) <= MAX_HIGHLIGHTED_LINE for line in code.split("\n")
    )
    if not (name and is_modest):
        return escape(code)
    pieces = []
    for _, kind, text in _lexer(name).get_tokens_unprocessed(f"{code}\n"):
        budget.step()
        pieces.append((_class_of(kind), text))
    if "".join(text for _, text in pieces) != f"{code}\n":  # Copy must give the very same code.
        return escape(code)
    while not pieces[-1][1]:
        pieces.pop()
    last_class, last_text = pieces.pop()
    pieces.append((last_class, last_text.removesuffix("\n")))
    parts = []
    for style, run in groupby(pieces, key=lambda piece: piece[0]):
        escaped = escape("".join(text for _, text in run))
        parts.append(f'<span class="{style}">{escaped}</span>' if style else escaped)
    return "".join(parts)


def code_html(code: str, language: str, budget: Budget) -> str:
    """A block of code under a bar that names its language."""
    bar = f'<div class="bar"><span>{escape(language[:40])}</span></div>'
    highlighted = _highlighted(code.removesuffix("\n"), language, budget)
    return f'<div class="code">{bar}<pre><code>{highlighted}</code></pre></div>'
