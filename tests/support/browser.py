"""Our pages as Chromium shows them, on a screen as narrow as a phone's."""

import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

MARKUP = "</pre><script>document.title='ran'</script><img src=x> {{ 7 * 7 }} &amp;"
PHONE_WIDTH = 360
# A headless window cannot be that narrow, but a frame can.
FRAME = """<iframe src="{}" style="width: {}px; border: 0" onload="
  const page = this.contentDocument.documentElement;
  document.body.textContent = JSON.stringify([page.scrollWidth, page.outerHTML])"></iframe>"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_data(self, data):
        if self.elements:
            self.elements[-1]["text"] += data

    def all(self, tag):
        return [element for element in self.elements if element["tag"] == tag]

    def table(self, name):
        """The cells of each row of the table with this id, without its headings."""
        rows, is_within = [], False
        for element in self.elements:
            is_within = element.get("id") == name if element["tag"] == "table" else is_within
            if is_within and element["tag"] == "tr":
                rows.append([])
            elif is_within and element["tag"] == "td":
                rows[-1].append(element["text"].strip())
        return list(filter(None, rows))


def in_chromium(file, profile):
    """Returns a page, having checked that it fits the phone, and that no row became markup."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    (frame := profile.with_suffix(".html")).write_text(
        FRAME.format(file.absolute().as_uri(), PHONE_WIDTH)
    )
    command = [browser, *(f"--{x}" for x in flags.split()), f"--user-data-dir={profile}"]
    shown = subprocess.check_output([*command, frame.as_uri()], text=True, timeout=120)
    width, source = json.loads(html.unescape(re.search("(?s)<body>(.*)</body>", shown)[1]))
    page = Page(source)
    assert width <= PHONE_WIDTH
    assert not {x["tag"] for x in page.elements} & {"script", "img", "i", "link", "iframe"}
    assert not any(x.keys() & {"src", "href"} for x in page.elements)
    return page
