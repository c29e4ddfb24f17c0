"""Replicas on a real Ray cluster, on loopback and with its usage reporting off."""

import asyncio
import importlib.metadata
import ipaddress
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement
from serving import Served, wait_for

from drafttree import DrafttreeError, SamplingParams


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def named(process, title):
    def matches(child):
        try:
            return title in " ".join(child.cmdline())
        except psutil.Error:
            return False

    return list(filter(matches, family(process)))


@pytest.mark.slow
@pytest.mark.thorough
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
@pytest.mark.slow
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
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        expected = llm.generate(chat["messages"], SamplingParams(seed=1, max_tokens=20))
        with server.client.responses.stream(
            model="tiny", input="Hi", max_output_tokens=20, extra_body={"seed": 1}
        ) as events:
            assert list(events)[-1].response.output_text == expected.content
        counted = json.loads(server.call("/v1/messages/count_tokens", chat)[1])
        assert counted == {"input_tokens": expected.stats.prompt_tokens}
        assert server.call("/v1/messages/count_tokens", {"messages": [{}]})[0] == 400
        assert b"<title>drafttree</title>" in server.call("/", headers={})[1]
        assert json.loads(server.call("/page/markdown", {"text": "*a*"})[1]) == {"html": "<p><em>a</em></p>\n"}
        as_the_page = chat | {"seed": 1, "max_tokens": 20, "return_token_origins": True, "speculate": False}
        [choice] = json.loads(server.call("/v1/chat/completions", as_the_page)[1])["choices"]
        assert [token["id"] for token in choice["token_origins"]] == expected.token_ids
        assert server.client.models.retrieve("tiny").max_model_len == 10**6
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


CLUSTER = """
import sys, ray
context = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=256 << 20)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture
def cluster(monkeypatch):
    """The address of a cluster with two cores, which outlives the servers that join it."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], text=True, **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
@pytest.mark.thorough
def test_servers_with_one_port_number_share_a_cluster(checkpoint, cluster, tmp_path):
    def served(name, model, *flags):
        (tmp_path / name).mkdir()
        return Served(tmp_path / name, "--model", model, "--threads", "1", "--ray-address", cluster, *flags)

    def answer(server):
        return server.client.completions.create(model="tiny", prompt="Hi", seed=1, max_tokens=20).choices[0].text

    with served("first", checkpoint()) as first:
        expected = answer(first)
        beside = "--host", "127.0.0.2", "--port", str(first.port)
        with served("second", checkpoint(seed=1), *beside) as second:
            other = answer(second)
            assert answer(first) == expected != other
            second.process.kill()
        # This one needs the core that the killed server's replica still holds.
        with served("third", checkpoint(seed=1), *beside) as third:
            assert answer(third) == other
        assert answer(first) == expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_ray_without_the_patched_function_is_refused_by_name(monkeypatch):
    from drafttree.server import ray_serve

    monkeypatch.delattr("ray.serve._private.replica.add_port_to_grpc_server")
    monkeypatch.setattr("ray.serve.start", lambda **options: pytest.fail("Serve was started"))
    message = r"Ray \d.* has no .*add_port_to_grpc_server.* install"
    with pytest.raises(DrafttreeError, match=message), ray_serve.deployed(None, None, None, "drafttree-8000"):
        pass
    replica = ray_serve.Deployed(lambda: pytest.fail("The model was loaded"), None)
    assert re.match(message, str(asyncio.run(replica.error())))


def test_the_declared_range_of_ray_ends_with_the_release_that_is_tested():
    project = (Path(__file__).parent.parent / "pyproject.toml").read_text()
    declared = Requirement(re.search(r'"(ray\[serve\].*?)"', project)[1]).specifier
    tested = importlib.metadata.version("ray")
    major, minor = map(int, tested.split(".")[:2])
    assert tested in declared
    assert f"{major}.{minor + 1}.0" not in declared
