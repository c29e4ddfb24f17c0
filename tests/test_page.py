"""The chat page, in a real browser. The tests share one tab and one server, whose answers are scripted."""

import asyncio
import json
import re
import threading
from contextlib import aclosing, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from browsing import chromium
from playwright.sync_api import expect
from scripted_server import KEY, TEMPLATE, ScriptedServer
from serving import Served, wait_for

from drafttree import LLM, Speculation
from drafttree.server.failure import Failure
from drafttree.server.listen import Server, bind
from drafttree.server.replica import Replica
from drafttree.server.settings import Defaults, Settings

DESKTOP, PHONE = {"width": 900, "height": 600}, {"width": 320, "height": 600}
PAUSE = "~"  # With the fixture `held`, an answer waits after this character.
ECHO = "one two three, one two three, one two three"  # Retrieval guesses most of it.
PROBLEM = re.compile("Content Security Policy|Trusted")

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(checkpoint):
    llm = LLM(checkpoint(max_position_embeddings=4096), None, threads=1, chat_template=TEMPLATE)
    with llm, ScriptedServer(llm) as server:
        yield server


@pytest.fixture(scope="module")
def tab(server):
    """No test may see a script fail, the page break its own policy, or a request go to another machine."""
    with chromium() as browser:
        tab = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        tab.problems = []
        tab.on("pageerror", lambda error: tab.problems.append(error))
        tab.on("console", lambda message: PROBLEM.search(message.text) and tab.problems.append(message.text))
        tab.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or tab.problems.append(sent.url))
        yield tab


@pytest.fixture
def page(tab, server, request):
    """A new chat, with the key given. Loading the page costs more than most tests, so it stays until one fails."""
    server.say()
    tab.problems.clear()
    tab.set_viewport_size(DESKTOP)
    tab.emulate_media(color_scheme="light")
    if tab.url != server.root + "/" or request.session.testsfailed:
        tab.goto(server.root + "/health")
        tab.evaluate("key => sessionStorage.setItem('drafttree.key', key)", KEY)
        tab.goto(server.root)
        expect(tab.locator("#model")).to_have_text("tiny")
    store(tab, "null")
    yield tab
    assert not tab.problems


@pytest.fixture
def held(monkeypatch):
    """Makes a stream wait at `PAUSE` until `go` is set, and then fail if there is a `failure`."""
    held = SimpleNamespace(go=threading.Event(), failure=None, streams=0)
    generate = Replica.generate

    async def pausing(replica, spec):
        held.streams += 1
        try:
            async with aclosing(generate(replica, spec)) as updates:
                async for update in updates:
                    if not isinstance(update, list):
                        yield update
                        continue
                    for delta in update:
                        yield [delta]
                        while PAUSE in delta.text and not held.go.is_set():
                            await asyncio.sleep(0.02)
                        if PAUSE in delta.text and held.failure:
                            yield held.failure
        finally:
            held.streams -= 1

    monkeypatch.setattr(Replica, "generate", pausing)
    yield held
    held.go.set()


def store(page, chat):
    """Replaces the saved chat, as another tab would."""
    script = """chat => {
        localStorage.clear();
        localStorage["drafttree.chat"] = chat;
        document.getElementById("notice").hidden = true;
        dispatchEvent(new StorageEvent("storage", { key: "drafttree.chat" }));
    }"""
    page.evaluate(script, chat)


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def send(page, question="Hi"):
    """Returns the new turn."""
    turn = page.locator("article").nth(page.locator("article").count())
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")
    return turn


def ask(page, server, answer, question="Hi"):
    server.say(answer)
    turn = send(page, question)
    expect(turn).to_have_attribute("data-state", "stop")
    return turn


def configure(page, **fields):
    button(page, "Settings").click()
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(str(value))
    button(page, "Save").click()


def style(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)


def test_markdown_streams(page, server, held):
    server.say(f"# Title\n**bold** {PAUSE}\n\n3. item\n\n|a|b|\n|-|-:|\n|1|2|\n\n```python\nif a < b:\n    pass\n```")
    turn = send(page)
    expect(turn.locator(".answer strong")).to_have_text("bold")
    expect(turn).to_have_attribute("data-state", "writing")
    held.go.set()
    expect(turn.locator(".speed")).to_have_text(re.compile(r"[\d.]+ tokens/s · \d+ tokens · \d+% guessed"))
    expect(turn.locator("h1, ol[start='3'], td[align=right], .caption span")).to_have_text(
        ["Title", "item", "2", "python"]
    )
    expect(turn.locator(".tail")).to_be_empty()
    button(turn.locator(".code"), "Copy").click()
    expect(button(turn, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "if a < b:\n    pass"
    button(turn.locator(".actions"), "Copy").click()
    assert page.evaluate("navigator.clipboard.readText()").startswith("# Title\n**bold**")


def test_text_that_is_not_rendered_stays_as_it_is(page, server):
    text = "> " * 40 + "*deep*"
    with page.expect_response(lambda response: response.status == 400):
        turn = ask(page, server, text)
    assert "*deep*" in turn.locator(".answer").text_content()


def test_reasoning_is_folded(page, server):
    turn = ask(page, server, "<think>Let me see.</think>Yes.")
    expect(turn.locator(".answer")).to_have_text("Yes.")
    expect(turn.get_by_text("Let me see.")).to_be_hidden()
    turn.get_by_text("Reasoning").click()
    expect(turn.get_by_text("Let me see.")).to_be_visible()
    page.get_by_label("Colour tokens").check()
    expect(turn.locator(".thoughts")).to_have_text("<think>Let me see.</think>")
    expect(turn.locator(".tokens")).to_have_text("Yes.")


def test_stop_keeps_the_text_and_ends_the_request(page, server, held):
    server.say(f"Begun{PAUSE} and ended")
    turn = send(page)
    expect(turn.locator(".answer")).to_contain_text(PAUSE)
    button(page, "Stop").click()
    expect(turn.locator(".note")).to_have_text("Stopped.")
    wait_for(lambda: held.streams == 0)
    expect(page.get_by_label("Message")).to_be_focused()
    expect(button(turn, "Again without speculation")).to_be_hidden()
    ask(page, server, "Yes", "Go on")
    assert f"assistant:Begun{PAUSE}<" in server.prompts[-1]


def test_regenerate_replaces_the_last_answer_under_a_new_seed(page, server):
    ask(page, server, "First")
    turn = ask(page, server, "Second", "More")
    prompt, seed = server.prompts[-1], server.last_request.sampler.seed
    server.say("Third")
    button(page, "Regenerate").click()  # There is only one.
    expect(page.locator(".answer")).to_have_text(["First", "Third"])
    expect(turn).to_have_attribute("data-state", "stop")
    assert (server.prompts[-1], server.last_request.sampler.seed != seed) == (prompt, True)


def test_a_reload_keeps_the_conversation_and_an_answer_under_way(page, server, held):
    ask(page, server, "<think>Hm.</think>*First*", "One")
    server.say(f"Begun{PAUSE} and ended")
    expect(send(page, "Two").locator(".answer")).to_contain_text(PAUSE)
    page.reload()
    expect(page.locator(".question")).to_have_text(["One", "Two"])
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.locator(".answer p")).to_have_text(["First", f"Begun{PAUSE}"])
    expect(page.locator("article").last).to_have_attribute("data-state", "stopped")
    ask(page, server, "Yes", "Three")
    assert re.search(r"user:One.*assistant:<think>Hm.</think>\*First\*.*user:Two.*Begun.*Three", server.prompts[-1])


def test_a_new_chat_can_be_undone_and_other_tabs_follow(page, server):
    ask(page, server, "First")
    with page.context.new_page() as other:
        other.goto(server.root)
        expect(other.locator("article")).to_have_count(1)
        button(page, "New chat").click()
        expect(page.locator("#welcome")).to_be_visible()
        expect(other.locator("article")).to_have_count(0)
    button(page, "Undo").click()
    expect(page.locator(".answer")).to_have_text("First")


def test_a_saved_chat_of_version_1_opens_and_others_get_a_notice(page):
    store(page, (Path(__file__).parent / "samples/page-chat-v1.json").read_text())
    expect(page.locator(".tokens, .speed, .ratio, .verdict")).to_have_text(
        ["Hello there", "30.0 tokens/s · 3 tokens · 33% guessed", "2.50× the speed", "The text is the same"]
    )
    for text in ("{", '{"version": 2}', '{"version": 1, "turns": [{"answer": {}}]}'):
        store(page, text)
        expect(page.get_by_text("The saved conversation cannot be read")).to_be_visible()


def test_a_full_storage_is_reported(page, server):
    page.evaluate("() => { for (let n = 2 ** 22; n >= 1; n /= 2) try { localStorage[n] = 'x'.repeat(n) } catch {} }")
    ask(page, server, "Yes")
    expect(page.get_by_text("a reload would lose this conversation")).to_be_visible()


def test_it_asks_for_the_key_and_says_when_that_is_wrong(page, server):
    page.evaluate("sessionStorage.clear()")
    page.reload()
    field, refused = page.get_by_label("API key"), page.get_by_text("The server refused that key.")
    expect(field).to_be_focused()
    expect(refused).to_be_hidden()
    field.fill("wrong ключ")
    page.keyboard.press("Enter")
    expect(refused).to_be_visible()

    page.keyboard.press("Escape")
    server.say("Welcome")
    turn = send(page)
    expect(turn.locator(".error")).to_have_text("The server needs its key.")
    field.fill(KEY)
    page.keyboard.press("Enter")
    expect(turn).to_have_attribute("data-state", "stop")
    page.reload()
    expect(page.locator("#model, .answer p")).to_have_text(["tiny", "Welcome"])
    assert KEY not in page.evaluate("JSON.stringify(localStorage) + location.href")


def test_tokens_have_the_colour_of_who_guessed_them(page, server):
    turn = ask(page, server, ECHO)
    page.get_by_label("Colour tokens").check()
    expect(turn.locator(".answer")).to_be_hidden()
    assert turn.locator(".tokens").text_content() == ECHO
    guessed, own = (turn.locator(f".tokens [data-origin={origin}]") for origin in ("retrieval", "target"))
    stats = server.last_request.stats
    assert (guessed.count(), own.count()) == (stats.accepted_tokens, stats.decode_passes + 1)
    assert style(guessed.first, "backgroundColor") != style(own.first, "backgroundColor")
    expect(turn.locator(".legend li")).to_have_text([f"retrieval: {guessed.count()}", f"target: {own.count()}"])
    assert ask(page, server, "While it streams").locator(".tokens").text_content() == "While it streams"


def test_again_without_speculation_gives_the_same_text_and_both_speeds(page, server):
    """The model is free here, and samples. Neither later turns nor new settings may change the request."""
    configure(page, system="Be brief.", temperature=0.9, max_tokens=30, seed=1)
    turn = send(page, ECHO)
    expect(button(turn, "Again without speculation")).to_be_visible()
    first = server.last_request
    assert (first.sampler.params.temperature, first.sampler.params.max_tokens) == (0.9, 30)
    assert "system:Be brief." in server.prompts[-1]
    configure(page, system="", temperature=2, max_tokens=5, seed=7)
    server.say("Too long for five tokens")
    expect(send(page, "More").locator(".note")).to_contain_text("Cut off at the limit")
    assert server.last_request.sampler.seed == 7

    button(turn, "Again without speculation").click()
    expect(turn.locator(".verdict")).to_have_text("The text is the same")
    second = server.last_request
    assert (second.tokens, second.sampler.params) == (first.tokens, first.sampler.params)
    assert first.drafting.strategy.policy and not second.drafting.strategy.policy
    saved = json.loads(page.evaluate("localStorage['drafttree.chat']"))["turns"][0]
    rates = [saved[name]["timings"]["predicted_per_second"] for name in ("answer", "plain")]
    assert turn.locator(".rate").all_text_contents() == [f"{rate:.1f} tokens/s" for rate in rates]


def test_a_different_text_is_called_different(page, server, held):
    turn = ask(page, server, "<think>Hm.</think>It is red.")
    seed = server.last_request.sampler.seed
    for other, marked in (
        ("<think>Hm.</think>It is blue.", "blue."),
        ("<think>Ha.</think>It is red.", "a. It is red."),
    ):
        server.say(other)
        button(turn, "Again without speculation").click()
        expect(turn.locator("mark")).to_have_text(marked)
        expect(turn.locator(".verdict")).to_contain_text("The text differs from character")
    expect(turn.locator("mark")).to_be_visible()
    assert server.last_request.sampler.seed == seed  # The page drew it.

    server.say(f"It is{PAUSE} stopped.")
    button(turn, "Again without speculation").click()
    expect(turn.locator(".verdict")).to_contain_text("Answering again: 6 of")
    page.keyboard.press("Escape")
    expect(turn.locator(".verdict")).to_contain_text("The text differs from character 2 on.")


def test_a_hostile_answer_stays_text(page, server):
    markup = '<script>document.title=1</script><img src=x onerror="document.title=1"><style>*{display:none}</style>'
    links = "[a](javascript:document.title=1) [b](JaVa&#115;cript:1) [c](data:text/html,1) [d](/metrics) <vbscript:e>"
    fetching = f"![picture]({server.root}/leak) [f]({server.root} 'x\" onclick=\"1')"
    hostile = f'<think>{markup}</think>{markup}\n\n{links}\n\n{fetching}\n\n```"><b>\n</code></pre><b id=stop>\n```'
    turn = ask(page, server, hostile, markup)
    server.say(f"!{markup}")
    button(turn, "Again without speculation").click()
    expect(turn.locator("mark")).to_have_text(f"!{markup}")
    for _ in ("as it came", "as it was saved"):
        expect(turn.locator("pre")).to_have_text("</code></pre><b id=stop>")
        expect(turn.locator(".question, .thoughts, .answer p:first-child")).to_have_text([markup] * 3)
        assert turn.locator("script, img, style, b, [onclick], [id]").count() == 0
        assert turn.locator("a[target=_blank][rel~=noopener]").all_text_contents() == ["picture", "f"]
        assert turn.locator("a").count() == 2
        store(page, page.evaluate("localStorage['drafttree.chat']"))
    page.get_by_label("Colour tokens").check()
    assert "".join(turn.locator(".thoughts, .tokens").all_text_contents()) == hostile
    assert page.title() == "drafttree"


def test_the_policy_holds_if_the_sanitizer_fails(page, server, monkeypatch):
    markup = "<img src=/absent onerror=\"document.title='hit'\">"
    monkeypatch.setattr("drafttree.server.page.markdown.sanitize", lambda html: markup)
    with page.expect_console_message(lambda message: PROBLEM.search(message.text)):
        ask(page, server, "Y")
    expect(page.locator(".answer img")).to_have_js_property("complete", True)
    assert page.title() == "drafttree"
    page.problems.clear()


def test_a_refused_message_shows_the_reason_and_is_left_out(page, server):
    turn = send(page, "long " * 900)
    expect(turn.locator(".error")).to_contain_text("maximum context length is 4096 tokens")
    ask(page, server, "Yes", "Short")
    assert "long" not in server.prompts[-1]
    expect(turn.locator(".note")).to_contain_text("left out of the conversation")


def test_an_error_in_a_stream_is_shown_after_its_text(page, server, held):
    held.failure = Failure(503, "The server is shutting down.")
    held.go.set()
    server.say(f"Begun{PAUSE} and ended")
    expect(send(page).locator(".answer, .error")).to_have_text([f"Begun{PAUSE}", "The server is shutting down."])


def test_a_server_that_falls_silent_is_given_up(page, server, held):
    page.evaluate("() => { real = setTimeout; setTimeout = (f, ms) => real(ms < 30000 ? f : (giveUp = f), ms) }")
    server.say(f"Begun{PAUSE} and ended")
    turn = send(page)
    expect(turn.locator(".answer")).to_contain_text(PAUSE)
    page.evaluate("() => { setTimeout = real; giveUp() }")
    expect(turn.locator(".error")).to_contain_text("The connection was lost")
    wait_for(lambda: held.streams == 0)


def test_the_keyboard_is_enough(page, server, held):
    def tab_back_to(target):
        for _ in range(12):
            page.keyboard.press("Shift+Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        pytest.fail("Shift+Tab never got there")

    server.say(f"Begun{PAUSE} and ended", "Again", "Again")
    page.get_by_label("Message").focus()
    for key in ("Enter", "a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".answer")).to_contain_text(PAUSE)
    assert page.locator(".question").all_text_contents() == ["a\nb"]
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_have_text("Stopped.")
    for name, announced in (("Regenerate", "Again"), ("Again without speculation", "The text is the same")):
        tab_back_to(button(page, name))
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text(announced)
    tab_back_to(page.get_by_label("Colour tokens"))
    page.keyboard.press("Space")
    expect(page.locator(".tokens")).to_be_visible()


def test_it_fits_a_phone_and_follows_the_answer(page, server):
    page.set_viewport_size(PHONE)
    wide = f"{'w' * 45}\n\n```\n{'code ' * 9}\n```\n\n{'|cell' * 7}\n{'|-' * 7}\n\n" + "a\n" * 12
    turn = ask(page, server, wide, "q" * 90)
    expect(turn.locator("table")).to_be_attached()
    server.say(wide)
    button(turn, "Again without speculation").click()
    expect(turn.locator(".verdict")).to_have_text("The text is the same")
    for is_coloured in (False, True):
        page.get_by_label("Colour tokens").set_checked(is_coloured)
        assert page.locator("html, main").evaluate_all("all => all.map(one => one.scrollWidth)") == [320, 320]
    for part in (turn.locator(".bars"), button(page, "Send"), button(page, "New chat")):
        expect(part).to_be_in_viewport(ratio=1)


def test_on_a_touch_screen_enter_adds_a_line(page, server):
    with page.context.browser.new_page(has_touch=True, is_mobile=True, viewport=PHONE) as phone:
        phone.goto(server.root)
        phone.get_by_label("API key").fill(KEY)
        button(phone, "Connect").tap()
        expect(phone.locator("#model")).to_have_text("tiny")
        server.say("Yes")
        turn = send(phone, "Two")
        phone.keyboard.type("lines")
        button(phone, "Send").tap()
        expect(turn.locator(".answer")).to_have_text("Yes")
        assert turn.locator(".question").text_content() == "Two\nlines"


def luminance(colour):
    """As in WCAG, with the 0.05 that its contrast adds."""
    channels = [((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in re.findall(r"\d+", colour)]
    return 0.05 + 0.2126 * channels[0] + 0.7152 * channels[1] + 0.0722 * channels[2]


def test_dark_mode_follows_the_system_and_stays_legible(page, server):
    turn = ask(page, server, ECHO)
    page.get_by_label("Colour tokens").check()
    body, guessed = page.locator("body"), turn.locator(".tokens [data-origin=retrieval]").first
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        for text, ground in ((body, body), (turn.locator(".speed"), body), (guessed, guessed)):
            contrast = luminance(style(text, "color")) / luminance(style(ground, "backgroundColor"))
            assert (contrast if scheme == "dark" else 1 / contrast) > 4.5


def test_a_server_that_goes_away_and_comes_back(page, server, checkpoint, tmp_path):
    """The first is the real command. Neither has a key."""
    flags = "--model", checkpoint(max_position_embeddings=10**6), "--threads", "1", "--ignore-eos"
    with Served(tmp_path, *flags) as served:
        page.goto(served.url.removesuffix("v1"))
        turn = send(page)
        expect(turn.locator(".answer")).to_contain_text(re.compile(r"\w"))
        served.process.kill()
        expect(turn.locator(".error")).to_contain_text("The connection was lost")
    button(turn, "Try again").click()
    expect(page.locator("#notice")).to_contain_text("The server cannot be reached")
    expect(turn.locator(".answer")).to_contain_text(re.compile(r"\w"))

    successor = Server(Settings(names=["next"]))
    replica = Replica(server.llm, Defaults(speculation=Speculation("plain")))
    successor.open(replica)
    with closing(replica), bind("127.0.0.1", served.port) as listener, successor.running(listener):
        server.say("Back")
        button(turn, "Try again").click()
        expect(page.locator("#model, .answer p")).to_have_text(["next", "Back"])
        expect(page.locator("#notice, .error").locator("visible=true")).to_have_count(0)
