"""The page in a real browser."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.diagnosis import run_of
from verification.report.folder import write
from verification.results.merge import merge

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Debian's chromium is not installed")
HOSTILE = "<script>window.hacked=1</script><img src=x onerror=window.hacked=1>"
SOME = ("--dtype", "float32", "--device", "cpu")


@contextmanager
def opened(**settings):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, problems = browser.new_page(**settings), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
        page.goto(Path("reports/conformance.html").resolve().as_uri())
        yield page
        assert problems == []


@pytest.mark.slow
def test_it_reads_without_javascript_on_a_phone(folder):
    run = merge([run_of(name, sample=60) for name in ("tutorial", "torch")])
    write(run, Path("reports"))
    with opened(java_script_enabled=False, viewport={"width": 375, "height": 700}) as page:
        assert "conforms with exceptions" in page.inner_text("#verdict")
        assert all(
            text in page.inner_text("#statement-6") for text in ("refuted", "1.025", "1.06667")
        )
        for number in (11, 17):
            assert "conditional" in page.inner_text(f"#statement-{number}")
        titles = page.locator(".finding > summary strong").all_inner_texts()
        assert (
            titles.count("The shift does not start at zero")
            == titles.count("Saving and loading loses state")
            == 1
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 375

        links = page.locator(".matrix a").all()
        assert len(links) > 10
        for link in links:
            claim = link.locator("xpath=ancestor::tr/th").inner_text().replace(" ", "_")
            details = page.locator(link.get_attribute("href"))
            assert not details.is_visible()
            link.click()
            assert details.is_visible() and claim in details.locator("xpath=..").inner_text()


def test_a_layers_name_and_error_text_stay_text(bnverify, layer_file):
    layer_file(f"def with_running(self, x): raise RuntimeError({HOSTILE!r})")
    Path("named.py").write_text(
        f"import layer, verification\nsubject = verification.Subject(layer.BN, {HOSTILE!r})"
    )
    assert bnverify("check", "named.py:subject", "--claim", "*_uses_*", *SOME).status == 1
    with opened(color_scheme="dark") as page:
        assert page.locator("#results-table tbody").count() == 3
        assert page.inner_text(".card h3") == HOSTILE and HOSTILE in page.inner_text(".finding dl")
        assert HOSTILE in page.locator(".log").first.text_content()
        assert page.evaluate("window.hacked") is None and page.locator("img[src=x]").count() == 0
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(16, 20, 26)"
