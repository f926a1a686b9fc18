"""The chat of `stretto run`, in a real terminal."""

import json
import stat
from pathlib import Path

import pytest

from stretto.cli.terminal import history
from tests.support.commands import command
from tests.support.terminal import terminal

# Only the letters "a" to "g" can win, so a tiny model's answer is readable. No two of them merge,
# so the answer has the same tokens in the next prompt, and the prefix cache finds it.
LETTERS = [word for token in range(100, 107) for word in ("-l", f"{token}+50")]
BLOCK = "def f():\n\treturn 1\n/exit"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history.history_path().unlink(missing_ok=True)


def chat(model_path, *flags, **options):
    return terminal(command("run", model_path, "-t", 1, *LETTERS, *flags), **options)


def saved(screen):
    assert "was saved" in screen.enter("/save --force seen.json")
    return json.loads(Path("seen.json").read_text())["messages"]


def questions(screen):
    return [each["content"] for each in saved(screen) if each["role"] == "user"]


def answered(screen, count):
    screen.wait_for(lambda text: text.count("prefill:") == count and text.endswith("\n>"))


def test_typing_pasting_and_history(model_path):
    with chat(model_path, "-n", 4, "-c", 2048) as screen:
        screen.wait_for_prompt()
        screen.paste(BLOCK + "\n")
        screen.wait_for(lambda text: text.endswith("/exit"))
        screen.press("Enter")
        answered(screen, 1)
        screen.paste(BLOCK + "\n", is_marked=False)
        answered(screen, 2)
        screen.type("one\\")
        screen.press("Enter")
        screen.type("two")
        screen.press("M-Enter")
        screen.type("é")
        screen.press("Enter")
        answered(screen, 3)
        screen.type("dropped")
        screen.press("C-c")
        screen.wait_for(lambda text: text.endswith("leaves.\n>"))
        assert "did you mean /help?" in screen.enter("/hlep")
        screen.type("/ret")
        screen.press("Tab", "Enter")
        answered(screen, 4)
        assert questions(screen) == [BLOCK, BLOCK, "one\ntwo\né"]
        screen.press("C-d")
        screen.wait_for(lambda text: text.endswith("exit status 0"))
    assert stat.S_IMODE(history.history_path().stat().st_mode) == 0o600

    with chat(model_path, "-n", 4, redirection="> answers.txt") as screen:
        screen.wait_for_prompt()
        screen.press("C-r", "t", "w", "o")
        screen.wait_for(lambda text: "two" in text.split("Ctrl-D")[1])
        screen.press("Enter")  # It ends the search.
        screen.wait_for(lambda text: "search" not in text)
        screen.press("Enter")
        answered(screen, 1)
        question, answer = saved(screen)
        assert question["content"] == "one\ntwo\né"
    assert Path("answers.txt").read_text() == answer["content"] + "\n"


def test_ctrl_c_stops_an_answer_and_what_was_pasted_meanwhile_waits(model_path):
    with chat(model_path, "-c", 1_000_000, "--no-history") as screen:
        screen.wait_for_prompt()
        before = screen.text()
        screen.type("Go")
        screen.press("Enter")
        screen.wait_for(lambda text: len(text) > len(before) + 100)
        screen.press("C-c")
        screen.wait_for(lambda text: text.endswith("stopped\n\n>"))
        assert "^C" not in screen.text()

        screen.enter("/set max_tokens 2000")
        before = screen.text()
        screen.type("Again")
        screen.press("Enter")
        screen.wait_for(lambda text: len(text) > len(before) + 10)
        screen.paste("X\nY\n")
        text = screen.wait_for(lambda text: text.endswith("> X\n  Y"))
        assert "more cached" in text
        assert text[len(before) :].count("X") == 1
        screen.press("C-c")
        screen.wait_for(lambda text: text.endswith("\n>"))
        assert questions(screen) == ["Go", "Again"]
    assert not history.history_path().exists()


def test_a_long_history_loses_its_older_half(monkeypatch):
    monkeypatch.setattr(history, "MAX_BYTES", 1000)
    path = Path("history")
    entries = [f"line {number}\n\n# and more" for number in range(50)]
    for entry in entries:
        history.History(path).store_string(entry)
    kept = list(history.History(path).load_history_strings())
    assert 5 < len(kept) < 15
    assert kept == entries[::-1][: len(kept)]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_history_that_cannot_be_written_is_reported_once(caplog):
    Path("file").touch()
    broken = history.History(Path("file/history"))
    broken.store_string("a")
    broken.store_string("b")
    assert list(broken.load_history_strings()) == []
    assert caplog.text.count("cannot keep the history") == 1
