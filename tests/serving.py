"""A real server process, and plain ways to talk to it."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time

import openai
from prometheus_client.parser import text_string_to_metric_families


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


class Served:
    def __init__(self, folder, *arguments, key=None, descriptors=None):
        self._log, self.key = folder / "server.log", key
        command = [sys.executable, "-m", "drafttree", "serve", "--port", "0", "--model-name", "tiny", *arguments]
        if descriptors:
            command = ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh", *command]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | {"DRAFTTREE_API_KEY": key or ""})

    def __enter__(self):
        try:
            wait_for(lambda: "/v1\n" in self.log or self.process.poll() is not None, 180)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url = next(word for word in self.log.split() if word.endswith("/v1"))
        self.port = int(self.url.removesuffix("/v1").rpartition(":")[2])
        self.client = openai.OpenAI(
            base_url=self.url, api_key=self.key or "none", max_retries=0, _strict_response_validation=True
        )
        return self

    def __exit__(self, *error):
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    @property
    def log(self):
        return self._log.read_text()

    def call(self, path, body=None, headers=None, method=None):
        """Returns the status and the bytes."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def begin(self, body, cut=0):
        """Sends a request for a completion, but for its last `cut` bytes, and reads nothing."""
        data, connection = json.dumps(body).encode(), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {self.key}\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data[: len(data) - cut])
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name in (name, f"drafttree_{name}") and s.labels == labels)

    def wait_until_idle(self):
        wait_for(
            lambda: self.metric("running") + self.metric("waiting") + self.metric("cache_pages", state="used") == 0
        )
