"""Takes the README's picture from a report. It needs Playwright, and chromium on the PATH.

python scripts/report_picture.py report.html docs/images/report.png
"""

import argparse
import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
# The parts that say most at a glance, with the grid cut to its first rows.
_EXCERPT = """
    section:not(#perturbation, #routing), footer, nav, .how, #routing .chooser,
    #routing > h3, #routing > h3 ~ *, .element:nth-child(n + 6) { display: none !important; }
    header { padding: 1.5rem 0 0.2rem !important; }
    section { padding: 1rem 0 !important; }
"""


def main() -> None:
    parser = argparse.ArgumentParser(description="Takes the README's picture from a report.")
    parser.add_argument("report", type=Path, help="of a capsule network with a decoder")
    parser.add_argument("picture", type=Path, help="the PNG file to write")
    parser.add_argument("--example", type=int, default=0, help="which example image to show")
    arguments = parser.parse_args()
    chromium = shutil.which("chromium") or parser.error("chromium is not on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)
        page = browser.new_page(viewport={"width": 1150, "height": 600}, device_scale_factor=1.5)
        page.goto(arguments.report.resolve().as_uri())
        for section in ("perturbation", "routing"):
            page.locator(f"#{section} .chooser label").nth(arguments.example).click()
        page.locator("#element-1").fill("9")
        page.add_style_tag(content=_EXCERPT)
        page.evaluate("document.activeElement.blur(); scrollTo(0, 0)")
        screenshot = page.screenshot(full_page=True)
        browser.close()
    picture = Image.open(io.BytesIO(screenshot)).convert("RGB")
    arguments.picture.parent.mkdir(parents=True, exist_ok=True)
    picture.save(arguments.picture, optimize=True)


if __name__ == "__main__":
    main()
