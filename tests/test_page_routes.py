"""What the server does for the chat page: its files, Markdown, token origins and plain decoding on request."""

import json
import threading
from urllib.request import Request, urlopen

import pytest
from scripted_server import ScriptedServer
from serving import wait_for

from drafttree import SamplingParams, Speculation
from drafttree.errors import Cancelled
from drafttree.server.failure import Failure
from drafttree.server.page import FILES, STATIC
from drafttree.server.page.markdown import MAX_CHARACTERS, render, sanitize

CHAT = [{"role": "user", "content": "one two three, one two three"}]
ASK = {"messages": CHAT, "seed": 1, "temperature": 0, "max_tokens": 60, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(llm):
    with ScriptedServer(llm) as server:
        yield server


def test_the_files_need_no_key_and_allow_nothing_from_elsewhere(server):
    assert sorted(FILES.values()) == sorted(file.name for file in STATIC.iterdir())
    for path, name in FILES.items():
        with urlopen(Request(server.root + path, headers={"Origin": "http://some.name"})) as answer:
            assert answer.read() == (STATIC / name).read_bytes()
            policy = dict(rule.split(" ", 1) for rule in answer.headers["Content-Security-Policy"].split("; "))
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert {sources for rule, sources in policy.items() if rule.endswith("-src")} == {"'none'", "'self'"}
    for path in ("/page/", "/page/markdown.py", "/page/../__init__.py"):
        assert (server.post(path, {}, {})[0], server.post(path, {})[0]) == (401, 404)


def test_only_a_failed_rendering_is_logged(server, caplog):
    caplog.set_level("INFO", "drafttree.server")
    assert server.post("/page/markdown", {"text": "*a*"}) == (200, {"html": "<p><em>a</em></p>\n"})
    assert server.post("/page/markdown", {"text": 1})[0] == 400
    wait_for(lambda: "/page/markdown 400" in caplog.text)
    assert "/page/markdown 200" not in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "a" * (MAX_CHARACTERS + 1),
        "> " * 200 + "deep",
        ("|a" * 250 + "\n" + "|-" * 250 + "\n" + "b\n" * 100 + "\n") * 70,
    ],
    ids=["long", "deep", "empty cells"],
)
def test_costly_markdown_is_refused_and_not_cut(text):
    with pytest.raises(Failure, match="show it as plain text"):
        render(text)


def test_rendering_ends_with_its_time_or_its_client(monkeypatch):
    gone = threading.Event()
    gone.set()
    with pytest.raises(Cancelled):
        render("a", gone)
    monkeypatch.setattr("drafttree.server.page.markdown.MAX_SECONDS", -1)
    with pytest.raises(Failure, match="too intricate"):
        render("a")


def test_the_sanitizer_holds_without_the_renderer():
    html = '<p id="a" onclick="b()">c<script>d()</script><img src="e"><a href="javascript:f()" style="g">h</a></p>'
    assert sanitize(html) == '<p>c<a target="_blank" rel="noopener noreferrer">h</a></p>'


def test_token_origins_are_those_of_the_trace(server, llm, tmp_path):
    params = SamplingParams(seed=1, temperature=0, max_tokens=60, ignore_eos=True)
    *_, last = llm.stream(CHAT, params, Speculation("lookup", 4), trace=tmp_path / "trace.html")
    trace = json.loads((tmp_path / "trace.html").read_text().split('"application/json">')[1].split("</script>")[0])
    expected = [piece["origin"] for step in trace["steps"] for piece in step["pieces"]]
    assert set(expected) == {"target", "retrieval"}

    ask = ASK | {"return_token_origins": True, "n": 2}
    wholes = [choice["token_origins"] for choice in server.post("/v1/chat/completions", ask)[1]["choices"]]
    streamed = [[], []]
    for event in server.post("/v1/chat/completions", ask | {"stream": True})[1].split("\n\n")[:-2]:
        [choice] = json.loads(event.removeprefix("data: "))["choices"]
        streamed[choice["index"]] += choice["token_origins"]
    for tokens in (*wholes, *streamed):
        assert [token["origin"] for token in tokens] == expected
        assert [token["id"] for token in tokens] == last.result.token_ids
    assert server.last_request.drafting.steps == []
    assert "token_origins" not in server.post("/v1/chat/completions", ASK)[1]["choices"][0]
    assert server.last_request.drafting.steps is None


def test_the_tokens_spell_the_answer(server):
    server.say("naïve 🌲 naïve 🌲")
    answer = server.post("/v1/chat/completions", {"messages": CHAT, "return_token_origins": True})[1]
    tokens = answer["choices"][0]["token_origins"]
    assert "".join(token["text"] for token in tokens) == "naïve 🌲 naïve 🌲"
    assert len(tokens) == answer["usage"]["completion_tokens"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_request_can_turn_speculation_off(server, path):
    server.post(path, ASK)
    speculative = server.last_request
    assert server.post(path, ASK | {"speculate": False})[0] == 200
    assert server.last_request.tokens == speculative.tokens
    assert server.last_request.stats.drafted_tokens == 0 < speculative.stats.accepted_tokens
