"""Makes an earlier checkpoint the latest, by committing a copy of it."""

import contextlib
import functools
import os
import shutil
import socket
import time
from collections.abc import Sequence

from schemas.errors import RunError
from schemas.records.run import Version, VersionId, WorkerInfo
from workers.store.versions import CommitConflict, StageStore, new_nonce

_MAX_ROLLBACK_ATTEMPTS = 5


def roll_back(stage: StageStore, target: Version, spared: Sequence[VersionId] = ()) -> Version:
    """Commits a copy of `target` as the latest checkpoint. Training will not delete the `spared` checkpoints."""
    started = time.time()
    with contextlib.ExitStack() as opened:
        sources = {name: opened.enter_context(stage.blob(target, name)) for name in target.files}
        blobs = {name: functools.partial(shutil.copyfile, source) for name, source in sources.items()}
        for _ in range(_MAX_ROLLBACK_ATTEMPTS):
            changes = {
                "kind": "rollback",
                "number": stage.head().number + 1,
                "nonce": new_nonce(),
                "parent": target.id,
                "from_step": target.step,
                "round": None,
                "spared": list(dict.fromkeys([*target.spared, *spared])),
                "started": started,
                "finished": time.time(),
                "train_seconds": 0.0,
                "workers": [WorkerInfo(host=socket.gethostname(), pid=os.getpid(), gpu_ids=[])],
            }
            with contextlib.suppress(CommitConflict):
                return stage.publish(target.model_copy(update=changes), blobs)
    raise RunError(f"Stage '{stage.name}' keeps getting new checkpoints. Stop its training, and then roll back.")
