import contextlib

import numpy as np
import pytest

from tgd import Tensor
from tgd.client.profiling import profile
from tgd.client.recording import record_rewrites

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

from viz.browser import CHROMIUM, chromium, viewing  # noqa: E402


@pytest.fixture(scope="session")
def run(cluster, tmp_path_factory):
    """The folder of a trace and a recording of one real run: a product on one host, and its sums on another."""
    folder, (first, second) = tmp_path_factory.mktemp("run"), cluster.devices[:4:2]
    with profile(folder / "trace.json", summary=False), record_rewrites(folder / "recording.json"):
        x = Tensor(np.ones((53, 59), np.float32), device=first)
        product = x @ x.T + 1
        assert product.to(second).sum(0).tolist() == [53 * 60] * 53
    return folder


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser):
    """Opens a file. The page must raise nothing, and ask no other server for anything."""
    with contextlib.ExitStack() as stack:
        page = stack.enter_context(browser.new_page(viewport={"width": 1400, "height": 900}))
        errors, requests, servers = [], [], []
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))

        def open_file(path, fragment=""):
            servers.append(stack.enter_context(viewing(path)))
            page.goto(servers[-1] + fragment)
            expect(page.get_by_text("Loading…")).to_have_count(0)
            return page

        yield open_file
    assert errors == []
    assert all(url.startswith(tuple(servers)) for url in requests)
