"""A real pypiserver on loopback that requires a password. A wrapper around it lets tests inject failures."""

import hashlib
import io
import json
import re
import threading
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import pypiserver
from passlib.apache import HtpasswdFile

USER, PASSWORD = "releaser", "correct-horse-7"


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _Quiet(WSGIRequestHandler):
    def log_message(self, *args):
        pass


class LoopbackIndex:
    def __init__(self, folder, *, json_pages=False, **options):
        self.json_pages = json_pages
        self.packages = folder / "packages"
        self.packages.mkdir(parents=True)
        passwords = HtpasswdFile(str(folder / "htpasswd"), new=True)
        passwords.set_password(USER, PASSWORD)
        passwords.save()
        defaults = {"authenticate": ["update", "download", "list"], "disable_fallback": True}
        self._app = pypiserver.app(roots=[self.packages], password_file=str(folder / "htpasswd"), **defaults | options)
        self.attempts, self.requests = [], []
        # `yanked` holds the file names that the JSON pages show as yanked. `pages` maps a URL path to a WSGI
        # application that answers in place of pypiserver.
        self.yanked, self.pages = set(), {}
        # `on_upload` is called with each upload's file name and a function that stores the file. If it returns an HTTP
        # status, the server answers with that status.
        self.on_upload = lambda name, store: None
        self._server = make_server("127.0.0.1", 0, self._serve, server_class=_Server, handler_class=_Quiet)
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def url_with_password(self):
        return self.url.replace("://", f"://{USER}:{PASSWORD}@")

    @property
    def files(self):
        return {file.name: file.read_bytes() for file in self.packages.iterdir()}

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, environ, start_response):
        self.requests.append(environ["PATH_INFO"])
        if environ["REQUEST_METHOD"] == "POST":
            body = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
            environ["wsgi.input"] = io.BytesIO(body)
            name = re.search(rb'filename="([^"]+)"', body)[1].decode()
            self.attempts.append(name)
            status = self.on_upload(name, lambda: list(self._app(environ, lambda *_: None)))
            if status:
                start_response(status, [("Content-Type", "text/plain")])
                # Include the credentials, as a real error page that echoes the request would.
                return [f"failed for {PASSWORD} with {environ['HTTP_AUTHORIZATION']}".encode()]
        elif page := self.pages.get(environ["PATH_INFO"]):
            return page(environ, start_response)
        elif self.json_pages and (project := re.fullmatch(r"/simple/([\w-]+)/", environ["PATH_INFO"])):
            start_response("200 OK", [("Content-Type", "application/vnd.pypi.simple.v1+json")])
            return [self._json_page(project[1]).encode()]
        return self._app(environ, start_response)

    def _json_page(self, project):
        """Return the JSON page of `project`. Large indexes serve such pages, but pypiserver serves only HTML."""
        files = [
            {"filename": name, "url": f"/packages/{name}", "hashes": {"sha256": hashlib.sha256(data).hexdigest()}}
            | {"yanked": name in self.yanked}
            for name, data in self.files.items()
            if name.startswith(f"{project.replace('-', '_')}-")
        ]
        return json.dumps({"meta": {"api-version": "1.0"}, "name": project, "files": files})
