"""Takes the manual's picture of a report. It needs Playwright, and chromium on the PATH.

python scripts/report_picture.py report.html docs/images/report.png
"""

import argparse
import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
# The top of the page, with the table of classes beside one mistake.
_EXCERPT = """
    section:not(#classes, #mistakes), footer, nav, .how, h2, details, #classes .beside ~ .beside,
    #classes .beside > div + div, .classes .bar, #classes h3 { display: none !important; }
    header { padding: 1.2rem 0 0 !important; }
    .lead { max-width: none !important; }
    main { display: grid; grid-template-columns: auto 1fr; gap: 2rem; }
    section { padding: 0 0 1.2rem !important; border: 0 !important; }
"""
_KEEP_ONE = """index => document.querySelector('.mistaken').replaceChildren(
    document.querySelectorAll('.mistaken .card')[index])"""


def main() -> None:
    parser = argparse.ArgumentParser(description="Takes the manual's picture of a report.")
    parser.add_argument("report", type=Path, help="of a run on photographs")
    parser.add_argument("picture", type=Path, help="the PNG file to write")
    parser.add_argument("--mistake", type=int, default=0, help="which one to show, from 0")
    arguments = parser.parse_args()
    chromium = shutil.which("chromium") or parser.error("chromium is not on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)
        page = browser.new_page(viewport={"width": 1150, "height": 400})
        page.goto(arguments.report.resolve().as_uri())
        if not 0 <= arguments.mistake < (count := page.locator(".mistaken .card").count()):
            parser.error(f"the report shows {count} mistakes")
        page.evaluate(_KEEP_ONE, arguments.mistake)
        page.add_style_tag(content=_EXCERPT)
        screenshot = page.screenshot(full_page=True)
        browser.close()
    picture = Image.open(io.BytesIO(screenshot)).convert("RGB")
    arguments.picture.parent.mkdir(parents=True, exist_ok=True)
    picture.save(arguments.picture, optimize=True)


if __name__ == "__main__":
    main()
