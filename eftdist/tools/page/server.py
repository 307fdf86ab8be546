"""Serves the page, read-only: to this machine alone, or else to whoever has its link."""

import asyncio
import ipaddress
import re
import socket
import threading
from importlib import resources

import psutil
from aiohttp import web

from eftdist import processes
from eftdist.errors import BadInput, Failure
from eftdist.reporter import Reporter
from eftdist.rounds.net.visitor import NotYet
from eftdist.tools.page.board import Board, Content
from eftdist.tools.page.link import LinkToken
from eftdist.tools.page.sources import Source
from eftdist.tools.report.charts import embedding_script

LOOK_SECONDS = 5.0
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; "
    "img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "private, no-cache",  # a browser keeps each file, and asks by its tag whether it has changed
    "Vary": "Accept-Encoding",
}
_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)


def listen(address: str) -> socket.socket:
    """`address` is PORT or HOST:PORT."""
    host, _, port = address.strip().rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 2**16:
        raise BadInput(f"--serve must be a port such as 8080, or HOST:PORT such as 0.0.0.0:8080, not {address[:80]!r}")
    try:
        return socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # the second is for a name that no host can have
        raise BadInput(f"--serve cannot listen on {address[:80]}: {error}") from error


def _links(listener: socket.socket, token: str | None) -> list[str]:
    ip, port = listener.getsockname()[:2]
    ips = [ip]
    if ipaddress.ip_address(ip).is_unspecified:
        own = [x.address for each in psutil.net_if_addrs().values() for x in each if x.family == listener.family]
        own = [each for each in own if not ipaddress.ip_address(each).is_link_local]
        ips = [each for each in own if not ipaddress.ip_address(each).is_loopback] or own
    return [f"http://{f'[{ip}]' if ':' in ip else ip}:{port}/{f'{token}/' if token else ''}" for ip in ips]


def _response(request: web.Request, content: Content) -> web.Response:
    headers = _HEADERS | {"ETag": f'W/"{content.tag}"'}
    if any(each.value == content.tag for each in request.if_none_match or ()):
        return web.Response(status=304, headers=headers)
    gzips = "gzip" in request.headers.get("Accept-Encoding", "")
    headers |= {"Content-Encoding": "gzip"} if gzips else {}
    body = content.gzipped if gzips else content.plain
    return web.Response(body=body, headers=headers, content_type=content.kind, charset="utf-8")


def _application(board: Board, token: LinkToken, is_local: bool) -> web.Application:
    """A page that `is_local` listens on loopback, and needs no token from a browser on this machine."""
    own = resources.files(__package__)
    files = {
        "": Content.of("text/html", (own / "page.html").read_text("utf-8")),
        "page.js": Content.of("text/javascript", (own / "page.js").read_text("utf-8")),
        "vega.js": Content.of("text/javascript", embedding_script()),
    }

    async def answer(request: web.Request) -> web.Response:
        name = request.match_info["path"]
        given, slash, rest = name.partition("/")
        # Any site can point its own name at 127.0.0.1, and a proxy passes its public name on.
        is_from_here = is_local and _LOOPBACK_HOST.fullmatch(request.host)
        if token.matches(given):
            if not slash:  # the page names its files relative to a folder
                raise web.HTTPFound(f"{token.text}/")
            name = rest
        elif not is_from_here:
            raise web.HTTPForbidden(text="This page needs the whole link that `eftdist status --serve` printed.")
        if name == "now.json":
            return web.json_response(board.now(), headers=_HEADERS)
        if not (content := board.history if name == "history.json" else files.get(name)):
            raise web.HTTPNotFound
        return _response(request, content)

    application = web.Application()
    application.router.add_get("/{path:.*}", answer)
    return application


async def _serve(application: web.Application, listener: socket.socket, stop: threading.Event) -> None:
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    await asyncio.to_thread(stop.wait)
    await runner.cleanup()


def _keep_looking(board: Board, token: LinkToken, stop: threading.Event, failures: list[Exception]) -> None:
    """Ends the page once the right to show the run is gone."""
    try:
        while not stop.wait(LOOK_SECONDS):
            if token.is_withdrawn():
                raise BadInput(
                    f"the page's token, {token.path}, is gone. The same command serves the page under a new link"
                )
            try:
                board.look()
            except (NotYet, OSError) as error:
                board.note_trouble(error)
    except Failure as error:
        failures.append(type(error)(f"the page has stopped: {error}"))
    except Exception as error:  # a page must not go on with figures that nobody renews
        failures.append(error)
    stop.set()


def serve(source: Source, where: str, address: str, reporter: Reporter) -> None:
    """Serves until a signal comes, or the invite or the token is withdrawn. `where` is the invite or the folder, as
    the user named it."""
    with listen(address) as listener:
        board, stop, failures = Board(source), threading.Event(), list[Exception]()
        try:
            board.look()
        except NotYet as error:
            board.note_trouble(error)
            reporter.warn(f"{error}. The page will keep trying.")
        token = LinkToken(source.identity, where)
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        application = _application(board, token, is_local)
        threading.Thread(target=_keep_looking, args=(board, token, stop, failures), daemon=True).start()
        with processes.on_pause_signals(lambda number: stop.set()):
            links = " and ".join(_links(listener, None if is_local else token.text))
            who = (
                f"Through a proxy, end the link with /{token.text}/."
                if is_local
                else "Anybody with the link can watch."
            )
            reporter.note(f"The page is at {links} (Ctrl-C stops it). {who} To end the link, delete {token.path}.")
            asyncio.run(_serve(application, listener, stop))
        if failures:
            raise failures[0]
