import numpy as np
import pytest
import torch

from schemas.config.diffusion import Degradations
from workers.data.batches import Batch
from workers.data.degradations import degraded, with_degraded_inputs

NOTHING = {"blur": 0, "noise": 0, "jpeg_quality": None}


def edge(channels):
    pixels = np.full((16, 16, channels), 60, np.uint8)
    pixels[:, 5:] = 190
    return pixels


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("flaw", [{}, {"blur": 2}, {"noise": 20}, {"jpeg_quality": 5}])
def test_each_flaw_changes_the_image_by_its_seed_and_keeps_its_brightness(flaw, channels):
    clean, settings = edge(channels), Degradations(**NOTHING | flaw)
    images = np.stack([degraded(clean, settings, seed) for seed in range(20)])
    assert (images.dtype, images.shape[1:]) == (np.uint8, clean.shape)
    assert (len(np.unique(images, axis=0)) > 10) if flaw else (images == clean).all()
    assert images.mean() == pytest.approx(clean.mean(), abs=1.5)
    assert (degraded(clean, settings, 3) == images[3]).all()


def test_the_noise_stays_within_its_limit():
    clean, settings = edge(3), Degradations(**NOTHING | {"noise": 10})
    deviations = [(degraded(clean, settings, seed) - clean.astype(float)).std() for seed in range(100)]
    assert min(deviations) < 1
    assert 9 < max(deviations) < 11.5


def test_only_a_share_of_the_inputs_changes_however_the_batch_is_split():
    low = torch.from_numpy(edge(3)).expand(200, -1, -1, -1)
    batch = Batch(range(200), list(range(200)), torch.zeros(200, 32, 32, 3, dtype=torch.uint8), low, None)
    settings = Degradations(share=0.25)
    flawed = with_degraded_inputs(batch, settings)
    assert flawed.pixels is batch.pixels
    assert (flawed.low_pixels != low).flatten(1).any(1).float().mean() == pytest.approx(0.25, abs=0.08)
    assert torch.equal(with_degraded_inputs(batch.part(slice(50, 90)), settings).low_pixels, flawed.low_pixels[50:90])
