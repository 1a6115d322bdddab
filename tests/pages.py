"""Reading the HTML that we write."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

NASTY = "</pre><script>document.title='owned'</script>[red]%0A\n::error::x\x1b[2J"


class Dom(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def as_chromium_has_it(path):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    flags = [
        *quiet.split(),
        f"--user-data-dir={path.parent}/profile",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    return subprocess.check_output([chromium, *flags, "--dump-dom", path.as_uri()], text=True)
