"""A stand-in on loopback for the part of Google Cloud Storage's JSON API that gcsfs uses.

Like a bucket with a hierarchical namespace, it goes on listing a folder that has been emptied.
"""

import contextlib
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.web import serving


class Gcs(contextlib.ExitStack):
    def __enter__(self):
        self.buckets, self.objects, self.folders, self.uploads = {}, {}, set(), {}
        self.lock = threading.Lock()
        self.endpoint = self.enter_context(serving(type("Handler", (_Handler,), {"gcs": self})))
        self.port = urlsplit(self.endpoint).port
        self.options = self.options_at(self.endpoint)
        return self

    def options_at(self, endpoint):
        return {"token": "anon", "endpoint_url": endpoint, "project": "test"}

    def new_store(self, **settings):
        bucket = uuid.uuid4().hex
        self.buckets[bucket] = {"name": bucket, **settings}
        return f"gs://{bucket}/runs/run [1]"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(self.body) < length:  # the connection broke
            return
        kind, self.bucket, objects, name = re.fullmatch(r"(/\w+)?/storage/v1/b/(\w+)(/o)?/?(.*)", url.path).groups()
        with self.gcs.lock:
            status, body, headers = self.answer(kind, objects, unquote(name))
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_DELETE = serve

    def answer(self, kind, objects, name):
        if (bucket := self.gcs.buckets.get(self.bucket)) is None:
            return _error(404, "The specified bucket does not exist.")
        if bucket.get("private"):
            return _error(401, "Anonymous caller does not have storage.objects.get access to the object.")
        if kind == "/upload":
            return self.upload()
        if not name:
            return 200, self.listing() if objects else bucket, {}
        if (data := self.gcs.objects.get((self.bucket, name))) is None:
            return _error(404, "No such object")
        if self.command == "DELETE":
            del self.gcs.objects[self.bucket, name]
            return 204, b"", {}
        if self.query.get("alt") != "media":
            return 200, self.describe(name), {}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        return (206, data[int(span[1]) : int(span[2]) + 1], {}) if span else (200, data, {})

    def describe(self, name):
        size = len(self.gcs.objects[self.bucket, name])
        return {"kind": "storage#object", "bucket": self.bucket, "name": name, "size": str(size), "generation": "1"}

    def listing(self):
        prefix, by_folder = self.query.get("prefix", ""), self.query.get("delimiter")

        def below(keys):
            found = sorted(name for bucket, name in keys if bucket == self.bucket and name.startswith(prefix))
            return [name for name in found if not (by_folder and "/" in name[len(prefix) : -1]) and name != prefix]

        folders = below(self.gcs.folders) if by_folder else []
        return {
            "kind": "storage#objects",
            "items": list(map(self.describe, below(self.gcs.objects))),
            "prefixes": folders,
        }

    def upload(self):
        if upload := self.gcs.uploads.get(self.query.get("upload_id")):
            name, data = upload
            first, size = map(int, re.fullmatch(r"bytes (\d+)-\d+/(\d+)", self.headers["Content-Range"]).groups())
            if first > len(data):
                return _error(503, "Invalid request. The upload offset exceeds the uploaded size.")
            data += self.body[len(data) - first :]
            if len(data) < size:
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
            return self.store(name, bytes(data))
        if self.query["uploadType"] == "resumable":
            self.gcs.uploads[upload_id := uuid.uuid4().hex] = (self.query["name"], bytearray())
            return 200, b"", {"Location": f"http://{self.headers['Host']}{self.path}&upload_id={upload_id}"}
        end = f"\n--{self.headers.get_boundary()}--".encode()
        _, about, data = self.body.removesuffix(end).split(b"\n\n", 2)
        return self.store(json.loads(about.partition(b"\n")[0])["name"], data)

    def store(self, name, data):
        if self.query.get("ifGenerationMatch") == "0" and (self.bucket, name) in self.gcs.objects:
            return _error(412, "At least one of the pre-conditions you specified did not hold.")
        self.gcs.objects[self.bucket, name] = data
        self.gcs.folders |= {(self.bucket, name[: slash.end()]) for slash in re.finditer("/", name)}
        return 200, self.describe(name), {}


def _error(status, message):
    return status, {"error": {"code": status, "message": message}}, {}
