"""The commands and their flags."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import meshtrace
from meshtrace.api.checking import CheckRequest, check_targets
from meshtrace.api.commands import merge_folder, trace_target, verify_targets
from meshtrace.api.comparing import diff_files
from meshtrace.api.doctor import diagnose_torch
from meshtrace.api.estimates import EstimateRequest, estimate_targets
from meshtrace.api.reporting import write_report
from meshtrace.api.resuming import resume_target
from meshtrace.api.settings import Given
from meshtrace.cli import options as opt
from meshtrace.cli.invocation import invoke, invoke_watching
from meshtrace.cli.run_options import RunOptions, with_run_options
from meshtrace.errors import MeshtraceError, UsageError
from meshtrace.reports.output import print_error
from meshtrace.workloads.launchers.commands import split_command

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
@with_run_options()
def trace(
    run: RunOptions,
    target: opt.OneTarget,
    graphs: Annotated[bool, typer.Option("--graphs", help="Also show and save graphs.")] = False,
    watch: opt.Watch = False,
    output: opt.JsonOutput = None,
) -> None:
    """Show the collectives and findings of a job or a program."""
    if watch and output is not None:
        raise UsageError("--watch runs only what has changed, so it does not go with -o")
    opt.check_output(output)
    given = run.given(graphs=graphs or None)
    only = opt.one_target(target, run.name)
    if watch:
        invoke_watching([only], lambda each, *rest: trace_target(each, None, *rest), given)
    invoke(partial(trace_target, only, output), given)


@app.command()
@with_run_options()
def check(
    run: RunOptions,
    targets: opt.Targets,
    golden_dir: opt.GoldenDir = None,
    update: Annotated[bool, typer.Option("--update", help="Write the goldens.")] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Delete unused goldens.")] = False,
    graphs: Annotated[bool, typer.Option("--graphs", help="Also compare graphs.")] = False,
    watch: opt.Watch = False,
    variant: Annotated[
        bool, typer.Option("--variant", help="With --update: write for this torch version alone.")
    ] = False,
) -> None:
    """Compare collectives with their goldens."""
    if variant and not update:
        raise UsageError("--variant goes with --update")
    if watch and prune:
        raise UsageError("--watch runs only what has changed, so it does not go with --prune")
    flags = ["--golden-dir", golden_dir] if golden_dir else []
    flags += run.flags_of_the_schedule() + (["--graphs"] if graphs else [])
    request = CheckRequest(
        targets=opt.targets(targets, run.name),
        update=update,
        variant=variant,
        prune=prune,
        flags=flags,
    )
    given = run.given(golden_dir=golden_dir, graphs=graphs or None)
    if watch:
        invoke_watching(
            request.targets,
            lambda each, *rest: check_targets(replace(request, targets=[each]), *rest),
            given,
            updates=update,
        )
    invoke(partial(check_targets, request), given)


@app.command()
@with_run_options(but=["real"])
def estimate(
    run: RunOptions,
    targets: opt.Targets,
    hardware: opt.OptionalHardware = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=A,B", help="Try each value in the place of {NAME}; repeatable."),
    ] = None,
    calibrate: Annotated[
        Path | None, typer.Option(metavar="PROFILE", help="Take the rates from a Kineto profile.")
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Rank all splits of a program's world over its axes.")
    ] = False,
    timeline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the step for Perfetto (.json).")
    ] = None,
    output: opt.JsonOutput = None,
) -> None:
    """Estimate whether a run fits, and how fast it goes."""
    if hardware is None and calibrate is None:
        raise UsageError(f"estimate needs --hardware: {opt.HARDWARE_HELP}")
    opt.check_output(output)
    opt.check_output(timeline, "--timeline")
    if timeline and timeline.resolve() in {
        Path(each).resolve() for each in (output or "", calibrate or "", *targets)
    }:
        raise UsageError(f"--timeline must not overwrite {timeline}, which holds a trace")
    if output and calibrate and output.resolve() == calibrate.resolve():
        raise UsageError(f"-o must not overwrite {output}, which --calibrate reads")
    request = EstimateRequest(
        targets=opt.targets(targets, run.name),
        sweep=sweep,
        vary=vary or (),
        output=output,
        timeline=timeline,
    )
    given = run.given(hardware=hardware, calibrate=calibrate, only_estimates=True)
    invoke(partial(estimate_targets, request), given)


@app.command()
def diff(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A golden or a saved trace.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="A golden or a saved trace.")],
    format: opt.Format = None,
) -> None:
    """Compare two goldens or saved traces."""
    invoke(lambda settings, progress: diff_files(old, new), Given(format=format))


@app.command()
@with_run_options(but=["ranks", "backend", "real", "until"])
def verify(
    run: RunOptions,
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
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND", help="What a job must equal (default: itself on one rank)."
        ),
    ] = None,
) -> None:
    """Run on gloo ranks, and compare values and gradients with a single process."""
    given = run.given(backend=backend, rtol=rtol, atol=atol)
    invoke(partial(verify_targets, opt.targets(targets, run.name, reference)), given)


@app.command()
@with_run_options(but=["real"])
def resume(
    run: RunOptions,
    target: opt.OneTarget,
    restart: Annotated[
        str | None,
        typer.Option(
            "--with", metavar="COMMAND", help="The restart's command (default: the same)."
        ),
    ] = None,
) -> None:
    """Run a job until it saves, restart it on that checkpoint, and compare the two."""
    command = None if restart is None else split_command(restart)
    invoke(partial(resume_target, opt.one_target(target, run.name), command), run.given())


@app.command()
def merge(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="Kineto profiles, flight-recorder dumps, or records."),
    ],
    output: Annotated[Path, typer.Option("-o", "--output", help="The trace to write (.json).")],
    against: Annotated[
        Path | None,
        typer.Option(metavar="TRACE", help="A saved trace of the job, for steps and lines."),
    ] = None,
    format: opt.Format = None,
) -> None:
    """Join the per-rank files of a real job into one trace, and find who held it up."""
    opt.check_output(output)
    invoke(partial(merge_folder, folder, output, against), Given(format=format))


@app.command()
@with_run_options()
def report(
    run: RunOptions,
    target: opt.OneTarget,
    output: Annotated[Path, typer.Option("-o", "--output", help="The page to write (.html).")],
    golden_dir: opt.GoldenDir = None,
    hardware: opt.OptionalHardware = None,
) -> None:
    """Write one self-contained HTML page about a step."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"-o names the page to write, which must end in .html; got {output}")
    given = run.given(hardware=hardware, golden_dir=golden_dir)
    invoke(partial(write_report, opt.one_target(target, run.name), output), given)


@app.command()
def doctor(format: opt.Format = None) -> None:
    """Show what this torch supports, and which of its known faults it has."""
    invoke(diagnose_torch, Given(format=format))


def main() -> None:
    try:
        opt.require_separator(sys.argv[1:])
        app(prog_name="meshtrace")
    except MeshtraceError as error:
        print_error(error)
        sys.exit(2)
