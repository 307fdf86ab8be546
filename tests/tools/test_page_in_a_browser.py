"""The page of a real project on a phone, behind an HTTPS proxy, while the project gets into trouble."""

import asyncio
import re
import shutil
import signal
import ssl
import subprocess
import threading
from contextlib import suppress

import pytest

from eftdist.tools.page import server
from tests.coordinator.conftest import Homes, send
from tests.coordinator.test_project import owner
from tests.harness import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")]


def start_proxy(folder, port):
    """Returns the port of a proxy that ends TLS, and passes the browser's own Host on."""
    key = folder / "proxy.pem"
    command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=den.example -keyout {key} -out {key}.crt"
    subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(f"{key}.crt", key)

    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def relay(reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            return writer.close()
        return await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    loop, own_port = asyncio.new_event_loop(), free_port()
    loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", own_port, ssl=context))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return own_port


def look_often():
    server.LOOK_SECONDS = 0.3


def test_the_page_names_a_silent_member_shows_a_blow_up_and_stops_for_a_revoked_watcher(cli):
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    homes, port = Homes(cli, None), free_port()
    homes.coordinate()
    owner(homes, "invite Ann --out ann.invite"), owner(homes, "invite Cy --out cy.invite --watch-only")
    homes.pretrain(0, "--opt adamw --lr 0.003 --steps 100k --nodes 2 --rank-timeout 60s --eval-every 50 --log-every 10")
    ann = homes.start(1, "join ann.invite --follow --out home1")
    served = cli.start(f"status cy.invite --serve {port}", before=look_often, XDG_STATE_HOME=str(cli.folder))
    served.until_output("Ctrl-C")
    token = re.search(r"with /(\S+)/", served.output)[1]
    link = f"https://den.example:{start_proxy(cli.folder, port)}/{token}/"

    with playwright.sync_playwright() as driver:
        options = ["--host-resolver-rules=MAP den.example 127.0.0.1", "--no-proxy-server"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=options)
        phone = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
        page, expect = browser.new_page(**phone, ignore_https_errors=True, color_scheme="dark"), playwright.expect
        expect.set_options(timeout=40_000)
        page.add_init_script("const later = setTimeout; setTimeout = (call, ms) => later(call, ms / 4)")
        page.goto(link)
        expect(page.locator("h1")).to_have_text("Going well")
        expect(page.locator("#figures")).to_contain_text("tokens in all")
        page.screenshot(path=cli.folder / "well.png", full_page=True)

        send(ann, signal.SIGSTOP)
        expect(page.locator("#cause")).to_contain_text("waiting for Ann")
        expect(page.locator("#chart svg")).to_be_visible()
        page.screenshot(path=cli.folder / "silent.png", full_page=True)
        page.locator("#chart").scroll_into_view_if_needed()
        box, before = page.locator("#chart").bounding_box(), page.evaluate("scrollY")
        finger = page.context.new_cdp_session(page)
        for kind, distance in [("touchStart", 0), *(("touchMove", 15 * n) for n in range(1, 9))]:
            point = {"x": 180, "y": box["y"] + 60 + distance}
            finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
            page.wait_for_timeout(30)
        finger.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert page.evaluate("scrollY") < before, "a finger on the chart scrolls the page"
        send(ann, signal.SIGCONT)

        owner(homes, "change --lr 30 --warmup 0")
        expect(page.locator("#cause")).to_contain_text("the project has stopped")
        expect(page.locator("body")).to_have_attribute("data-health", "diverged")
        expect(page.locator("#stages")).to_contain_text("were discarded")
        expect(page.locator(".role-legend-label").last).to_have_text("discarded")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.screenshot(path=cli.folder / "diverged.png", full_page=True)

        owner(homes, "revoke Cy")
        assert "revoked" in served.wait(77)
        expect(page.locator("#alert")).to_contain_text("Out of touch")
