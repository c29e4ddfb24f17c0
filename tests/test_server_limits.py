"""Clients that leave, stall, crowd and send nonsense."""

import gc
import json
import random
import socket
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
from serving import Served, wait_for
from test_structure import CHAT, SCHEMA

from drafttree import SamplingParams
from drafttree.bench.remote import Server
from drafttree.engine.request import Request
from drafttree.errors import DrafttreeError
from drafttree.server.apis.completions import CompletionWriter
from drafttree.server.listen import serving_in_thread
from drafttree.server.replica import Replica
from drafttree.server.settings import Defaults, Settings

ENDLESS = {"prompt": "Hi", "ignore_eos": True, "max_tokens": 10**6}


@pytest.fixture(scope="module")
def endless(checkpoint):
    return "--model", checkpoint(max_position_embeddings=10**6), "--method", "plain", "--threads", "1"


@pytest.fixture(scope="module")
def shared(endless, tmp_path_factory):
    flags = "--stall-seconds", "600", "--max-body-bytes", "100000"
    with Served(tmp_path_factory.mktemp("limits"), *endless, *flags, descriptors=256) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def server(shared):
    """A patient server with few descriptors and a small limit on bodies. Every test must leave it idle."""
    yield shared
    shared.wait_until_idle()


def test_slots_are_freed_and_a_full_queue_is_refused(endless, tmp_path):
    with Served(tmp_path, *endless, "--max-queue", "2", "--stall-seconds", "1") as server:
        connections = [server.begin(ENDLESS | {"n": n}) for n in (16, 16, 2)]
        wait_for(lambda: (server.metric("running"), server.metric("waiting")) == (32, 2))
        status, body = server.call("/v1/completions", {"prompt": "Hi"})
        assert (status, json.loads(body)["error"]["type"]) == (429, "rate_limit_error")
        for connection in connections:
            connection.close()
        server.wait_until_idle()

        with server.begin(ENDLESS | {"stream": True, "n": 16, "logprobs": 20}), server.begin(ENDLESS, cut=5) as slow:
            wait_for(lambda: server.metric("requests_total", status="499") == 4)
            server.wait_until_idle()
            assert b" 408 " in slow.recv(100)
        chunked = iter([b" " * (1 << 20)] * 3)
        assert server.call("/v1/completions", chunked)[0] == 413
        assert server.call("/v1/completions", {"prompt": "Hi"})[0] == 200


def test_sigterm_finishes_answers_and_ends_those_that_outlast_the_drain(endless, tmp_path):
    with Served(tmp_path, *endless, "--drain-seconds", "4") as server, ThreadPoolExecutor() as pool:
        long = pool.submit(server.call, "/v1/completions", ENDLESS)
        wait_for(lambda: server.metric("running"))
        ask = {"model": "tiny", "messages": CHAT, "max_tokens": 400, "extra_body": {"ignore_eos": True}}
        stream = server.client.chat.completions.create(**ask, stream=True)
        server.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert long.result()[0] == 503
        assert server.process.wait(60) == 0
        with pytest.raises(ConnectionRefusedError):
            server.call("/health")
    assert "Traceback" not in server.log


def test_a_stream_that_outlasts_the_drain_ends_with_an_error_event(endless, tmp_path):
    with Served(tmp_path, *endless, "--drain-seconds", "0.5") as server, ThreadPoolExecutor() as pool:
        calls = [pool.submit(server.call, "/v1/completions", ENDLESS | {"stream": True}) for _ in range(4)]
        wait_for(lambda: server.metric("running") == 4)
        with server.begin(ENDLESS, cut=5) as slow, socket.create_connection(("127.0.0.1", server.port)):
            server.call("/health")
            server.process.terminate()
            for call in calls:
                assert "shutting down" in json.loads(call.result()[1].rpartition(b"data: ")[2])["error"]["message"]
            assert b" 503 " in slow.recv(100)
            assert server.process.wait(60) == 0


def test_every_stream_that_is_closed_early_frees_its_slot(server):
    def leave(_):
        with server.begin(ENDLESS | {"stream": True}) as connection:
            read = b""
            while read.count(b"data:") < 3:
                read += connection.recv(4096) or pytest.fail(read.decode())

    before = server.metric("requests_total", status="499")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(leave, range(400)))
    server.wait_until_idle()
    assert server.metric("requests_total", status="499") == before + 400


def is_closed(connection):
    try:
        return connection.recv(1000, socket.MSG_DONTWAIT) == b""
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/compl", b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"]
)
def test_silent_connections_are_bounded_and_lock_nobody_out(server, sent):
    with ExitStack() as stack:
        busy = stack.enter_context(server.begin(ENDLESS))
        wait_for(lambda: server.metric("running"))
        silent = []
        for _ in range(400):
            silent.append(stack.enter_context(socket.create_connection(("127.0.0.1", server.port))))
            silent[-1].sendall(sent)
        assert server.call("/v1/chat/completions", {"messages": CHAT, "max_tokens": 2})[0] == 200
        assert (is_closed(silent[0]), is_closed(silent[-1])) == (True, False)
        wait_for(lambda: server.metric("running") == 1)  # An answer is sent just before its request stops counting.
        busy.close()


def test_a_silent_connection_is_dropped_in_time(llm):
    replica, settings = Replica(llm, Defaults()), Settings(names=["tiny"], stall_seconds=0.2)
    with closing(replica), serving_in_thread(replica, settings) as url:
        port = urlsplit(url).port
        with socket.create_connection(("127.0.0.1", port)) as silent:
            wait_for(lambda: is_closed(silent))


def test_large_bodies_share_a_budget_and_small_ones_pass(server):
    large = {"prompt": "Hi", "max_tokens": 1, "user": "x" * 99_000}
    with ExitStack() as stack:
        for _ in range(32):
            stack.enter_context(server.begin(large, cut=1))
        wait_for(lambda: server.call("/v1/completions", large)[0] == 429)
        assert server.call("/v1/completions", {"prompt": "Hi"})[0] == 200
    wait_for(lambda: server.call("/v1/completions", large)[0] == 200)


def test_a_costly_schema_stops_when_its_client_leaves(llm, monkeypatch):
    monkeypatch.setattr("drafttree.text.grammar.SECONDS", 3600)
    costly = json.dumps({"prompt": "Hi", "response_format": {"enum": ["a" * 60 + "!"], "pattern": "^(a+)+$"}})
    replica, params = Replica(llm, Defaults()), {"prompt": "Hi", "response_format": {"const": "next"}}
    with closing(replica), serving_in_thread(replica, Settings(names=["tiny"])) as url:
        for _ in range(6):
            with pytest.raises(TimeoutError):
                urlopen(f"{url}/completions", costly.encode(), timeout=0.3)
        with urlopen(f"{url}/completions", json.dumps(params).encode(), timeout=60) as answer:
            assert json.load(answer)["choices"][0]["text"] == '"next"'


def test_health_answers_while_logprobs_are_written(llm, monkeypatch):
    replica, statuses, rows = Replica(llm, Defaults()), [], CompletionWriter._prompt_rows

    def check_health_first(*arguments):
        with urlopen(url.replace("/v1", "/health"), timeout=10) as health:
            statuses.append(health.status)
        return rows(*arguments)

    monkeypatch.setattr(CompletionWriter, "_prompt_rows", check_health_first)
    with closing(replica), serving_in_thread(replica, Settings(names=["tiny"])) as url:
        urlopen(f"{url}/completions", b'{"prompt": "Hi", "echo": true, "logprobs": 2}').close()
    assert statuses == [200]


def test_a_dead_engine_is_503(llm, monkeypatch):
    replica = Replica(llm, Defaults())
    with closing(replica), serving_in_thread(replica, Settings(names=["tiny"])) as url:
        monkeypatch.setattr(llm._runtime.engine, "step", sys.exit)
        for path, body in [("/v1/completions", b'{"prompt": "Hi"}'), ("/health", None)] * 2:
            with pytest.raises(HTTPError, match="503"):
                urlopen(url.replace("/v1", path), body, timeout=10)


def mutated(rng, body):
    if rng.random() < 0.3:
        data = json.dumps(body).encode()
        at = rng.randrange(len(data))
        return rng.choice([data[:at], data[:at] + b"\xff" + data[at:], b"[" * 5000, b'{"prompt": "\\ud800"}', b"7"])
    values = [None, -1, 1e999, 2**70, True, "", "x", [], [[]], [None], [-1], [{}], {}, {"1": "2"}, {"type": []}]
    names = ["prompt", "messages", "seed", "stop", "n", "tools", "tool_choice", "logit_bias", "response_format"]
    names += ["temperature", "top_k", "logprobs", "stream_options", "min_tokens", "chat_template_kwargs", "model"]
    return body | {rng.choice(names): rng.choice(values)}


@pytest.mark.slow
def test_two_thousand_mixed_requests_are_answered_and_free_their_slots_and_pages(checkpoint, llm, tmp_path):
    def one(number):
        rng = random.Random(number)
        text = "".join(rng.choices("ab ", k=rng.randrange(1, 90)))
        path, body = "/v1/completions", {"prompt": text, "seed": number, "max_tokens": rng.randrange(1, 9)}
        kind = rng.choices(["check", "chat", "schema", "leave", "nonsense"], [2, 2, 1, 2, 3])[0]
        if kind == "leave":
            with server.begin(body | {"max_tokens": 300, "stream": number % 2 == 0}, rng.choice([0, 0, 3])):
                return kind
        if kind in ("chat", "schema") or (kind == "nonsense" and number % 2):
            path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": body.pop("prompt")}]
            body |= {"n": rng.choice([1, 2]), "stream": rng.random() < 0.5}
        if kind == "schema":
            body["response_format"] = SCHEMA
        status, data = server.call(path, mutated(rng, body) if kind == "nonsense" else body)
        if status != 200:
            assert (kind, status in (400, 404), bool(json.loads(data)["error"]["message"])) == ("nonsense", True, True)
        elif data.startswith(b"data:"):
            assert data.endswith(b"data: [DONE]\n\n")
        elif kind == "check" and number % 4 == 0:
            expected = llm.generate(text, SamplingParams(seed=number, max_tokens=body["max_tokens"]))
            assert json.loads(data)["choices"][0]["text"] == expected.text
        return kind

    models = "--model", checkpoint(), "--draft", checkpoint(disturb=0.015), "--threads", "1"
    with Served(tmp_path, *models, "--cache-bytes", "400000") as server, ThreadPoolExecutor(16) as pool:
        for start in (0, 1000):
            assert len(set(pool.map(one, range(start, start + 1000)))) == 5
            server.wait_until_idle()
            assert 0 < server.metric("cache_pages", state="idle") <= server.metric("cache_pages", state="limit") + 8
        assert server.metric("requests_total", status="500") == 0
    assert " at\n" not in server.log


def test_no_request_outlives_its_answer_or_its_client(llm, monkeypatch):
    made, initialize = [], Request.__init__

    def record(request, *arguments, **options):
        made.append(weakref.ref(request))
        initialize(request, *arguments, **options)

    def all_are_freed():
        gc.collect()
        return not any(reference() for reference in made)

    monkeypatch.setattr(Request, "__init__", record)
    replica = Replica(llm, Defaults())
    with closing(replica), serving_in_thread(replica, Settings(names=["tiny"])) as url:
        made.clear()
        for fields in ({}, {"n": 2, "stream": True}, {"response_format": SCHEMA}):
            with urlopen(f"{url}/completions", json.dumps({"prompt": "Hi"} | fields).encode(), timeout=60) as answer:
                answer.read()
        abandoned = ENDLESS | {"max_tokens": 300, "stream": True}
        urlopen(f"{url}/completions", json.dumps(abandoned).encode(), timeout=60).close()
        assert len(made) >= 5
        wait_for(all_are_freed)


def test_a_fault_in_a_step_is_an_error_and_the_server_goes_on(llm, monkeypatch, caplog):
    replica, params = Replica(llm, Defaults()), SamplingParams(seed=0, max_tokens=5)
    with closing(replica), serving_in_thread(replica, Settings(names=["tiny"])) as url:
        with monkeypatch.context() as patch:
            patch.setattr(llm._runtime.ops, "embed", lambda *_: int("sec" + "ret"))
            with pytest.raises(DrafttreeError, match="cut short by ValueError"):
                Server(url).generate("Hi", params)
        assert Server(url).generate("Hi", params).text == llm.generate("Hi", params).text
    assert "ValueError at" in caplog.text
    assert "secret" not in caplog.text


def test_an_operators_mistake_gets_one_line(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in run("serve", "--port", str(taken.getsockname()[1]), status=2)[1]
    assert "'localhost:3000'" in run("serve", "--port", "0", "--cors-origins", "localhost:3000", status=2)[1]
    assert "'fastest'" in run("serve", "--port", "0", "--method", "fastest", status=2)[1]


@pytest.mark.slow
def test_bench_load(run, tmp_path):
    flags = ["--load", "--requests", "4", "--max-tokens", "6", "--ignore-eos"]
    text, _ = run("bench", *flags, "--rates", "0.01,500", "--clients", "2", "--json", "--plot", tmp_path / "load.png")
    rows = json.loads(text)["rows"]
    assert [(row["contender"], row["rate"], row["clients"], row["tokens"]) for row in rows] == [
        (label, *load, 24) for load in ((0.01, None), (500, None), (None, 2)) for label in ("plain", "auto")
    ]
    assert all(row["first_token_p50"] < row["latency_p50"] <= row["latency_p99"] for row in rows)
    assert rows[0]["seconds"] > 300  # The idle time is counted, though not spent.
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")
    assert "tokens/s" in run("bench", *flags)[0]
