import pytest

from tests.support.browser import DESKTOP, Tab, chromium
from tests.support.proxy import Proxy
from tests.support.scripted import write_scripted
from tests.support.serving import HELLO, serving


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving(write_scripted(tmp_path_factory.mktemp("page") / "model.gguf"), context=512) as served:
        served.post("/v1/chat/completions", messages=HELLO)  # This compiles the kernels.
        served.proxy = Proxy(served.server)
        yield served


# While Playwright is open, its event loop would break `asyncio.run` in other modules' tests.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def proxy(served):
    served.proxy.reset()
    return served.proxy


@pytest.fixture
def new_tab(browser, served, proxy):
    """Opens tabs that share one empty profile. An uncaught error in any of them fails the test."""
    permissions, errors = ["clipboard-read", "clipboard-write"], []
    with browser.new_context(viewport=DESKTOP, permissions=permissions) as context:
        context.set_default_timeout(60_000)
        context.on("weberror", lambda event: errors.append(event.error))
        context.on("dialog", lambda dialog: dialog.accept())
        yield lambda url=served.url: Tab(context.new_page(), proxy).open(url)
    assert not errors


@pytest.fixture
def tab(new_tab):
    return new_tab()
