"""Headless Chromium on the server's pages, and what a user does on the chat page."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from stretto.base.pacing import never_pause
from stretto.server.markdown.blocks import GrowingText
from tests.support.system import require

CHAT = "**/ui/chat"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]
# The stream of the next request to a path stays open, and `feed` writes to it.
OPEN_STREAM = """(wanted) => {
    const real = fetch;
    const body = new ReadableStream({ start: (stream) => {
        const encoder = new TextEncoder();
        window.feed = (text) => text ? stream.enqueue(encoder.encode(text)) : stream.close();
    }});
    window.fetch = async (path, options) => {
        if (path !== wanted) return real(path, options);
        window.fetch = real;
        options.signal.onabort = () => feed("");
        return new Response(body);
    };
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def page(browser, url):
    """Fails the test on a script error, a breach of the policy or a request to another host."""
    faults = []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(base_url=url, color_scheme="light", permissions=permissions) as tabs:
        tabs.route(re.compile(r"^(?!http://127\.0\.0\.1:)"), refuse)
        tabs.on("weberror", lambda error: faults.append(error.error))
        tabs.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page = tabs.new_page()
        visit(page, "/")
        yield page
    assert faults == []


def visit(page, address=None):
    """Open the chat page, or else reload it, and wait until it is ready."""
    page.goto(address) if address else page.reload()
    expect(page.locator("#composer:not([inert])")).to_be_attached()


def event(value):
    return f"data: {json.dumps(value)}\n\n"


class Script:
    """The events of an answer whose text the test chooses. The real renderer makes its blocks."""

    def __init__(self):
        self._texts = {"answer": GrowingText(), "reasoning": GrowingText()}

    def event(self, ending=None, **pieces):
        news = {"ending": ending, "timings": {"predicted_n": 1}} if ending else {}
        for name, piece in pieces.items():
            kept, blocks = self._texts[name].add(piece, never_pause, is_last=bool(ending))
            news[name] = {"text": piece, "kept": kept, "blocks": blocks}
        return event(news)


def answer_with(page, answer, **more):
    """Each question gets this answer from now on."""
    stream = ": keep-alive\n\n" + Script().event("stop", answer=answer, **more)
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=stream))


def open_stream(page):
    """Return a function that sends the next answer's events, with the arguments of `event`."""
    page.evaluate(OPEN_STREAM, "/ui/chat")
    script = Script()

    def feed(ending=None, **pieces):
        page.evaluate("text => feed(text)", script.event(ending, **pieces))
        if ending:
            page.evaluate("feed('')")

    return feed


def write(page, text):
    page.fill("#message", text)
    page.keyboard.press("Enter")


def answered(page, act):
    """The body of the request that an action sends, once its answer has ended."""
    with page.expect_request(CHAT) as sent:
        act()
    expect(page.locator("#send")).to_be_visible()
    return sent.value.post_data_json


def converse(page, text):
    return answered(page, lambda: write(page, text))


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def configure(page, **fields):
    page.click("#open-settings")
    for name, value in fields.items():
        field = page.locator(f"[name={name}]")
        (field.select_option if name == "reasoning_effort" else field.fill)(str(value))
    button(page, "Save").click()


def clipboard(page):
    expect(page.locator("[data-feedback=Copied]").first).to_be_attached()
    return page.evaluate("navigator.clipboard.readText()")
