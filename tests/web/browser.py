"""Headless Chromium with a laptop-sized viewport. Name resolution is disabled, so it reaches only loopback."""

import io
from contextlib import contextmanager

import numpy as np
from PIL import Image
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.support.prerequisites import require_executable

CHROMIUM_ARGUMENTS = (
    "--headless",
    "--no-sandbox",  # Required when running as root, as CI does.
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--force-color-profile=srgb",
)
VIEWPORT = {"width": 1366, "height": 768, "deviceScaleFactor": 1, "mobile": False}


class Browser(webdriver.Chrome):
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = require_executable("chromium")
        options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
        for argument in CHROMIUM_ARGUMENTS:
            options.add_argument(argument)
        super().__init__(options, webdriver.ChromeService(require_executable("chromedriver")))
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", VIEWPORT)

    def query_selector(self, selector):
        return self.find_element(By.CSS_SELECTOR, selector)

    def get_texts(self, selector):
        return [element.text for element in self.find_elements(By.CSS_SELECTOR, selector)]

    def press_keys(self, *keys):
        ActionChains(self).send_keys(*keys).perform()

    def wait_for_script(self, script):
        WebDriverWait(self, 90, 0.1).until(lambda _: self.execute_script(f"return {script}"))

    @contextmanager
    def wait_for_navigation(self):
        self.execute_script("window.isPreviousPage = true")
        yield
        is_viewer_ready = "document.getElementById('step-title')?.textContent !== ''"
        self.wait_for_script(f"!window.isPreviousPage && document.readyState === 'complete' && {is_viewer_ready}")

    def sign_in(self, url, name, password):
        self.get(url)
        self.query_selector("[name=name]").send_keys(name)
        with self.wait_for_navigation():
            self.query_selector("[name=password]").send_keys(password, Keys.ENTER)

    def drag_pointer(self, selector, start, end):
        """Drag from `start` to `end`, given as fractions of the element size."""
        element = self.query_selector(selector)
        size = np.array([element.rect["width"], element.rect["height"]])
        start_offset, end_offset = (
            np.rint((np.array(point) - 0.5) * size).astype(int).tolist() for point in (start, end)
        )
        actions = ActionChains(self, duration=0).move_to_element_with_offset(element, *start_offset).click_and_hold()
        actions.move_to_element_with_offset(element, *end_offset).release().perform()

    def find_color_bounds(self, selector, color):
        """Return the bounding box of the pixels with `color`, as fractions of the element size, or None."""
        pixels = np.asarray(
            Image.open(io.BytesIO(self.query_selector(selector).screenshot_as_png)).convert("RGB")
        ).astype(int)
        rows, columns = np.nonzero(np.abs(pixels - color).max(axis=2) < 8)
        if not rows.size:
            return None
        height, width = pixels.shape[:2]
        return columns.min() / width, rows.min() / height, (columns.max() + 1) / width, (rows.max() + 1) / height
