"""Opening report.html in Chromium."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def open_browser(allowed_prefix, width=1280):
    """Yield a page and a list of its errors, dialogs and aborted requests (any URL without `allowed_prefix`)."""
    sync_api, executable = pytest.importorskip("playwright.sync_api"), shutil.which("chromium")
    if executable is None:
        pytest.skip("chromium is not installed")
    errors = []

    def handle_request(request):
        if request.request.url.startswith(allowed_prefix):
            request.continue_()
        else:
            errors.append(request.request.url)
            request.abort()

    with sync_api.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=executable).new_page(viewport={"width": width, "height": 900})
        page.route("**/*", handle_request)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        yield page, errors


def assert_slider_shows(page, column, metrics, image_count):
    displayed = {
        name: float(page.inner_text(f"#{column}-{name}")) for name in ("precision", "recall", "f1", "false-positives")
    }
    assert displayed.pop("false-positives") == pytest.approx(metrics["false_alarms"] / image_count, abs=0.00501)
    assert displayed == pytest.approx({name: metrics[name] * 100 for name in displayed}, abs=0.0501)
