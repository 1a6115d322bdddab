"""Which test uses which golden, across all of a run's processes.

Facts travel on test reports, which xdist already brings to the controlling process. Only that
process writes or deletes goldens, once the run is over, and only if the run was not cut short.
"""

import os
from collections import defaultdict
from collections.abc import Generator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from meshtrace.graph_checks.goldens.store import Slot

_FACTS = pytest.StashKey[dict[str, Any]]()


def golden_dir(test_file: Path) -> Path:
    return test_file.parent / "golden_graphs"


def flag(config: pytest.Config, name: str) -> str:
    """Return the short flag for "update" or "prune", unless another plugin has it."""
    ours = config._parser.getgroup("meshtrace").options
    is_ours = any(f"--golden-{name}" in option.names() for option in ours)
    return f"--golden-{name}" if is_ours else f"--meshtrace-{name}"


def stem_of_test(item: pytest.Item) -> str:
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return ".".join([*classes, item.name])


class Ledger:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        #: For each test file that was collected whole: the node id of each test, by its stem.
        self.collected: dict[str, dict[str, str]] = defaultdict(dict)
        self.broken_files: set[str] = set()
        self.passed: set[str] = set()
        self.not_passed: set[str] = set()
        #: Tests with a subtest that was skipped, and that may have had a golden.
        self.partly_run: set[str] = set()
        self.claims: dict[str, dict[str, str]] = defaultdict(dict)
        self.staged: dict[str, dict[str, str | None]] = {}
        self.notes: list[str] = []

    def claim(self, item: pytest.Item, slot: "Slot") -> None:
        claims = item.stash.setdefault(_FACTS, {"claims": {}, "files": {}})["claims"]
        others = [test for test in self.claims.get(slot.key, ()) if test != item.nodeid]
        if slot.key in claims or others:
            first = others[0] if others else "an earlier check in this test"
            pytest.fail(_clash([first, item.nodeid], str(slot.path())), pytrace=False)
        claims[slot.key] = str(slot.path())

    def stage(self, item: pytest.Item, files: Mapping[Path, str | None]) -> None:
        item.stash[_FACTS]["files"].update({str(path): text for path, text in files.items()})

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        output = getattr(self.config, "workeroutput", {})
        output["meshtrace"] = [dict(self.collected), sorted(self.broken_files)]

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.collected[str(item.path)][stem_of_test(item)] = item.nodeid

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.broken_files.add(str(self.config.rootpath / report.nodeid.partition("::")[0]))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        collected, broken = getattr(node, "workeroutput", {}).get("meshtrace", ({}, ()))
        self.collected.update(collected)
        self.broken_files.update(broken)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "teardown" and _FACTS in item.stash:
            report.meshtrace = item.stash[_FACTS]
            del item.stash[_FACTS]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped and hasattr(report, "context"):  # Only a subtest's report has one.
            self.partly_run.add(report.nodeid)
        elif not report.passed:
            self.not_passed.add(report.nodeid)
        elif report.when == "call":
            self.passed.add(report.nodeid)
        if facts := getattr(report, "meshtrace", None):
            self.staged[report.nodeid] = facts["files"]
            for key, path in facts["claims"].items():
                self.claims[key][report.nodeid] = path

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        options = self.config.option
        if hasattr(self.config, "workerinput") or options.collectonly:
            return
        if not (self.claims or options.meshtrace_prune):
            return
        from meshtrace.errors import MeshtraceError

        clashes = [tests for tests in self.claims.values() if len(tests) > 1]
        errors = [_clash(list(tests), next(iter(tests.values()))) for tests in clashes]
        if not errors and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            try:
                self._finish(failed=exitstatus != pytest.ExitCode.OK)
            except MeshtraceError as error:
                errors.append(str(error))
        elif options.meshtrace_update or options.meshtrace_prune:
            self.notes.append("No golden was changed, because the run did not finish well.")
        if errors:
            self.notes[:0] = [f"ERROR: {error}" for error in errors]
            session.exitstatus = exitstatus or pytest.ExitCode.TESTS_FAILED

    def _finish(self, failed: bool) -> None:
        from meshtrace.ir.files import write_files

        good = self.passed - self.not_passed
        changes = {
            Path(path): text
            for test, files in self.staged.items()
            if test in good
            for path, text in files.items()
        }
        unused = self._unused(good - self.partly_run)
        if self.config.option.meshtrace_prune and not failed:
            changes.update(dict.fromkeys(unused))
        else:
            hint = f"{flag(self.config, 'prune')} deletes it in a run that passes"
            self.notes += [f"unused: {os.path.relpath(path)} ({hint})" for path in unused]
        write_files(changes)
        self.notes += [
            f"{'deleted' if text is None else 'wrote'} {os.path.relpath(path)}"
            for path, text in sorted(changes.items())
        ]

    def _unused(self, good: set[str]) -> list[Path]:
        from meshtrace.graph_checks.goldens.pruning import Survey
        from meshtrace.graph_checks.goldens.store import Slot

        if self.config.getoption("lf", False):
            return []  # --last-failed hides the other tests before anyone sees them.
        in_part = {
            self._absolute(arg.partition("::")[0]) for arg in self.config.args if "::" in arg
        }
        whole = {
            Path(file): tests
            for file, tests in self.collected.items()
            if file not in self.broken_files and Path(file) not in in_part
        }
        idle = {
            Slot.of(golden_dir(file), file.stem, "-").folder: [
                stem for stem, test in tests.items() if test not in good
            ]
            for file, tests in whole.items()
        }

        def is_in_use(slot: Slot) -> bool:
            stems = idle.get(slot.folder, ())
            return slot.key in self.claims or any(_may_own(stem, slot) for stem in stems)

        folders = [path for path in map(self._absolute, self.config.args) if path.is_dir()]
        unused: list[Path] = []
        for root in {golden_dir(file) for file in whole}:
            files = [file for file in whole if golden_dir(file) == root]
            beside = partial(root.parent.glob, "*.py")
            unused += Survey(root, "test", files, folders, beside, is_in_use).unused().gone
        return sorted(unused)

    def _absolute(self, argument: str) -> Path:
        return Path(os.path.abspath(self.config.invocation_params.dir / argument))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.notes:
            terminalreporter.section("meshtrace goldens")
            for note in self.notes:
                terminalreporter.line(note)


def _may_own(stem: str, slot: "Slot") -> bool:
    """Whether a test that did not run to its end might have used this golden.

    It might have given any name, so only goldens that are plainly named after other tests go.
    """
    function = stem.partition("[")[0].rpartition(".")[2]
    return (
        function in slot.name or not slot.name.lower().startswith("test") or not function.isascii()
    )


def _clash(tests: list[str], path: str) -> str:
    return f"{' and '.join(tests)} both claim the golden {path}. Give one of them another name=."
