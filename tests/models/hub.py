"""A model hub on loopback, with as much of the protocol as a download needs."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}
        self.parameters = {}
        self.gated = set()
        self.requests = []

    def publish_model(self, name, directory):
        self.models[name] = {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}

    def list_downloaded_files(self):
        return {path.split(f"{COMMIT}/")[1] for method, path in self.requests if method == "GET" and "resolve" in path}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append((self.command, path))
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        name, action, revision, file = match.groups() if match else [None] * 4
        if (files := self.server.models.get(name)) is None:
            self.send_reply(404, {}, "RepoNotFound")
        elif revision not in ("main", COMMIT):
            self.send_reply(404, {}, "RevisionNotFound")
        elif action == "revision":
            listed = [{"rfilename": key, "size": len(data)} for key, data in files.items()]
            count = self.server.parameters.get(name)
            counted = {"safetensors": {"total": count, "parameters": {"BF16": count}}} if count else {}
            self.send_reply(200, {"id": name, "sha": COMMIT, "siblings": listed, **counted})
        elif action == "tree":
            self.send_reply(
                200, [{"type": "file", "path": key, "size": len(data), "oid": key} for key, data in files.items()]
            )
        elif name in self.server.gated:
            self.send_reply(403, {}, "GatedRepo")
        elif file in files:
            self.send_reply(200, files[file])
        else:
            self.send_reply(404, {}, "EntryNotFound")

    def do_HEAD(self):
        self.do_GET()

    def send_reply(self, status, body, error=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        """Quiet."""
