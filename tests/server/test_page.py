"""The chat page, in a real Chromium, against a model that says what a test tells it to."""

import base64
import io
import itertools
import json
import os
import re
import shutil
import threading

import pytest
from chatting import scripted
from loopback import serving
from PIL import Image
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 60_000
CHAT = "**/v1/chat/completions"
# Names under .test and .internal lead to loopback, and no other name leads anywhere.
NAMES = "MAP *.test 127.0.0.1, MAP *.internal 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
CODE = "print(1 < 2)\nprint('done')"
HAND_OVER = """([kind, name, type, data]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt())], name, {type}));
  const Event = kind === "paste" ? ClipboardEvent : DragEvent;
  const details = {clipboardData: transfer, dataTransfer: transfer, bubbles: true};
  document.activeElement.dispatchEvent(new Event(kind, details));
}"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("FORERUN_TEST_ALL") else pytest.skip)("needs chromium")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path,
            chromium_sandbox=not is_root,
            args=[*flags, f"--host-resolver-rules={NAMES}"],
        )


@pytest.fixture(scope="module")
def model(roomy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    with pytest.MonkeyPatch.context() as patch, scripted(roomy, folder, patch) as running:
        yield running


@pytest.fixture
def tab(browser):
    """A blank tab, with storage of its own. A script's error or a blocked load fails the test."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        yield context.new_page()
    assert not faults


@pytest.fixture
def held(model):
    """Sets a script that pauses after some tokens, until the event that is returned is set."""
    may_go_on = threading.Event()

    def hold(text, tokens):
        calls = itertools.count()

        def script(_):
            if next(calls) == tokens:
                may_go_on.wait(2 * PATIENCE_MS / 1000)
            return text

        model.script = script
        return may_go_on

    yield hold
    may_go_on.set()


def visit(tab, url):
    tab.goto(url)
    expect(tab.get_by_label("Model")).to_be_enabled()


def button(tab, name):
    return tab.get_by_role("button", name=name, exact=True).last


def say(tab, text):
    tab.get_by_label("Message", exact=True).fill(text)
    tab.keyboard.press("Enter")


def expect_chat(tab, *texts):
    """Waits until the chat has these messages, and has stored them."""
    expect(tab.locator(".bubble, .markdown")).to_have_text(list(texts))
    expect(tab.locator(".live, [aria-busy]")).to_have_count(0)
    tab.evaluate("import('./page/storage.js').then((storage) => storage.listChats())")


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


def delta(text):
    return {"choices": [{"delta": {"content": text}}]}


def list_models(tab, *models):
    tab.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))


def png(size, color="red"):
    Image.new("RGB", size, color).save(saved := io.BytesIO(), "PNG")
    return base64.b64encode(saved.getvalue()).decode()


def test_an_answer_streams_as_markdown_and_survives_a_reload(tab, model, held):
    start = f"<think>Ask the moon.</think># Tides\n\nAt **noon**.\n\n```python\n{CODE}\n```\n\n"
    may_go_on = held(start + "Mind the tide at the harbour wall.\n\nBye.", len(start) + 15)
    requests = []
    tab.on("request", lambda request: requests.append(request))
    visit(tab, model.url)
    say(tab, "When?")
    expect(tab.locator(".live strong")).to_have_text("noon")
    expect(tab.locator(".live pre")).to_have_text(CODE)
    expect(tab.get_by_text("Ask the moon.")).to_be_hidden()
    may_go_on.set()
    ending = re.compile("^Tides.*wall.Bye.$", re.DOTALL)
    expect_chat(tab, "When?", ending)
    expect(tab.locator(".figures")).to_contain_text(re.compile(r"[\d.]+\stokens/s · \d+\stokens"))

    tab.reload()
    expect_chat(tab, "When?", ending)
    tab.get_by_text("Reasoning", exact=True).first.click()
    expect(tab.get_by_text("Ask the moon.")).to_be_visible()
    button(tab, "Copy code").click()
    expect(tab.get_by_role("status")).to_have_text("Copied.")
    assert tab.evaluate("navigator.clipboard.readText()") == CODE
    assert all(request.url.startswith(f"{model.url}/") for request in requests)


def test_a_models_text_runs_nothing_and_loads_nothing(tab, model):
    model.script = (
        "<think><img src=//a.test/t></think><script>ran=1</script><img src=x onerror='ran=1'>\n\n"
        "![cat](http://a.test/c.png) [go](javascript:ran=1)"
    )
    visit(tab, model.url)
    urls = []
    tab.on("request", lambda request: urls.append(request.url.removeprefix(model.url)))
    say(tab, "<img src=//a.test/q>")
    expect_chat(tab, "<img src=//a.test/q>", re.compile(r"^<script>ran=1.*\[go\]\(javascript"))
    expect(tab.locator("#messages :is(img, script), #chats img")).to_have_count(0)
    expect(tab.locator("#messages a")).to_have_text(["[image: cat]"])
    assert tab.evaluate("window.ran") is None
    assert all(url.startswith(("/v1/", "/page/")) for url in urls)


def test_stop_regenerate_and_edit_by_keyboard(tab, model, held):
    may_go_on = held("Wait for " + "it " * 200, 40)
    visit(tab, model.url)
    tab.keyboard.type("When?\n")
    expect(tab.locator(".markdown")).to_contain_text("Wait for")
    tab.keyboard.press("Escape")
    expect(tab.locator(".note")).to_have_text("Stopped.")
    model.script = lambda prompt: "At Oban." if "Where?" in prompt else "At noon."
    may_go_on.set()

    button(tab, "Regenerate").press("Enter")
    expect_chat(tab, "When?", "At noon.")
    tab.keyboard.press("ArrowUp")
    tab.get_by_label("Edited message").fill("Where?")
    tab.keyboard.press("Enter")
    expect_chat(tab, "Where?", "At Oban.")
    assert "When?" not in model.prompts[-1].text

    button(tab, "Previous version").press("Enter")
    expect_chat(tab, "When?", "At noon.")
    button(tab, "Previous version").press("Enter")
    expect_chat(tab, "When?", re.compile("^Wait for"))


def test_settings_and_images_reach_the_request(tab, model):
    visit(tab, model.url)
    button(tab, "Settings").click()
    for label, value in {"System prompt": "Be brief.", "Temperature": "0", "Top-p": "7"}.items():
        tab.get_by_label(label).fill(value)
    tab.keyboard.press("Escape")
    images = png((8, 8)), png((8, 8), "blue")
    for kind, data in zip(("paste", "drop"), images, strict=True):
        tab.evaluate(HAND_OVER, [kind, "a.png", "image/png", data])
    with tab.expect_request(CHAT) as sent:
        say(tab, "Which?")
    body = sent.value.post_data_json
    assert body["temperature"] == 0 and not {"top_p", "top_k"} & body.keys()
    urls = [{"url": f"data:image/png;base64,{data}"} for data in images]
    parts = [{"type": "image_url", "image_url": url} for url in urls]
    assert body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [*parts, {"type": "text", "text": "Which?"}]},
    ]
    expect(tab.locator(".answer .error")).to_contain_text("image")  # This model reads none.

    model.script = "Neither."
    button(tab, "Edit").click()
    for _ in images:
        button(tab, "Remove image").click()
    button(tab, "Send again").click()
    expect_chat(tab, "Which?", "Neither.")
    assert "Be brief." in model.prompts[-1].text


def test_choosing_and_loading_a_model(tab, model):
    list_models(tab, {"id": "embedder", "capability": "embed", "loaded": True})
    tab.goto(model.url)
    expect(tab.get_by_text("forerun pull NAME")).to_be_visible()
    cold = {"id": "cold", "capability": None, "loaded": False}
    list_models(tab, cold, {"id": "warm", "capability": "generate", "loaded": True})
    button(tab, "Look again").click()
    expect(tab.locator("#model option")).to_have_text(["warm", "cold"])
    tab.get_by_label("Model").select_option("cold")

    waiting = []
    tab.route(CHAT, lambda route: waiting.append(route))
    say(tab, "When?")
    expect(tab.locator(".note")).to_have_text(re.compile(r"Loading the model… \d+ s"))
    assert waiting[0].request.post_data_json["model"] == "cold"
    drafts = {"accepted_prediction_tokens": 6, "rejected_prediction_tokens": 2}
    usage = {"choices": [], "usage": {"completion_tokens": 9, "completion_tokens_details": drafts}}
    waiting[0].fulfill(body=events(delta("At"), usage, {"error": {"message": "It crashed."}}))
    expect_chat(tab, "When?", "At")
    expect(tab.locator(".answer .error")).to_have_text("It crashed.")
    expect(tab.locator(".figures")).to_contain_text("6 of 8 drafts accepted")


def test_two_tabs_lose_nothing(tab, model):
    model.script = "Yes."
    visit(tab, model.url)
    say(tab, "First?")
    expect_chat(tab, "First?", "Yes.")
    other = tab.context.new_page()
    other.add_init_script("BroadcastChannel = class { postMessage() {} }")  # It hears no news.
    visit(other, tab.url)
    say(tab, "Here?")
    expect_chat(tab, "First?", "Yes.", "Here?", "Yes.")
    say(other, "There?")
    expect_chat(other, "First?", "Yes.", "There?", "Yes.")
    tab.reload()
    expect_chat(tab, "First?", "Yes.", "There?", "Yes.")
    button(tab, "Previous version").click()
    expect_chat(tab, "First?", "Yes.", "Here?", "Yes.")


def test_the_key_is_asked_for(tab, llama):
    with serving(llama, "--api-key", "sésame") as server:
        tab.goto(server.url)
        tab.get_by_label("API key").fill("wrong")
        tab.keyboard.press("Enter")
        expect(tab.get_by_text("did not accept that key")).to_be_visible()
        tab.get_by_label("API key").fill("sésame")
        tab.keyboard.press("Enter")
        expect(tab.get_by_label("Model")).to_be_enabled()
        tab.reload()
        expect(tab.get_by_label("Model")).to_be_enabled()
        assert "sésame" not in tab.evaluate("JSON.stringify(localStorage)")


def test_another_sites_page_cannot_use_the_server(tab, model):
    tab.goto(model.url.replace("127.0.0.1", "other.internal") + "/health")
    call = "(url) => fetch(url, {method: 'POST', mode: 'no-cors', body: '{}'}).catch(() => {})"
    with tab.expect_response(CHAT) as refused:
        tab.evaluate(call, f"{model.url}/v1/chat/completions")
    assert refused.value.status == 403


def test_a_phone_in_the_dark_over_plain_http(tab, model):
    line = "x" * 90
    model.script = f"{line}\n\n```\n{line}\n```"
    tab.set_viewport_size({"width": 360, "height": 640})
    tab.emulate_media(color_scheme="dark")
    visit(tab, model.url.replace("127.0.0.1", "lan.internal"))
    assert not tab.evaluate("isSecureContext")
    say(tab, "Wide?")
    expect_chat(tab, "Wide?", 2 * line)
    widths = "[document.body, document.getElementById('scroller')].map((e) => e.scrollWidth)"
    assert max(tab.evaluate(widths)) <= 360
    background = tab.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 64
    button(tab, "Copy code").click()
    expect(tab.get_by_role("status")).to_have_text("Copied.")
    tab.get_by_label("Message", exact=True).press("ControlOrMeta+v")
    expect(tab.get_by_label("Message", exact=True)).to_have_value(line)
    expect(tab.get_by_role("link", name="Wide?")).to_be_hidden()
    button(tab, "Chats").click()
    expect(tab.get_by_role("link", name="Wide?")).to_be_visible()


@pytest.mark.sweep
def test_only_the_tail_is_rendered_while_an_answer_grows(tab, model, held):
    text = "".join(f"Paragraph {n} has a wave 🌊 in it.\r\n\r\n" for n in range(30))
    may_go_on = held(text + "more " * 60, len(text.encode()) + 40)
    visit(tab, model.url)
    sent = []
    tab.on("request", lambda r: "markdown" in r.url and sent.append(r.post_data_json["text"]))
    say(tab, "Go on.")
    expect(tab.locator(".markdown p")).to_have_text(
        [*text.split("\r\n\r\n")[:-1], re.compile("mo")]
    )
    before = len(sent)
    may_go_on.set()
    expect_chat(tab, "Go on.", re.compile("(more ){59}more$"))
    assert sent[-1] == text + "more " * 60
    assert not any("Paragraph 28" in each for each in sent[before:-1])
    assert len(sent) < len(text) / 10
    expect(tab.get_by_text("more more").first).to_be_in_viewport()


@pytest.mark.sweep
def test_a_reload_keeps_half_an_answer_and_an_unsent_message(tab, model, held):
    held("It is at noon, or thereabouts.", 25)
    visit(tab, model.url)
    say(tab, "When?")
    expect(tab.locator(".markdown")).to_contain_text("It is")
    tab.keyboard.type("And where")
    stored = """import("./page/storage.js").then(async ({loadChat}) =>
      (await loadChat(location.hash.slice(1))).messages.map(({text}) => text).join())"""
    while "It is" not in tab.evaluate(stored):
        expect(tab.locator(".live")).to_be_visible()
        tab.wait_for_timeout(100)
    tab.reload()
    expect_chat(tab, "When?", re.compile("^It is"))
    expect(tab.locator(".answer")).to_contain_text(re.compile("Unfinished|connection was lost"))
    expect(tab.get_by_label("Message", exact=True)).to_have_value("And where")


@pytest.mark.sweep
def test_plain_text_stands_in_when_rendering_fails(tab, model):
    model.script = "**<b>Bold</b>**"
    tab.route("**/page/markdown", lambda route: route.abort())
    visit(tab, model.url)
    say(tab, "Hi")
    expect_chat(tab, "Hi", "**<b>Bold</b>**")
    tab.unroute("**/page/markdown")
    tab.reload()
    expect(tab.locator(".markdown strong")).to_have_text("<b>Bold</b>")


@pytest.mark.sweep
def test_failures_are_told_and_the_chat_goes_on(tab, model):
    visit(tab, model.url)
    failures = {
        "cannot be reached": lambda route: route.abort(),
        "answered 502": lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"),
        "connection was lost": lambda route: route.fulfill(body=events(delta(""))),
    }
    for number, (words, failure) in enumerate(failures.items()):
        tab.route(CHAT, failure, times=1)
        say(tab, str(number))
        expect(tab.locator(".answer .error").last).to_contain_text(words)
    model.script = "Back."
    say(tab, "3")
    expect_chat(tab, "0", "", "1", "", "2", "", "3", "Back.")
    assert "user\n0\n\n1\n\n2\n\n3<" in model.prompts[-1].text


@pytest.mark.sweep
def test_an_answer_goes_on_behind_another_chat_and_shows_in_another_tab(tab, model, held):
    may_go_on = held("It is at noon, or thereabouts.", 25)
    visit(tab, model.url)
    say(tab, "When?")
    other = tab.context.new_page()
    visit(other, model.url)
    other.get_by_role("link", name="When?").click()
    expect(other.locator(".markdown")).to_contain_text("It is")
    expect(other.locator(".note")).to_contain_text("Unfinished")
    tab.keyboard.press("ControlOrMeta+Shift+O")
    expect_chat(tab)
    may_go_on.set()
    expect_chat(other, "When?", "It is at noon, or thereabouts.")
    tab.go_back()
    expect_chat(tab, "When?", "It is at noon, or thereabouts.")

    other.on("dialog", lambda dialog: dialog.accept())
    button(other, "Delete “When?”").click()
    expect_chat(tab)
    expect(tab.locator("#chats li")).to_have_count(0)


@pytest.mark.sweep
def test_a_large_image_is_made_smaller_and_other_files_are_refused(tab, model):
    visit(tab, model.url)
    tab.evaluate(HAND_OVER, ["drop", "notes.png", "image/png", "AAAA"])
    expect(tab.locator("#notice")).to_contain_text("notes.png is not an image")
    noise = Image.frombytes("L", (4096, 1024), os.urandom(4 << 20))
    noise.save(saved := io.BytesIO(), "PNG")
    large = {"name": "large.png", "mimeType": "image/png", "buffer": saved.getvalue()}
    tab.locator("#files").set_input_files(large)
    expect(tab.locator("#composer img")).to_have_js_property("naturalWidth", 2048)


@pytest.mark.sweep
def test_it_works_without_storage(tab, model):
    model.script = "Yes."
    refusal = "{get() { throw new DOMException('', 'SecurityError') }}"
    for name in ("indexedDB", "localStorage", "sessionStorage"):
        tab.add_init_script(f"Object.defineProperty(window, '{name}', {refusal})")
    visit(tab, model.url)
    say(tab, "Still?")
    expect_chat(tab, "Still?", "Yes.")
    expect(tab.locator("#notice")).to_contain_text("cannot keep your chats")


@pytest.mark.sweep
def test_it_works_under_a_proxys_prefix(tab, model):
    def proxy(route):
        if route.request.url.startswith(f"{model.url}/llm/"):
            route.fulfill(response=route.fetch(url=route.request.url.replace("/llm/", "/")))
        else:
            route.abort()

    model.script = "*Yes.*"
    tab.route("**/*", proxy)
    visit(tab, f"{model.url}/llm/")
    say(tab, "Here?")
    expect_chat(tab, "Here?", "Yes.")
    assert tab.url.startswith(f"{model.url}/llm/#")
    tab.unroute_all(behavior="wait")
