"""Killed processes, full and shut folders, hostile templates, and jobs far beyond the usual."""

import errno
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import httpx2
import pytest
from llguidance import gbnf_to_lark
from pydantic import ValidationError

from stretto import StrettoError
from stretto.base.files import atomic_path
from stretto.server import body
from stretto.store import library
from stretto.store.resolve import resolve
from stretto.text import sandbox
from stretto.text.grammar import Lark, gbnf_grammar
from stretto.text.tools.choice import form_of
from stretto.text.tools.form import Tool
from tests.server.test_serving import restarted
from tests.store.test_store import hub, pull  # noqa: F401
from tests.support import tiny
from tests.support.commands import command, refusal, stretto
from tests.support.serving import server
from tests.text.test_text import render
from tests.text.test_tools import tokenizer_with

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")

KILLED = """
import os, pathlib, signal
replace = pathlib.Path.replace
def die(path, target):
    if target.name.endswith({ending!r}):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(path, target)
pathlib.Path.replace = die
"""
FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"


def after(prelude, *arguments):
    code = f"{prelude}\nfrom stretto.cli import main; main()"
    line = [sys.executable, "-B", "-c", code, *map(str, arguments)]
    return subprocess.run(line, input="", capture_output=True, text=True, timeout=300)


def kill_while_writing(ending, *arguments):
    done = after(KILLED.format(ending=ending), *arguments)
    assert done.returncode == -signal.SIGKILL, done.stderr


def leftovers(folder):
    return [path for path in folder.rglob("*") if path.suffix in (".tmp", ".part", ".safetensors")]


@pytest.fixture
def cache(tmp_path, monkeypatch, model_path):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@posix
def test_a_killed_download_resumes(hub, cache, model_path):  # noqa: F811
    def kill_at_second_try(data):
        if len(hub.transfers) == 2:
            process.kill()
        return data

    hub.cut_at, hub.corrupt = 50_000, kill_at_second_try
    process = subprocess.Popen(command("pull", "some/Model-GGUF"), stderr=subprocess.DEVNULL)
    assert process.wait() == -signal.SIGKILL
    (older := leftovers(cache)[0].parent.with_name("older")).mkdir()
    (older / "0123.part").touch()
    hub.cut_at, hub.corrupt, hub.transfers[:] = 10**9, bytes, []
    assert pull("some/Model-GGUF").read_bytes() == model_path.read_bytes()
    assert (hub.transfers, leftovers(cache)) == ([("Tiny-Q4_K_M.gguf", 50_000)], [])


@posix
def test_a_killed_conversion_keeps_its_download_and_is_cleared_away(hub, cache):  # noqa: F811
    kill_while_writing("model.gguf", "pull", "some/Model:F16")
    assert not library.entries()
    assert {path.suffix for path in leftovers(cache)} == {".tmp", ".safetensors"}
    (other := next(cache.rglob("model.safetensors")).with_name("0123.part")).touch()
    hub.transfers.clear()
    assert pull("some/Model").exists()
    assert (hub.transfers, leftovers(cache)) == ([], [other])


@posix
def test_a_killed_write_of_a_kernel_or_a_page_costs_only_time(cache, model_path, tmp_path):
    run = ("run", model_path, "Hi " * 40, "-n", 4, "--temp", 0, "-t", 1)
    kill_while_writing(".o", *run)
    (orphan,) = leftovers(cache)
    orphan.rename(orphan.with_name(f".other{orphan.name}"))  # of a kernel that never comes again
    assert stretto(*run).stdout
    assert not leftovers(cache)
    expected = restarted(model_path, folder := tmp_path / "kv")[1]
    other = f"import stretto; stretto.LLM({str(model_path)!r}, kv_cache_dir={str(folder)!r})"
    assert after(f"{KILLED.format(ending='.kv')}\n{other}.generate([7] * 99)").returncode < 0
    assert len(leftovers(folder)) == 1
    assert (restarted(model_path, folder), leftovers(folder)) == ((192, expected), [])


def test_only_a_dead_writers_file_is_removed_though_its_number_lives_on(tmp_path):
    live, dead = (tmp_path / f".profile.json.{os.getpid()}.0000000{n}.tmp" for n in (1, 2))
    foreign = tmp_path / f".notes.{2**22 + 1}.00000000.tmp"
    for path in (live, dead, foreign):
        path.touch()
    os.utime(dead, (1e9, 1e9))
    with atomic_path(profile := tmp_path / "profile.json") as temporary:
        temporary.write_text("{}")
    assert set(tmp_path.iterdir()) == {live, foreign, profile}


@posix
def test_a_full_disk_is_named_and_loses_nothing(hub, cache, model_path, tmp_path):  # noqa: F811
    said = after(FULL, "pull", "some/Model-GGUF").stderr
    assert f"cache folder {cache}: File too large; make room" in said
    assert pull("some/Model-GGUF").read_bytes() == model_path.read_bytes()
    assert hub.transfers[-1] == ("Tiny-Q4_K_M.gguf", 20_000)
    (output := tmp_path / "out.gguf").write_text("older")
    said = after(FULL, "convert", model_path.parent / "source", "-o", output).stderr
    assert f"File too large: '{output}'" in said
    assert (output.read_text(), leftovers(tmp_path)) == ("older", [])


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_stored_model_runs_when_nothing_can_be_written(
    number, cache, model_path, tmp_path, monkeypatch, caplog
):
    def refuse(path, mode="r", *arguments, **keywords):
        if mode not in ("r", "rb"):
            raise OSError(number, os.strerror(number), str(path))
        return original(path, mode, *arguments, **keywords)

    source, original = model_path.parent / "source", Path.open
    expected = restarted(resolve(source), None)
    monkeypatch.setattr(Path, "open", refuse)
    assert restarted(source, tmp_path / "kv") == expected
    assert caplog.text.count("cannot save prefixes") == 1
    monkeypatch.setattr(
        "builtins.open", lambda path, *rest, **more: refuse(Path(path), *rest, **more)
    )
    with pytest.raises(StrettoError, match=f"cache folder .*: {os.strerror(number)}"):
        resolve(f"{source}:F16")


def test_without_a_cache_folder_a_file_is_served_and_outlives_its_template(
    model_path, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "file/cache"))
    assert "name another with STRETTO_CACHE" in refusal("pull", model_path.parent / "source")
    trap = "{% if messages[0].content == 'trap' %}{{ '%9999999999d' % 1 }}{% endif %}"
    path = tiny.rewrite(model_path, tmp_path / "m.gguf", {"tokenizer.chat_template": trap + "Hi"})
    with server(path, "-t", 1) as process:
        refused, answered = (
            httpx2.post(
                f"{process.url}/v1/chat/completions",
                json={"messages": [{"role": "user", "content": text}], "max_tokens": 2},
                timeout=60,
            )
            for text in ("trap", "Hi")
        )
        crowded = httpx2.post(f"{process.url}/tokenize", json={"a": [{}] * body.MAX_OBJECTS})
    assert (crowded.status_code, "131072 objects" in crowded.text) == (413, True)
    assert process.said.count("cannot cache kernels") == 1
    assert "chat template made more than" in refused.json()["error"]["message"]
    assert answered.status_code == 200


def doubled(start, step, end=""):
    loop = f"{{% for _ in range(99999) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{end}"


SPIN = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
WIDE = 10**8
HOSTILE = {
    "roles must alternate": ["{{ raise_exception('roles must alternate') }}"],
    "unsafe": ["{{ messages.__class__.__mro__ }}", "{{ big.expandtabs(999) }}"],
    "does not parse": ["{% if %}", "{{ " + "(" * 999, "{{ " + "9" * 5000 + " }}", "{{ 1|pprint }}"],
    "longer than": ["{{ 1 }}" * 99999],
    "recursion": ["{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"],
    "Range too big": ["{{ range(10**9) | list }}"],
    "from a value": [f"{{{{ '{{:{{}}}}'.format(1, {WIDE}) }}}}"],
    "bits": ["{{ 9**(9**9) }}", "{{ ('f' * 9999) | int(base=16) }}", doubled(3, "n.x * n.x")],
    "ran for": [
        SPIN.replace("BODY", ""),
        "{% macro m(n) %}{% if n and m(n - 1) == m(n - 1) %}{% endif %}{% endmacro %}{{ m(50) }}",
        "{% for a in range(60000) %}{% if 'ab' in big %}{% endif %}{% endfor %}",
    ],
    "of memory": [
        "".join(f"{{% set v{n} = big[{n}:] %}}" for n in range(400)),
        doubled(0, "namespace(before=n.x, text=big.upper())"),
    ],
    "characters": [
        *(doubled("'x'", step) for step in ("n.x ~ n.x", "n.x + n.x", "[n.x, n.x]", "(n.x,)")),
        *(doubled("'x'", step) for step in ("{1: n.x, 2: n.x}", "cycler(n.x, n.x).items")),
        SPIN.replace("BODY", "{{ big }}"),
        "{% set s %}" + SPIN.replace("BODY", "x") + "{% endset %}",
        "{% set s %}{% for a in range(999) %}{{ big }}{% endfor %}{% endset %}",
        "{% macro m() %}{{ m(varargs, varargs) }}{% endmacro %}{{ m() }}",
        *(
            f"{{{{ {value} }}}}"
            for value in (
                *("'x' * 10**12", "[big] * 999", "big | list", "cycler(*big)", "big.split('a')"),
                *("range(999) | join(big)", "big.join(['a'] * 999)", "big | join('x' * 999)"),
                *("big | replace('a', 'b' * 999)", "big.replace('', 'b' * 999)"),
                *("big | replace(new='b' * 999, old='a')", "big.strip('b' * 9999 + 'a')"),
                *(f"'%{WIDE}d' % 1", f"'%*d' % ({WIDE}, 1)", f"'%(a){WIDE}d' | format(a=1)"),
                *(f"'{{:{WIDE}}}'.format(1)", "('{0}' * 999).format(big)", f"'a'.zfill({WIDE})"),
                *(f"'a' | center({WIDE})", "('\n' * 999) | indent(big)", f"[1] | batch({WIDE}, 0)"),
                *(f"[1] | slice({WIDE})", f"1.5 | round({WIDE}, 'ceil')", "big.rfind('ab' * 999)"),
                *(
                    f"[1] | tojson(indent={WIDE})",
                    "range(999) | list | tojson(separators=(big, ''))",
                ),
                *(
                    "([''] * 999) | map('default', big, true) | join",
                    "([[1]] * 9999) | sum(start=[])",
                ),
                *(f"'%{WIDE}d' is odd", "([{}] * 999) | groupby('a', default=big)"),
                "([namespace(a=big)] * 999) | join(attribute='a')",
                "('{0.a}' * 999).format(namespace(a=big))",
                f"strftime_now('%{WIDE}Y')",
            )
        ),
    ],
}


@pytest.mark.parametrize(
    ("said", "source"),
    [(said, source) for said, sources in HOSTILE.items() for source in sources],
    ids=lambda text: text[:60],
)
def test_a_template_is_stopped_before_it_takes_much_memory(said, source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 1 << 20)
    monkeypatch.setattr(sandbox, "MAX_BYTES", 4 << 20)
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05 if said == "ran for" else 60)
    tracemalloc.start()
    try:
        with pytest.raises(StrettoError, match=said):
            render("{% set big = 'a' * 200000 %}" + source)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_what_a_template_has_dropped_is_not_held_against_it(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_BYTES", 4 << 20)
    loop = "{% for _ in range(999) %}{% set n.x = [n.x[0] ~ 'a' * 99] %}{% endfor %}"
    assert render("{{ cycler(1, 2).next() }}{{ '%s|%03d' % ('a', 7) }}") == "1a|007"
    assert render("{% set n = namespace(x=['']) %}" + loop + "{{ n.x[0] | length }}") == "98901"


def test_a_grammar_holds_only_the_definitions_that_each_argument_needs():
    def grammar(count):
        shelf = {f"d{n}": {"items": {"$ref": f"#/$defs/e{n}"}} for n in range(count)}
        shelf |= {f"e{n}": {"const": f"word{n}"} for n in range(count)}
        listed = {f"p{n}": {"$ref": f"#/$defs/d{n}"} for n in range(count)}
        lark, tool = Lark(tokenizer_with()), Tool("f", "", {"$defs": shelf, "properties": listed})
        return lark.source(form_of("<arg_key>").grammar(lark, [tool], parallel=False))

    assert len(grammar(200)) < 11 * len(grammar(20))
    assert grammar(20).count(json.dumps("word7")) == 1


def test_a_chain_of_gbnf_rules_is_converted_in_few_passes(monkeypatch):
    chain = "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(200))
    source = f'root ::= r0 | "(" root ")"\n{chain}r200 ::= "b"'
    expected, looks, original = (
        gbnf_to_lark.any_to_lark(source),
        [],
        gbnf_to_lark.RuleRefNode.is_terminal,
    )
    monkeypatch.setattr(
        gbnf_to_lark.RuleRefNode, "is_terminal", lambda node: looks.append(1) or original(node)
    )
    assert gbnf_grammar(source, "grammar").split() == expected.split()
    assert 200 <= len(looks) < 1000


def test_a_list_of_wrong_items_is_described_once():
    class Asked(body.Body):
        prompt: list[int] | list[list[int]]

    with pytest.raises(ValidationError) as caught:
        Asked.model_validate({"prompt": [None] * 999})
    assert caught.value.error_count() == 2


def test_unknown_fields_cannot_flood_the_log(caplog):
    body.Body.model_validate({f"unknown{n}": 1 for n in range(5000)})
    assert 0 < len(caplog.records) <= 16
