import subprocess
import sys

import pytest

SCRIPT = """
import gc
from workers.runtime.process import without_collections
from workers.runtime.process import claim_process

{claim}
with without_collections():
    import torch
frozen = gc.get_freeze_count()
with without_collections():
    cycles = [[] for _ in range(10_000)]
print(gc.isenabled(), frozen > 0, gc.get_freeze_count() > frozen)
"""


@pytest.mark.parametrize("claimed", [True, False])
def test_only_large_imports_in_our_own_processes_are_frozen(claimed):
    script = SCRIPT.format(claim="claim_process()" * claimed)
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", str(claimed), "False"]
