"""As much of the Hugging Face Hub as the product uses, on loopback."""

import base64
import hashlib
import json
import re
import threading
import time
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" * 6 + "0000"
_PIECE_BYTES = 1 << 18


@lru_cache(maxsize=8)
def _etag(content):
    return hashlib.sha256(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None):
        body = body if isinstance(body, bytes | memoryview) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            for start in range(0, len(body), _PIECE_BYTES):
                piece = body[start : start + _PIECE_BYTES]
                self.server.wait_for_bandwidth(len(piece))
                self.wfile.write(piece)

    def files_of(self, repo):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.tokens.add(token)
        if repo in self.server.repos and self.server.private.get(repo, token) == token:
            return self.server.repos[repo]
        return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if self.server.latency_s:
            time.sleep(self.server.latency_s)
        if self.server.unreachable:
            return None
        if self.server.portal:
            return self.reply(200, b"<html>Sign in to this network</html>")
        if path == "/xet-token":
            access = {"Cas-Url": self.server.url, "Access-Token": "x", "Token-Expiration": 2**32}
            return self.reply(200, headers={f"X-Xet-{k}": v for k, v in access.items()})
        match = re.fullmatch(r"/(api/models/)?([^/]+/[^/]+)(?:/(\w+)/([^/]+)(?:/(.*))?)?", path)
        if not match:
            return self.reply(404)
        return self.send_from_repository(match)

    def send_from_repository(self, match):
        if self.files_of(match[2]) is None:
            return None
        if match[4] not in {None, "main", "v1", self.server.commit, *self.server.earlier}:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self.server.earlier.get(match[4], self.server.repos)[match[2]]
        if match[1] and self.server.api_hiccups:
            return self.reply(self.server.api_hiccups.pop(), headers={"Retry-After": 7})
        if match[3] == "tree":
            entries = [{"path": name, "size": len(data)} for name, data in files.items()]
            return self.reply(200, [entry | {"type": "file", "oid": "0"} for entry in entries])
        if match[1]:
            siblings = [
                {"rfilename": name, "size": len(data) if self.server.lists_sizes else None}
                for name, data in files.items()
            ]
            private = match[2] in self.server.private
            return self.reply(
                200,
                {
                    "id": match[2],
                    "sha": self.server.commit,
                    "siblings": siblings,
                    "private": private,
                },
            )
        if match[5] not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.send_file(match[5], files[match[5]])

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, name, content):
        headers = {"X-Repo-Commit": self.server.commit, "ETag": _etag(content)}
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if self.server.xet:
            headers["X-Xet-Hash"] = headers["ETag"]
            headers["X-Xet-Refresh-Route"] = f"{self.server.url}/xet-token"
        if span and self.server.hiccups:
            return self.reply(self.server.hiccups.pop(), headers={"Retry-After": 7})
        if span and span[2] and self.server.serves_ranges:
            start = int(span[1])
            if start and not self.server.gate.is_set():
                self.server.downloads.append(name)
                self.server.gate.wait()
            part = memoryview(content)[start : int(span[2]) + 1]
            self.server.ranges.append((name, start, len(part)))
            headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
            headers["Content-Length"] = len(part)
            if start and self.server.cuts:
                part = part[: self.server.cuts.pop()]
            return self.reply(206, part, headers)
        if self.command == "GET":
            self.server.downloads.append(name)
            self.server.gate.wait()
            if self.server.drops:
                return self.reply(200, b"", headers | {"Content-Length": len(content)})
        return self.reply(200, content, headers)

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.reply(200, {})
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            if repo in hub.repos:
                return self.reply(409, {"url": f"{hub.url}/{repo}"})
            hub.repos[repo] = {}
            if asked.get("private") or asked.get("visibility") == "private":
                hub.private[repo] = self.headers["Authorization"].removeprefix("Bearer ")
            return self.reply(200, {"url": f"{hub.url}/{repo}"})
        repo, action = re.fullmatch(r"/api/models/(.+)/(preupload|commit)/main", path).groups()
        if (files := self.files_of(repo)) is None:
            return None
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(200, {"files": [file | modes for file in json.loads(body)["files"]]})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        return self.reply(
            200, {"commitUrl": f"{hub.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT}
        )


class MockHub(ThreadingHTTPServer):
    """`private` gives a repository's token. With `drops`, downloads break off.

    While `gate` is clear they wait, which holds a job in mid-run. `hiccups` are statuses that
    requests for ranges get first, and `api_hiccups` those for lists. `ranges` logs the name, start
    and length of each range, and `cuts` are the counts of bytes after which the next break off.
    With `portal` every answer is a web page. With `xet`, files are said to be in Xet storage,
    which has none of them. All connections share `bytes_per_s`."""

    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.downloads, self.tokens = {}, {}, [], set()
        self.drops, self.gate = False, threading.Event()
        self.hiccups, self.portal, self.xet = [], False, False
        self.api_hiccups, self.ranges, self.cuts = [], [], []
        self.unreachable, self.serves_ranges, self.lists_sizes = False, True, True
        self.commit, self.earlier = COMMIT, {}
        self.latency_s, self.bytes_per_s = 0.0, 0.0
        self._line, self._line_free = threading.Lock(), 0
        self.gate.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def wait_for_bandwidth(self, count):
        if self.bytes_per_s:
            with self._line:
                # A line that was idle has saved nothing up, beyond the lateness of one sleep.
                start = max(self._line_free, time.monotonic() - 0.005)
                due = self._line_free = start + count / self.bytes_per_s
            time.sleep(max(due - time.monotonic(), 0))

    def new_commit(self):
        """What is published from now on is not in the commits so far."""
        self.earlier[self.commit] = {repo: dict(files) for repo, files in self.repos.items()}
        self.commit = f"{len(self.earlier):040x}"

    def handle_error(self, *_):
        """Clients are killed on purpose."""

    def __exit__(self, *_):
        self.gate.set()
        self.shutdown()
        self.server_close()

    def publish(self, repo: str, *paths: Path) -> None:
        """Files go to the top, and so does what a folder holds."""
        files = self.repos.setdefault(repo, {})
        for path in paths:
            for file in (
                [path] if path.is_file() else filter(lambda p: p.is_file(), path.rglob("*"))
            ):
                root = path.parent if path.is_file() else path
                files[file.relative_to(root).as_posix()] = file.read_bytes()
