"""Trains the Fashion-MNIST example's base stage on its own captions and on shuffled ones, and diagnoses both.

python examples/fashion_mnist/make_folder.py && python -m benchmarks.diagnosis [honest] [shuffled]
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

import orchestrator
from tests.support import REPOSITORY, stored_scores

EXAMPLE = REPOSITORY / "examples/fashion_mnist"


def with_shuffled_captions(source: Path, folder: Path) -> Path:
    rows = [json.loads(line) for line in (source / "metadata.jsonl").read_text().splitlines()]
    captions = random.Random(0).sample([row["text"] for row in rows], len(rows))
    for row in rows:
        os.link(source / row["file_name"], folder / row["file_name"])
    lines = (json.dumps(row | {"text": caption}) + "\n" for row, caption in zip(rows, captions, strict=True))
    (folder / "metadata.jsonl").write_text("".join(lines))
    return folder


def main() -> None:
    (runs := EXAMPLE / "runs").mkdir(exist_ok=True)  # on the disk of the data, for hard links
    for kind in sys.argv[1:] or ["honest", "shuffled"]:
        with tempfile.TemporaryDirectory(dir=runs) as name:
            store, data = Path(name, "run"), EXAMPLE / "data"
            if kind == "shuffled":
                Path(name, "data").mkdir()
                data = with_shuffled_captions(data, Path(name, "data"))
            overrides = {"store": str(store), "data.path": str(data), "preview": None, "evaluation.metrics": []}
            overrides |= {"defaults.threads": 1}
            run = orchestrator.train(EXAMPLE / "cascade.yaml", stages=["base"], overrides=overrides, quiet=True)
            print(kind, {step: f"{s['caption_gap/validation']:+.2%}" for step, s in stored_scores(store).items()})
            print([verdict.text for verdict in run.status()[0].diagnosis] or "No verdict.")


if __name__ == "__main__":
    main()
