"""Defines the commands that use, inspect or maintain a stored run. Only those that use weights need torch."""

import dataclasses
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from orchestrator.api import StageScore, headlines
from orchestrator.api.run import load, open_models
from orchestrator.cli.common import (
    AtOption,
    DeviceOption,
    ForceOption,
    JsonOption,
    RunArgument,
    TrustOption,
    print_table,
    say,
)
from orchestrator.console.text import counted, duration
from schemas.config.diffusion import Sampler
from schemas.errors import RunError

app = typer.Typer()

RawOption = Annotated[bool, typer.Option("--raw", help="Use the trained weights, and not their EMA.")]
AverageOption = Annotated[int, typer.Option(metavar="K", help="Average the K checkpoints that end with that one.")]
ModelsArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's store or config, or an export's folder.")]
StepsOption = Annotated[int | None, typer.Option(help="Denoising steps. Default: each stage's own.")]
GuidanceOption = Annotated[float | None, typer.Option(help="1 for none. Default: each stage's own.")]
FromOption = Annotated[str | None, typer.Option("--from", metavar="STAGE", help="Begin at this upsampler.")]
ToOption = Annotated[str | None, typer.Option("--to", metavar="STAGE", help="End at this stage.")]


@app.command()
def sample(
    run: ModelsArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the PNGs and metadata.jsonl.")],
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...", help="Default: the previews'.")] = None,
    n: Annotated[int, typer.Option("-n", help="Images for each prompt.")] = 1,
    seed: Annotated[int, typer.Option(help="The same seed and prompt give the same noise.")] = 0,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="Default: the last stage's size.")] = None,
    negative: Annotated[str, typer.Option(metavar="TEXT", help="What the images should not show.")] = "",
    init: Annotated[Path | None, typer.Option(metavar="FILE", help="A picture to redraw.")] = None,
    strength: Annotated[
        float | None, typer.Option(help="How much of --init changes, up to 1. Default: 0.6, or 1 with --mask.")
    ] = None,
    mask: Annotated[Path | None, typer.Option(metavar="FILE", help="Redraw --init only where this is white.")] = None,
    steps: StepsOption = None,
    guidance: GuidanceOption = None,
    guidance_interval: Annotated[
        tuple[int, int] | None, typer.Option(metavar="LOW HIGH", help="Guide only between these timesteps (0 to 999).")
    ] = None,
    autoguidance: Annotated[float | None, typer.Option(help="Guide away from an early checkpoint. 1 for none.")] = None,
    sampler: Annotated[Sampler | None, typer.Option(help="Default: each stage's own.")] = None,
    from_stage: FromOption = None,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="The image that --from enlarges.")] = None,
    to_stage: ToOption = None,
    embeddings: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text embeddings in place of prompts: .npy or .safetensors.")
    ] = None,
    grid: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save one labelled PNG of all stages.")] = None,
    at: AtOption = None,
    raw: RawOption = False,
    average: AverageOption = 1,
    device: DeviceOption = "auto",
    trust_code: TrustOption = False,
    force: ForceOption = False,
) -> None:
    """Draw images through the cascade, or a part of it."""
    from orchestrator.api.sample import SampleOptions
    from orchestrator.api.sample_folder import sample_to_folder

    options = SampleOptions(
        *(n, seed, steps, guidance, sampler, from_stage, image, to_stage, device, embeddings, at or (), raw, average),
        autoguidance=autoguidance,
        guidance_interval=guidance_interval,
        size=size,
        negative=negative,
        init=init,
        strength=strength,
        mask=mask,
    )
    sample_to_folder(open_models(run, trust_code=trust_code), prompts or [], options, out, grid, force=force)


@app.command()
def upscale(
    run: ModelsArgument,
    photos: Annotated[list[Path], typer.Argument(metavar="IMAGE_OR_FOLDER...", help="Photos of any size.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the PNGs.")],
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What the photos show. None is needed.")] = "",
    seed: Annotated[int, typer.Option(help="The same seed gives the same detail.")] = 0,
    steps: StepsOption = None,
    guidance: GuidanceOption = None,
    from_stage: FromOption = None,
    to_stage: ToOption = None,
    at: AtOption = None,
    device: DeviceOption = "auto",
    trust_code: TrustOption = False,
    force: ForceOption = False,
) -> None:
    """Enlarge photos with the upsamplers, tile by tile."""
    from orchestrator.api.sample import SampleOptions
    from orchestrator.api.upscale import upscale_to_folder

    options = SampleOptions(
        seed=seed, steps=steps, guidance=guidance, from_stage=from_stage, to_stage=to_stage, device=device, at=at or ()
    )
    upscale_to_folder(open_models(run, trust_code=trust_code), photos, out, prompt, options, force=force)


@app.command()
def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")],
    format: Annotated[
        str,
        typer.Option(
            help="safetensors: DIR/<stage>.safetensors. diffusers or lora: a pipeline or LoRA in DIR/<stage>/."
        ),
    ] = "safetensors",
    at: AtOption = None,
    raw: RawOption = False,
    average: AverageOption = 1,
    force: ForceOption = False,
    trust_code: TrustOption = False,
) -> None:
    """Write each stage's EMA weights."""
    opened = load(run, trust_code=trust_code)
    for path in opened.export(out, format=format, at=at or (), raw=raw, average=average, force=force):
        say(f"Wrote {path}")


def _print_scores(scores: Sequence[StageScore]) -> None:
    """Prints a table of scores, without the columns that would be empty."""
    table = [["stage", "step", "score", "with", "value", "best", "from"]]
    for s in scores:
        swept = ", ".join(f"{key} {value:g}" for key, value in s.sampling.items())
        table.append([s.stage, f"{s.step:,}", s.name, swept, s.figure(s.value), s.best(), s.behind()])
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    headers, *rows = map(list, zip(*columns, strict=True))
    print_table(headers, rows)


@app.command("eval")
def evaluate(
    run: RunArgument,
    stage: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Default: every stage. Repeatable.")] = None,
    on: Annotated[
        str | None, typer.Option(metavar="SET", help="A validation set, train, or the data's test split.")
    ] = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="A test set in a folder, archive or URL.")] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="fid|kid|clip_score", help="Default: the config's. Repeatable.")
    ] = None,
    samples: Annotated[int | None, typer.Option(help="For FID, KID and the CLIP score.")] = None,
    network: Annotated[str | None, typer.Option(help="inception, or a transformers vision model.")] = None,
    guidance: Annotated[list[float] | None, typer.Option(help="Repeat it to sweep.")] = None,
    noise_level: Annotated[list[int] | None, typer.Option(help="The upsamplers' noise. Repeat to sweep.")] = None,
    at: AtOption = None,
    raw: RawOption = False,
    average: AverageOption = 1,
    device: DeviceOption = "auto",
    trust_code: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure a run without training it."""
    scores = load(run, trust_code=trust_code).evaluate(
        stage or (),
        on=on,
        data=data,
        metrics=metric or None,
        samples=samples,
        network=network,
        guidance=guidance or (),
        noise_levels=noise_level or (),
        at=at or (),
        raw=raw,
        average=average,
        device=device,
        quiet=False,
    )
    if as_json:
        rows = [score.model_dump(exclude={"best_step", "best_value", "best_is_kept"}) for score in scores]
        print(json.dumps({"format": 1, "scores": rows}))
    else:
        _print_scores(scores)


@app.command()
def report(
    run: RunArgument,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it here, and leave the store alone.")] = None,
    force: ForceOption = False,
) -> None:
    """Bring the store's report.html, metrics files and TensorBoard files up to date."""
    say(f"Report: {load(run).report(out, force=force)}")


def _loss(loss: float | None) -> str:
    return "-" if loss is None else f"{loss:.4f}"


@app.command()
def status(run: RunArgument, as_json: JsonOption = False) -> None:
    """Show each stage's step and state, its latest scores, and what they say about it."""
    stages = load(run).status()
    if as_json:
        print(json.dumps({"format": 1, "stages": [stage.model_dump() for stage in stages]}))
        return
    if not stages:
        say("No stage has started yet.")
        return
    rows = [
        [s.name, s.state, f"{s.step:,}", f"{s.steps:,}" if s.steps else "?", _loss(s.recent_loss or s.loss)]
        for s in stages
    ]
    headers = ["stage", "state", "step", "of", "loss"]
    if any(stage.mfu for stage in stages):
        headers.append("MFU")
        for row, stage in zip(rows, stages, strict=True):
            row.append(f"{stage.mfu:.0%}" if stage.mfu else "-")
    print_table(headers, rows)
    if scores := headlines(score for stage in stages for score in stage.scores):
        say("")
        _print_scores(scores)
    for stage in stages:
        for verdict in stage.diagnosis:
            say(f"\n'{stage.name}' {verdict.text}")
        if stage.scores and not stage.diagnosis:
            say(f"\n'{stage.name}' {stage.without_a_verdict()}")
        if stage.stopped_early:
            say(f"\n'{stage.name}' stopped early: {stage.stopped_early}.")
        if stage.waiting_for:
            say(f"\n'{stage.name}' waits for {stage.waiting_for}.")


@app.command()
def history(
    run: RunArgument,
    as_json: JsonOption = False,
    abandoned: Annotated[bool, typer.Option("--all", help="Add those that a rollback or damage left behind.")] = False,
) -> None:
    """List the saved checkpoints."""
    checkpoints = load(run).history(abandoned=abandoned)
    if as_json:
        fields = {"kind", "from_step", "step", "loss", "skipped_steps", "needs"}
        fields |= {"started", "finished", "train_seconds", "workers"}
        for saved in checkpoints:
            names = {"stage": saved.stage, "version": saved.number, "parent": saved.parent and saved.parent.number}
            record = saved.model_dump(include=fields, exclude={"workers": {"__all__": {"node", "gpu_name"}}})
            print(json.dumps(names | record))
        return
    rows = []
    for saved in checkpoints:
        steps = f"{saved.from_step:,}-{saved.step:,}" if saved.kind == "train" else f"{saved.step:,} ({saved.kind})"
        finished = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(saved.finished))
        took = duration(saved.train_seconds)
        rows.append([saved.stage, str(saved.number), steps, _loss(saved.loss), finished, took, str(len(saved.workers))])
    print_table(["stage", "checkpoint", "steps", "mean loss", "finished", "took", "workers"], rows)


@app.command()
def verify(run: RunArgument, as_json: JsonOption = False) -> None:
    """Check a whole run against its checksums. Exits with 1 if it is damaged."""
    result = load(run).verify()
    if as_json:
        print(json.dumps({"ok": result.ok} | dataclasses.asdict(result)))
    else:
        for line in [*(f"Damaged: {p}" for p in result.problems), *(f"Left behind: {note}" for note in result.notes)]:
            say(line)
        for what in result.unchecked:
            say(f"Not checked: {what}.")
        say(f"Checked {counted(result.versions, 'checkpoint')}; {counted(result.files, 'file')} match their checksums.")
    if not result.ok:
        remedy = "`cascade train` falls back past a damaged checkpoint, and trains those steps again."
        raise RunError(f"The run has {counted(len(result.problems), 'problem')}. {remedy}")


@app.command()
def rollback(
    run: RunArgument,
    stage: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Default: every stage. Repeatable.")] = None,
    version: Annotated[int | None, typer.Option(help="The number of the checkpoint to go back to.")] = None,
    step: Annotated[int | None, typer.Option(help="The step to go back to.")] = None,
) -> None:
    """Make an earlier checkpoint the latest (by default, the one before). Nothing is deleted."""
    for new in load(run).rollback(stage or (), version=version, step=step):
        copied = new.parent.number if new.parent else None
        say(f"'{new.stage}' is back at step {new.step:,}: checkpoint {new.number} is a copy of checkpoint {copied}.")


@app.command()
def gc(run: RunArgument, dry_run: Annotated[bool, typer.Option("--dry-run", help="Delete nothing.")] = False) -> None:
    """Delete the weights that `keep` does not spare, and what killed writers left behind."""
    collected = load(run).gc(dry_run=dry_run)
    for name, numbers in collected.versions.items():
        if numbers:
            say(f"{name}: {'checkpoints' if len(numbers) > 1 else 'checkpoint'} {', '.join(map(str, numbers))}")
    checkpoints = counted(sum(map(len, collected.versions.values())), "checkpoint")
    verb = "Would delete" if dry_run else "Deleted"
    leftovers = counted(collected.leftovers, "leftover")
    say(f"{verb} the weights of {checkpoints} ({decimal(collected.bytes)}), and {leftovers}.")
