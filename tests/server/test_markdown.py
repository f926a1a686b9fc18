"""The chat page's renderer: what models write, what an attacker writes, and text that grows."""

import html
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.base.errors import ClientLeftError
from stretto.base.pacing import never_pause
from stretto.server.markdown import blocks, budget
from stretto.server.markdown.blocks import GrowingText, render

FRAGMENTS = [
    *("a", "b c", " ", "  ", "\n", "\n\n", "\r\n", "1. ", "2", "- ", "> ", "# ", "---", "=", "*"),
    *("```", "```py\n", "`", "| a | b |\n", "|-|-|\n", "|", "$$\n", "$", r"\(", r"\)", "\\[\n"),
    *(
        "\\]\n",
        "^",
        "{",
        "}",
        r"\frac",
        r"\text{",
        "<img src=x>",
        "&",
        '"',
        "[a](",
        "http://a.b",
        ")",
    ),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=30)


def shown(text):
    """The HTML without attributes and line ends, and with each formula as its symbols in «»."""
    markup = "".join(render(text))
    markup = re.sub(
        r'<span class="maths \w+">(.*?)</span>',
        lambda found: f"«{re.sub('<.*?>', '', found[1])}»",
        markup,
        flags=re.DOTALL,
    )
    return re.sub(r"<(\w+) .*?>", r"<\1>", markup).replace("\n", "")


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4",
        "x**2 + y**2 and (a+b)*(c+d)*(e) and a[i]*b[j]*c",
        "a_b_c 2 * 3 * 4",
        "from $5 to $10, or $5-$10, or 5$ and 6$, or $ 5 and $ 6",
        "Price ($) and tax ($)",
        "$HOME/$USER and $A$B and $one$two and $PATH:$HOME",
    ],
)
def test_arithmetic_prices_and_variables_stay_as_they_are(text):
    assert shown(text) == f"<p>{text}</p>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\(a^2\), $b_1$, $ c + d $, the $n$th", "<p>«a2», «b1», «c+d», the «n»th</p>"),
        (r"so \[ a \] or $$b$$, see \[1\]", "<p>so «a» or «b», see [1]</p>"),
        ("so\n$$\na\n+ b\n=\nc\n$$\nend", "<p>so</p>«a+b=c»<p>end</p>"),
        ("1. so\n   \\[\n   a\n   \\]", "<ol><li>so«a»</li></ol>"),
        ("\\begin{align*}\na &= b\n\\end{align*}", "«a=b»"),
        (r"$$\begin{aligned} a &< b \\ c &= d \end{aligned}$$", "«a&lt;bc=d»"),
        ("```math\na\n```", "«a»"),
        (r"$a^$ `$b$` \$c$", "<p>«a^» <code>$b$</code> $c$</p>"),
        (r"$\def\a{\a\a}\a$", r"<p>«\def\a{\a\a}\a»</p>"),
        ("**S**imple *a 2*3* ~~b~~", "<p><strong>S</strong>imple <em>a 2*3</em> <s>b</s></p>"),
        ("中文**加粗**中文", "<p>中文<strong>加粗</strong>中文</p>"),
        ("&copy; &#65; &lt; <T>\nb", "<p>© A &lt; &lt;T&gt;<br>b</p>"),
        ("[a][1] www.b.invalid\n\n[1]: http://a.invalid", "<p><a>a</a> <a>www.b.invalid</a></p>"),
        (
            "|a|b|\n|-|-|\n|$|x|$|`c||d`<br>e|",
            "<div><table><thead><tr><th>a</th><th>b</th></tr></thead><tbody><tr><td>«|x|»</td>"
            "<td><code>c||d</code><br>e</td></tr></tbody></table></div>",
        ),
    ],
)
def test_what_models_write(text, expected):
    assert shown(text) == expected


def test_formulas_tasks_and_columns_keep_their_meaning():
    assert "<msup><mi>a</mi><mn>2</mn></msup>" in render(r"\(a^2\)")[0]
    assert '<math display="block">' in render(r"\[a^2\]")[0]
    boxes = re.findall("<input.*?>", render("- [ ] a\n- [x] b")[0])
    assert [("checked" in box, "disabled" in box) for box in boxes] == [(False, True), (True, True)]
    assert '<th class="right">' in render("|a|\n|-:|")[0]


@pytest.mark.parametrize("language", ["py", "C++", "yml", "console", "php", "md", "unknown", ""])
def test_highlighting_leaves_the_code_as_it_is(language):
    code = "\n$ echo '<b>'\n\tif (a < 1) return \"&amp;\"; # c\nkey: 2\n"
    (block,) = render(f"````{language}\n{code}\n````")
    inner = block.partition("<code>")[2]
    assert html.unescape(re.sub("<.*?>", "", inner)) == code
    assert ("<span" in inner) == (language not in ("unknown", "", "md"))


@settings(max_examples=150)
@given(texts)
def test_a_growing_text_looks_like_the_whole_at_every_step(pieces):
    growing = GrowingText()
    seen = []
    for count, piece in enumerate(pieces, 1):
        kept, new = growing.add(piece, never_pause)
        seen = seen[:kept] + new
        assert seen == render("".join(pieces[:count]))
    assert not re.search(r"<img|<[^<>]* (src|style|on\w+)=", "".join(seen))


def test_a_growing_text_is_parsed_only_near_its_end(monkeypatch):
    growing = GrowingText()
    growing.add("[a]\n\n" + "text\n\n" * 100, never_pause)
    parsed = []
    parse = blocks.PARSER.parse
    monkeypatch.setattr(
        blocks.PARSER, "parse", lambda *given: parsed.append(given[0]) or parse(*given)
    )
    assert growing.add("more", never_pause) == (101, ["<p>more</p>"])
    assert parsed == ["text\n\ntext\n\nmore"]
    kept, new = growing.add("\n\n[a]: http://a.invalid", never_pause, is_last=True)
    assert (kept, len(new), "href" in new[0]) == (0, 102, True)


@pytest.mark.parametrize("unit", ["[", "![", "\\(", "\\[\n", "$a$ ", "a\n\n", "`a``"])
def test_a_text_that_costs_too_much_is_shown_as_written(unit, monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.01)
    text = unit * 50_000
    assert render(text) == [f'<p class="plain">{text}</p>']


def test_sizes_are_bounded_and_a_client_that_leaves_ends_the_work():
    links = "[a]" + " [a]" * 2000 + f"\n\n[a]: http://{'a' * 2000}"
    for text in (links, "a" * (blocks.MAX_CHARACTERS + 1), "- " * 20 + "a"):
        assert render(text) == [f'<p class="plain">{text}</p>']
    assert "<li>a</li>" in render("- " * 19 + "a")[0]

    def leave():
        raise ClientLeftError

    with pytest.raises(ClientLeftError):
        render("a\n\n" * 100, leave)
