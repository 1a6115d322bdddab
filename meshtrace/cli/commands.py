"""The commands and their flags."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

import meshtrace
from meshtrace._compat.version import check_version
from meshtrace.api.checking import CheckRun
from meshtrace.api.comparing import diff_files
from meshtrace.api.reporting import report_page
from meshtrace.api.runners import verifying
from meshtrace.api.targets import find_targets
from meshtrace.cli import options as opt
from meshtrace.cli.invocation import Invocation, print_error
from meshtrace.errors import MeshtraceError, UsageError
from meshtrace.graph_checks.merging import merge_records
from meshtrace.ir.files import write_files
from meshtrace.ir.notation import plural
from meshtrace.ir.trace_json import write_traces
from meshtrace.reports.json_lines import JsonLines
from meshtrace.tracing.doctor import Doctor
from meshtrace.tracing.verifying.verifier import Verifier

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"meshtrace {meshtrace.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """See every collective of a DTensor training step on a CPU, and fail CI when they change."""


@app.command()
def trace(
    target: opt.Target,
    ranks: opt.RanksText = None,
    mesh: opt.Mesh = None,
    compile: opt.Compile = None,
    device: opt.DeviceName = None,
    real: opt.Real = False,
    graphs: Annotated[bool, typer.Option("--graphs", help="Also show and save graphs.")] = False,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="Save as JSON.")] = None,
    forbid: opt.Forbid = None,
    allow: opt.Allow = None,
    timeout: opt.Timeout = None,
    format: opt.Format = None,
) -> None:
    """Show a step's collectives and findings."""
    opt.check_output(output)
    with Invocation(format, forbid, allow) as run:
        overrides = opt.program_overrides(mesh, compile, device)
        saved = []
        for _, result in run.traces(
            find_targets([target]), run.tracer(ranks, real, timeout), overrides
        ):
            saved.append(result if graphs or run.config.graphs else result.without_graphs())
            run.out.trace(saved[-1])
        if output is not None and run.status < 2:
            write_traces(saved, output)


@app.command()
def check(
    targets: opt.Targets,
    golden_dir: opt.GoldenDir = None,
    update: Annotated[bool, typer.Option("--update", help="Write the goldens.")] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Delete unused goldens.")] = False,
    graphs: Annotated[bool, typer.Option("--graphs", help="Also compare graphs.")] = False,
    variant: Annotated[
        bool, typer.Option("--variant", help="With --update: write for this torch version alone.")
    ] = False,
    ranks: opt.RanksText = None,
    mesh: opt.Mesh = None,
    compile: opt.Compile = None,
    device: opt.DeviceName = None,
    real: opt.Real = False,
    forbid: opt.Forbid = None,
    allow: opt.Allow = None,
    timeout: opt.Timeout = None,
    format: opt.Format = None,
) -> None:
    """Compare collectives with their goldens."""
    if variant and not update:
        raise UsageError("--variant goes with --update")
    given = {
        "golden-dir": golden_dir,
        "ranks": ranks,
        "mesh": ",".join(mesh or ()),
        "compile": compile,
        "device": device,
    }
    flags = [word for flag, value in given.items() if value for word in (f"--{flag}", value)]
    with Invocation(format, forbid, allow) as run:
        found = find_targets(targets)
        checks = CheckRun(
            Path(golden_dir or run.config.golden_dir),
            update=update,
            graphs=graphs or run.config.graphs,
            variant=variant,
            flags=flags + ["--graphs"] * graphs + ["--real"] * real,
        )
        overrides = opt.program_overrides(mesh, compile, device)
        for target, traced in run.traces(found, run.tracer(ranks, real, timeout), overrides):
            try:
                result, status = checks.check(target, traced)
                run.out.result(run.count(result).without_graphs(), status)
            except MeshtraceError as error:
                run.could_not(error)
        if run.status:
            if update or prune:
                run.out.note("No golden was changed, because the run failed.")
            return
        unused = checks.unused(found, [Path(name) for name in targets if Path(name).is_dir()])
        for line in checks.commit(unused if prune else []):
            run.out.note(line)
        if unused and not prune:
            run.out.note(f"{plural(len(unused), 'unused golden')}; --prune deletes them:")
            for path in unused:
                run.out.note(f"  {path}")


@app.command()
def diff(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A golden or a saved trace.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="A golden or a saved trace.")],
    format: opt.Format = None,
) -> None:
    """Compare two goldens or saved traces."""
    with Invocation(format) as run:
        for result in diff_files(old, new):
            run.out.findings(run.count(result))
        if not run.status:
            run.out.note("no change")


@app.command()
def verify(
    targets: opt.Targets,
    backend: Annotated[
        str | None, typer.Option(help="eager, aot_eager (default) or inductor.")
    ] = None,
    rtol: Annotated[
        float | None, typer.Option(help="Relative tolerance; default by dtype.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(help="Absolute tolerance; default by dtype.")
    ] = None,
    mesh: opt.Mesh = None,
    compile: opt.Compile = None,
    forbid: opt.Forbid = None,
    allow: opt.Allow = None,
    timeout: opt.Timeout = None,
    format: opt.Format = None,
) -> None:
    """Run on gloo ranks, and compare values and gradients with a single process."""
    with Invocation(format, forbid, allow) as run:
        verifier = Verifier(backend or run.config.backend, rtol, atol)
        runner = verifying(verifier, run.timeout(timeout), run.progress)
        for _, result in run.traces(
            find_targets(targets), runner, opt.program_overrides(mesh, compile)
        ):
            run.out.result(result.without_graphs(), "FAILED" if result.errors else "ok")


@app.command()
def merge(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What meshtrace.record wrote.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The trace to write (.json).")],
    format: opt.Format = None,
) -> None:
    """Join the per-rank files of a recorded job into one trace."""
    opt.check_output(output)
    with Invocation(format) as run:
        result = run.reviewed(merge_records(folder))
        write_traces([result], output)
        run.out.result(result, "FAILED" if result.errors else "ok")
        run.out.note(f"wrote {output}")


@app.command()
def report(
    target: opt.Target,
    output: Annotated[Path, typer.Option("-o", "--output", help="The page to write (.html).")],
    golden_dir: opt.GoldenDir = None,
    ranks: opt.RanksText = None,
    mesh: opt.Mesh = None,
    compile: opt.Compile = None,
    device: opt.DeviceName = None,
    real: opt.Real = False,
    forbid: opt.Forbid = None,
    allow: opt.Allow = None,
    timeout: opt.Timeout = None,
    format: opt.Format = None,
) -> None:
    """Write one self-contained HTML page about a step."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"-o names the page to write, which must end in .html; got {output}")
    with Invocation(format, forbid, allow) as run:
        runner, overrides = (
            run.tracer(ranks, real, timeout),
            opt.program_overrides(mesh, compile, device),
        )
        traces = list(run.traces(find_targets([target]), runner, overrides))
        for _, result in traces:
            run.out.result(result.without_graphs(), "FAILED" if result.errors else "ok")
        if traces:
            write_files({output: report_page(traces, Path(golden_dir or run.config.golden_dir))})
            run.out.note(f"wrote {output}")


@app.command()
def doctor(format: opt.Format = None) -> None:
    """Show what this torch supports, and which of its known faults it has."""
    with Invocation(format) as run, Doctor(run.progress) as probes:
        version = probes.result
        support = check_version(version) or f"torch {version} is supported"
        run.out.note(f"meshtrace {meshtrace.__version__}; {support}")
        faults = []
        for each in probes.diagnoses():
            run.progress.clear()
            faults.append(dataclasses.asdict(each))
            run.out.note(f"{each.status:<8}{each.name}: {each.fault}")
            if each.status != "absent":
                run.out.note(f"{'':<10}{'use ' * (each.status == 'present')}{each.remedy}")
        if isinstance(run.out, JsonLines):
            print(json.dumps({"format": 1, "torch": version, "faults": faults}))


def main() -> None:
    try:
        app(prog_name="meshtrace")
    except MeshtraceError as error:
        print_error(error)
        sys.exit(2)
