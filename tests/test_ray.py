"""Replicas on a real Ray cluster, on loopback and with its usage reporting off."""

import ipaddress
import json
import socket
import subprocess
import sys

import psutil
import pytest
from serving import Served, wait_for

from drafttree import SamplingParams


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def named(process, title):
    def matches(child):
        try:
            return title in " ".join(child.cmdline())
        except psutil.Error:
            return False

    return list(filter(matches, family(process)))


def test_a_killed_worker_loses_and_repeats_no_prompt(checkpoint, llm, tmp_path):
    source, target, prompts = tmp_path / "in.jsonl", tmp_path / "out.jsonl", [f"Prompt {n}" for n in range(256)]
    source.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    command = [sys.executable, "-m", "drafttree", "generate", "--model", checkpoint(), "--replicas", "2", "--raw"]
    flags = ["--input", source, "--output", target, "--seed", "3", "--max-tokens", "60", "--ignore-eos"]
    with subprocess.Popen([*command, *flags, "--threads", "1"], stderr=subprocess.PIPE) as job:
        try:
            wait_for(lambda: job.poll() is not None or (target.exists() and target.stat().st_size), 180)
            wait_for(lambda: named(job, "ray::Worker.run"))[0].kill()
            assert len(target.read_text().splitlines()) < len(prompts)
            _, notes = job.communicate(timeout=180)
        finally:
            job.kill()
    assert job.returncode == 0, notes.decode()
    expected = llm.generate_batch(prompts, SamplingParams(seed=3, max_tokens=60, ignore_eos=True))
    records = map(json.loads, target.read_text().splitlines())
    assert [(r["line"], r["token_ids"]) for r in records] == [(n, r.token_ids) for n, r in enumerate(expected, 1)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_replicas_serve_behind_one_front(checkpoint, llm, tmp_path):
    model = "--model", checkpoint(max_position_embeddings=10**6), "--threads", "1"
    with Served(tmp_path, *model, "--replicas", "2", key="sesame") as server:
        sockets = [own for process in family(server.process) for own in process.net_connections()]
        addresses = [ipaddress.ip_address(own.laddr.ip) for own in sockets if own.status == "LISTEN"]
        assert len(addresses) > 2
        assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)
        wait_for(lambda: server.metric("replicas") == 2)

        ask = {"model": "tiny", "prompt": "Hi", "seed": 1, "max_tokens": 20}
        expected = llm.generate("Hi", SamplingParams(seed=1, max_tokens=20)).text
        assert server.client.completions.create(**ask).choices[0].text == expected
        assert server.call("/v1/completions", ask | {"temperature": -1})[0] == 400
        endless = ask | {"ignore_eos": True, "max_tokens": 10**6}
        with server.begin(endless):
            wait_for(lambda: server.metric("running") == 1)
        server.wait_until_idle()

        named(server.process, "Deployed")[0].kill()
        assert wait_for(lambda: server.call("/v1/completions", ask)[0] == 200)
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_a_cluster_that_is_not_there_is_refused_at_once(run):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert f"Cannot join Ray at {address}" in run("serve", "--port", "0", "--ray-address", address, status=2)[1]
