"""Opening report.html in Chromium."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def launch_browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    executable = shutil.which("chromium")
    if executable is None:
        pytest.skip("chromium is not installed")
    with sync_api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable)


@contextmanager
def open_page(browser, allowed_prefix, width=1280):
    """Yield a page and a list of its errors, dialogs and aborted requests (any URL without `allowed_prefix`)."""
    errors = []

    def handle_request(route):
        if route.request.url.startswith(allowed_prefix):
            route.continue_()
        else:
            errors.append(route.request.url)
            route.abort()

    def handle_console_message(message):
        if message.type == "error":
            errors.append(message.text)

    def handle_dialog(dialog):
        errors.append(dialog.message)
        dialog.dismiss()

    with browser.new_page(viewport={"width": width, "height": 900}) as page:
        page.route("**/*", handle_request)
        page.on("console", handle_console_message)
        page.on("pageerror", errors.append)
        page.on("dialog", handle_dialog)
        yield page, errors


def assert_slider_shows(page, column, metrics, image_count):
    displayed = {
        name: float(page.inner_text(f"#{column}-{name}")) for name in ("precision", "recall", "f1", "false-positives")
    }
    assert displayed.pop("false-positives") == pytest.approx(metrics["false_alarms"] / image_count, abs=0.00501)
    assert displayed == pytest.approx({name: metrics[name] * 100 for name in displayed}, abs=0.0501)
