"""As much of the Hub as its client needs to push and load a model, in memory, on loopback."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextmanager
def serving():
    with StandInHub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def run(script, *args, folder, hub=None, python_path=None):
    """Runs a script and returns what it prints. Given a `hub`, the script knows no other, and starts with no cache."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if python_path is not None:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, python_path))
    if hub is not None:
        env = {name: value for name, value in env.items() if not name.startswith(("HF_", "HUGGING"))} | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(folder / f"home-of-{script.stem}"),
            "HF_TOKEN": "dummy",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
    result = subprocess.run([sys.executable, script, *args], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history = {}  # for each repository, a (message, files) for each commit

    def files(self, repo):
        return self.history[repo][-1][1]

    def head(self, repo):
        return hashlib.sha1(f"{repo} {len(self.history[repo])}".encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        path = urlsplit(self.path).path
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            hub.history.setdefault(repo, [("initial commit", {})])
            return self.reply({"url": f"{hub.url}/{repo}"})
        repo, action = re.fullmatch(r"/api/models/(.+)/(preupload|commit)/main", path).groups()
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]})
        header, *changes = (json.loads(line)["value"] for line in body.splitlines())
        added = {change["path"]: base64.b64decode(change["content"]) for change in changes}
        hub.history[repo].append((header["summary"], hub.files(repo) | added))
        return self.reply({"commitOid": hub.head(repo), "commitUrl": f"{hub.url}/{repo}/commit/{hub.head(repo)}"})

    def do_GET(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|revision|tree)/[^/]+/?(.*))?", path)
        if not found or found[1] not in hub.history:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        repo, action, name = found.groups()
        files, headers = hub.files(repo), {"X-Repo-Commit": hub.head(repo)}
        if action in (None, "revision"):
            return self.reply({"id": repo, "sha": hub.head(repo), "siblings": [{"rfilename": file} for file in files]})
        if action == "tree" and not name:
            entries = [
                {"type": "file", "path": file, "size": len(data), "oid": digest(data)} for file, data in files.items()
            ]
            return self.reply(entries)
        if name not in files:
            return self.reply({}, 404, {**headers, "X-Error-Code": "EntryNotFound"})
        return self.reply(files[name], 200, {**headers, "ETag": f'"{digest(files[name])}"'})

    do_HEAD = do_GET

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()
