"""A stand-in for the hub's data sets, on loopback. It counts what it sends, and can be slow or fail."""

import io
import json
import re
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40
Files = dict[str, bytes | Path]
CUT = 0  # a fault: the connection drops halfway through the answer
_ROUTE = re.compile(r"(?:/api)?/datasets/([\w-]+/[\w-]+)(?:/([\w-]+)/(\w+)/?(.*))?")
_CHUNK = 2**16


def _size(content: bytes | Path) -> int:
    return content.stat().st_size if isinstance(content, Path) else len(content)


class StandInHub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, repositories: dict[str, dict[str, Files]], bits_per_second: float = float("inf")) -> None:
        """`repositories` has each one's files at each commit. All connections share the link's rate."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.bits_per_second = repositories, bits_per_second
        self.revisions = {"main": COMMIT}
        self.fault: Callable[[str, int], int | None] = lambda name, first_byte: None  # an HTTP status, or CUT
        self.requests: list[str] = []
        self.fetched: list[tuple[str, int]] = []  # each download's file and first byte
        self.bytes_sent = 0
        self._link, self._link_free_at = threading.Lock(), 0.0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()

    def environment(self, home: Path) -> dict[str, str]:
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def handle_error(self, *arguments: object) -> None:
        """Clients hang up whenever a run ends."""

    def pace(self, size: int) -> None:
        with self._link:
            self.bytes_sent += size
            self._link_free_at = max(self._link_free_at, time.monotonic() - 0.05) + 8 * size / self.bits_per_second
            delay = self._link_free_at - time.monotonic()
        time.sleep(max(0, delay))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: StandInHub

    def log_message(self, *arguments: Any) -> None:
        pass

    def _begin(self, status: int, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(length), "ETag": COMMIT, "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _answer(self, value: object, status: int = 200, error: str = "") -> None:
        body = json.dumps(value).encode()
        self._begin(status, len(body), {"X-Error-Code": error} if error else {})
        if self.command != "HEAD":
            self.server.pace(len(body))
            self.wfile.write(body)

    def _send_file(self, name: str, content: bytes | Path) -> None:
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
        assert wanted
        size = _size(content)
        first, end = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
        fault = self.server.fault(name, first) if self.command == "GET" else None
        if fault:
            return self._answer({"error": "a fault"}, fault)
        status = 206 if "Range" in self.headers else 200
        self._begin(status, end - first, {"Content-Range": f"bytes {first}-{end - 1}/{size}"})
        if self.command == "HEAD":
            return None
        self.server.fetched.append((name, first))
        if fault == CUT:
            end, self.close_connection = (first + end) // 2, True
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
            file.seek(first)
            for start in range(first, end, _CHUNK):
                chunk = file.read(min(_CHUNK, end - start))
                self.server.pace(len(chunk))
                self.wfile.write(chunk)
        return None

    def _send_tree(self, files: Files, folder: str) -> None:
        folders = {str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."}
        entries: list[dict[str, Any]] = [{"type": "directory", "path": name, "oid": COMMIT} for name in sorted(folders)]
        entries += [{"type": "file", "path": name, "size": _size(each), "oid": COMMIT} for name, each in files.items()]
        inside = [each for each in entries if each["path"].startswith(folder) and each["path"] != folder]
        is_deep = "recursive=t" in self.path.lower()
        self._answer([each for each in inside if is_deep or each["path"].rpartition("/")[0] == folder])

    def do_GET(self) -> None:
        self.server.requests.append(self.path)
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not route or route[1] not in self.server.repositories:
            return self._answer({"error": "not found"}, 404, "RepoNotFound")
        repository, action, revision, name = route.groups()
        commit = self.server.revisions.get(revision or "main", revision)
        files = self.server.repositories[repository].get(commit)
        if files is None:
            return self._answer({"error": "not found"}, 404, "RevisionNotFound")
        if action == "tree":
            return self._send_tree(files, name)
        if action != "resolve":
            return self._answer({"id": repository, "sha": commit, "siblings": [{"rfilename": each} for each in files]})
        if name not in files:
            return self._answer({"error": "not found"}, 404, "EntryNotFound")
        return self._send_file(name, files[name])

    def do_HEAD(self) -> None:
        self.do_GET()
