"""The chat and status pages in headless Chromium, with real answers and with scripted ones."""

import json
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import tiny
from tests.support.serving import LETTERS, server
from tests.support.system import require

pytestmark = pytest.mark.browser

CHAT = "**/v1/chat/completions"
DONE = "data: [DONE]\n\n"
CONTEXT = 32768
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]
STATUS = {
    "model": "scripted",
    "uptime_seconds": 3725.5,
    "requests": {"running": 2, "waiting": 3, "finished": 1234, "preempted": 5},
    "tokens": {"prompt": 600, "cached": 1800, "generated": 70},
    "cache_hit_rate": 0.75,
    "memory": {
        "resident": 3 << 29,
        "weights": 1 << 30,
        "cache_held": 1 << 20,
        "cache_idle": 0,
        "cache_total": 4 << 20,
    },
    "context": 4096,
    "threads": 8,
    "cpu_target": "avx2",
}
# The markup that the renderer makes of a text, with no attributes but those named here.
RENDER = """async (text) => {
    const { renderMarkdown } = await import("/static/markdown.js");
    const container = document.createElement("div");
    renderMarkdown(container, text);
    for (const node of container.querySelectorAll("*"))
        for (const name of node.getAttributeNames())
            if (!["href", "start"].includes(name)) node.removeAttribute(name);
    return container.innerHTML;
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    model = tiny.write_model(folder, max_position_embeddings=CONTEXT)
    with server(model, "--alias", "tiny", "-c", CONTEXT, "-t", 1) as process:
        yield process.url


@pytest.fixture(scope="module")
def browser():
    require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def page(browser, url):
    """Fails the test on a script error, a breach of the policy or a request to another origin."""
    faults = []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    with browser.new_context(base_url=url, color_scheme="light") as context:
        context.route(lambda address: not address.startswith(f"{url}/"), refuse)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.goto("/")
        yield page
    assert faults == []


def event(value):
    return f"data: {json.dumps(value)}\n\n"


def delta(**fields):
    return event({"choices": [{"delta": fields, "finish_reason": None}]})


def script(page, *events):
    stream = "".join(events)
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=stream))


def only_letters(page):
    """The real server answers, in letters, up to its token limit."""
    extra = {"logit_bias": LETTERS, "ignore_eos": True}
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | extra))


def send(page, text):
    page.fill("#message", text)
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    return sent.value


def converse(page, text):
    body = send(page, text).post_data_json
    expect(page.locator("#send")).to_be_visible()
    return body


def configure(page, **fields):
    page.click("#open-settings")
    for name, value in fields.items():
        field = page.locator(f"[name={name}]")
        (field.select_option if name == "reasoning_effort" else field.fill)(str(value))
    page.get_by_role("button", name="Done").click()


@pytest.mark.parametrize("path", ["/", "/status", "/static/chat.js"])
def test_files_carry_the_policy(url, path):
    got, head = httpx.get(url + path), httpx.head(url + path)
    assert (got.status_code, head.status_code, head.content) == (200, 200, b"")
    policy = got.headers["content-security-policy"]
    assert {"default-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert "unsafe" not in policy
    assert got.headers["x-content-type-options"] == "nosniff"


@pytest.mark.parametrize("name", ["absent.js", "..%2Fpages.py", "..%5Cpages.py", "%2E%2E", "%00"])
def test_no_other_file_is_served(url, name):
    assert httpx.get(f"{url}/static/{name}").status_code == 404


def test_a_real_conversation_shows_on_both_pages(page, url):
    expect(page.locator("#model")).to_have_text("tiny")
    only_letters(page)
    configure(page, max_tokens=12, seed=3)
    first = converse(page, "Hi")
    whole = first | {"stream": False, "logit_bias": LETTERS, "ignore_eos": True}
    (choice,) = httpx.post(f"{url}/v1/chat/completions", json=whole).json()["choices"]
    answer = {"role": "assistant", "content": choice["message"]["content"]}
    expect(page.locator(".answer")).to_have_text(answer["content"])
    expect(page.locator(".speed")).to_have_text(re.compile(r"^[\d.]+ tok/s · 12 tokens .* limit$"))
    assert converse(page, "More")["messages"][:2] == [{"role": "user", "content": "Hi"}, answer]
    page.click("#new-chat")
    expect(page.locator(".turn")).to_have_count(0)
    assert converse(page, "Anew")["messages"] == [{"role": "user", "content": "Anew"}]

    page.goto("/status")
    generated = httpx.get(f"{url}/status/json").json()["tokens"]["generated"]
    expect(page.locator("#generated")).to_have_text(f"{generated:,}")
    assert not re.search("NaN|undefined", page.inner_text("body"))


def test_stop_keeps_the_text_and_frees_the_server(page):
    only_letters(page)
    configure(page, max_tokens=CONTEXT - 100)
    send(page, "Go on")
    expect(page.locator(".answer")).to_have_text(re.compile("[a-h]+"))
    with page.expect_event("requestfailed"):
        page.click("#stop")
    expect(page.locator(".speed")).to_have_text("stopped")
    expect(page.locator(".answer")).to_have_text(re.compile("[a-h]+"))
    expect(page.locator("#error")).to_be_hidden()
    page.goto("/status")
    expect(page.locator("#running")).to_have_text("0")
    assert int(page.inner_text("#generated").replace(",", "")) < CONTEXT - 100


def test_keys_and_abandoned_questions(page):
    page.route(CHAT, lambda route: None)
    page.fill("#message", "one")
    page.keyboard.press("Shift+Enter")
    expect(page.locator("#message")).to_have_value("one\n")
    send(page, "first")
    page.keyboard.type("second")
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    expect(page.locator("#message")).to_have_value("first\n\nsecond")
    send(page, "forget this")
    page.click("#new-chat")
    expect(page.locator("#send")).to_be_visible()
    expect(page.locator("#message")).to_have_value("")


def test_settings_are_kept_and_empty_ones_are_not_sent(page):
    script(page, delta(content="ok"), DONE)
    hi = {"role": "user", "content": "Hi"}
    assert converse(page, "Hi") == {"messages": [hi], "stream": True}
    fields = {"temperature": 0, "top_p": 0.5, "max_tokens": 9, "seed": 0, "reasoning_effort": "low"}
    configure(page, system="Be brief.", **fields)
    page.reload()
    messages = [{"role": "system", "content": "Be brief."}, hi]
    assert converse(page, "Hi") == {"messages": messages, "stream": True, **fields}
    configure(page, seed="")
    assert set(fields) - set(converse(page, "Hi")) == {"seed"}


def test_markdown(page):
    address = "https://a.invalid/b_(c)"
    code = "<div><div><span>{}</span><button>Copy</button></div><pre><code>{}</code></pre></div>"
    cases = {
        "## A *b* ##\ntext\n\n---": "<h2>A <em>b</em></h2><p>text</p><hr>",
        "**a *b*** ~~c~~ _d_": "<p><strong>a <em>b</em></strong> <del>c</del> <em>d</em></p>",
        "***a*** *b**c**d*": "<p><em><strong>a</strong></em> <em>b<strong>c</strong>d</em></p>",
        r"a_b_c 2 * 3 * 4 \*x\* **open `": "<p>a_b_c 2 * 3 * 4 *x* **open `</p>",
        "`*a*` `` b`c ``": "<p><code>*a*</code> <code>b`c</code></p>",
        "````py\n```\n\t*a*\n````\nb": code.format("py", "```\n\t*a*") + "<p>b</p>",
        "```\nunfinished": code.format("", "unfinished"),
        "3. a\n  - b\n\n4. c": (
            '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'
        ),
        "- a\n  ```\n   b\n  ```": f"<ul><li><p>a</p>{code.format('', ' b')}</li></ul>",
        "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
        "x\n| a | b |\n|---|--:|\n| *c* | d\\|e |": (
            "<p>x</p><div><table><thead><tr><th>a</th><th>b</th></tr></thead>"
            "<tbody><tr><td><em>c</em></td><td>d|e</td></tr></tbody></table></div>"
        ),
        f"[*a*]({address}) [b]": f'<p><a href="{address}"><em>a</em></a> [b]</p>',
        f"({address}).": f'<p>(<a href="{address}">{address}</a>).</p>',
        "<mailto:a@b.invalid>": '<p><a href="mailto:a@b.invalid">mailto:a@b.invalid</a></p>',
    }
    assert {text: page.evaluate(RENDER, text) for text in cases} == cases


def test_hostile_markdown_stays_shallow_and_ends(page):
    """At these sizes, quadratic work is some ten billion steps for each text."""
    n = 200_000
    units = [">", "- ", "[", "[a](", "*a ", "a* ", " ", " #", "<http:", "\n", "\\"]
    texts = [f"{unit * n}x" for unit in units] + [
        "*a " * n + "a* " * n,
        "".join("`" * length + " " for length in range(1000, 0, -1)),
        "|a" * 3000 + "\n" + "|-" * 3000 + "\n|" * 3000,
    ]
    measure = """async (texts) => {
        const { renderMarkdown } = await import("/static/markdown.js");
        const deepest = (node) =>
            1 + [...node.children].reduce((most, child) => Math.max(most, deepest(child)), 0);
        const sizes = (text) => {
            const container = document.createElement("div");
            renderMarkdown(container, text);
            return [deepest(container), container.querySelectorAll("*").length];
        };
        setTimeout(() => console.log(JSON.stringify(texts.map(sizes))));
    }"""
    with page.expect_console_message(timeout=60_000) as said:
        page.evaluate(measure, texts)
    depths, elements = zip(*json.loads(said.value.text), strict=True)
    assert max(depths) < 40
    assert max(elements) < 10_000


def test_text_cannot_become_markup(page):
    tags = '<img src="/planted" onerror="alert(1)"><script>alert(1)</script>'
    links = "[a](javascript:alert(1)) [b](data:text/html,x) [c](//a.invalid) [d](/health)"
    text = f"{tags} {links} ![e](https://a.invalid/e.png)\n```{tags}\n{tags}"
    script(page, delta(reasoning_content=tags), delta(content=text), DONE)
    converse(page, tags)
    page.click("summary")
    for place in (".question", ".reasoning", ".answer > p", "pre"):
        expect(page.locator(place)).to_contain_text(tags)
    assert page.locator("main :is(img, script)").count() == 0
    expect(page.locator("main a")).to_have_attribute("href", "https://a.invalid/e.png")


def test_reasoning_is_folded_and_code_is_copied(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    pieces = [delta(content=piece) for piece in ("``", "`py\nprint('é')", "\n```")]
    script(page, ": keep-alive\n\n", delta(reasoning_content="Hmm."), *pieces, DONE)
    converse(page, "Hi")
    expect(page.get_by_text("Hmm.")).to_be_hidden()
    page.press("summary", "Enter")
    expect(page.get_by_text("Hmm.")).to_be_visible()
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "print('é')"
    assert converse(page, "More")["messages"][1]["content"] == "```py\nprint('é')\n```"


def test_a_failure_gives_the_question_back(page):
    failures = {
        "<b>long</b>": lambda r: r.fulfill(status=400, json={"error": {"message": "<b>long</b>"}}),
        "status 502": lambda r: r.fulfill(status=502, body="Bad Gateway"),
        "cannot be reached": lambda r: r.abort(),
        "no memory": lambda r: r.fulfill(body=event({"error": {"message": "no memory"}})),
    }
    for message, fail in failures.items():
        page.route(CHAT, fail)
        assert len(converse(page, "My question")["messages"]) == 1
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.locator("#message")).to_have_value("My question")
        expect(page.locator(".turn")).to_have_count(0)
    script(page, delta(content="Half"))
    converse(page, "My question")
    expect(page.get_by_role("alert")).to_contain_text("connection was lost")
    expect(page.locator(".answer")).to_have_text("Half")


def test_both_pages_ask_for_the_key(page, model_path):
    with server(model_path, "--alias", "locked", "--api-key", "sesame") as process:
        page.context.unroute_all()
        page.goto(f"{process.url}/status")
        for key in ("wrong", "sesame"):
            expect(page.get_by_label("API key")).to_be_focused()
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text("locked")

        page.evaluate("localStorage.clear()")
        page.goto(process.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("sesame\n")
        expect(page.locator("#model")).to_have_text("locked")
        configure(page, max_tokens=2)
        assert send(page, "Hi").response().status == 200


def test_the_theme_follows_the_system_until_it_is_switched(page):
    root = page.locator("html")
    expect(root).to_have_css("color-scheme", "light")
    page.emulate_media(color_scheme="dark")
    expect(root).to_have_css("color-scheme", "dark")
    page.click("#theme")
    page.goto("/status")
    expect(root).to_have_css("color-scheme", "light")


def test_nothing_overflows_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 600})
    wide = "w" * 200
    script(page, delta(content=f"{wide}\n\n|{wide}|\n|-|\n\n```\n{wide}\n```"), DONE)
    converse(page, wide)
    fits = "[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= 320)"
    assert page.evaluate(fits)
    page.goto("/status")
    expect(page.locator("#model")).to_have_text("tiny")
    assert page.evaluate(fits)


def test_status_shows_totals_and_rates_and_outlives_an_outage(page):
    page.route("**/status/json", lambda route: route.abort())
    page.goto("/status")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    totals = iter(range(70, 10**6, 50))

    def advance(route):
        route.fulfill(json=STATUS | {"tokens": STATUS["tokens"] | {"generated": next(totals)}})

    page.route("**/status/json", advance)
    expect(page.locator("#generated-rate")).to_have_text(re.compile("[1-9]"))
    expect(page.get_by_role("alert")).to_be_hidden()
    shown = {
        "prompt-rate": "0.0",
        "waiting": "3",
        "finished": "1,234",
        "hit-rate": "75%",
        "resident": "1.5 GiB",
        "cache-idle": "0 B",
        "uptime": "1 h 2 min",
    }
    assert {name: page.inner_text(f"#{name}") for name in shown} == shown
    assert page.locator("#held-bar").evaluate("bar => bar.style.width") == "25%"
    assert "59," in page.get_attribute("#generated-chart polyline", "points")


def test_both_pages_show_several_models(page, model_path, tmp_path):
    for name in ("first", "second"):
        shutil.copy(model_path, tmp_path / f"{name}.gguf")
    with server("--models-dir", tmp_path, "-t", 1, "-n", 4) as process:
        page.context.unroute_all()
        page.goto(process.url)
        page.select_option("#model-choice", "second")
        page.reload()
        expect(page.locator("#model-choice")).to_have_value("second")
        assert converse(page, "Hi")["model"] == "second"
        page.goto(f"{process.url}/status")
        expect(page.locator("#model-list dt")).to_have_text(["second", "first"])
        expect(page.locator("#model-list dd").last).to_have_text("unloaded")
