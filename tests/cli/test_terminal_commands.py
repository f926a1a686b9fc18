"""The commands of the terminal chat, and its saved conversations."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from stretto import LLM
from stretto.base.errors import ContextError, InputError, StrettoError
from stretto.chat.thinking import Thinking
from stretto.cli.terminal.commands import COMMANDS, Commands, complete, is_command
from stretto.cli.terminal.overrides import Overrides
from stretto.cli.terminal.printing import Printer
from stretto.cli.terminal.session import Session
from tests.support import pictures
from tests.support.commands import stretto
from tests.support.tiny import FIXTURES

OPTIONS = {"logit_bias": dict.fromkeys(range(100, 108), 50), "max_tokens": 6, "seed": 3}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def session(model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Session(str(model_path), OPTIONS | {"threads": 1, "ctx_size": 256})) as made:
        yield made


@pytest.fixture
def say(session, capsys):
    """Gives lines to the chat. Returns what the last one wrote to stdout and to stderr."""
    commands = Commands(session, is_markdown=True)

    def obey(*lines):
        for line in lines:
            capsys.readouterr()
            commands.obey(line)
        return capsys.readouterr()

    return obey


def test_system_set_and_retry_change_the_answer_as_the_api_does(say, session, llm):
    assert say("Hi").out == llm.chat("Hi", **OPTIONS).text + "\n"
    say("/system Be brief.", "/set --temp 1.5", "/set seed=9", "/set parameter top-k 3")
    messages = [{"role": "system", "content": "Be brief."}, user("Hi")]
    expected = llm.chat(messages, **OPTIONS | {"temperature": 1.5, "seed": 9, "top_k": 3})
    assert expected.text != llm.chat("Hi", **OPTIONS).text
    assert say("/retry").out == expected.text + "\n"
    assert session.messages == [user("Hi"), expected.message]
    assert say("/set temperature").err == "temperature is 1.5\n"

    say("/system off", "/set temp default", "/set seed default", "/set top_k default")
    assert say("/retry").out == llm.chat("Hi", **OPTIONS).text + "\n"
    assert say("/set logit_bias 101+100", "/set stop x 'b b'", "/retry").out == "bbbbbb\n"
    assert "101+100" in say("/set").err


@pytest.mark.parametrize(
    ("typed", "enabled", "effort"),
    [
        ({}, None, None),
        ({"reasoning": "on"}, True, None),
        ({"reasoning": "off", "reasoning-effort": "low"}, False, None),
        ({"reasoning-effort": "low"}, True, "low"),
    ],
)
def test_set_switches_reasoning(typed, enabled, effort):
    overrides = Overrides()
    for word, text in typed.items():
        overrides = overrides.changed(word, text)
    assert overrides.thinking() == Thinking(enabled, effort)
    assert overrides.options() == {}


def test_a_mistake_changes_nothing_and_sends_nothing(say, session):
    say("Hi")
    before = list(session.messages)
    for line, message in {
        "/nosuch thing": "/nosuch is not a command",
        "/": "/help lists the commands",
        "/clear everything": "takes nothing",
        "/set temp 0,7": "temperature must be a number",
        "/set temp nan": "temperature must be a number",
        "/set top_k 1.5": "top_k must be",
        "/set temprature 1": "did you mean 'temperature'",
        "/set ctx-size 99": "start again with --ctx-size",
        "/set ignore_eos maybe": "on or off",
        "/set stop 'a": "quotes",
        "/set samplers top_k;top_k": "twice",
        "/set reasoning much": "auto, on",
        "/model absent.gguf": "does not exist",
        "/load absent.json": "cannot read absent.json",
        "/load .": "not a plain file",
        "/load": "name the file",
        "/save": "name the file",
        "/save a\nb": "one line",
        f"/save {__file__}/a.json": "cannot write",
    }.items():
        with pytest.raises(StrettoError, match=message):
            say(line)
    assert session.messages == before
    assert session.overrides == Overrides()


def test_what_counts_as_a_command(say):
    assert not any(map(is_command, ["/etc/hosts is empty", "/* a */", "// b", " /help", "a /b"]))
    assert all(f"/{name}" in say("/help").err for name in COMMANDS)
    Path("a b.json").touch()
    assert complete("/s") == (2, ["/system", "/set", "/save"])
    assert complete("/set temp") == (4, ["temperature"])
    assert complete("/load a ") == (2, ["a b.json"])


def test_a_full_context_is_no_dead_end(say, session):
    say("a" * 50, "b" * 50)
    with pytest.raises(ContextError):
        say("c" * 130)
    assert len(session.messages) == 4
    say("/trim", "/retry")
    assert session.messages[::2] == [user("b" * 50), user("c" * 130)]


def test_another_model_goes_on_with_the_conversation(say, session, model_path, windowed_path):
    session.keywords["chat_template"] = "chatml"
    first = session.chat.model
    say("Hi")
    assert "--chat-template was given for another model" in say(f"/model {windowed_path}").err
    assert session.chat.model.file.path == windowed_path
    assert not session.chat.model.template.is_given
    assert first.host.ledger.is_empty

    Path("cut.gguf").write_bytes(model_path.read_bytes()[:2000])
    with pytest.raises(StrettoError, match="truncated"):
        say("/model cut.gguf")
    say("More")
    assert session.chat.model.file.path == windowed_path
    assert session.messages[::2] == [user("Hi"), user("More")]


def test_a_saved_conversation_goes_on_as_it_would_have(say):
    say("/system Sé breve.", "/set temp 1.2", "Hi\n日本", "/save 'my chat.json'")
    expected = say("More").out
    say("/clear", "/system off", "/set temp 0", "/set top_k 1")
    loaded = say("/load my chat.json")
    assert (loaded.out, "> Hi\n  日本" in loaded.err) == ("", True)
    assert say("More").out == expected
    say("/save")
    assert len(json.loads(Path("my chat.json").read_text())["messages"]) == 5


def test_the_first_version_of_the_format_opens(say, session):
    assert "/model some/model" in say(f"/load {FIXTURES / 'conversation-v1.json'}").err
    assert session.system == "Be brief."
    assert session.overrides.options() == {"temperature": 0.2}
    assert session.messages[1]["reasoning_content"] == "It is a greeting."
    assert say("More").out.strip()


def test_save_replaces_only_its_own_file(say, model_path):
    Path("notes.txt").write_text("Notes.")
    Path("link").symlink_to("notes.txt")
    Path("dangling").symlink_to("absent")
    shutil.copy(model_path, "model.gguf")
    for name in ("notes.txt", "link", "dangling", "model.gguf", ".", "--force notes.txt"):
        with pytest.raises(InputError, match="is not a saved conversation"):
            say(f"/save {name}")
    assert Path("notes.txt").read_text() == "Notes."

    say("Hi", "/save chat.json", "More", "/save chat.json", "/clear")
    with pytest.raises(InputError, match="holds another conversation"):
        say("/save chat.json")
    say("/save chat.json--force")
    assert Path("chat.json--force").exists()
    say("/load chat.json")
    shutil.copy(FIXTURES / "conversation-v1.json", "chat.json")  # as another chat may
    with pytest.raises(InputError, match="holds another conversation"):
        say("/save")
    say("/save --force")
    assert len(json.loads(Path("chat.json").read_text())["messages"]) == 4
    assert not list(Path().glob(".*.tmp"))


def test_a_file_that_cannot_be_loaded_leaves_the_conversation(say, session):
    def with_part(part):
        return {"messages": [user([part])]}

    say("Hi")
    before = list(session.messages)
    for content, message in [
        ({"conversation_version": 2}, "upgrade Stretto"),
        ({"other": 1}, "lacks messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, r"messages\[0\].role"),
        ({"messages": [user(""), {"role": "system", "content": ""}]}, "must be the first"),
        ({"messages": [], "settings": {"temperature": "hot"}}, "in settings, temperature"),
        (with_part({"type": "text"}), "lacks its text"),
        (with_part({"type": "image", "image": "a.png"}), "content"),
        (with_part({"type": "image_url", "image_url": {"url": "a.png"}}), "content"),
    ]:
        Path("bad.json").write_text(json.dumps(content))
        with pytest.raises(InputError, match=message):
            say("/load bad.json")
    assert session.messages == before


def test_pictures_go_with_the_next_message(say, session):
    first, second = pictures.two_pictures()
    first.save("a b.png")
    second.save("c.png")
    Path("cut.png").write_bytes(Path("c.png").read_bytes()[:60])
    with pytest.raises(InputError, match="cannot see"):
        say("/image c.png")

    model = f"{pictures.TOWERS / 'gemma3'}:F32"
    say(f"/model {model}")
    with pytest.raises(InputError, match=r"cut\.png"):
        say("/image c.png cut.png")
    assert "1 picture." in say("/image c.png", "/image off", "/image a b.png").err
    parts = [pictures.url_part(first), pictures.url_part(second), pictures.text_part("What?")]
    with LLM(model, threads=1) as llm:
        expected = llm.chat([user(parts)], **OPTIONS).text + "\n"
        assert expected != llm.chat("What?", **OPTIONS).text + "\n"
    assert say("/image 'c.png'", "What?").out == expected
    assert say("/save chat.json", "/clear", "/load chat.json", "/retry").out == expected
    say("More")
    assert session.messages[::2] == [user(parts), user("More")]

    flags = [word for token in OPTIONS["logit_bias"] for word in ("-l", f"{token}+50")]
    flags += ["-n", 6, "--seed", 3, "-t", 1, "--image", "a b.png", "--image", "c.png"]
    assert stretto("run", model, "What?", *flags).stdout == expected


def test_a_pipe_gets_the_very_text_and_no_reasoning(capsys):
    with closing(Printer(is_markdown=True)) as printer:
        printer.add("Hm.", "")
        printer.add("", "**a**\x1b[1m\n\n- b")
    assert tuple(capsys.readouterr()) == ("**a**\x1b[1m\n\n- b\n", "Hm.\n\n")
