"""Where a rank's code comes from, which the caller cannot tell if a script extends its path."""

import os
import sys
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CodePlaces:
    #: The working folder, the import path, and the folder of each package that was imported.
    folders: tuple[str, ...]
    #: The script, and the modules that were imported.
    files: tuple[str, ...]

    @classmethod
    def of_this_process(cls) -> "CodePlaces":
        # A lazy module would import on a plain look-up.
        names = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        paths = (*sys.argv[:1], *(each.get("__file__") for each in names))
        files = {os.path.abspath(each) for each in paths if isinstance(each, str)}
        packages = (os.path.dirname(each) for each in files if each.endswith("/__init__.py"))
        folders = [os.getcwd(), *map(os.path.abspath, sys.path)]
        for folder in sorted(packages):  # An editable install need not be on the path.
            if not folder.startswith(tuple(f"{each}/" for each in folders)):
                folders.append(folder)
        return cls(tuple(folders), tuple(sorted(files)))
