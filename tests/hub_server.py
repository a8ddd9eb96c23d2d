"""A small Hugging Face Hub on loopback, for the real clients to talk to.

Routes, status codes and error headers follow the source of `huggingface_hub` 2.8: `hf_api.py`,
`_commit_api.py`, `lfs.py` and `hf_raise_for_status`. The token `hf_NAME` is the user NAME, who may
write under that name alone, and `hf_NAME_read` is their read-only token.
"""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPO = r"(?P<name>[^/]+/[^/]+)"
API = rf"/api/(?P<kind>model|dataset)s/{REPO}"
WEB = rf"/(?:(?P<kind>dataset)s/)?{REPO}"
ROUTES = [
    ("POST", "/api/repos/create", "create"),
    ("POST", "/api/validate-yaml", "validate"),
    ("GET", rf"{API}/auth-check/write", "may_write"),
    ("POST", rf"{API}/branch/(?P<branch>[^/]+)", "branch"),
    ("GET", rf"{API}(?:/revision/(?P<revision>[^/]+))?", "info"),
    ("GET", rf"{API}/tree/(?P<revision>[^/]+)(?:/(?P<path>.*))?", "tree"),
    ("POST", rf"{API}/paths-info/(?P<revision>[^/]+)", "paths_info"),
    ("POST", rf"{API}/preupload/(?P<revision>[^/]+)", "preupload"),
    ("POST", rf"{API}/commit/(?P<revision>[^/]+)", "commit"),
    ("POST", rf"{WEB}\.git/info/lfs/objects/batch", "lfs_batch"),
    ("PUT", r"/lfs/(?P<oid>\w+)", "lfs_put"),
    ("GET|HEAD", rf"{WEB}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "resolve"),
]


class Refusal(Exception):
    def __init__(self, status, code=None):
        self.status, self.headers = status, {"X-Error-Code": code} if code else {}


@dataclass
class Repository:
    private: bool = False
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})
    branches: dict = field(default_factory=lambda: {"main": "0" * 40})

    def sha(self, revision):
        sha = self.branches.get(revision or "main", revision)
        if sha not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def files(self, revision=None):
        return self.commits[self.sha(revision)]

    def add_commit(self, branch, files):
        sha = hashlib.sha1(repr((len(self.commits), id(self))).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha


class Hub(ThreadingHTTPServer):
    """`faults[route]` is a list of what its next requests meet: None, a status, "limit", "drop"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.faults, self.served = {}, {}, {}, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def put(self, kind, name, files):
        repository = self.repos.setdefault((kind, name), Repository())
        repository.add_commit("main", repository.files() | files)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle_request(self):
        address = urlsplit(self.path)
        self.query = parse_qs(address.query)
        token = re.fullmatch(r"Bearer hf_([a-z]+)(_read)?", self.headers.get("Authorization", ""))
        self.user, self.read_only = token.groups() if token else (None, None)
        route, parts = None, {}
        for methods, pattern, name in ROUTES:
            if self.command in methods and (match := re.fullmatch(pattern, address.path)):
                route, parts = name, {k: v and unquote(v) for k, v in match.groupdict().items()}
                break
        fault = (self.server.faults.get(route) or [None]).pop(0)
        size = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(size // 2 if fault == "drop" else size)
        if fault == "drop":
            self.close_connection = True
            return
        if fault == "limit":
            self.send(429, {"error": "refused"}, {"RateLimit": '"api";r=0;t=137'})
            return
        try:
            if fault or route is None:
                raise Refusal(fault or 404)
            if "name" in parts:
                self.kind, self.name = parts.pop("kind") or "model", parts.pop("name")
                self.repo = self.server.repos.get((self.kind, self.name))
                if self.repo is None or (self.repo.private and not self.owns(self.name)):
                    raise Refusal(404 if self.user else 401, "RepoNotFound")
            reply = getattr(self, route)(**parts)
            self.server.served.append(route)
        except Refusal as refusal:
            reply = refusal.status, {"error": "refused"}, refusal.headers | {"Retry-After": "0"}
        self.send(*(reply if isinstance(reply, tuple) else (200, reply, {})))

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def send(self, status, content, headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def owns(self, name):
        return name.partition("/")[0] == self.user

    def may_write(self):
        if self.read_only or not self.owns(self.name):
            raise Refusal(403 if self.user else 401)
        return {}

    def web_url(self):
        return f"{self.server.url}/{'datasets/' * (self.kind == 'dataset')}{self.name}"

    def create(self):
        request = json.loads(self.body)
        self.kind = request.get("type", "model")
        self.name = f"{request['organization'] or self.user}/{request['name']}"
        self.may_write()
        if (self.kind, self.name) in self.server.repos:
            return 409, {"error": "You already created this repo", "url": self.web_url()}, {}
        private = request.get("visibility") == "private" or bool(request.get("private"))
        self.server.repos[self.kind, self.name] = Repository(private)
        return {"url": self.web_url()}

    def validate(self):
        return {}

    def branch(self, branch):
        self.may_write()
        if branch in self.repo.branches:
            raise Refusal(409)
        self.repo.branches[branch] = self.repo.sha("main")
        return {}

    def info(self, revision):
        siblings = [{"rfilename": path} for path in self.repo.files(revision)]
        facts = {"id": self.name, "sha": self.repo.sha(revision), "private": self.repo.private}
        return facts | {"siblings": siblings}

    def entries(self, revision):
        found = {}
        for path, content in self.repo.files(revision).items():
            found[path] = {"type": "file", "path": path, "size": len(content), "oid": oid(content)}
            while path := path.rpartition("/")[0]:
                found[path] = {"type": "directory", "path": path, "oid": oid(path.encode())}
        return found

    def tree(self, revision, path):
        entries, prefix = self.entries(revision), f"{path}/" if path else ""
        if path and entries.get(path, {}).get("type") != "directory":
            raise Refusal(404, "EntryNotFound")
        deep = self.query.get("recursive", [""])[0].lower() == "true"
        inside = [name for name in entries if name.startswith(prefix)]
        return [entries[name] for name in inside if deep or "/" not in name[len(prefix) :]]

    def paths_info(self, revision):
        entries = self.entries(revision)
        return [entries[path] for path in parse_qs(self.body.decode())["paths"] if path in entries]

    def preupload(self, revision):
        self.may_write()
        self.repo.sha(revision)
        large = (".parquet", ".safetensors", ".png")
        return {
            "files": [
                file | {"shouldIgnore": False}
                | {"uploadMode": "lfs" if file["path"].endswith(large) else "regular"}
                for file in json.loads(self.body)["files"]
            ]
        }  # fmt: skip

    def lfs_batch(self):
        self.may_write()
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.blobs:
                item["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{item['oid']}"}}
        return {"objects": objects}

    def lfs_put(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400)
        self.server.blobs[oid] = self.body
        return {}

    def commit(self, revision):
        self.may_write()
        files = dict(self.repo.files(revision))
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit") not in (None, self.repo.sha(revision)):
                raise Refusal(412)
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        sha = self.repo.add_commit(revision, files)
        return {"commitOid": sha, "commitUrl": f"{self.web_url()}/commit/{sha}"}

    def resolve(self, revision, path):
        headers = {"X-Repo-Commit": self.repo.sha(revision)}
        content = self.repo.files(revision).get(path)
        if content is None:
            return 404, {}, headers | {"X-Error-Code": "EntryNotFound"}
        headers["ETag"] = f'"{oid(content)}"'
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(asked[1]), min(int(asked[2] or len(content)) + 1, len(content))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            return 206, content[start:stop], headers
        return 200, content, headers


def oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
