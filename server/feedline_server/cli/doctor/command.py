"""The `feedline doctor` command and its arguments."""

from typing import Annotated

import typer

from feedline_loader.engines.cuda_driver import parse_gpu
from feedline_protocol.errors import ServerError
from feedline_server.cli.common import terminal
from feedline_server.cli.doctor.finding import Finding, has_problem
from feedline_server.cli.doctor.installation import check_installation


def doctor(
    device: Annotated[str, typer.Option(help="The device: auto, cpu, gpu or gpu:N.")] = "auto",
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Also test the GPU's pixels, memory and speed.")
    ] = False,
    as_json: terminal.AsJson = False,
) -> None:
    """Show which engine a server would use here, what is missing, and how to fix it."""
    with terminal.exit_on_error(as_json), terminal.progress_bar() as show_progress:
        show_progress("Starting the engine", 0, None)
        findings = _check_with_gpu(device, show_progress) if gpu else check_installation(device)
    is_ok = not has_problem(findings)
    if as_json:
        terminal.print_json({"ok": is_ok, "findings": findings})
    else:
        terminal.print_table(["", "", ""], ([f.status, f.topic, f.detail] for f in findings))
        terminal.print_line()
        for fix in dict.fromkeys(finding.fix for finding in findings if finding.fix):
            terminal.print_line(f"To fix: {fix}")
        if gpu:
            terminal.print_line("The GPU passed." if is_ok else "The GPU did not pass.")
        else:
            terminal.print_line(
                "A server can run here." if is_ok else "A server cannot run here yet."
            )
    if not is_ok:
        raise typer.Exit(terminal.EXIT_PROBLEMS_FOUND)


def _check_with_gpu(device: str, show_progress: terminal.ShowProgress) -> list[Finding]:
    if not (parsed := parse_gpu(device)):
        raise ServerError(f"--gpu tests one GPU, so --device must be gpu or gpu:N, not {device!r}.")
    _, index = parsed
    findings = check_installation(f"gpu:{index}")
    if has_problem(findings):
        return findings
    # Imported here because it needs the server's packages.
    from feedline_server.cli.doctor.acceptance import run_acceptance

    return findings + run_acceptance(index, show_progress)
