"""What reaches a stored run's data and encoder, for the commands that do not train."""

from schemas.config.run import Config, DeviceChoice, DeviceKind
from schemas.jobs import WorkerConfig
from schemas.records.run import Encoder, Start
from workers.store import RunStore
from workers.store.run_store import INTERACTIVE_RETRY_SECONDS


def worker_config_of(store: RunStore, start: Start, config: Config | None, device: DeviceKind = "cpu") -> WorkerConfig:
    """The run says where its data are. A config adds the keys to them, and this machine's cache."""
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
    """A config's `device: cpu` holds for these commands too, as the GPU may be one that torch cannot use."""
    return "cpu" if asked == "auto" and config and config.device == "cpu" else asked


def relocated_encoder(encoder: Encoder, config: Config | None) -> Encoder:
    """A run that was moved remembers its encoder's old folder. The config may name the new one."""
    if config and config.text and config.text.encoder not in (encoder.source, None):
        from workers.encoders.resolve import resolve_encoder

        if (found := resolve_encoder(config.text)).revision == encoder.revision:
            return encoder.model_copy(update={"source": found.source})
    return encoder
