"""A Hugging Face hub on loopback, with the routes and error codes that the real client uses."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTES = [
    r"/api/models/(?P<name>[^/]+/[^/]+)/(?P<kind>tree|revision)/(?P<revision>[^/]+)",
    r"/api/models/(?P<name>[^/]+/[^/]+)",
    r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
]
TOKEN = "hf_accepted"


def etag(file, data):
    """Weights are in LFS, and named by their SHA-256. Other files are named as git names them."""
    if file.endswith((".safetensors", ".gguf")):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def parser(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client may hang up.
                self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        matches = (re.fullmatch(route, urlsplit(self.path).path) for route in ROUTES)
        route = next((match.groupdict() for match in matches if match), None)
        if route is None:
            return self.parser(404)
        hub.requests.append(self.path)
        if hub.outage == "drops":
            return None
        if hub.outage:
            return self.parser(hub.outage)
        name, revision = route["name"], unquote(route.get("revision", "main"))
        if name not in hub.refs:
            return self.parser(401, X_Error_Code="RepoNotFound")
        commit = hub.refs[name].get(revision, revision)
        if commit not in hub.commits:
            return self.parser(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        if "file" in route:
            return self.send_file(name, commit, unquote(route["file"]))
        answer = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        if route.get("kind") == "tree":
            answer = [{"type": "file", "path": f, "size": len(data), "oid": etag(f, data)} for f, data in files.items()]
        return self.parser(200, json.dumps(answer).encode())

    do_HEAD = do_GET

    def send_file(self, name, commit, file):
        hub = self.server
        if name in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.parser(403 if self.headers["Authorization"] else 401, X_Error_Code="GatedRepo")
        data = hub.commits[commit].get(file)
        if data is None:
            return self.parser(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if self.command == "GET" and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            if hub.range_status != 206:
                return self.parser(hub.range_status, data if hub.range_status == 200 else b"")
            part = data[int(span[1]) : int(span[2]) + 1]
            hub.ranges.append((file, len(part)))
            return self.parser(206, part, Content_Range=f"bytes {span[1]}-{span[2]}/{len(data)}")
        if self.command == "GET":
            hub.downloads.append(file)
        return self.parser(200, data, X_Repo_Commit=commit, ETag=f'"{etag(file, data)}"')


class MockHub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cache = cache
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs = {}  # By model, then by branch.
        self.commits = {}  # Each one's files.
        self.gated = set()
        self.outage = None  # "drops" closes each connection; a number is the status of each answer.
        self.range_status = 206  # With 200, a request for part of a file gets all of it.
        self.requests = []
        self.downloads = []  # Whole files.
        self.ranges = []  # Parts of files, as (file, bytes).
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder, changes=None, branch="main"):
        """Commits a folder's files. `changes` replaces some, or with None removes them."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(str(self.commits.keys()).encode()).hexdigest()
        self.commits[commit] = {file: data for file, data in (files | (changes or {})).items() if data is not None}
        self.refs.setdefault(name, {})[branch] = commit
        return commit

    def cached(self, name):
        """The folder in the cache for the model's newest commit."""
        return self.cache / f"models--{name.replace('/', '--')}" / "snapshots" / self.refs[name]["main"]

    def clear_log(self):
        self.requests.clear()
        self.downloads.clear()
        self.ranges.clear()
