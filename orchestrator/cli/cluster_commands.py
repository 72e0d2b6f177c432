"""Defines the commands that send a run to a cluster, and follow or stop it there."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.api.run import is_config_file
from orchestrator.cli.common import ConfigArgument, RunArgument, SetOption, StageOption, say, warn
from orchestrator.console.text import console, printable
from orchestrator.submit import Scheduler, open_scheduler
from orchestrator.submit.targets import Submission, load_target, new_target, save_target
from schemas.config.cluster import ClusterConfig, Via
from schemas.config.loading import load_config, locate, parse_overrides
from schemas.errors import UsageError

app = typer.Typer()

ViaOption = Annotated[Via | None, typer.Option(help="Default: `cluster.via`, or as it was last submitted.")]
AddressOption = Annotated[str | None, typer.Option(metavar="URL", help="Ray's dashboard, as in http://HOST:8265.")]


def _find(run: str, via: Via | None, address: str | None) -> Scheduler:
    """Returns the scheduler to which the run was submitted."""
    if is_config_file(run):
        config = load_config(run)
        store, cluster, folder = config.store, config.cluster, Path(run).absolute().parent
    else:
        store, cluster, folder = locate(run, Path.cwd()), ClusterConfig(), Path.cwd()
    last = load_target(store)
    if last and via in (None, last.via) and address is None:
        return open_scheduler(last)
    if not (via or address or cluster.via):
        raise UsageError(
            "This run was not submitted from this machine. If it was from another, give --via. "
            "A `cascade train` saves and stops on Ctrl-C or SIGTERM."
        )
    return open_scheduler(new_target(store, cluster, folder, via, address))


def _print_logs(scheduler: Scheduler, *, follow: bool) -> None:
    out = console()
    for text in scheduler.logs(follow=follow):
        out.print(printable(text), end="")


@app.command()
def submit(
    config: ConfigArgument,
    via: ViaOption = None,
    address: AddressOption = None,
    stage: StageOption = None,
    assignments: SetOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what would be sent, and send nothing.")] = False,
    follow: Annotated[bool, typer.Option("--follow", help="Then print its log until it ends.")] = False,
) -> None:
    """Start or resume a run on a cluster."""
    loaded = load_config(config, parse_overrides(assignments or []))
    stages = [loaded.stage(name).name for name in stage or ()]
    submission = Submission(loaded, config.absolute(), assignments or [], stages)
    target = new_target(loaded.store, loaded.cluster, submission.file.parent, via, address)
    scheduler = open_scheduler(target)
    rendered = scheduler.render(submission)
    if dry_run:
        sys.stdout.write(printable(rendered) if sys.stdout.isatty() else rendered)
        return

    if job := scheduler.active_job():
        raise UsageError(f"This run is already queued or running, as the job {job}. `cascade stop` ends it.")
    paths = {source.path or "" for s in loaded.stages_on_data for source in loaded.sources_of(s.name).training}
    for path in paths:
        # Warn before submitting, since the job may wait in the queue for hours before it fails.
        if target.via == "slurm" and not re.search(r"://|[*?[{]", path) and not Path(path).exists():
            risk = "The job will fail unless its nodes have it, or it is prepared."
            warn(f"data.path: {path} does not exist here. {risk}")
    job = scheduler.submit(submission)
    say(f"Submitted the job {job}. `cascade logs --follow` and `cascade stop` find it by this config or its store.")
    try:
        save_target(loaded.store, target)
    except OSError as error:
        warn(f"`logs` and `stop` will need --via, since the job's cluster could not be recorded: {error}")
    if follow:
        _print_logs(scheduler, follow=True)


@app.command()
def logs(
    run: RunArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the job ends.")] = False,
    via: ViaOption = None,
    address: AddressOption = None,
) -> None:
    """Print the log of a submitted run."""
    _print_logs(_find(run, via, address), follow=follow)


@app.command()
def stop(run: RunArgument, via: ViaOption = None, address: AddressOption = None) -> None:
    """Have a submitted run save and end. Submitting it again resumes."""
    scheduler = _find(run, via, address)
    if (job := scheduler.active_job()) is None:
        say("This run has no job that is queued or running.")
        return
    say(f"Stopping the job {job}, which saves first.")
    scheduler.stop(job)
    say("It has ended. Submitting it again resumes.")
