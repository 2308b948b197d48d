"""A stand-in for the Hugging Face hub on loopback, which the real client talks to."""

import hashlib
import json
import os
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


class MockHub:
    has_ranges, range_bytes = True, 0

    def __init__(self, home, repositories):
        """`repositories` maps an id to a folder, or to the hub's code for an error."""
        self.home, self.downloaded = home, []
        self.commit = "c" * 40  # that the branch main is at
        self.token = None  # If it is set, every request needs it.
        self.record_has = {"rfilename", "size"}  # what a model's record says of each file
        self.failing = {}  # from "record", "tree", "resolve" or a file's name, to a status
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def do_GET(self):
                parts = unquote(urlparse(self.path).path).removeprefix("/api/models").split("/")[1:]
                folder = repositories.get("/".join(parts[:2]), "RepoNotFound")
                if isinstance(folder, str):
                    return self.reply(403 if folder == "GatedRepo" else 404, b"", folder)
                if parts[3:4] not in ([], ["main"], [hub.commit]):
                    return self.reply(404, b"", "RevisionNotFound")
                if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
                    return self.reply(401, b"", "RepoNotFound")
                route = "record" if parts[2:3] in ([], ["revision"]) else parts[2]
                if status := hub.failing.get(route, hub.failing.get(parts[-1])):
                    return self.reply_with_page(status)
                if route == "record":
                    files = [record_entry(p, folder, hub.record_has) for p in folder.rglob("*.*")]
                    record = {"id": "/".join(parts[:2]), "siblings": [f for f in files if f]}
                    return self.reply(200, json.dumps(record).encode())
                path = folder.joinpath(*parts[4:])
                if parts[2] == "tree":
                    found = (
                        path.rglob("*") if "recursive=true" in self.path.lower() else path.iterdir()
                    )
                    return self.reply(200, json.dumps([entry(p, folder) for p in found]).encode())
                if not path.is_file():
                    return self.reply(404, b"", "EntryNotFound")
                if self.command == "GET":
                    hub.downloaded.append("/".join(parts[4:]))
                if hub.has_ranges and (wanted := self.headers["Range"]):
                    first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                    hub.range_bytes += last + 1 - first
                    return self.reply(206, path.read_bytes()[first : last + 1])
                self.reply(200, path.read_bytes())

            do_HEAD = do_GET

            def reply_with_page(self, status):
                """Answers as a server does that is not the hub, with none of the hub's headers."""
                self.send_response(status)
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(b"<html>Please log in</html>")

            def reply(self, status, body, error=None):
                self.send_response(status)
                self.send_header("Content-Length", len(body))
                self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
                self.send_header("X-Error-Code" if error else "X-Repo-Commit", error or hub.commit)
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    @contextmanager
    def socks_proxy(self):
        """Yields the URL of a SOCKS5 proxy that leads only here, and a list of its connections."""
        hub, connections = self._server, []

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                for answer in (b"\5\0", b"\5\0\0\1" + bytes(6)):  # to the greeting and the address
                    self.request.recv(512)
                    self.request.sendall(answer)
                connections.append(self.client_address)
                hub.finish_request(self.request, self.client_address)

        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
            threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield f"socks5://127.0.0.1:{proxy.server_address[1]}", connections
            finally:
                proxy.shutdown()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def forerun(self, *words, prelude="", **variables):
        """In a process of its own, since the client reads its settings at import."""
        kept = {k: v for k, v in os.environ.items() if "HF_" not in k and "proxy" not in k.lower()}
        settings = {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(self.home / "hub"),
            "HOME": str(self.home),
            "FORERUN_CACHE": str(self.home / "cache"),
        }
        program = f"{prelude}\nfrom forerun.cli.main import main\nraise SystemExit(main())"
        return subprocess.run(
            [sys.executable, "-c", program, *words],
            env=kept | settings | variables,
            capture_output=True,
            text=True,
        )


def record_entry(path, root, keys):
    whole = {"rfilename": str(path.relative_to(root)), "size": path.stat().st_size}
    return {key: whole[key] for key in keys}


def entry(path, root):
    kind = "file" if path.is_file() else "directory"
    return {
        "type": kind,
        "path": str(path.relative_to(root)),
        "size": path.stat().st_size,
        "oid": "0",
    }
