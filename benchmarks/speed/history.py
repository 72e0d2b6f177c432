"""`status`, and finding where to resume, at 10,000 versions against 100, on MinIO."""

import functools
from collections.abc import Iterator

import orchestrator
from benchmarks.speed.bench import Bench, Config, Row, interleaved, timed
from orchestrator.reporting.history import MetricHistory
from orchestrator.startup.preflight import Preflight
from schemas.config.loading import load_config
from schemas.records.checkpoints import VersionId
from tests.minio import Minio
from tests.support import changed
from workers.store import RunStore

_REALLY_TRAINED = 4


def _run_of(count: int, bench: Bench, minio: Minio) -> Config:
    """Its first version and its last few are trained and scored. Between them stand copies of the first record."""
    tiny = {"defaults__model": {"dims": [8, 16]}, "defaults__batch_size": 2, "defaults__steps_per_job": 1}
    config = bench.config(store=minio.new_store(), storage_options=minio.options, **tiny)
    config = changed(config, evaluation={"every": 1, "validation_examples": 4})
    orchestrator.train(config, backend="sequential", quiet=True)
    # The report's summary of the versions is filled in too, as training would have done.
    history = MetricHistory(RunStore.at(config["store"], minio.options), "s0")
    first, root, last = history.stage.latest(), config["store"].removeprefix("s3://"), count - _REALLY_TRAINED
    assert first is not None
    records = {}
    for number in range(2, last + 1):
        steps = {"step": number, "from_step": number - 1}
        place = {"number": number, "round": number, **steps}
        parent = VersionId(number=number - 1, nonce=first.nonce)
        version = first.model_copy(update=place | {"parent": parent, "last_due": {}}).sealed()
        records[f"{root}/stages/s0/versions/{number:08d}.json"] = version.model_dump_json().encode()
        history.entries.append(history.entries[0].model_copy(update={"id": version.id, "due": [], **steps}))
    history.unsaved = history.entries
    history.save()
    for file in first.files.values():
        blob = f"{root}/stages/s0/blobs/%08d-{first.nonce}/{file.file}"
        records[blob % last] = minio.fs.cat_file(blob % 1)
    minio.fs.pipe(records | {f"{root}/stages/s0/latest.json": b'{"number": %d}' % last}, batch_size=32)
    config = changed(config, defaults__steps=count)
    assert orchestrator.train(config, backend="sequential", quiet=True).status()[0].step == count
    return config


def _status(config: Config) -> float:
    return 1000 * timed(lambda: orchestrator.load(config).status())


def _resume(config: Config) -> float:
    def find() -> None:
        run = Preflight(load_config(config), None)
        with run.data:
            run.is_complete()

    return 1000 * timed(find)


def measure(bench: Bench) -> Iterator[Row]:
    with Minio(bench.root) as minio:
        runs = [_run_of(count, bench, minio) for count in (10_000, 100)]
        for name, action in (("`status`", _status), ("Finding where to resume", _resume)):
            results = interleaved(5 * bench.repeats, *(functools.partial(action, run) for run in runs), warm_up=True)
            yield Row(f"{name} at 10,000 versions, against 100", *results, "ms", "≤ 1.5")
