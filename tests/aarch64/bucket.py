"""Stands in for object storage on loopback. It checks no signature, and logs each request."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

objects = {}


class Bucket(BaseHTTPRequestHandler):
    def answer(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"0"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def name(self):
        return self.path.partition("?")[0]

    def do_PUT(self):
        objects[self.name()] = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.answer(200)

    def do_GET(self):
        self.answer(200 if self.name() in objects else 404, objects.get(self.name(), b""))

    do_HEAD = do_GET

    def do_DELETE(self):
        objects.pop(self.name(), None)
        self.answer(204)


ThreadingHTTPServer(("127.0.0.1", 8333), Bucket).serve_forever()
