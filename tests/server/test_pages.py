"""The chat and status pages in headless Chromium, with real answers and with scripted ones."""

import base64
import io
import json
import re
import shutil

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import tiny
from tests.support.browser import (  # noqa: F401
    CHAT,
    OPEN_STREAM,
    Script,
    answer_with,
    answered,
    browser,
    button,
    clipboard,
    configure,
    converse,
    event,
    open_stream,
    page,
    visit,
    write,
)
from tests.support.hub import hub  # noqa: F401
from tests.support.serving import LETTERS, server

# ruff: noqa: F811
pytestmark = pytest.mark.browser

CONTEXT = 32768
# With these flags, a tiny model answers in letters, up to its token limit.
IN_LETTERS = ["--ignore-eos", *(f"--logit-bias={token}+{bias}" for token, bias in LETTERS.items())]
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
PASTE = """async ([name, type, data]) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(data)], name, { type }));
    const paste = new ClipboardEvent("paste", { clipboardData, bubbles: true, cancelable: true });
    document.getElementById("message").dispatchEvent(paste);
}"""
STORED_FILES = """() => new Promise((resolve) => {
    indexedDB.open("stretto").onsuccess = ({ target }) => {
        const counting = target.result.transaction("files").objectStore("files").count();
        counting.onsuccess = () => resolve(counting.result);
    };
})"""
# What the first release with stored conversations exported. Every later one must open it.
EXPORT_1 = """{"format": "stretto-conversations", "version": 1, "conversations": [{
    "id": "c1", "title": "Old", "created": 1, "updated": 2, "leaf": "t1", "files": {"f1": "Text"},
    "turns": [{"id": "t1", "parent": null, "first": null, "created": 1, "question": "Why?",
        "attachments": [{"id": "f1", "name": "a.txt", "kind": "text"}], "answer": "**So.**",
        "reasoning": "", "model": "m", "context": 64, "ending": "stop", "timings": null}]}]}"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    model = tiny.write_model(folder, max_position_embeddings=CONTEXT)
    flags = ["--alias", "tiny", "-c", CONTEXT, "-t", 1, "--top-k", 17, "-n", 12, *IN_LETTERS]
    with server(model, *flags) as process:
        yield process.url


@pytest.fixture(scope="module")
def locked_url(model_path):
    """A server that needs a key, and has a short context."""
    flags = ["--alias", "locked", "--api-key", "sesame", "-c", 256, "-t", 1, "-n", 20, *IN_LETTERS]
    with server(model_path, *flags) as process:
        yield process.url


def contents(body):
    return [message["content"] for message in body["messages"]]


def upload(page, field, name, data, kind="text/plain"):
    page.set_input_files(field, {"name": name, "mimeType": kind, "buffer": data})


def picture(size, kind, **options):
    data = io.BytesIO()
    Image.new("RGB", size, "red").save(data, kind, **options)
    return data.getvalue()


@pytest.mark.parametrize("path", ["/", "/status", "/static/chat.js"])
def test_files_carry_the_policy(url, path):
    got, head = httpx.get(url + path), httpx.head(url + path)
    assert (got.status_code, head.status_code, head.content) == (200, 200, b"")
    policy = got.headers["content-security-policy"]
    assert {"default-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert "unsafe" not in policy
    assert got.headers["x-content-type-options"] == "nosniff"
    assert got.headers["x-dns-prefetch-control"] == "off"


@pytest.mark.parametrize("name", ["absent.js", "..%2Fpages.py", "..%5Cpages.py", "%2E%2E", "%00"])
def test_no_other_file_is_served(url, name):
    assert httpx.get(f"{url}/static/{name}").status_code == 404


def test_a_real_conversation_shows_on_both_pages(page, url):
    expect(page.locator("#model")).to_have_text("tiny")
    configure(page, seed=3)
    first = converse(page, "Hi")
    (choice,) = httpx.post(f"{url}/v1/chat/completions", json=first).json()["choices"]
    answer = choice["message"]["content"]
    expect(page.locator(".answer")).to_have_text(answer)
    note = re.compile(r"^tiny · [\d.]+ tok/s · 12 tokens .* limit$")
    expect(page.locator(".speed")).to_have_text(note)
    assert contents(answered(page, button(page, "Continue").click)) == ["Hi", answer]
    expect(page.locator(".answer")).to_have_text(re.compile(f"^{answer}[a-h]{{12}}$"))
    assert contents(converse(page, "More")) == ["Hi", page.inner_text(".answer"), "More"]
    page.click("#new-chat")
    expect(page.locator(".turn")).to_have_count(0)
    assert contents(converse(page, "Anew")) == ["Anew"]

    page.goto("/status")
    generated = httpx.get(f"{url}/status/json").json()["tokens"]["generated"]
    expect(page.locator("#generated")).to_have_text(f"{generated:,}")
    assert not re.search("NaN|undefined", page.inner_text("body"))


def test_a_double_click_sends_and_stop_keeps_the_text(page):
    configure(page, max_tokens=CONTEXT - 100)
    page.fill("#message", "Go on")
    page.dblclick("#send", delay=100)
    expect(page.locator(".answer")).to_have_text(re.compile("[a-h]+"))
    expect(page.locator(".turn")).to_have_attribute("aria-busy", "true")
    page.fill("#message", "Not yet")
    with page.expect_event("requestfailed"):
        page.dblclick("#stop", delay=100)
    expect(page.locator(".speed")).to_have_text("tiny · stopped")
    expect(page.locator(".answer")).to_have_text(re.compile("[a-h]+"))
    expect(page.locator("#message")).to_have_value("Not yet")
    expect(page.locator("#error")).to_be_hidden()
    page.goto("/status")
    expect(page.locator("#running")).to_have_text("0")
    assert int(page.inner_text("#generated").replace(",", "")) < CONTEXT - 100


def test_a_question_without_any_answer_is_given_back(page):
    page.route(CHAT, lambda route: None)
    page.fill("#message", "one")
    page.keyboard.press("Shift+Enter")
    expect(page.locator("#message")).to_have_value("one\n")
    with page.expect_request(CHAT):
        write(page, "first")
    page.keyboard.type("second\n")
    page.keyboard.press("Escape")
    expect(page.locator("#message")).to_have_value("first\n\nsecond")

    failures = {
        "<b>long</b>": lambda r: r.fulfill(status=400, json={"error": {"message": "<b>long</b>"}}),
        "status 502": lambda r: r.fulfill(status=502, body="Bad Gateway"),
        "cannot be reached": lambda r: r.abort(),
        "No memory": lambda r: r.fulfill(body=event({"error": {"message": "no memory"}})),
    }
    for message, fail in failures.items():
        page.route(CHAT, fail)
        assert contents(converse(page, "My question")) == ["My question"]
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.locator("#message")).to_have_value("My question")
        expect(page.locator(".turn, #conversations li")).to_have_count(0)
    page.route(CHAT, lambda route: route.fulfill(body=Script().event(answer="Half")))
    converse(page, "My question")
    expect(page.get_by_role("alert")).to_contain_text("connection was lost")
    expect(page.locator(".answer")).to_have_text("Half")


def test_conversations_and_drafts_survive_a_reload_and_two_tabs(page):
    answer_with(page, "**One**")
    converse(page, "First")
    other = page.context.new_page()
    visit(other, page.url)
    page.fill("#message", "typed here")
    other.fill("#message", "typed there")
    for tab, typed in ((page, "typed here"), (other, "typed there")):
        visit(tab)
        expect(tab.locator("#message")).to_have_value(typed)
        expect(tab.locator(".answer strong")).to_have_text("One")

    # One tab's answer is under way while the other renames the conversation.
    feed = open_stream(other)
    write(other, "Second")
    feed(answer="Tw")
    expect(page.locator(".answer")).to_have_text(["One", "Tw"])
    button(page, "Rename").click()
    page.keyboard.type("Renamed\n")
    feed(answer="o")
    expect(page.locator(".answer")).to_have_text(["One", "Two"])
    visit(other)
    expect(other.locator(".answer")).to_have_text(["One", "Two"])
    expect(other.locator(".speed").last).to_have_text("unfinished")
    expect(other.locator("#conversations a")).to_have_text(["Renamed"])
    expect(other.locator("#message")).to_have_value("")
    expect(page.locator("#message")).to_have_value("typed here")
    assert contents(converse(page, "Third")) == ["First", "**One**", "Second", "Two", "Third"]

    # A draft outlives its tab.
    address = page.url
    page.fill("#message", "for later")
    page.close()
    later = other.context.new_page()
    visit(later, address)
    expect(later.locator("#message")).to_have_value("for later")


def test_the_list_is_searched_deleted_exported_and_imported(page):
    titles = page.locator("#conversations a")
    upload(page, "#import-files", "old.json", b"\xef\xbb\xbf" + EXPORT_1.encode())
    answer_with(page, "Crème brûlée")
    converse(page, "Dessert")
    expect(titles).to_have_text(["Dessert", "Old"])
    page.fill("#search", "BRULEE creme")
    expect(titles).to_have_text(["Dessert"])
    page.fill("#search", "")
    with page.expect_download() as exported:
        page.click("#export-all")

    def delete(title):
        titles.get_by_text(title).click()
        button(page.locator("#conversations li", has_text=title), "Delete").click()
        expect(titles.get_by_text(title)).to_have_count(0)

    delete("Old")
    assert page.evaluate(STORED_FILES) == 0
    button(page, "Undo").click()
    expect(page.locator(".answer strong")).to_have_text("So.")
    with_file = '<file name="a.txt">\nText\n</file>\n\nWhy?'
    assert contents(converse(page, "And?")) == [with_file, "**So.**", "And?"]
    delete("Dessert")

    # The file brings back what was deleted, and leaves what was added since.
    upload(page, "#import-files", "all.json", exported.value.path().read_bytes())
    expect(page.locator("#toasts p").last).to_contain_text("Imported 1 conversation")
    expect(titles).to_have_text(["Old", "Dessert"])
    titles.first.click()
    expect(page.locator(".question")).to_have_text(["Why?", "And?"])

    fresh = EXPORT_1.replace('"c1"', '"c2"')
    as_address = fresh.replace('"kind": "text"', '"kind": "picture"').replace("Text", "/planted")
    refused = {
        "not valid JSON": fresh[:-9],
        "not exported from this page": "[]",
        "format version 2": fresh.replace('"version": 1', '"version": 2'),
        "Conversation 1 of bad.json is damaged": fresh.replace('"parent": null', '"parent": "t1"'),
        "is damaged": as_address,
    }
    for message, text in refused.items():
        upload(page, "#import-files", "bad.json", text.encode())
        expect(page.get_by_role("alert")).to_contain_text(message)
    expect(titles).to_have_count(2)


def test_editing_regenerating_and_deleting_lose_nothing(page):
    turns, answers = page.locator(".turn"), page.locator(".answer")
    for number in "123":
        answer_with(page, f"*A{number}*")
        converse(page, f"Q{number}")
    button(turns.last, "Copy the answer").click()
    assert clipboard(page) == "*A3*"
    answer_with(page, "Again")
    again = answered(page, button(turns.last, "Regenerate").click)
    assert contents(again) == ["Q1", "*A1*", "Q2", "*A2*", "Q3"]
    expect(turns.last.locator(".versions")).to_have_text("2/2")

    page.fill("#message", "unsent")
    button(turns.nth(1), "Edit the question").click()
    expect(page.locator("#message")).to_have_value("Q2")
    page.keyboard.type("b")
    visit(page)
    expect(page.locator("#message")).to_have_value("Q2b")
    answer_with(page, "Edited")
    assert contents(answered(page, page.locator("#send").click)) == ["Q1", "*A1*", "Q2b"]
    expect(answers).to_have_text(["A1", "Edited"])
    expect(page.locator("#message")).to_have_value("unsent")

    button(turns.nth(1), "Previous version").click()
    expect(answers).to_have_text(["A1", "A2", "Again"])
    button(turns.nth(1), "Delete the turn").click()
    expect(answers).to_have_text(["A1", "Again"])
    assert contents(converse(page, "Q4")) == ["Q1", "*A1*", "Q3", "Again", "Q4"]
    button(page, "Undo").click()
    expect(answers).to_have_text(["A1", "A2", "Again", "Edited"])
    expect(turns.nth(1).locator(".versions")).to_have_text("1/2")


def test_files_and_pictures_are_attached(page):
    chips = page.locator("#attached li")
    upload(page, "#files", "a.pdf", b"%PDF-1.7\n", "application/pdf")
    expect(page.get_by_role("alert")).to_contain_text("a.pdf cannot be attached")
    upload(page, "#files", "cut.png", picture((9, 9), "PNG")[:20], "image/png")
    expect(page.get_by_role("alert")).to_contain_text("cut.png cannot be read")
    small = picture((4, 4), "PNG")
    upload(page, "#files", "notes.txt", "Grüße\r\n".encode("utf-16"))
    page.evaluate(PASTE, ["image.png", "image/png", list(small)])
    expect(chips).to_have_count(2)
    expect(page.locator("#cannot-see")).to_contain_text("tiny cannot see pictures")
    write(page, "Look")

    def as_seeing(route):
        listed = route.fetch().json()
        listed["models"][0]["architecture"] = {"input_modalities": ["text", "image"]}
        route.fulfill(json=listed)

    page.route("**/ui/models", as_seeing)
    visit(page)
    expect(page.locator("#model")).to_have_text("tiny")
    expect(page.locator(".turn")).to_have_count(0)
    turned = Image.Exif()
    turned[0x0112] = 6  # The camera was held upright.
    upload(page, "#files", "photo.jpg", picture((3000, 1500), "JPEG", exif=turned), "image/jpeg")
    expect(chips).to_have_count(3)
    answer_with(page, "Red")
    (parts,) = contents(answered(page, page.locator("#send").click))
    pasted, photo = (base64.b64decode(p["image_url"]["url"].split(",")[1]) for p in parts[:2])
    assert pasted == small
    assert Image.open(io.BytesIO(photo)).size == (1024, 2048)
    assert parts[2]["text"] == '<file name="notes.txt">\nGrüße\n</file>\n\nLook'
    visit(page)
    expect(page.locator(".turn img")).to_have_count(2)
    assert contents(converse(page, "More"))[0] == parts
    assert page.evaluate(STORED_FILES) == 3
    page.unroute_all(behavior="ignoreErrors")


def test_settings_are_checked_and_can_be_cancelled(page):
    answer_with(page, "ok")
    expect(page.locator("#model")).to_have_text("tiny")
    configure(page, max_tokens=0, top_p="1.5", seed="1,000", temperature="0,7")
    expect(page.locator("[aria-invalid=true]")).to_have_count(3)
    expect(page.locator("[name=top_k]")).to_have_attribute("placeholder", "17")
    page.keyboard.press("Escape")
    hi = {"role": "user", "content": "Hi"}
    assert converse(page, "Hi") == {"model": "tiny", "messages": [hi]}

    fields = {"top_p": 0.5, "top_k": 0, "max_tokens": 9, "seed": 0, "reasoning_effort": "low"}
    configure(page, system="Be brief.", temperature="0,7", **fields)
    page.click("#open-settings")
    button(page, "Use defaults").click()
    button(page, "Cancel").click()
    visit(page, "/")
    expect(page.locator("#model")).to_have_text("tiny")
    messages = [{"role": "system", "content": "Be brief."}, hi]
    expected = {"model": "tiny", "messages": messages, "temperature": 0.7, **fields}
    assert converse(page, "Hi") == expected

    page.evaluate("localStorage.setItem('stretto.max_tokens', '0')")  # as 0.1.0 could save it
    write(page, "Hi")
    expect(page.locator("[name=max_tokens]")).to_have_attribute("aria-invalid", "true")


def test_text_cannot_become_markup(page):
    tags = '<img src="/planted" onerror="alert(1)"><script>alert(1)</script>'
    links = "[a](javascript:alert(1)) [b](data:text/html,x) [c](//a.invalid) [d](/health)"
    maths = rf"$\href{{/planted}}{{x}} \text{{{tags}}} \style{{color:red}}{{y}}$"
    text = f"{tags} {links} {maths} ![e](https://a.invalid/e.png)\n```{tags}\n{tags}"
    answer_with(page, text, reasoning=tags)
    converse(page, tags)
    page.click("summary")
    for place in (".question", ".reasoning", ".answer > p", "mtext", "pre", "#conversations"):
        expect(page.locator(place)).to_contain_text("<script>alert(1)")
    assert page.locator(":is(main, aside) :is(img, script, [style])").count() == 0
    expect(page.locator(".answer [href]")).to_have_attribute("href", "https://a.invalid/e.png")


def test_a_streaming_block_is_copied_and_scrolled_and_the_view_follows(page):
    code, last = page.locator("pre"), page.locator(".speed")
    feed = open_stream(page)
    write(page, "Hi")
    feed(reasoning="Hmm.")
    expect(page.get_by_text("Hmm.")).to_be_visible()
    lines = f"print('é')  # {'w' * 200}\n" + "x = 1\n" * 60
    feed(answer=f"```py\n{lines}")
    expect(code.locator(".number").last).to_be_in_viewport()
    expect(page.get_by_text("Hmm.")).to_be_hidden()

    code.evaluate("pre => pre.scrollLeft = 90")
    code.locator(".string").evaluate("text => getSelection().selectAllChildren(text)")
    feed(answer="y = 2\n" * 20)
    expect(code).to_contain_text("y = 2")
    assert code.evaluate("pre => [pre.scrollLeft, `${getSelection()}`]") == [90, "'é'"]
    page.fill("#message", "a\nb\nc\nd")  # The box grows, and the view must not be shaken off.
    button(page, "Copy").hover()
    page.mouse.down()
    feed(answer="```\n" + "\nmore\n" * 30)
    expect(page.get_by_text("more")).to_have_count(30)
    page.mouse.up()
    assert clipboard(page) == lines + "y = 2\n" * 19 + "y = 2"
    expect(last).to_be_in_viewport()

    page.mouse.wheel(0, -300)
    expect(page.locator("#to-end")).to_be_visible()
    feed(answer="\nunseen\n")
    expect(page.get_by_text("unseen")).to_be_attached()
    expect(last).not_to_be_in_viewport()
    page.click("#to-end")
    feed("stop", answer="\nend\n" * 30)
    expect(last).to_have_text("1 token")
    expect(last).to_be_in_viewport()


def test_a_full_context_offers_to_go_on(page, locked_url):
    notice, horizon = page.locator("#full"), page.locator(".horizon:visible")
    page.add_init_script("localStorage.setItem('stretto.key', 'sesame')")
    visit(page, locked_url)
    converse(page, "x" * 300)
    expect(page.get_by_role("alert")).to_contain_text("the context holds 256 tokens")
    expect(notice).to_be_hidden()
    for letter in "pq":
        converse(page, letter * 30)
    converse(page, "r" * 120)
    expect(notice).to_contain_text("The context is full")
    expect(page.locator("#message")).to_have_value("r" * 120)
    answered(page, page.locator("#make-room").click)
    expect(page.locator(".turn").last.locator(".answer")).to_have_text(re.compile("[a-h]{20}"))
    expect(page.locator(".turn").last.locator(".horizon")).to_be_visible()
    assert contents(converse(page, "s"))[0] == "r" * 120

    # Now it is an answer that reaches the end of the context.
    page.click("#new-chat")
    converse(page, "p" * 60)
    configure(page, max_tokens=1000)
    converse(page, "q")
    expect(notice).to_contain_text("the model holds 256 tokens")
    expect(horizon).to_have_count(0)
    so_far = page.locator(".answer").last.inner_text()
    assert contents(answered(page, page.locator("#make-room").click)) == ["q", so_far]
    expect(page.locator(".answer").last).to_have_text(re.compile(f"^{so_far}[a-h]+"))
    expect(notice).to_contain_text("Ask something else")


def test_reasoning_that_fills_the_context_is_retried_without_the_oldest_turn(page):
    start = event({"model": "tiny", "context": 256, "dropped": 0})
    stream = start + Script().event("context", reasoning="Hm.")
    converse(page, "p")
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=stream))
    converse(page, "q")
    assert contents(answered(page, page.locator("#make-room").click)) == ["q"]
    expect(page.locator("#full")).to_contain_text("Ask something else")


def test_making_room_keeps_the_system_prompt_and_the_newest_turns(locked_url):
    def asked(messages, **more):
        body = {"messages": messages, "max_tokens": 1, **more}
        response = httpx.post(f"{locked_url}/ui/chat", json=body, headers={"x-api-key": "sesame"})
        start, *_, end = (json.loads(line[6:]) for line in response.iter_lines() if "{" in line)
        return start["dropped"], end["timings"]["prompt_n"] + end["timings"]["cache_n"]

    system = [{"role": "system", "content": "Hm."}]
    turn = [{"role": "user", "content": "p"}, {"role": "assistant", "content": "a"}]
    dropped, tokens = asked(system + turn * 30 + turn[:1], make_room=True)
    assert tokens == asked(system + turn * (30 - dropped) + turn[:1])[1] <= 128
    dropped, tokens = asked(system + turn * (31 - dropped) + turn[:1], make_room=True)
    assert (dropped, tokens > 128) == (0, True)


def test_both_pages_ask_for_the_key_and_the_name_follows_a_restart(page, url, locked_url):
    key = page.get_by_label("API key")
    page.goto(f"{locked_url}/status")
    for typed, message in (("guess", "needs an API key"), ("sesame", "key is wrong")):
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(key).to_be_focused()
        key.fill(typed)
        page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text("locked")

    page.evaluate("localStorage.clear()")
    visit(page, locked_url)
    for typed, message in (("guess", "needs an API key"), ("sesame", "key is wrong")):
        expect(page.locator("#key-problem")).to_contain_text(message)
        expect(key).to_be_focused()
        page.keyboard.type(f"{typed}\n")
    expect(page.locator("#model")).to_have_text("locked")
    converse(page, "Hi")
    expect(page.locator(".speed")).to_contain_text("locked")
    page.route("**/ui/models", lambda route: route.abort())
    expect(page.locator("#open-models")).to_have_attribute("data-state", "away")
    restarted = httpx.get(f"{url}/ui/models").json()
    page.route("**/ui/models", lambda route: route.fulfill(json=restarted))
    expect(page.locator("#model")).to_have_text("tiny")


def test_the_page_works_where_storage_is_blocked(page):
    page.add_init_script("""for (const name of ["indexedDB", "localStorage", "sessionStorage"])
        Object.defineProperty(window, name, { get() { throw new DOMException("blocked"); } });""")
    visit(page)
    expect(page.locator("#not-kept")).to_be_visible()
    answer_with(page, "ok")
    converse(page, "One")
    assert contents(converse(page, "Two")) == ["One", "ok", "Two"]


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
    wide, formula = "w" * 200, "+".join("x" * 50)
    answer_with(page, f"{wide} ${formula}$\n\n$${formula}$$\n\n|{wide}|\n|-|\n\n```\n{wide}\n```")
    upload(page, "#files", f"{wide}.txt", b"text")
    converse(page, wide)
    expect(page.locator("math")).to_have_count(2)
    expect(page.locator("#sidebar")).to_be_hidden()
    page.click("#toggle-sidebar")
    fits = "[...document.querySelectorAll('html, main, aside')].every(e => e.scrollWidth <= 320)"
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


def test_models_are_downloaded_chosen_and_unloaded(page, hub, model_path, tmp_path):
    folder = tmp_path / "models"
    folder.mkdir()
    pulled, rows = "some/Model-GGUF:Q4_K_M", page.locator("#model-list li")
    with server("--models-dir", folder, "-t", 1, "-n", 4) as process:
        visit(page, process.url)
        button(page, "Download a model").click()
        page.fill("#pull-name", "some/Model-GGUF:Q2_K")
        page.keyboard.press("Enter")
        expect(page.locator("#models-error")).to_contain_text("Q2_K")
        page.fill("#pull-name", "some/Model-GGUF")
        page.keyboard.press("Enter")
        expect(rows).to_have_text([re.compile(f"{pulled} .* · loaded")])

        shutil.copy(model_path, folder / "other.gguf")
        button(rows.filter(has_text=pulled), "Unload").click()
        expect(rows.filter(has_text=pulled)).to_contain_text("not loaded")
        rows.get_by_text("other").click()
        expect(rows.filter(has_text="other")).to_contain_text("· loaded")
        visit(page)
        expect(page.locator("#model")).to_have_text("other")
        assert converse(page, "Hi")["model"] == "other"
        page.goto(f"{process.url}/status")
        expect(page.locator("#model-list dt")).to_have_text(["other", pulled])
        expect(page.locator("#model-list dd").last).to_have_text("unloaded")


def test_a_download_shows_its_progress_and_can_be_cancelled(page):
    page.click("#open-models")
    expect(page.locator("#pull-refusal")).to_contain_text("one fixed model")
    listed = {"models": [], "pull_refusal": None}
    page.route("**/ui/models", lambda route: route.fulfill(json=listed))
    page.evaluate(OPEN_STREAM, "/api/pull")
    page.fill("#pull-name", "some/Model")
    page.keyboard.press("Enter")
    report = {"status": "a.gguf", "completed": 10**9, "total": 4 * 10**9}
    page.evaluate("text => feed(text)", json.dumps(report) + "\n")
    expect(page.locator("#pull-status")).to_have_text("a.gguf: 1.0 GB of 4.0 GB")
    expect(page.locator("#pull-progress progress")).to_have_js_property("value", 0.25)
    button(page, "Cancel").click()
    expect(page.locator("#pull-progress")).to_be_hidden()
    expect(page.locator("#models-error")).to_be_hidden()
