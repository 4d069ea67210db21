"""A stand-in for the Hub with one model, which prints who downloads what. Its arguments: a folder, a host, a port."""

import hashlib
import http.server
import json
import sys
import time
from pathlib import Path

folder, host, port = sys.argv[1:]
FILES, COMMIT = {file.name: file.read_bytes() for file in Path(folder).iterdir()}, "a" * 40
DIGESTS = {name: hashlib.sha1(content).hexdigest() for name, content in FILES.items()}


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        *steps, name = self.path.partition("?")[0].split("/")
        if "tree" in steps:
            tree = [{"type": "file", "path": n, "size": len(FILES[n]), "oid": DIGESTS[n]} for n in FILES]
            return {}, json.dumps(tree).encode()
        if "api" in steps:
            about = {"id": "org/tiny", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}
            return {}, json.dumps(about).encode()
        if self.command == "GET":
            sys.stdout.write(f"{self.client_address[0]} {name}\n")
            sys.stdout.flush()
            time.sleep(1 if name == "model.safetensors" else 0)  # So that a node's second actor asks meanwhile.
        return {"X-Repo-Commit": COMMIT, "ETag": DIGESTS[name]}, FILES[name]

    def do_GET(self):
        headers, body = self.answer()
        self.send_response(200)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


http.server.ThreadingHTTPServer((host, int(port)), Handler).serve_forever()
