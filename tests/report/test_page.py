"""The page in a real browser."""

import shutil

import pytest

NAME = "<a href=#>x<br>&amp;%{y}$z$<!--<script>"


def test_the_page_zooms_hovers_and_hides_offline_and_names_stay_text(sweep, run, reported, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    run("own", 2.0, opt=NAME, layers=["</script>", "layers.0"])
    reported(tmp_path / "out")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page = browser.new_context(offline=True, viewport={"width": 1300, "height": 900}).new_page()
        trouble = []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith("http") and trouble.append(request.url))
        page.goto((tmp_path / "out/report.html").as_uri())
        chart, expect = page.locator("#rates"), playwright.expect
        expect(chart.locator(".legendtext")).to_have_text([NAME, "adamw", "eftom"])
        expect(page.locator("#layers-1 .legendtext")).to_have_text(["</script>", "layers.0"])
        assert page.locator("a").count() == 0

        chart.scroll_into_view_if_needed()
        chart.locator(".scatterlayer .point").first.hover(force=True)
        expect(chart.locator(".hovertext")).to_have_text(f"{NAME}peak learning rate: 0.1validation loss: 2")

        whole, box = chart.evaluate("chart => chart.layout.xaxis.range"), chart.locator(".nsewdrag").bounding_box()
        page.mouse.move(box["x"] + 20, box["y"] + 20)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=3)
        page.mouse.up()
        zoomed = chart.evaluate("chart => chart.layout.xaxis.range")
        assert zoomed[1] - zoomed[0] < 0.6 * (whole[1] - whole[0])

        curves = page.locator("#curves .scatterlayer .trace")
        before = curves.count()
        page.locator("#curves .legendtoggle").first.click()
        expect(curves).to_have_count(before - 6)  # a line and its dots, in three panels
        assert trouble == []
