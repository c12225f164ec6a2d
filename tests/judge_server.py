"""A stand-in for an OpenAI-compatible endpoint, on loopback. It also serves the files that it is given."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def replies_in(body):
    return re.findall(r"<reply_[ab]>\n(.*?)\n</reply_[ab]>", body["messages"][-1]["content"], re.DOTALL)


def prefers_later_in_alphabet(body):
    a, b = replies_in(body)
    return f"One of them sorts later.\n**Preferred: {'A' if a > b else 'B'}**"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.fetched.append(self.path)
        self.server.keys.add(self.headers["Authorization"])
        content = self.server.files.get(self.path)
        self.send(404 if content is None else 200, content or b"")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.keys.add(self.headers["Authorization"])
        answer = self.server.answer(body)
        if isinstance(answer, tuple):
            status, content = answer[0], {"error": {"message": answer[1]}}
        elif isinstance(answer, dict):
            status, content = 200, {"choices": [{"index": 0, **answer}]}
        else:
            status, content = 200, {"choices": [{"index": 0, "message": {"role": "assistant", "content": answer}}]}
        self.send(status, json.dumps(content).encode())

    def send(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Location", self.server.elsewhere)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(answer=prefers_later_in_alphabet):
    """`server.answer(request)` gives the judge's text, a whole choice, or a (status, message) to fail with."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.requests, server.keys, server.files, server.fetched = answer, [], set(), {}, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.elsewhere = server.url  # where a redirect points
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
