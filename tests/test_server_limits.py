"""Clients that leave, stall, crowd and send nonsense."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from serving import Served, wait_for
from test_structure import CHAT, SCHEMA

from drafttree import SamplingParams
from drafttree.bench.remote import Server
from drafttree.errors import DrafttreeError
from drafttree.server.listen import serving_in_thread
from drafttree.server.replica import Replica
from drafttree.server.settings import Defaults, Settings

ENDLESS = {"prompt": "Hi", "ignore_eos": True, "max_tokens": 10**6}


@pytest.fixture
def endless(checkpoint):
    return "--model", checkpoint(max_position_embeddings=10**6), "--method", "plain", "--threads", "1"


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


def mutated(dice, body):
    if dice.random() < 0.3:
        data = json.dumps(body).encode()
        at = dice.randrange(len(data))
        return dice.choice([data[:at], data[:at] + b"\xff" + data[at:], b"[" * 5000, b'{"prompt": "\\ud800"}', b"7"])
    values = [None, -1, 1e999, 2**70, True, "", "x", [], [[]], [None], [-1], [{}], {}, {"1": "2"}, {"type": []}]
    names = ["prompt", "messages", "seed", "stop", "n", "tools", "tool_choice", "logit_bias", "response_format"]
    names += ["temperature", "top_k", "logprobs", "stream_options", "min_tokens", "chat_template_kwargs", "model"]
    return body | {dice.choice(names): dice.choice(values)}


def test_two_thousand_mixed_requests_leak_nothing(checkpoint, llm, tmp_path):
    def one(number):
        dice = random.Random(number)
        text = "".join(dice.choices("ab ", k=dice.randrange(1, 90)))
        path, body = "/v1/completions", {"prompt": text, "seed": number, "max_tokens": dice.randrange(1, 9)}
        kind = dice.choices(["check", "chat", "schema", "leave", "nonsense"], [2, 2, 1, 2, 3])[0]
        if kind == "leave":
            with server.begin(body | {"max_tokens": 300, "stream": number % 2 == 0}, dice.choice([0, 0, 3])):
                return kind
        if kind in ("chat", "schema") or (kind == "nonsense" and number % 2):
            path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": body.pop("prompt")}]
            body |= {"n": dice.choice([1, 2]), "stream": dice.random() < 0.5}
        if kind == "schema":
            body["response_format"] = SCHEMA
        status, data = server.call(path, mutated(dice, body) if kind == "nonsense" else body)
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


def test_a_fault_in_a_step_is_an_error_and_the_server_goes_on(llm, monkeypatch, caplog):
    replica, params = Replica(llm, Defaults()), SamplingParams(seed=0, max_tokens=5)
    with closing(replica), serving_in_thread(replica, Settings(names=["tiny"])) as url:
        with monkeypatch.context() as patch:
            patch.setattr(llm._ops, "attend", lambda *_: int("sec" + "ret"))
            with pytest.raises(DrafttreeError, match="cut short by ValueError"):
                Server(url).generate("Hi", params)
        assert Server(url).generate("Hi", params).text == llm.generate("Hi", params).text
    assert "ValueError at" in caplog.text
    assert "secret" not in caplog.text


def test_an_operators_mistake_gets_one_line(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in run("serve", "--port", str(taken.getsockname()[1]), status=2)[1]
    assert "'fastest'" in run("serve", "--port", "0", "--method", "fastest", status=2)[1]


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
