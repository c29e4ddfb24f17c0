"""Whether one client can harm another, and how quickly input past a limit is refused.

    python benchmarks/stress.py [--model NAME] [--streams 2000] [--idle 1100]

It starts a server of its own on loopback, with 1,024 file descriptors. The status is 1 if a check fails.
"""

import argparse
import http.client
import json
import re
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import cycle
from typing import Any

import psutil

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
BYSTANDER = {"messages": [{"role": "user", "content": "Name three rivers."}], "seed": 1, "max_tokens": 24}
STREAM = {"prompt": "Once upon a time", "stream": True, "ignore_eos": True, "max_tokens": 4000}
CLIENTS = 8


def with_schema(schema: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    return CHAT, {"messages": HELLO, "response_format": schema, "max_tokens": 1}


PAST_A_LIMIT = {
    "150,000 required names": with_schema({"type": "object", "required": [f"k{n}" for n in range(150_000)]}),
    "A pattern of 1 MB": with_schema({"type": "string", "pattern": "(a|b)*" * 170_000}),
    "Large enums in oneOf": with_schema({"oneOf": [{"enum": list(range(n, n + 60_000))} for n in range(3)]}),
    "2^60 alternatives": with_schema({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(60)]}),
    "A prompt of 2 MB": (COMPLETIONS, {"prompt": "word " * 400_000}),
    "A message of 2 MB": (CHAT, {"messages": [{"role": "user", "content": "word " * 400_000}]}),
    "2 MB of control tokens": (CHAT, {"messages": [{"role": "user", "content": "<|im_end|>" * 200_000}]}),
    "50,000 messages": (CHAT, {"messages": HELLO * 50_000}),
    "600,000 token ids": (COMPLETIONS, {"prompt": [5] * 600_000}),
}
# Within every limit on size, so it runs until its time is up.
ENDLESS_SCHEMA = with_schema({"enum": ["a" * 60 + "!"], "pattern": "^(a+)+$"})


class Server:
    def __init__(self, process: psutil.Process, port: int) -> None:
        self.process, self.port = process, port

    def send(self, path: str, body: bytes | None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        connection.request("POST" if body else "GET", path, body)
        return connection

    def call(self, path: str, body: bytes | None = None) -> tuple[int, bytes, float]:
        """The status, the answer and the seconds that it took."""
        start = time.perf_counter()
        with closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            return response.status, response.read(), time.perf_counter() - start

    def leave_early(self, _: int) -> int:
        with closing(self.send(COMPLETIONS, json.dumps(STREAM).encode())) as connection:
            with connection.getresponse() as response:
                for _ in range(3 * 2):  # An event is a line and a blank one.
                    response.readline()
            return response.status

    def in_use(self) -> float:
        """Slots and pages."""
        names = r'running|waiting|cache_pages\{state="used"\}'
        return sum(map(float, re.findall(rf"^drafttree_(?:{names}) (\S+)", self.call("/metrics")[1].decode(), re.M)))

    def memory(self) -> int:
        """Resident bytes, with those of its workers."""
        total = self.process.memory_info().rss
        for child in self.process.children():
            with suppress(psutil.NoSuchProcess):
                if child.cmdline() != self.process.cmdline():  # One that is starting still shares its parent's.
                    total += child.memory_info().rss
        return total


@contextmanager
def serving(model: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "drafttree", "serve", "--port", "0", "--model", model, "--weights", "int8"]
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "w") as errors:
        process = subprocess.Popen(["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *command], stderr=errors)
        try:
            text = ""
            while not (found := re.search(r":(\d+)/v1", text := text + log.read())):
                if process.poll() is not None:
                    sys.exit(text)
                time.sleep(0.1)
            yield Server(psutil.Process(process.pid), int(found[1]))
        finally:
            process.terminate()
            process.wait()


def refusals(server: Server) -> bool:
    passed = True
    for name, (path, body) in PAST_A_LIMIT.items():
        status, _, seconds = server.call(path, json.dumps(body).encode())
        print(f"{name:26} {status} in {seconds:.2f} s")
        passed &= status == 400 and seconds < 1
    return passed


def crowd(server: Server, streams: int, idle: int) -> bool:
    done = threading.Event()
    hostile = cycle([(path, json.dumps(body).encode()) for path, body in [*PAST_A_LIMIT.values(), ENDLESS_SCHEMA]])

    def repeat(action: Callable[[], Any], pause: float) -> list[Any]:
        results = [action()]
        while not done.wait(pause):
            results.append(action())
        return results

    def ask() -> Any:
        return json.loads(server.call(CHAT, json.dumps(BYSTANDER).encode())[1]).get("choices")

    def hold_connections() -> None:
        with ExitStack() as stack:
            for _ in range(idle):
                stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            done.wait(20)

    alone = ask()
    with ThreadPoolExecutor(8) as beside, ThreadPoolExecutor(CLIENTS) as clients:
        health = beside.submit(repeat, lambda: server.call("/health"), 0.05)
        answers = beside.submit(repeat, ask, 0.5)
        memory = beside.submit(repeat, server.memory, 0.05)
        holder = beside.submit(repeat, hold_connections, 0)
        senders = [beside.submit(repeat, lambda: server.call(*next(hostile))[0], 0.5) for _ in range(3)]
        try:
            statuses = Counter(clients.map(server.leave_early, range(streams)))
        finally:
            done.set()
    holder.result()
    time.sleep(1)

    refused = Counter(status for sender in senders for status in sender.result())
    left, same = server.in_use(), answers.result().count(alone)
    slowest = max(seconds if status == 200 else float("inf") for status, _, seconds in health.result())
    print(f"Streams closed early, by status: {dict(statuses)}. Costly requests: {dict(refused)}")
    print(f"Slots and pages left in use: {left:g}")
    print(f"The bystander's answers that equal its answer alone: {same} of {len(answers.result())}")
    print(f"The slowest of {len(health.result())} calls of /health: {slowest:.2f} s")
    print(f"Peak memory, with the model and the workers: {max(memory.result()) / 1e6:.0f} MB")
    return statuses == {200: streams} and not left and same == len(answers.result()) and slowest < 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--idle", type=int, default=1100)
    flags = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (flags.idle + 256, most))
    with serving(flags.model) as server:
        passed = [refusals(server), crowd(server, flags.streams, flags.idle)]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
