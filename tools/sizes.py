"""The size at which a benchmark runs. CI passes --tiny, only to see that it runs."""

import argparse
from pathlib import Path

ROOT = Path(__file__).parent.parent


def is_tiny(description: str | None) -> bool:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    return bool(parser.parse_args().tiny)


def llama_programs(folder: str, *, tiny: bool) -> Path:
    """Copy examples/llama.py into a folder, with one layer if it is to be tiny."""
    text, copy = (ROOT / "examples/llama.py").read_text(), Path(folder, "llama.py")
    copy.write_text(text.replace("layers=32", "layers=1") if tiny else text)
    return copy
