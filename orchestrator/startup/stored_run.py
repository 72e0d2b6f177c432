"""Finds a stored run's data, encoder and trained stages, for the commands that do not train."""

from collections.abc import Sequence

from schemas.config.run import Config, DeviceChoice, DeviceKind
from schemas.errors import UsageError
from schemas.jobs import WorkerConfig
from schemas.records.run import Encoder, Start
from workers.store import RunStore
from workers.store.run_store import INTERACTIVE_RETRY_SECONDS


def worker_config_of(store: RunStore, start: Start, config: Config | None, device: DeviceKind = "cpu") -> WorkerConfig:
    """Returns a `WorkerConfig` for the run's data. `config` adds their credentials and this machine's cache."""
    known = WorkerConfig.of(config).model_dump(include={"data_options", "cache", "cache_size"}) if config else {}
    return WorkerConfig(
        store=store.location,
        storage_options=store.options,
        retry_for=INTERACTIVE_RETRY_SECONDS,
        device=device,
        prepared=start.config.data.prepared,
        **known,
    )


def chosen_device(asked: DeviceChoice, config: Config | None) -> DeviceChoice:
    """Resolves `auto` to the CPU if the config has `device: cpu`, since torch may be unable to use the GPU."""
    return "cpu" if asked == "auto" and config and config.device == "cpu" else asked


def relocated_encoder(encoder: Encoder, config: Config | None) -> Encoder:
    """Returns the encoder at the place that `config` names, since a moved run still records its old folder."""
    if config and config.text and config.text.encoder not in (encoder.source, None):
        from workers.encoders.resolve import resolve_encoder

        if (found := resolve_encoder(config.text)).revision == encoder.revision:
            return encoder.model_copy(update={"source": found.source})
    return encoder


def trained_stages(store: RunStore, start: Start, asked: Sequence[str] = ()) -> list[str]:
    """Returns the stages in `asked`, or by default all that are trained. Raises if one has no checkpoint."""
    chosen = {start.config.stage(name).name for name in asked}
    trained = [stage.name for stage in start.config.stages if store.stage(stage.name).latest()]
    if not trained or chosen - set(trained):
        which = f"Stage '{min(chosen - set(trained))}' is not" if chosen else f"No stage of {store.location} is"
        raise UsageError(f"{which} trained yet. Run `cascade train` first.")
    return [name for name in trained if name in chosen or not chosen]
