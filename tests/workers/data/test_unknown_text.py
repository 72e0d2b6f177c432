"""Tests text that the encoder cannot read. The real t5-small is used, since its vocabulary is the subject."""

import pytest

import orchestrator
from orchestrator.api.init import write_config
from schemas.config.loading import load_config
from schemas.config.text import TextConfig
from schemas.errors import UsageError
from tests.support import changed, train
from tests.workers.data.support import captioned, folder_of, report_on
from workers.data.unknown_text import check_readable, unknown_text_in
from workers.encoders.resolve import resolve_encoder

CHINESE = captioned({number: ["红色的方块", "蓝色的方块"][number % 2] for number in range(16)})


@pytest.mark.parametrize(
    ("caption", "lost"),
    [
        ("红色的方块", "红色的方块"),
        ("赤い鳥", "赤い鳥"),
        ("빨간 새", "빨간새"),
        ("طائر أحمر", "طائرأحمر"),
        ("Большая рыжая кошка", "ьшяыжяш"),
        ("żółty ptak na gałęzi", "żłłę"),
        ("un pájaro pequeño", "ñ"),
        ("🐈", "🐈"),
    ],
)
def test_what_t5_small_loses_is_counted_and_refused(caption, lost):
    unknown = unknown_text_in([caption], resolve_encoder(TextConfig()))
    assert set(lost) <= set(unknown.lost)
    with pytest.raises(UsageError, match=r"text\.encoder: .*google/mt5-small"):
        check_readable(unknown, TextConfig(), "data")


def test_what_t5_small_reads_is_not_refused():
    encoder = resolve_encoder(TextConfig())
    readable = ["Un café à côté", "Ein großer Bär", "a photo of <sks> {dog}", "a “red” dot"]
    assert unknown_text_in(readable, encoder) is None
    unknown = unknown_text_in(["a red dot"] * 9 + ["a cat on a sofa 🐈"], encoder)
    assert (unknown.captions, unknown.lost) == (1, "🐈")
    check_readable(unknown, TextConfig(), "data")


def test_training_is_refused_until_the_loss_is_accepted(config, tmp_path):
    root = folder_of(tmp_path / "d", CHINESE)
    config = changed(config, data__path=root, data__prepared=tmp_path / "p", defaults__steps=1)
    with pytest.raises(UsageError, match=r"cannot read 100\.0% .*google/mt5-small.*text\.max_unknown"):
        train(config)
    assert "Training would be refused. text.encoder" in report_on(config).warnings[-1]
    train(changed(config, text__max_unknown=1))
    with pytest.raises(UsageError, match="cannot read"):
        train(changed(config, store=tmp_path / "another run"))


def test_an_mt5_that_knows_the_script_trains_and_tells_the_captions_apart(config, tmp_path):
    import torch
    from transformers import MT5Config, MT5EncoderModel, T5Tokenizer

    from workers.encoders import open_text_encoder

    vocabulary = [(piece, 0.0) for piece in ["<pad>", "</s>", "<unk>", "▁", "红色", "蓝色", "的方块"]]
    T5Tokenizer(vocab=vocabulary, extra_ids=0).save_pretrained(tmp_path / "mt5")
    shape = MT5Config(vocab_size=len(vocabulary), d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    MT5EncoderModel(shape).save_pretrained(tmp_path / "mt5")
    root = folder_of(tmp_path / "d", CHINESE)
    config = changed(config, data__path=root, text__encoder=tmp_path / "mt5", defaults__steps=1)
    assert len(train(config).sample("红色的方块")) == 1
    encoder = open_text_encoder(resolve_encoder(load_config(config).text), torch.device("cpu"))
    red, blue = encoder.encode(["红色的方块", "蓝色的方块"])
    assert not torch.equal(red, blue)


def test_a_custom_dataset_is_checked_too(config, tmp_path):
    code = "import torch\ndef pairs():\n    return [(torch.zeros(3, 8, 8), '红色')] * 4\n"
    (tmp_path / "own.py").write_text(code, "utf-8")
    with pytest.raises(UsageError, match=r"cannot read 100\.0% .* stages\.base\.dataset"):
        train(changed(config, defaults__dataset=f"{tmp_path}/own.py:pairs"))


def test_a_prompt_with_unknown_characters_gives_a_warning(trained):
    with pytest.warns(UserWarning, match='"a 猫" loses "猫"'):
        orchestrator.load(trained).sample("a 猫")


@pytest.mark.parametrize(
    ("files", "encoder"), [(CHINESE, "google/mt5-small"), (captioned({"a": "un café"}), "google-t5/t5-small")]
)
def test_init_chooses_an_encoder_that_fits(tmp_path, files, encoder):
    write_config(str(folder_of(tmp_path / "d", files)), tmp_path / "c.yaml", "cpu")
    assert load_config(tmp_path / "c.yaml").text.encoder == encoder
