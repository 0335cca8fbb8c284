"""One tab of Chromium or of Firefox, driven alike. Playwright cannot drive a stock Firefox."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from marionette_driver.errors import MarionetteException
from marionette_driver.marionette import Marionette
from playwright.sync_api import Error, sync_playwright

from .concurrency import PATIENCE
from .servers import free_port, wait_until


class Tab:
    def __init__(self, evaluate, reload=None):
        self.evaluate = evaluate
        self._reload = reload

    def go_back_to_a_post(self):
        """Where the browser asks whether to send that again, the visitor agrees."""
        self.evaluate("void (window.isLeft = true, setTimeout(() => history.back()))")
        self.wait_for("!window.isLeft")
        if not self.evaluate("location.protocol == 'http:'"):
            self._reload()
        self.wait_for("document.forms.length")

    def wait_for(self, expression):
        def holds():
            with suppress(Error, MarionetteException):  # Between two pages.
                return self.evaluate(f"document.readyState == 'complete' && ({expression})")

        return wait_until(holds, expression, PATIENCE / 3)

    def leave(self, script):
        """Run a script that leads to another page, and wait for that page."""
        self.evaluate(f"""void (
            window.isLeft = true,
            addEventListener("pageshow", event => event.persisted && (window.isLeft = false)),
            setTimeout(() => {{ {script} }})
        )""")
        # Firefox may show a blank page in between.
        self.wait_for("!window.isLeft && location.host")

    def text(self):
        return self.wait_for("document.body.innerText")


@contextmanager
def chromium(binary, *, back_forward_cache):
    # Playwright runs an event loop, and Django refuses SQL in a thread that has one.
    with ThreadPoolExecutor(1) as thread:
        playwright = thread.submit(sync_playwright().start).result()
        left_out = ["--disable-back-forward-cache"] if back_forward_cache else []

        def open_page():
            options = {"executable_path": binary, "ignore_default_args": left_out}
            return playwright.chromium.launch(**options).new_page()

        try:
            page = thread.submit(open_page).result()
            yield Tab(
                lambda expression: thread.submit(page.evaluate, expression).result(PATIENCE),
                lambda: thread.submit(page.reload).result(PATIENCE),
            )
        finally:
            thread.submit(playwright.stop).result()


@contextmanager
def firefox(binary, *, back_forward_cache):
    prefs = {"browser.sessionhistory.max_total_viewers": 5 if back_forward_cache else 0}
    driver = Marionette(bin=binary, port=free_port(), headless=True, prefs=prefs, gecko_log="-")
    try:
        driver.start_session()
        yield Tab(lambda expression: driver.execute_script(f"return ({expression})", sandbox=None))
    finally:
        profile = driver.instance.profile
        driver.cleanup()
        profile.cleanup()
