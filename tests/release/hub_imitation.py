"""Just enough of the Hub's HTTP interface, on loopback, to publish and fetch one kernel."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

REPO = "org/normkern"


def sha1(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    """Serves while it is used as a context manager."""

    request_queue_size = 64  # The client downloads many files at once.

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.may_create = True
        self.commits = {}  # The files of each, by its hash.
        self.branches = {}  # The hash of each, by its name.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def resolve(self, revision):
        return self.branches.get(revision, revision)

    def files(self, revision):
        return self.commits[self.resolve(revision)]

    def variants(self, revision):
        return {path.split("/")[1] for path in self.files(revision) if path.startswith("build/")}

    def commit(self, branch, files):
        self.branches[branch] = sha = sha1(str(len(self.commits)).encode())
        self.commits[sha] = files
        return sha


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.hub = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        self.hub.requests.append(request)
        api = f"/api/kernels/{REPO}"
        routes = {
            "POST /api/repos/create": self.create_repo,
            "POST /api/validate-yaml": lambda: self.send_json({}),
            f"POST {api}/branch/(.+)": self.create_branch,
            f"POST {api}/preupload/.+": self.preupload,
            f"POST {api}/commit/(.+)": self.commit,
            f"GET {api}/refs": self.refs,
            f"GET {api}/revision/(.+)": self.revision,
            f"GET {api}/tree/([^/]+)/?(.*)": self.tree,
            f"(?:GET|HEAD) /kernels/{REPO}/resolve/([^/]+)/(.+)": self.download,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, request):
                return route(*match.groups())
        return self.send(404)

    do_GET = do_HEAD = do_POST = answer

    def create_repo(self):
        if not self.hub.may_create:
            return self.send(403)
        assert json.loads(self.body)["type"] == "kernel"
        if not self.hub.branches:
            self.hub.commit("main", {})
        return self.send_json({"url": f"{self.hub.url}/kernels/{REPO}"})

    def create_branch(self, name):
        if name in self.hub.branches:
            return self.send(409)
        self.hub.branches[name] = self.hub.branches["main"]
        return self.send_json({})

    def preupload(self):
        inline = {"uploadMode": "regular", "shouldIgnore": False}
        files = json.loads(self.body)["files"]
        self.send_json({"files": [{"path": file["path"], **inline} for file in files]})

    def commit(self, branch):
        files = dict(self.hub.files(branch))
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        sha = self.hub.commit(branch, files)
        url = f"{self.hub.url}/kernels/{REPO}/commit/{sha}"
        self.send_json({"commitUrl": url, "commitOid": sha})

    def refs(self):
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha}
            for name, sha in self.hub.branches.items()
        ]
        self.send_json({"branches": branches, "tags": [], "converts": []})

    def revision(self, revision):
        self.send_json({"id": REPO, "sha": self.hub.resolve(revision)})

    def tree(self, revision, folder):
        entries = {}
        for path, content in self.hub.files(revision).items():
            entries[path] = {"type": "file", "size": len(content), "oid": sha1(content)}
            for parent in list(PurePosixPath(path).parents)[:-1]:
                entries[str(parent)] = {"type": "directory", "oid": sha1(bytes(parent))}
        rest = ".+" if "recursive=true" in self.path.lower() else "[^/]+"
        wanted = re.compile(f"{folder}/{rest}" if folder else rest)
        self.send_json(
            [{"path": p, **entry} for p, entry in entries.items() if wanted.fullmatch(p)]
        )

    def download(self, revision, path):
        headers = {"X-Repo-Commit": self.hub.resolve(revision)}
        content = self.hub.files(revision).get(path)
        if content is None:
            return self.send(404, headers={**headers, "X-Error-Code": "EntryNotFound"})
        return self.send(200, content, {**headers, "ETag": f'"{sha1(content)}"'})

    def send_json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
