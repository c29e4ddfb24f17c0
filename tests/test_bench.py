"""`bench` against a stand-in server, and its measure of quality."""

import csv
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from gguf_files import write_gguf
from scipy.special import rel_entr, softmax

from drafttree import LLM, DrafttreeError, SamplingParams
from drafttree.bench import profile, quality, remote, spread
from drafttree.bench.remote import Server
from drafttree.formats.prompts import Entry
from drafttree.params import Stats

USAGE = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5}}
ANSWER = [
    {"choices": [{"delta": {"role": "assistant", "content": None}}]},
    {"choices": [{"delta": {"content": "one"}}]},
    {"choices": [{"delta": {"content": " two"}}]},
    {"choices": [{"delta": {}, "finish_reason": "length"}]},
    USAGE,
]


class Handler(BaseHTTPRequestHandler):
    def parser(self, text):
        self.send_response(200 if self.headers["Authorization"] == "Bearer secret" else 401)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.parser(json.dumps({"data": [{"id": "theirs"}]}) if self.path == "/v1/models" else "<html>")

    def do_POST(self):
        self.server.requests.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        self.parser(
            ": hello\n\n" + "".join(f"data: {json.dumps(e)}\n\n" for e in self.server.events) + "data: [DONE]\n"
        )

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.events, server.url = [], ANSWER, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_server_gets_the_same_prompts_and_settings(run, server):
    flags = ["--against", server.url, "--against-key", "secret", "--against-fields", '{"cache_prompt": false}']
    out, err = run("bench", *flags, "--max-tokens", "5", "--every", "3", "--json")
    row = json.loads(out)["servers"][server.url]
    assert (row["prompts"], row["decode_tokens"], row["prompt_tokens"], row["same_text"]) == (2, 8, 18, 0)
    assert len(server.requests) == 1 + 2 * 2  # The warm-up, and two runs.
    assert len(json.loads(out)["leads"][server.url]["auto"]["runs"]) == 2
    assert "read 18 prompt tokens" in err
    route, body = server.requests[-1]
    assert route == "/v1/chat/completions"
    assert body["messages"][0]["content"].startswith("A train")
    assert (body["model"], body["temperature"], body["max_tokens"], body["cache_prompt"]) == ("theirs", 0, 5, False)
    assert "top_k" not in body
    assert "our prefill" in run("bench", *flags, "--max-tokens", "2", "--every", "9")[0]


def test_prefill_ends_with_the_first_text(server, monkeypatch):
    clock = iter([100, 110, 111, 112])
    monkeypatch.setattr(remote, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    result = Server(server.url, "secret").generate([{"role": "user", "content": "x"}], SamplingParams())
    assert (result.text, result.stats.prefill_seconds, result.stats.tokens_per_second) == ("one two", 10, 2)


@pytest.mark.parametrize(
    ("events", "message"),
    [(ANSWER[:-1], "include_usage"), ([*ANSWER[:2], USAGE], "whole answer"), ([{"error": "no room"}], "no room")],
)
def test_a_broken_answer_is_an_error(server, events, message):
    server.events = events
    with pytest.raises(DrafttreeError, match=message):
        Server(server.url, "secret").generate("x", SamplingParams())


def test_a_wrong_address_or_key_is_an_error(server):
    for url, key, message in [
        (server.url, None, "--against-key"),
        (f"{server.url}/other", "secret", "lists no model"),
        ("model.gguf", None, "give a URL"),
    ]:
        with pytest.raises(DrafttreeError, match=message):
            Server(url, key).connect()
    server.shutdown()
    server.server_close()
    with pytest.raises(DrafttreeError, match="is running"):
        Server(server.url).connect()


def test_divergence_is_kullback_leiblers():
    p, q = np.random.default_rng(0).standard_normal((2, 5, 30), np.float32) * 4
    np.testing.assert_allclose(quality.divergence(p, q), rel_entr(softmax(p, 1), softmax(q, 1)).sum(1), rtol=1e-4)


def test_quality_falls_with_the_bits(checkpoint, tmp_path):
    path = str(tmp_path / "same.gguf")
    write_gguf(checkpoint(), path)
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)

    def load(model=None, **options):
        return LLM(model or checkpoint(), **options)

    entries = [Entry(1, "short"), Entry(2, "long " * 30)]  # The second answer straddles two passes.
    rows = quality.measure(load, [path, "int8", "int4", "kv-int8"], entries, None, params, lambda: None)["versions"]
    assert {row["positions"] for row in rows.values()} == {120}
    assert (rows[path]["kl_divergence"], rows[path]["top_1_agreement"]) == (0, 1)
    assert 0 < 10 * rows["int8"]["kl_divergence"] < rows["int4"]["kl_divergence"]
    assert 0 < 10 * rows["kv-int8"]["kl_divergence"] < rows["int4"]["kl_divergence"]
    assert rows["int4"]["top_1_agreement"] < 1


@pytest.mark.parametrize("backend", ["native", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_profile_accounts_for_both_models(run, backend):
    out, _ = run(
        "bench", "--profile", "--backend", backend, "--method", "tree", "--every", "3", "--max-tokens", "20", "--json"
    )
    report = json.loads(out)
    assert all(seconds > 0 for kinds in report["seconds_per_step"].values() for seconds in kinds.values())
    assert report["draft_passes_per_step"] > 1
    whole = sum(sum(kinds.values()) for kinds in report["seconds_per_step"].values())
    assert (
        report["serial_seconds_per_step"] is None
        if backend == "torch"
        else 0 < report["serial_seconds_per_step"] < 1.01 * whole
    )


def test_a_clock_charges_the_innermost_part(monkeypatch):
    totals = {"matmuls": 0, "wall": 0}
    monkeypatch.setattr(profile, "time", SimpleNamespace(perf_counter=lambda: totals["wall"]))
    clock = profile.Clock(lambda: totals)

    def op(seconds):
        totals.update(matmuls=totals["matmuls"] + seconds, wall=totals["wall"] + 2 * seconds)

    draft = clock.around(lambda: (op(1), clock.around(op, "")(100)), "drafting")
    draft()  # Before decoding.
    clock.switch("target")
    op(10)
    draft()
    charged = {key: seconds for key, seconds in clock.seconds.items() if key[0]}
    assert charged == {
        ("target", "matmuls"): 10,
        ("target", "wall"): 20,
        ("drafting", "matmuls"): 1,
        ("drafting", "wall"): 2,
    }


def test_a_lead_has_its_spread_over_prompts_and_runs(llm):
    answer = llm.generate("Hi", SamplingParams(max_tokens=1))

    def runs(*seconds):
        return [[replace(answer, stats=Stats(decode_tokens=10, decode_seconds=s)) for s in run] for run in seconds]

    lead = spread.lead(runs([1, 1], [1, 1]), runs([1, 3], [3, 5]))
    assert lead == {"value": 3, "low": 2, "high": 4, "runs": [2, 4]}
    assert spread.lead(runs([1]), [[answer]]) is None


def test_a_records_settings_reach_every_contender(run, llm, server, tmp_path):
    tools = [{"type": "function", "function": {"name": "f"}}]
    record = {"prompt": "Hi", "system": "Be brief", "max_tokens": 3, "tools": tools, "topic": "x"}
    (tmp_path / "in.jsonl").write_text(json.dumps(record))
    flags = ["--against", server.url, "--against-key", "secret", "--input", tmp_path / "in.jsonl", "--json"]
    out, err = run("bench", *flags)
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    for row in json.loads(out)["methods"].values():
        assert (row["prompt_tokens"], row["decode_tokens"]) == (len(llm.encode(chat, tools=tools)), 2)
    body = server.requests[-1][1]
    assert (body["messages"], body["max_tokens"], body["tools"]) == (chat, 3, tools)
    assert "in.jsonl: 'topic'." in err


@pytest.mark.slow
def test_cut_prompts_are_announced_and_the_report_is_saved(run, tmp_path):
    flags = ["--max-chars", "200", "--max-tokens", "2", "--json", "--output"]
    out, err = run("bench", *flags, tmp_path / "report.json")
    assert "1 of 6 prompts are cut to 200 characters, the first on line 6" in err
    assert json.loads((tmp_path / "report.json").read_text()) == json.loads(out)
    run("bench", *flags, tmp_path / "report.json")

    run("bench", *flags, tmp_path / "report.csv")
    rows = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert [(row["contender"], row["prompts"]) for row in rows] == [("plain", "6"), ("auto", "6")]
    (tmp_path / "mine.json").write_text('{"prompt": "Hi"}')
    assert "no report of ours" in run("bench", *flags, tmp_path / "mine.json", status=2)[1]
