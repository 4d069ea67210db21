"""As much of S3 as a job uses, in memory and on loopback, with one bucket."""

import http.server
import io
import re
import threading
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

SECRET = "s3cret"
_MODIFIED = "<LastModified>2026-01-01T00:00:00.000Z</LastModified>"


def _unchunked(stream):
    content = b""
    while size := int(stream.readline(), 16):
        content += stream.read(size + 2)[:-2]
    stream.readline()
    return content


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        url, objects = urlsplit(self.path), self.server.objects
        key = unquote(url.path).removeprefix("/bucket").removeprefix("/")
        query = {name: value for name, (value,) in parse_qs(url.query, keep_blank_values=True).items()}
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["Transfer-Encoding"]:  # S3's own chunks, inside HTTP's.
            body = _unchunked(io.BytesIO(_unchunked(self.rfile)))
        if "uploads" in query:
            return 200, b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
        if "uploadId" in query and self.command == "POST":  # A small file has one part, which is stored already.
            return 200, b"<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>"
        if self.command == "PUT":
            source = self.headers["x-amz-copy-source"]
            objects[key] = objects[unquote(source).partition("bucket/")[2]] if source else body
            return 200, b"<CopyObjectResult/>" if source else b""
        if "delete" in query:
            for name in re.findall("<Key>(.*?)</Key>", body.decode()):
                objects.pop(name, None)
            return 200, b"<DeleteResult/>"
        if self.command == "DELETE":
            objects.pop(key, None)
            return 204, b""
        if not key:
            return 200, self.listing(query.get("prefix", ""), query.get("delimiter"))
        if key not in objects:
            return 404, b"<Error><Code>NoSuchKey</Code></Error>"
        first, last = map(int, re.findall(r"\d+", self.headers["Range"] or f"0-{len(objects[key])}"))
        return 200, objects[key][first : last + 1]

    def listing(self, prefix, delimiter):
        entries = {}
        for key, content in sorted(self.server.objects.copy().items()):
            if not key.startswith(prefix):
                continue
            step, slash, _ = key.removeprefix(prefix).partition("/")
            if delimiter and slash:
                entries[step] = f"<CommonPrefixes><Prefix>{escape(prefix + step)}/</Prefix></CommonPrefixes>"
            else:
                entries[key] = f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size>{_MODIFIED}</Contents>"
        listed = "".join(entries.values())
        return f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{listed}</ListBucketResult>".encode()

    def do_GET(self):
        status, body = self.answer()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.send_header("ETag", "1")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """Gives the objects by their keys, and a function from a key to its URL.

    The URL has the keys, the region and the endpoint, so the client has nothing to ask any other host.
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http&region=none"
        yield server.objects, lambda key: f"s3://user:{SECRET}@bucket/{key}?{options}"
        server.shutdown()
