"""A stand-in for the Hub, on a port of this machine. It serves folders as repositories."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

COMMIT = "a" * 40
API = re.compile(
    r"/api/(?:model|dataset)s/(?P<name>[^/]+/[^/]+)(?:/(?P<verb>revision|tree)/(?P<at>[^/]+))?"
)
FILE = re.compile(r"(?:/datasets)?/(?P<name>[^/]+/[^/]+)/resolve/(?P<at>[^/]+)/(?P<file>.+)")


class Handler(BaseHTTPRequestHandler):
    commit, is_cut = COMMIT, False

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(f"{self.command} {path}")
        fault = self.server.fault(self.server.requests[-1])
        if fault == "drop":
            return None
        if isinstance(fault, int):
            return self.reply(fault)
        self.is_cut = fault == "cut"
        found = API.fullmatch(path) or FILE.fullmatch(path)
        folder = found and self.server.root / found["name"]
        if not found or not folder.is_dir():
            return self.reply(404, error="RepoNotFound")
        if found["at"] not in (None, "main", COMMIT, self.server.main):
            return self.reply(404, error="RevisionNotFound")
        self.commit = COMMIT if found["at"] == COMMIT else self.server.main
        files = {str(x.relative_to(folder)): x for x in folder.rglob("*") if x.is_file()}
        if found.re is API:
            tree = [
                {
                    "type": "file",
                    "path": name,
                    "size": x.stat().st_size,
                    "oid": digest(x.read_bytes()),
                }
                for name, x in files.items()
            ]
            info = {
                "id": found["name"],
                "sha": self.commit,
                "siblings": [{"rfilename": x} for x in files],
            }
            return self.reply(200, json.dumps(tree if found["verb"] == "tree" else info).encode())
        if "gated" in found["name"] and self.headers["Authorization"] != "Bearer secret":
            return self.reply(401, error="GatedRepo")
        if found["file"] not in files:
            return self.reply(404, error="EntryNotFound")
        self.server.fetched.add(found["file"])
        self.server.downloads[found["file"]] += self.command == "GET"
        return self.reply(200, files[found["file"]].read_bytes())

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, body=b"", error=None):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": f'"{digest(body)}"',
            "X-Repo-Commit": self.commit,
        }
        for name, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if self.is_cut else body)

    def log_message(self, *arguments):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serving(root):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.fetched, server.main = root, set(), COMMIT
        server.downloads, server.requests = Counter(), []
        # For a request, a status to answer with, "drop" for no answer, or "cut" for half of one.
        server.fault = lambda request: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """Serves hub/. The client of this process talks to it, and never waits between attempts."""
    with serving(tmp_path / "hub") as running:
        endpoint = f"http://127.0.0.1:{running.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        yield running
