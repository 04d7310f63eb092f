"""A web server on loopback or on a Unix socket, which answers as a function says."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import ThreadingUnixStreamServer


@contextmanager
def serving(answer, socket=None):
    """`answer(path, headers, body)` gives a status, a body and headers. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_json = self.headers.get("Content-Type") != "application/x-ndjson"
            sent = json.loads(sent or "null") if is_json else sent
            status, body, headers = answer(self.path, self.headers, sent)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            with suppress(ConnectionError):  # the client has given up
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_POST = respond

        def log_message(self, *_):
            """Quietly."""

    class Server(ThreadingUnixStreamServer if socket else ThreadingHTTPServer):
        daemon_threads = True
        request_queue_size = 1024  # or requests that come together are refused

    with Server(socket or ("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"unix:{socket}" if socket else f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
