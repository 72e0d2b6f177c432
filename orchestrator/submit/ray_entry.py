"""The entry point of a Ray job. It is sent as a script beside the packages, the config and the secrets."""

import json
import os
import runpy
import sys
from pathlib import Path

CONFIG_FILE = "cascade.json"
SECRETS_FILE = "secrets.json"

if __name__ == "__main__":
    folder = Path(__file__).parent
    os.environ.update(json.loads((folder / SECRETS_FILE).read_text()))
    sys.argv[1:1] = ["train", str(folder / CONFIG_FILE)]
    try:
        runpy.run_module("orchestrator", run_name="__main__")
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: the cluster's Python, {sys.executable}, lacks `{error.name}`. Install cascade-trainer's "
            "dependencies on every node, and start Ray with that Python first on the PATH."
        )
