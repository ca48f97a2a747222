import os

import pytest
from playwright.sync_api import sync_playwright
from support.processes import need


@pytest.fixture(scope="module")
def browser():
    chromium = need(os.environ.get("CHROMIUM", "chromium"))
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as browser,
    ):
        yield browser
