"""Speech recognition on real models and recordings, and the counting of word errors."""

from pathlib import Path

from veribench.core.analysis.quality.text_matching import word_errors

import numpy as np
import pytest

import labelled_data
from export_helpers import card_of, run_the_card
from helpers import BRIEF, CPU, check, hub_model, shuffled_copy


@pytest.mark.model
@pytest.mark.parametrize("repo", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_speech_is_transcribed_and_shuffled_weights_fail(bench, repo):
    broken = Path(shuffled_copy(hub_model(repo)))
    if "whisper" in repo:  # or it would babble for hundreds of tokens
        settings = broken / "generation_config.json"
        settings.write_text(settings.read_text().replace('"max_length": 448', '"max_length": 30'))
    good, bad = bench("--model", repo, broken, "--use-case", "speech_recognition", *CPU).results
    assert (good["status"], good["headline"]["name"]) == ("PASS", "audio_seconds_per_sec")
    assert "rather selfish" in check(good, "known_answer")["detail"].lower()
    assert good["metrics"]["audio_seconds_per_sec"] == pytest.approx(5300 / good["metrics"]["latency_mean_ms"])
    assert not check(bad, "known_answer")["passed"]


@pytest.mark.model
def test_speech_is_scored_on_its_transcripts(bench):
    import soundfile
    import transformers
    from scipy.signal import resample_poly

    clips, model = labelled_data.clips("clips"), "facebook/wav2vec2-base-960h"
    listen, errors = transformers.pipeline("automatic-speech-recognition", str(hub_model(model))), 0
    for name, said in clips:
        heard = listen(soundfile.read(f"clips/{name}", dtype="float32")[0])["text"].lower().split()
        row = list(range(len(heard) + 1))
        for count, word in enumerate(said.split(), 1):
            above, row = row, [count]
            for place, other in enumerate(heard):
                row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
        errors += row[-1]
    sound, _ = soundfile.read(first := Path("clips", clips[0][0]))
    soundfile.write(first.with_suffix(".flac"), np.column_stack([resample_poly(sound, 3, 1)] * 2), 48000)
    labelled_data.save_table(
        "clips/said.tsv",
        [(first.with_suffix(".flac").name, clips[0][1]), *clips[1:]],
        ("file", "transcript"),
        delimiter="\t",
    )
    (result,) = bench("--model", model, "--data", "clips/said.tsv", "--export", "ship", *BRIEF).passed()
    assert result["use_case"] == "speech_recognition"
    assert result["metrics"]["word_error_percent"] == pytest.approx(
        100 * errors / sum(len(said.split()) for _, said in clips)
    )
    assert "The code gives the same transcript as transformers" in card_of("ship")


@pytest.mark.model
def test_whisper_transcribes_a_long_clip_to_its_end(bench):
    import soundfile

    clips = labelled_data.clips("clips") * 2
    Path("long").mkdir()
    soundfile.write("long/all.wav", np.concatenate([soundfile.read(f"clips/{name}")[0] for name, _ in clips]), 16000)
    Path("long/all.txt").write_text(" ".join(said for _, said in clips))
    assert soundfile.info("long/all.wav").duration > 45
    (result,) = bench("--model", "openai/whisper-tiny", "--data", "long", "--export", "ship", *BRIEF).passed()
    assert result["metrics"]["word_error_percent"] < 30
    own = "__import__('soundfile').read('../long/all.wav', dtype='float32')[0]"
    Path("ship/README.md").write_text(card_of("ship").replace("torch.zeros(16000).numpy()", own))
    assert len(run_the_card("ship", "").split()) > 0.85 * len(Path("long/all.txt").read_text().split())


@pytest.mark.parametrize(
    ("heard", "errors"),
    [("Ill-disposed, isn\u2019t HE?", 0), ("ill disposed he", 1), ("so ill exposed isn't he", 2), ("", 4)],
)
def test_word_errors_ignore_case_and_punctuation(heard, errors):
    assert word_errors(heard, "ill disposed isn't he") == errors


@pytest.mark.parametrize(
    ("heard", "said", "errors"),
    [("दिल काला", "दाल केले", 2), ("दिल काला।", "दिल काला", 0), ("我很好。", "我 不 好", 1), ("istanbul", "İstanbul", 0)],
)
def test_word_errors_in_other_writing_systems(heard, said, errors):
    assert word_errors(heard, said) == errors
