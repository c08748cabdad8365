"""The page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from aicore_sim import lang as pl
from orchestrator.examples import vector_example
from tests.runtime.kernels import copy, fail, fill, increment, raises

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
OFFLINE = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
MARKUP = "</script><!--<img src=x onerror=alert(1)>\"'&amp;\u2028"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def show(browser, trace):
    """Opens the page, and in the end requires that it had no error and fetched nothing."""
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    address = (trace.folder / "report.html").as_uri()

    def show():
        page.goto(address)
        return page

    yield show
    page.close()
    assert errors == []
    assert requests == [address]


def colours_on_timeline(page):
    return page.evaluate("""() => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const pixels = [...new Set(new Uint32Array(data.buffer))];
        const hex = (pixel, shift) => ((pixel >>> shift) & 255).toString(16).padStart(2, "0");
        return pixels.map((pixel) => `#${hex(pixel, 0)}${hex(pixel, 8)}${hex(pixel, 16)}`);
    }""")


def test_search_says_what_a_task_waited_for_and_why(trace, show):
    with trace.device() as dev:
        vector_example.main(dev)
    page = show()
    expect(page.locator("#summary")).to_contain_text("5 kernel tasks")
    expect(page.locator("main")).to_contain_text("host times, not the chip's")
    expect(page.locator("#graph g")).to_have_count(6)
    expect(page.locator("#critical")).to_contain_text("4 tasks")
    expect(page.locator("#kernels")).to_contain_text("UB 128 KiB of 248 KiB")
    page.get_by_label("Search tasks").fill("MULTIPLY")
    details = page.locator("#details")
    expect(details).to_contain_text("Waited for 2 tasks")
    expect(details).to_contain_text("read-after-write: #2 writes out, #3 reads y")
    expect(details).to_contain_text("[0:128, 0:128] of tensor 4, float32[128, 128]")
    details.get_by_role("button", name="#1 add_scalar").click()
    expect(details).to_contain_text("dev.submit(add_scalar, c, d, 1.0)")
    page.locator("#graph g", has_text="#4 add").click()
    expect(details.locator("h2")).to_contain_text("#4 add")
    page.get_by_role("button", name="Whole run").click()
    page.get_by_role("button", name="Selected task").click()
    assert page.evaluate("colourOf(4)") in colours_on_timeline(page)
    lane = page.evaluate("laneTop(run.runLane[runsOfTask(4)[0]]) + 8")
    page.locator("#timeline").hover(
        position={"x": page.evaluate("GUTTER + plotWidth() / 2"), "y": lane}
    )
    expect(page.locator("#tooltip")).to_contain_text("#4 add")


def test_an_error_stands_beside_its_source_and_missed_edges_are_listed(trace, show):
    with raises("assert"), trace.device() as dev:
        x, y = dev.zeros(16), dev.zeros(16)
        dev.submit(copy, x, y)
        dev.submit(fail, x, False)
    page = show()
    expect(page.locator(".problem")).to_contain_text("told to fail")
    expect(page.locator(".problem mark")).to_contain_text(["failing assert", "submit(fail, x"])
    expect(page.locator("#details h2")).to_contain_text("#1 failfailed")
    expect(page.locator("#missed td > div > code")).to_have_text(
        ["dev.submit(copy, x, y)", "dev.submit(fail, x, False)"]
    )
    expect(page.locator("#missed")).to_contain_text("add after=[task] at test_page.py:")
    assert page.evaluate("FAILED") in colours_on_timeline(page)


def test_names_stay_text(trace, show):
    def function(x: pl.InOut):
        pl.store(x, pl.load(x) + 1)

    function.__name__ = MARKUP
    with pytest.raises(ValueError, match="script"), trace.device() as dev:
        dev.submit(pl.kernel(function), dev.zeros(16))  # </script><img src=x>
        dev.wait()
        raise ValueError(MARKUP)
    page = show()
    for part in ("#details h2", "#legend", "#kernels", "#graph", ".problem"):
        assert MARKUP in page.locator(part).text_content()
    expect(page.locator("img")).to_have_count(0)
    assert trace.graph()["tasks"][0]["name"] == trace.events("X")[-1]["name"] == MARKUP


def test_a_run_with_no_tasks(trace, show):
    with trace.device():
        pass
    expect(show().locator("#details")).to_contain_text("No task was submitted")


def test_a_hundred_thousand_tasks(trace, show):
    with trace.device() as dev:
        x = dev.zeros((1000, 16))
        rows = list(x)
        first = dev.submit(fill, x, 1.0)
        for task in range(99_999):
            dev.submit(increment, rows[task % 1000], after=[first])
    page = show()
    expect(page.locator("#summary")).to_contain_text("100,000 kernel tasks")
    page.get_by_label("Search tasks").fill("increment")
    expect(page.locator("#results")).to_contain_text("99,999 tasks found")
    page.get_by_label("Search tasks").fill("#0")
    expect(page.locator("#details")).to_contain_text("Awaited by 99,999 tasks")
    page.get_by_label("Search tasks").fill("99999")
    expect(page.locator("#details")).to_contain_text("#98999 updates x, #99999 updates x")
    assert page.locator("*").count() < 2000
