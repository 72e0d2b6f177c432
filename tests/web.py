"""Web servers on loopback: a plain one, and the parts of the Hugging Face Hub's and W&B's APIs that are used."""

import contextlib
import functools
import gzip
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit


@contextlib.contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def serving_folder(root):
    """It ignores ranges."""
    return serving(functools.partial(SimpleHTTPRequestHandler, directory=root))


@contextlib.contextmanager
def serving_hub(root, repository):
    """Yields the Hub's `endpoint` and its counts. Its `refusal` may give a request's path a status and headers."""
    hub = SimpleNamespace(api_calls=0, downloads=0, bytes_sent=0, refusal=lambda path: None)
    counting = threading.Lock()

    def entry(path):
        name = path.relative_to(root).as_posix()
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": "0"}
        return {
            "type": "file",
            "path": name,
            "size": path.stat().st_size,
            "oid": hashlib.sha1(path.read_bytes()).hexdigest(),
        }

    class Hub(BaseHTTPRequestHandler):
        def reply(self, status, body, **headers):
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            with counting:
                is_download = "/resolve/" in self.path
                hub.api_calls += not is_download
                hub.downloads += is_download
                hub.bytes_sent += is_download * len(body)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

        def do_POST(self):
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.reply(200, [entry(root / name) for name in asked if (root / name).exists()])

        def do_GET(self):
            if refusal := hub.refusal(self.path):
                return self.reply(refusal[0], {}, **refusal[1])
            url = urlsplit(self.path)
            match = re.fullmatch(rf"(?:/api)?/datasets/{repository}(?:/(\w+)/main/?(.*))?", unquote(url.path))
            if not match:
                return self.reply(404, {}, X_Error_Code="RepoNotFound")
            path = root / (match[2] or "")
            if match[1] == "tree" and path.is_dir():
                return self.reply(
                    200, list(map(entry, path.glob("**/*" if "recursive=true" in url.query.lower() else "*")))
                )
            if match[1] == "resolve" and path.is_file():
                span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
                return self.reply(
                    206 if span else 200,
                    path.read_bytes()[slice(int(span[1]), int(span[2]) + 1) if span else slice(None)],
                )
            if match[1] in (None, "revision"):
                return self.reply(200, {"id": repository})
            return self.reply(404, {}, X_Error_Code="EntryNotFound")

    with serving(Hub) as hub.endpoint:
        yield hub


@contextlib.contextmanager
def serving_wandb():
    """Yields W&B's `endpoint` and the `rows` that it has received. It answers only while it `is_up`."""
    server = SimpleNamespace(rows=[], is_up=True)

    class Wandb(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
            if is_up := server.is_up:
                server.rows += map(
                    json.loads, request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
                )
            project = {"id": "p", "name": "birds", "entity": {"id": "e", "name": "me"}}
            run = {"id": "r", "name": (request.get("variables") or {}).get("name"), "project": project}
            data = {"model": None, "upsertBucket": {"bucket": run}, "createRunFiles": {"runID": "r", "files": []}}
            reply = json.dumps({"data": data}).encode()
            self.send_response(200 if is_up else 503)
            self.send_header("Content-Length", len(reply))
            self.end_headers()
            self.wfile.write(reply)

    with serving(Wandb) as server.endpoint:
        yield server
