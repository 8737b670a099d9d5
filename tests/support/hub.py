"""A Hugging Face Hub on the loopback interface, which serves the folders `owner/name` under a root."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT = "c0ffee00" * 5


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        owner, name, kind, revision, *file = [*path.removeprefix("/api/models").strip("/").split("/"), "", ""]
        folder, file = self.server.root / owner / name, "/".join(filter(None, file))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if not files:
            self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif revision not in ("", "main", COMMIT):
            self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif kind == "resolve" and file in files:
            self._send(200, files[file], {"ETag": f'"{_digest(files[file])}"'})
        elif file:
            self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif kind == "tree":
            tree = [{"type": "file", "path": at, "size": len(data), "oid": _digest(data)} for at, data in files.items()]
            self._send(200, json.dumps(tree).encode(), {})
        else:
            info = {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": [{"rfilename": at} for at in files]}
            self._send(200, json.dumps(info).encode(), {})

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(root, monkeypatch):
    """Stands in for the Hub, with an empty cache. The server has `root`, and the paths of its `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, server.requests = root, []
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It remembers its address.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(root / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
