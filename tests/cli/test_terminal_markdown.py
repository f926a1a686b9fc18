"""Markdown in the terminal: how it is drawn, and that streaming ends with the same screen."""

import io
import sys

import pytest
from rich.console import Console

from stretto.cli.terminal.markdown import blocks_of
from tests.support.terminal import terminal

LONG_CODE = "".join(f"    x{n} = {n} * 2\n" for n in range(30))
LONG_LIST = "".join(f"{n}. Item {n} is long enough to need two lines here.\n" for n in range(1, 13))
LONG_TABLE = "".join(f"| {n} | {'w' * n} |\n" for n in range(16))
ANSWER = f"""

# Title

Some **bold** text, 日本語, and
a second line.
- one
  - nested

- two
```python
def f():
    '''a

    b'''
{LONG_CODE}    return "{"long " * 12}"
```
{LONG_LIST}
| n | letters |
|--:|---|
{LONG_TABLE}
> quoted
> again

```
```

$$
a
- b
$$
The end.

~~~
never closed"""


def drawn(text, width=40):
    console = Console(file=io.StringIO(), width=width)
    lines = [line for block in blocks_of(text, console) for line in block.lines]
    return "\n".join(line.plain.rstrip() for line in lines)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("## A **b** `c`", "A b c"),
        ("Roses are red,\nviolets are blue.", "Roses are red,\nviolets are blue."),
        ("2*3*4 and x**2 + y**2", "2*3*4 and x**2 + y**2"),
        (r"\(a_1 * b_1 * \pi\) costs $5 or $6", r"a_1 * b_1 * \pi costs $5 or $6"),
        ("Use <div> or List<T>.\n\n<b>x</b>", "Use <div> or List<T>.\n\n<b>x</b>"),
        ("[bold]x[/bold] :smile: &amp;", "[bold]x[/bold] :smile: &"),
        ("[here](https://a.example/b)", "here (https://a.example/b)"),
        ("See https://a.example/b.", "See https://a.example/b."),
        ("[1]: https://a.example/b", "[1]: https://a.example/b"),
        ("3. a\n7) b\n* c\n  1. d", "3. a\n7) b\n• c\n  1. d"),
        ("- [x] done\n- [ ] not", "• [x] done\n• [ ] not"),
        ("> a\n>\n> b", "▌ a\n▌\n▌ b"),
        ("> [!NOTE]\n> a", "▌ Note\n▌ a"),
        ("1. Run:\n\n   ```sh\n   ls  -l\n   ```", "1. Run:\n\n   ```sh\n   ls  -l\n   ```"),
        ("```nosuch\n\n  **a**\n\n```", "```nosuch\n\n  **a**\n\n```"),
        ("word " * 9, "word " * 7 + "word\nword"),
        ("&#27;[2J &#x9b;", "\ufffd[2J \ufffd"),
        ("http://a.example/%1bc", "http://a.example/c\n(http://a.example/%1bc)"),
        ("<http://a.b/%C2%9B2J>", "http://a.b/2J (http://a.b/%C2%9B2J)"),
    ],
)
def test_what_is_drawn(source, expected):
    assert drawn(source) == expected


@pytest.mark.parametrize("width", [6, 12, 30])
def test_a_narrow_table_loses_no_letter(width):
    text = drawn(f"| a | b | c |\n|---|---|---|\n| {'x' * 50} | {'y ' * 20} | z |", width)
    assert [text.count(letter) for letter in "xyz"] == [50, 20, 1]


def test_deep_nesting_keeps_its_text():
    assert "inside" in drawn(">" * 15 + " inside")
    assert "inside" in drawn(">" * 500 + " inside")


STREAM = """
import sys
from stretto.cli.terminal import live
live._SECONDS_BETWEEN_FRAMES = live._LONGEST_REST = 0
text, size = sys.argv[1], int(sys.argv[2])
view = live.MarkdownView(sys.stdout)
for start in range(0, len(text), size):
    view.add(text[start : start + size])
sys.stdin.read()
view.close()
"""


@pytest.mark.parametrize("size", [7, 90])
def test_streaming_leaves_the_screen_of_the_whole_text(size):
    """The code, the list and the table are each taller than the screen."""
    command = [sys.executable, "-c", STREAM, ANSWER, size]
    with terminal(command, columns=40, rows=12) as screen:
        screen.wait_for(lambda text: "never closed" in text)  # before the view is closed
        screen.press("C-d")
        text = screen.wait_for(lambda text: "exit status" in text)
        assert text == drawn(ANSWER.lstrip()) + "\nexit status 0"
        assert "\x1b[1mbold" in screen.text("-e")


REASONING = """
import sys
from stretto.cli.terminal.printing import Printer
printer = Printer(is_markdown=True)
printer.add("Is it **2**?\\x1b[2J", "")
sys.stdin.read()
printer.add(" Yes.", "It is **2**.")
printer.close()
"""


def test_reasoning_is_dim_and_comes_before_the_answer():
    with terminal([sys.executable, "-c", REASONING]) as screen:
        screen.wait_for(lambda text: text == "Thinking...\nIs it 2?[2J")
        screen.press("C-d")
        text = screen.wait_for(lambda text: "exit status" in text)
        assert text.startswith("Thinking...\nIs it 2?[2J Yes.\n...done thinking.\n\nIt is 2.\n")
        dim, _, plain = screen.text("-e").partition("It is")
        assert "2m" in dim and "[2m" not in plain
