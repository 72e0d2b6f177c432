"""The `cascade` command. Its modules parse arguments and print, and leave the work to `api` and `submit`."""

import os
import sys
import warnings

from orchestrator.api.wording import caller
from orchestrator.cli.commands import app
from orchestrator.cli.common import print_record
from orchestrator.console.text import console, printable
from schemas.errors import CascadeError, Stopped
from schemas.log import log_to
from workers.runtime.process import claim_process

_INTERRUPTED = 130


def _quiet_libraries() -> None:
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    for variable in ("HF_HUB_VERBOSITY", "DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY"):
        os.environ.setdefault(variable, "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def main() -> None:
    claim_process()
    caller.set("shell")
    _quiet_libraries()
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # a stray call must never start a Ray with default settings
    for stream in (sys.stdout, sys.stderr):  # a caption must not crash a terminal that cannot show it
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    errors = console(stderr=True, forgiving=True)
    try:
        with log_to(print_record):
            app()
    except Stopped as stop:
        errors.print(printable(str(stop)), style="yellow")
        sys.exit(stop.exit_status)
    except (CascadeError, OSError) as error:
        errors.print(f"Error: {printable(str(error))}", style="red")
        sys.exit(error.exit_status if isinstance(error, CascadeError) else 1)
    except SystemExit as end:
        if end.code == _INTERRUPTED:
            os._exit(_INTERRUPTED)  # a normal exit would wait for the job and its upload
        raise
