"""The entry point of a Ray job. It is sent as a script beside the packages, the config and the secrets."""

import json
import os
import sys
from pathlib import Path

PYTHON_VARIABLE = "CASCADE_PYTHON"
CONFIG_FILE = "cascade.json"
SECRETS_FILE = "secrets.json"


def name_python() -> None:
    """Runs in the Ray process that starts the job, whose Python need not be the first on the PATH."""
    os.environ[PYTHON_VARIABLE] = sys.executable


if __name__ == "__main__":
    folder = Path(__file__).parent
    os.environ.update(json.loads((folder / SECRETS_FILE).read_text()))
    sys.argv[1:1] = ["train", str(folder / CONFIG_FILE)]

    from orchestrator.cli import main

    main()
