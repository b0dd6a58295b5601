"""A stand-in for the Hub, on a port of this machine. It serves folders as repositories.

It takes uploads as huggingface_hub sends them without Xet: weights by Git LFS, and then a commit.
"""

import base64
import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from huggingface_hub import constants, hf_api

COMMIT = "a" * 40
API = re.compile(
    r"/api/(?:model|dataset)s/(?P<name>[^/]+/[^/]+)(?:/(?P<verb>revision|tree)/(?P<at>[^/]+))?"
)
UPLOAD = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)/(?P<verb>preupload|commit)/main")
LFS, LFS_SUFFIXES = "/lfs/", (".safetensors", ".gguf")
FILE = re.compile(r"(?:/datasets)?/(?P<name>[^/]+/[^/]+)/resolve/(?P<at>[^/]+)/(?P<file>.+)")


class Handler(BaseHTTPRequestHandler):
    commit, is_cut = COMMIT, False

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append(f"{self.command} {path}")
        fault = self.server.fault(self.server.requests[-1])
        if fault == "drop":
            return None
        if isinstance(fault, int):  # as a careless proxy might, it quotes the token to a writer
            quoted = {"error": f"no, {self.headers['Authorization']}"}
            return self.reply(fault, json.dumps(quoted).encode() if body else b"")
        self.is_cut = fault == "cut"
        if path == "/api/whoami-v2":
            return self.reply_json({"name": "me"})
        return self.download(path) if self.command in ("GET", "HEAD") else self.upload(path, body)

    do_GET = do_HEAD = do_POST = do_PUT = answer  # noqa: N815

    def upload(self, path, body):
        server, endpoint = self.server, f"http://{self.headers['Host']}"
        if path.startswith(LFS):
            server.blobs[hashlib.sha256(body).hexdigest()] = body
            return self.reply(200)
        if (found := UPLOAD.fullmatch(path)) and found["verb"] == "commit":
            return self.apply_commit(found["name"], map(json.loads, body.splitlines()), endpoint)
        request = json.loads(body)
        if found:
            folder = server.root / found["name"]
            return self.reply_json(
                {"files": [upload_mode(folder, x["path"]) for x in request["files"]]}
            )
        if path == "/api/repos/create":
            name = f"{request['organization']}/{request['name']}"
            (server.root / name).mkdir(parents=True)
            server.private[name] = request.get("private") or request.get("visibility") == "private"
            return self.reply_json({"url": f"{endpoint}/{name}"})
        if path == "/api/validate-yaml":
            if yaml.safe_load(request["content"].split("---\n")[1]).get("license") == "made-up":
                errors = {"errors": [{"message": "license must be one of the list"}]}
                return self.reply(400, json.dumps(errors).encode())
            return self.reply_json({})
        for item in (x for x in request["objects"] if x["oid"] not in server.blobs):
            item["actions"] = {"upload": {"href": f"{endpoint}{LFS}{item['oid']}?signature=x"}}
        return self.reply_json(request)

    def apply_commit(self, name, operations, endpoint):
        for kind, value in ((x["key"], x["value"]) for x in operations if x["key"] != "header"):
            (file := self.server.root / name / value["path"]).parent.mkdir(exist_ok=True)
            if kind == "deletedFile":
                file.unlink()
            elif kind == "lfsFile":
                file.write_bytes(self.server.blobs[value["oid"]])
            else:
                file.write_bytes(base64.b64decode(value["content"]))
        self.server.commits.append(commit := digest(f"{len(self.server.commits)}".encode()))
        self.server.heads[name] = commit
        self.reply_json({"commitUrl": f"{endpoint}/{name}/commit/{commit}", "commitOid": commit})

    def download(self, path):
        if re.search("/tree/[^/]+/.", path):  # a subfolder's listing
            return self.reply(404, error="EntryNotFound")
        found = API.fullmatch(path) or FILE.fullmatch(path)
        folder = found and self.server.root / found["name"]
        if not found or not folder.is_dir():
            return self.reply(404, error="RepoNotFound")
        main = self.server.heads.get(found["name"], self.server.main)
        if found["at"] not in (None, "main", COMMIT, main):
            return self.reply(404, error="RevisionNotFound")
        self.commit = COMMIT if found["at"] == COMMIT else main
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
                "private": self.server.private.get(found["name"], False),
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

    def reply_json(self, content):
        self.reply(200, json.dumps(content).encode())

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
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.is_cut else body)

    def log_message(self, *arguments):
        pass


def upload_mode(folder, name):
    """With the id of the file that is there, by which the client skips one that has not changed."""
    is_lfs, content = (
        name.endswith(LFS_SUFFIXES),
        (folder / name).read_bytes() if (folder / name).exists() else None,
    )
    mode = {"path": name, "uploadMode": "lfs" if is_lfs else "regular", "shouldIgnore": False}
    if content is None:
        return mode
    blob = b"blob %d\0" % len(content) + content
    return mode | {"oid": hashlib.sha256(content).hexdigest() if is_lfs else digest(blob)}


def digest(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serving(root):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.fetched, server.main = root, set(), COMMIT
        server.downloads, server.requests = Counter(), []
        server.blobs, server.commits, server.heads, server.private = {}, [], {}, {}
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
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)  # which was made on import
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        yield running
