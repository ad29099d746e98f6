"""A package index on loopback that serves a folder of wheels, and asks for a password."""

import base64
import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from packaging.utils import canonicalize_name

PASSWORD = "s3cretWord"


@contextlib.contextmanager
def serving(wheels):
    """Yield the index's address, with the password in it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.strip("/").rpartition("/")[2]
            files = [path.name for path in wheels.glob("*.whl") if canonicalize_name(path.name.split("-")[0]) == name]
            body = "".join(f'<a href="/{file}">{file}</a>' for file in files).encode()
            body = (wheels / name).read_bytes() if (wheels / name).is_file() else body
            is_allowed = (
                self.headers["Authorization"] == "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
            )
            self.send_response((200 if body else 404) if is_allowed else 401)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://me:{PASSWORD}@127.0.0.1:{server.server_port}/simple"
        finally:
            server.shutdown()
