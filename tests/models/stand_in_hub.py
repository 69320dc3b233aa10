"""Run as a script: serve a stand-in for the Hugging Face hub on loopback, and load from it.

Usage: stand_in_hub.py MODEL_FOLDER SCRATCH. The hub's client reads its address once, on import, so this needs
a process of its own. It prints what each attempt gave, as JSON.
"""

import contextlib
import hashlib
import io
import json
import os
import resource
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "c0ffee" + "0" * 34
REPOSITORIES = ("open", "gated", "pickled", "large")


class Hub(BaseHTTPRequestHandler):
    folder: Path
    down = False

    def do_GET(self):
        if self.down:
            return  # the connection closes with no answer
        parts = self.path.split("?")[0].strip("/").removeprefix("api/models/").split("/")
        name, rest = parts[1], parts[2:]
        files = {path.name: path for path in self.folder.iterdir()}
        if name == "pickled":
            files["pytorch_model.bin"] = files.pop("model.safetensors")
        if name == "busy":
            self.answer(503)
        elif name not in REPOSITORIES:
            self.answer(404, error="RepoNotFound")
        elif name == "gated":
            self.answer(401, error="GatedRepo")
        elif rest[1:] and rest[1] not in ("main", COMMIT):
            self.answer(404, error="RevisionNotFound")
        elif not rest or rest[0] == "revision":
            about = {"id": f"lab/{name}", "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            self.answer(200, json.dumps(about).encode())
        elif rest[0] == "resolve" and rest[-1] in files:
            self.answer(200, files[rest[-1]].read_bytes())
        else:
            self.answer(404, error="EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=None):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body).hexdigest(),
            "X-Repo-Commit": COMMIT,
        }
        for key, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def main(folder, scratch):
    Hub.folder, elsewhere = folder, []
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME=str(scratch / "home"))

    def stay_here(event, arguments):
        """Any other address is refused before it is looked up or dialled."""
        if event in ("socket.getaddrinfo", "socket.connect"):
            address = arguments[1] if event == "socket.connect" else arguments
            if tuple(address[:2]) != server.server_address:
                elsewhere.append(str(address))
                raise OSError("not the stand-in hub")

    sys.addaudithook(stay_here)
    time.sleep = lambda _: None  # between the client's retries

    import workbench as wb
    from workbench.cli.app import main as command

    def attempt(work):
        try:
            return work()
        except wb.WorkbenchError as error:
            return f"WorkbenchError: {error}"

    def load(name, **options):
        return attempt(lambda: wb.load_model(name, device="cpu", **options).identity["revision"])

    def run(name):
        with contextlib.redirect_stderr(io.StringIO()) as error:
            try:
                command(["bias", "--model", name, "--out", str(scratch / "run")])
            except SystemExit as stop:
                return f"{stop.code} {error.getvalue()}"

    found = {name: load(f"lab/{name}") for name in ("open", "gated", "missing", "pickled", "busy")}
    found |= {
        "revision": load("lab/open", revision="v9"),
        "misspelt": load("lab/a b"),
        "command": run("lab/gated"),
    }
    found["dataset"] = attempt(lambda: list(wb.read_corpus("hf:lab/missing:en")))
    sys.dont_write_bytecode, room = True, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, room[1]))
    found["full disk"] = load("lab/large")
    resource.setrlimit(resource.RLIMIT_FSIZE, room)
    found["room again"] = load("lab/large")
    Hub.down = True
    found |= {
        "down, downloaded": load("lab/open"),
        "down": load("lab/other"),
        "down, command": run("lab/other"),
    }
    found["down, dataset"] = attempt(lambda: list(wb.read_corpus("hf:lab/other")))
    print(json.dumps(found | {"elsewhere": elsewhere}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
