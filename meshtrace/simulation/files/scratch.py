"""Putting a rank's files behind an overlay, and saying which folders stay open."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from meshtrace._torch import patches
from meshtrace._torch.compiler import compile_cache_folder
from meshtrace.simulation.files.native import natives_redirected
from meshtrace.simulation.files.overlay import Overlay
from meshtrace.simulation.files.redirects import Redirects, redirected

#: Each names a folder that holds nothing but what was downloaded or compiled.
_CACHE_VARIABLES = (
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"),
    *("HF_ASSETS_CACHE", "HF_MODULES_CACHE", "TIKTOKEN_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
)


def download_caches() -> list[str]:
    """Not all of ``~/.cache``, where some trainers keep their checkpoints."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    hugging_face = Path(os.environ.get("HF_HOME") or home / "huggingface").expanduser()
    folders = [
        *(hugging_face / name for name in ("hub", "datasets", "xet", "assets", "modules")),
        Path(os.environ.get("TORCH_HOME") or home / "torch").expanduser() / "hub",
        home / "torch_extensions",
        Path(compile_cache_folder()),
        *(Path(os.environ[name]).expanduser() for name in _CACHE_VARIABLES if os.getenv(name)),
    ]
    # A variable that names the project's own folder, or one above it, must not open that.
    return [str(each) for each in folders if not Path.cwd().is_relative_to(each.resolve())]


@contextmanager
def scratch_files(
    overlay: Overlay, temporary: str, catch_up: Callable[[], object]
) -> Iterator[None]:
    """``catch_up`` fetches the peers' changes, for a rank that sleeps until a file is there."""

    def polling(original: Callable[[float], None]) -> Callable[[float], None]:
        last: list[object] = [None]

        def sleep(seconds: float) -> None:
            original(seconds)
            path, overlay.looked_at = overlay.looked_at, None
            if path is not None and path == last[0]:
                catch_up()
            last[0] = path

        return sleep

    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    redirects = Redirects(overlay)
    with (
        redirected(redirects),
        natives_redirected(redirects),
        patches.SCRATCH_FILES.applied_at("sleep", polling),
    ):
        yield
