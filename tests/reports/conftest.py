import shutil

import pytest

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


@pytest.fixture(scope="session")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def view(browser, tmp_path):
    """Opens a report on a phone's screen, away from its folder and with the network off."""

    def open_alone(path):
        alone = shutil.copy(path, tmp_path / "alone.html")
        page, faults = browser.new_page(offline=True, viewport={"width": 375, "height": 700}), []
        page.on("console", lambda message: faults.append(message.text))
        page.on(
            "request",
            lambda request: (
                request.url.startswith(("data:", alone.as_uri())) or faults.append(request)
            ),
        )
        page.goto(alone.as_uri())
        assert faults == []
        assert page.evaluate(
            "[...document.images].every(image => image.naturalWidth > 0 && image.alt)"
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        return page

    return open_alone
