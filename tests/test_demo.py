"""`zoo demo` in headless Chromium, with the tiny models."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from conftest import MT5, TEXT_A, WHISPER, A, encode, nemo_file

pytest.importorskip("gradio")
webdriver = pytest.importorskip("selenium.webdriver")

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync
--disable-component-update --window-size=1280,1240 --use-fake-ui-for-media-stream --use-fake-device-for-media-stream"""
TINY = [f"--{option}={WHISPER / 'checkpoint'}" for option in ("asr", "langid")]
TINY += [f"--nlu={MT5 / 'checkpoint'}", f"--model={nemo_file('slu')}"]


@contextlib.contextmanager
def opened(*options):
    """A browser on the page of a new demo."""
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver on the PATH")
    settings = webdriver.ChromeOptions()
    settings.binary_location = browser
    settings.set_capability("goog:loggingPrefs", {"performance": "ALL"})
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in (*FLAGS.split(), f"--use-file-for-fake-audio-capture={A}", *as_root):
        settings.add_argument(flag)

    with subprocess.Popen([sys.executable, "-m", "zoo", "demo", *options], stderr=subprocess.PIPE, text=True) as demo:
        try:
            address = next(found[0] for line in demo.stderr if (found := re.search(r"http://[\d.:]+", line)))
            with webdriver.Chrome(settings, webdriver.ChromeService(driver)) as page:
                page.implicitly_wait(30)
                page.get(address)
                yield page
            demo.send_signal(signal.SIGINT)
            assert (demo.communicate(timeout=30)[1], demo.returncode) == ("", 130)
        finally:
            demo.kill()


@pytest.fixture(scope="module")
def running():
    with opened(*TINY) as page:
        yield page


@pytest.fixture
def page(running):
    running.refresh()
    return running


def find(page, selector):
    return page.find_element("css selector", selector)


def values(page, part):
    """The texts in a part of the page, once it has any."""
    from selenium.webdriver.support.wait import WebDriverWait

    script = (
        f"return [...document.querySelectorAll('#{part} textarea, #{part} input')].map(x => x.value).filter(x => x)"
    )
    return WebDriverWait(page, 60, 0.1).until(lambda _: page.execute_script(script))


def test_an_upload_fills_every_part(page):
    find(page, "input[type=file]").send_keys(A)
    assert values(page, "cascade") == [TEXT_A, "iot_hue_lighton"]
    assert re.search(r"cuisine\s+house_place", find(page, "#cascade").text, re.IGNORECASE)
    assert values(page, "end-to-end")
    assert re.search(r"fr\s+\d+%", find(page, "#languages").text)
    assert find(page, "#spectrogram img").get_attribute("src").endswith(".png")


def test_a_slot_is_not_found_inside_a_word():
    from zoo.demo.page import _found_in

    result = SimpleNamespace(text="my train in the rain", slots=[SimpleNamespace(type="weather", value="rain")])
    assert list(_found_in(result)) == [("my train in the ", None), ("rain", "weather"), ("", None)]


def test_an_example(page):
    page.find_element("xpath", "//button[contains(., 'command.wav')]").click()
    assert values(page, "cascade")[0] == "Wake me up."


def test_the_microphone(page):
    find(page, "button[aria-label='Record audio']").click()
    find(page, "button.record-button").click()
    page.find_element("xpath", "//time[text()='0:02']")
    find(page, "button.stop-button").click()
    assert values(page, "end-to-end")


@pytest.mark.parametrize(("seconds", "cause"), [(None, "not audio"), (31, "longer than")])
def test_a_bad_upload_is_named(page, tmp_path, seconds, cause):
    (path := tmp_path / "bad.wav").write_text("<b>text</b>")
    find(page, "input[type=file]").send_keys(encode(path, [0.0] * 16_000 * seconds) if seconds else str(path))
    (message,) = values(page, "problem")
    assert message.startswith("bad.wav: ") and cause in message


def test_it_listens_on_loopback_and_the_page_asks_nobody_else(page):
    find(page, "input[type=file]")
    events = [json.loads(entry["message"])["message"] for entry in page.get_log("performance")]
    urls = [urlsplit(e["params"]["request"]["url"]) for e in events if e["method"] == "Network.requestWillBeSent"]
    assert {url.hostname for url in urls if url.scheme.startswith("http")} == {"127.0.0.1"}
    assert page.execute_script("return window.gradio_config.analytics_enabled") is False
    with socket.socket() as other:  # which could not have this port if the demo had it on every address
        other.bind(("127.0.0.2", urlsplit(page.current_url).port))
