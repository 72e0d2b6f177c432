"""Provides one small dataset in every layout, and helpers that read and prepare data."""

import csv
import io
import json
import tarfile
import zipfile
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from orchestrator.api.inspect_data import report_on_data
from orchestrator.backends.local_executor import LocalExecutors
from orchestrator.startup.data import open_data_plan, resolve_encoders
from schemas.config.loading import load_config
from schemas.jobs import StageSpec
from schemas.records.prepared import Skipped
from schemas.records.run import Encoder, Encoders
from tests.support import make_start
from workers.data.preparation.executor import TaskContext
from workers.data.preparation.pieces import DecodedExample, InTestSplit, decode_unit
from workers.data.preparation.prepare import prepare
from workers.data.prepared_data import PreparedData
from workers.data.streams import ExampleStream

CAPTIONS = ["a red dot", "NA", "007", 'a café, "quoted"; 猫', "null", "a blue square"]
NAMES = [f"{number:03d}" for number in range(len(CAPTIONS))]


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def png(number=0, size=8):
    """Returns an image whose colour encodes its number."""
    return encoded(Image.new("RGB", (size, size), (number % 256, number // 256, 200)))


def number_of(pixels):
    red, green, _ = np.asarray(pixels)[0, 0].tolist()
    return red + 256 * green


def as_bytes(contents):
    return png() if contents is None else contents.encode() if isinstance(contents, str) else contents


def folder_of(root, files):
    """Writes files into a folder. A value of None stands for an image."""
    root.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(as_bytes(contents))
    return root


def zip_of(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, contents in files.items():
            archive.writestr(name, as_bytes(contents))
    return buffer.getvalue()


def tar_of(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, contents in files.items() if isinstance(files, dict) else files:
            info = tarfile.TarInfo(name)
            info.size = len(data := as_bytes(contents))
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def delimited(*rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def parquet_of(rows, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(list(rows)), buffer, **options)
    return buffer.getvalue()


def images(prefix=""):
    return {f"{prefix}{name}.png": png(number) for number, name in enumerate(NAMES)}


def rows(image, caption, prefix=""):
    return [{image: f"{prefix}{name}.png", caption: text} for name, text in zip(NAMES, CAPTIONS, strict=True)]


def table(image, caption, prefix="", delimiter=","):
    return delimited([image, caption], *(row.values() for row in rows(image, caption, prefix)), delimiter=delimiter)


def sidecars(suffix="txt"):
    return {f"{name}.{suffix}": text for name, text in zip(NAMES, CAPTIONS, strict=True)}


def captioned(captions):
    """Returns caption files with an image beside each."""
    files = {f"{stem}.txt": text for stem, text in captions.items()}
    return files | {f"{stem}.png": png(number) for number, stem in enumerate(captions)}


def webdataset(sidecar):
    samples = []
    for number, (name, caption) in enumerate(zip(NAMES, CAPTIONS, strict=True)):
        samples.append({f"{name}.{end}": data for end, data in ({"png": png(number)} | sidecar(caption)).items()})
    return {f"0000{n}.tar": tar_of(samples[2 * n] | samples[2 * n + 1]) for n in range(3)}


def embedded(row):
    return [row(png(number), caption) for number, caption in enumerate(CAPTIONS)]


def coco(numbers=range(6)):
    listed = [{"id": number + 10, "file_name": f"{NAMES[number]}.png"} for number in numbers]
    said = [{"id": number, "image_id": number + 10, "caption": CAPTIONS[number]} for number in reversed(numbers)]
    return json.dumps({"info": {}, "images": listed, "annotations": said})


_URLS = parquet_of({"url": f"https://example.com/{name}", "caption": "x", "key": name} for name in NAMES)
_KOHYA = rows("k", "v")
_WITH_LISTS = embedded(lambda data, text: {"image": {"bytes": data, "path": "x"}, "captions": [text]})
_DOWNLOADED = embedded(lambda data, text: {"url": "https://x", "jpg": data, "caption": text, "status": "success"})

# Each name maps to the layout that must be detected, and the files.
LAYOUTS = {
    "txt": ("sidecar", images() | sidecars()),
    "caption": ("sidecar", images() | sidecars("caption")),
    "metadata.jsonl": ("imagefolder", images("train/") | {"train/metadata.jsonl": jsonl(*rows("file_name", "text"))}),
    "metadata.csv": ("imagefolder", images("x/") | {"metadata.csv": table("file_name", "text", "x/")}),
    "metadata.parquet": ("imagefolder", images() | {"metadata.parquet": parquet_of(rows("file_name", "text"))}),
    "captions.csv": ("table", images("images/") | {"captions.csv": table("image", "caption")}),
    "captions.tsv": ("table", images("photos/") | {"captions.tsv": table("filename", "prompt", delimiter="\t")}),
    "windows paths": ("table", images("images/") | {"captions.csv": table("path", "caption", "C:\\Me\\set\\images\\")}),
    "list in json": ("table", images() | {"all.json": json.dumps(rows("image", "caption"))}),
    "kohya json": (
        "kohya",
        images("img/") | {"meta.json": json.dumps({r["k"]: {"caption": r["v"]} for r in rows("k", "v", "/gone/img/")})},
    ),
    "kohya keys": ("kohya", images() | {"m.json": json.dumps({r["k"][:3]: {"caption": r["v"]} for r in _KOHYA})}),
    "kohya jsonl": ("kohya", images() | {"meta.jsonl": jsonl(*rows("image_path", "caption", "/gone/set/"))}),
    "coco": (
        "coco",
        images("train2017/")
        | {"annotations/captions_train2017.json": coco(), "annotations/instances_train2017.json": "not even read"},
    ),
    "parquet": (
        "parquet",
        {"data/train-0.parquet": parquet_of(embedded(lambda b, c: {"image": {"bytes": b, "path": None}, "text": c}))},
    ),
    "parquet of lists": ("parquet", {"a.parquet": parquet_of(_WITH_LISTS, row_group_size=2)}),
    "webdataset": ("webdataset", webdataset(lambda caption: {"txt": caption, "json": "{}"})),
    "webdataset json": ("webdataset", webdataset(lambda c: {"json": json.dumps({"caption": c}), "seg.png": png(99)})),
    "img2dataset tars": (
        "webdataset",
        webdataset(lambda caption: {"txt": caption})
        | {f"0000{n}{end}": data for n in range(3) for end, data in ((".parquet", _URLS), ("_stats.json", "{}"))},
    ),
    "img2dataset parquet": ("parquet", {"00000.parquet": parquet_of(_DOWNLOADED)}),
    "img2dataset files": (
        "sidecar",
        images("00000/") | {f"00000/{n}": c for n, c in sidecars().items()} | {"00000.parquet": _URLS},
    ),
}
EXPECTED = [(number, [caption]) for number, caption in enumerate(CAPTIONS)]


def read(path, captioned=True, text=None, **keys):
    """Reads everything in a source, without an encoder or a store."""
    stages = [{"name": "base", "image_size": 8, "steps": 1, "model": {"dims": [8]}}]
    text = text or ({} if captioned else None)
    config = load_config({"store": "unused", "data": {"path": str(path)} | keys, "text": text, "stages": stages})
    encoder = Encoder(source="t5", revision="0", dim=4, max_tokens=3) if captioned else None
    with open_data_plan(config, resolve_encoders(config, None) if text else Encoders(encoder), None) as data_plan:
        (scan,) = data_plan.scans
        found = [item for unit in scan.units() for item in decode_unit(data_plan.recipe(0), unit, TaskContext())]
    decoded = [item for item in found if isinstance(item, DecodedExample)]
    coloured = [item for item in decoded if item.image.mode == "RGB"]
    return SimpleNamespace(
        layout=scan.layout,
        notes=" ".join(scan.notes),
        decoded=decoded,
        examples={item.example.source: item.example for item in decoded},
        captions={item.example.source: list(item.example.captions) for item in decoded},
        pairs=sorted((number_of(item.image), list(item.example.captions)) for item in coloured),
        skipped={item.source: item.reason for item in found if isinstance(item, Skipped)},
        test=sum(isinstance(item, InTestSplit) for item in found),
    )


def prepared(config, report=lambda *_: None, repair=False):
    loaded = load_config(config)
    encoders = resolve_encoders(loaded, None)
    with open_data_plan(loaded, encoders, None) as data_plan:
        data_plan.check_sources()
        dataset, decoded = prepare(data_plan, LocalExecutors(in_process=True), report, repair=repair)
    start = make_start(config).model_copy(update={"encoder": encoders.main, "stage_encoders": encoders.own})
    data = PreparedData(data_plan.store, dataset, data_plan.worker_config)

    def stream(name="base"):
        return ExampleStream(data, StageSpec(start, name))

    return SimpleNamespace(dataset=dataset, decoded=decoded, data=data, start=start, stream=stream)


def report_on(config, limit=None, dump=None):
    return report_on_data(load_config(config), dump, limit, lambda *_: None)
