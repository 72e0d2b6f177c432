import pytest

from orchestrator import load
from orchestrator.status.diagnosis import Evidence, diagnose
from schemas.config.stage import StageConfig
from schemas.events import Failure
from schemas.records.checkpoints import LossTrend, VersionId
from schemas.records.scores import Score
from tests.support import draft_after

HEALTHY = {"validation_loss": 0.1, "untrained_loss": 0.8, "caption_gap": 0.04}
ENLARGING = {"upsamples": "base", "psnr": 25, "psnr_averaged": 27, "psnr_plain": 24}


def verdicts(
    upsamples=None, loss=0.1, waited=0, error=None, gap_error=0.003, best=0.1, model=None, lags=False, **values
):
    stage = StageConfig(
        name="s", image_size=16, steps=100, upsamples=upsamples, model=model or {}, ema={"warmup": not lags}
    )
    first = Score(name="validation_loss", data="v", value=best, count=1).ranked(
        VersionId(number=1, nonce="0"), 5, None, 0
    )
    scores = [
        Score(name=name, data="v", value=value, count=512, error=gap_error, standing=first.standing)
        for name, value in (HEALTHY | values).items()
    ]
    version = draft_after(None, "0", loss=loss, train_seconds=100, data_seconds=waited)
    return {verdict.kind: verdict.text for verdict in diagnose(Evidence(stage, [version], scores, best, None, error))}


@pytest.mark.parametrize(
    "facts",
    [
        {},
        ENLARGING,
        ENLARGING | {"caption_gap": 0},
        ENLARGING | {"psnr": 23},  # invented detail
        ENLARGING | {"psnr": 22, "psnr_averaged": 23.25},  # an exact sampler, whose mean is 1 dB better than bicubic
        {"caption_gap": 0.02, "gap_error": 0.03},  # too few images to tell
        {"waited": 4},
    ],
)
def test_a_healthy_stage_gets_no_verdict(facts):
    assert verdicts(**facts) == {}


@pytest.mark.parametrize(
    ("facts", "kind", "numbers"),
    [
        ({"validation_loss": 0.6, "best": 0.6, "loss": 0.55, "caption_gap": 0}, "untrained", "0.6, 75% of the 0.8"),
        ({"validation_loss": 0.6, "best": 0.6, "lags": True}, "untrained", "training loss is 0.1, so the EMA lags"),
        ({"validation_loss": 0.6, "best": 0.6}, "overfitting", "training loss is 0.1, but its validation loss is 0.6"),
        ({"loss": 0.3}, "diverging", "risen to 0.3 from 0.1"),
        ({"validation_loss": None}, "diverging", "not finite"),
        ({"validation_loss": 7, "best": 7, "loss": 7}, "diverging", "is 7, where an untrained one has 0.8"),
        (
            {"error": Failure(message="it diverged: from step 9, the loss was NaN.", kind="diverged")},
            "diverging",
            "from step 9",
        ),
        ({"validation_loss": 0.13}, "overfitting", "0.13 from 0.1 at step 5"),
        ({"caption_gap": 0.004}, "ignoring_captions", "+0.40% (± 0.30%, over 512 examples)"),
        ({"caption_gap": 0.001, "gap_error": 0.0001}, "ignoring_captions", "+0.10%"),
        (ENLARGING | {"psnr_plain": 29}, "no_better_than_plain", "25.0 dB (27.0 dB for the mean of two samples)"),
        (ENLARGING | {"psnr": 23, "psnr_averaged": 23.1}, "no_better_than_plain", "bicubic's is 24.0 dB"),
        ({"waited": 30}, "waiting_for_data", "30 of its last 100 seconds"),
    ],
)
def test_each_fault_gets_its_verdict_alone_with_its_numbers(facts, kind, numbers):
    ((found, text),) = verdicts(**facts).items()
    assert found == kind
    assert numbers in text


@pytest.mark.parametrize("kind", ["unet", "imagen-pytorch"])
def test_a_verdict_names_no_key_that_the_model_ignores(kind):
    (text,) = verdicts(**ENLARGING | {"psnr_plain": 29, "model": {"kind": kind}}).values()
    assert ("`sampling.noise_level`" in text) == (kind == "unet")


def test_status_diagnoses_from_the_store(trained):
    assert [[verdict.kind for verdict in stage.diagnosis] for stage in load(trained).status()] == [["untrained"]] * 2


def test_an_older_score_is_compared_with_the_training_loss_of_its_own_time():
    stage = StageConfig(name="s", image_size=16, steps=100)
    values = {"validation_loss": 0.6, "untrained_loss": 0.8}
    scores = [Score(name=name, data="v", value=value, count=512) for name, value in values.items()]
    validated = draft_after(None, "0", loss=0.6)
    evidence = Evidence(stage, [draft_after(validated, "0", loss=0.2)], scores, None, validated=[validated])
    assert [verdict.kind for verdict in diagnose(evidence)] == ["untrained"]


@pytest.mark.parametrize(("last_job", "kinds"), [(0.13, []), (0.4, ["diverging"])])
def test_an_average_that_lags_behind_a_fast_fall_is_no_divergence(last_job, kinds):
    stage = StageConfig(name="s", image_size=16, steps=100)
    version = draft_after(None, "0", loss=last_job, trend=LossTrend(basis="", recent=0.34, lowest=0.34))
    assert [verdict.kind for verdict in diagnose(Evidence(stage, [version], [], 0.13))] == kinds
