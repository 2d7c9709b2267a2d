"""Timing the user's own texts and clips, on the variants and kinds of model that treat shapes in their own way."""

import random
from pathlib import Path

import pytest

import labelled_data
from helpers import CPU, check, hub_model
from tiny_models import built

pytestmark = pytest.mark.model

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NO_MASK = """
class NoMask:
    def prepare(self, model):
        return lambda input_ids, **others: model(input_ids)
"""


@pytest.fixture
def lengths():
    """Write texts of 3 to 40 words, each of which the tiny model's tokenizer makes one token."""
    counts = random.Random(0).sample(range(3, 41), 12)
    Path("texts.txt").write_text("\n".join(" ".join(["best" if n % 2 else "worst"] * n) for n in counts))
    return counts


def test_compiled_variants_take_every_length_and_recompiling_is_a_finding(bench, lengths):
    words = ["--model", built("language") / "sentiment", "--data", "texts.txt", "--batch_size", 3, *CPU]
    outcome = bench(*words, "--framework", "pytorch", "--variant", "compile", "aot")
    longest = [max(lengths[start : start + 3]) for start in range(0, 12, 3)]
    for result in outcome.passed():
        timed = result["inputs"][0]
        assert (timed["smallest_shape"], timed["shape"]) == ([3, min(longest)], [3, max(longest)])
        assert result["metrics"]["padding_percent"] == pytest.approx(100 - 100 * sum(lengths) / (3 * sum(longest)))
        assert check(result, "parity_on_a_timed_batch")["passed"]
    assert outcome.results[0]["metrics"]["recompile_s"] > 0
    assert outcome.results[0]["id"] in [each["id"] for each in outcome.run["findings"] if each["kind"] == "recompiles"]


def test_a_variant_that_is_wrong_only_on_padded_batches_fails(bench, lengths):
    Path("mine.py").write_text(NO_MASK)
    words = ["--model", SST2, "--data", "texts.txt", "--batch_size", 2, *CPU]
    result = bench(*words, "--framework", "pytorch", "--variant", "mine.py:NoMask").result
    assert (result["status"], check(result, "parity_on_a_timed_batch")["passed"]) == ("FAIL", False)
    assert check(result, "parity")["passed"]  # The built-in inputs have no padding.


def test_an_onnx_file_is_timed_on_the_texts_unless_its_shape_is_given(bench, lengths):
    words = ["--model", "Xenova/all-MiniLM-L6-v2/onnx/model.onnx", "--data", "texts.txt", "--batch_size", 4, *CPU]
    (own,), (fixed,) = bench(*words).passed(), bench(*words, "--shape", "input_ids=B,20").passed()
    assert own["inputs"][0]["shape"] == [4, max(lengths) + 2]
    assert own["batches"] == {"timed": 3, "available": 3, "typical": 1}
    assert (fixed["inputs"][0]["shape"], "batches" in fixed) == ([4, 20], False)


def test_clips_are_timed_at_their_own_lengths(bench):
    import soundfile

    Path("clips").mkdir()
    audio, rate = soundfile.read(f"all/{labelled_data.clips('all')[0][0]}")
    frames = [8000, 24000, 12000, 20000]
    for number, count in enumerate(frames):
        soundfile.write(f"clips/{number}.wav", audio[:count], rate)
    hub_model("facebook/wav2vec2-base-960h")
    words = ["--data", "clips", "--batch_size", 2, "--batching", "arrival", "sorted", *CPU, "--warmup", 0]
    results = bench("--model", "facebook/wav2vec2-base-960h", *words).passed()
    for result, smallest, padded in zip(results, [20000, 12000], [88000, 72000], strict=True):
        assert (result["inputs"][0]["smallest_shape"], result["inputs"][0]["shape"]) == ([2, smallest], [2, 24000])
        assert result["metrics"]["padding_percent"] == pytest.approx(100 - 100 * sum(frames) / padded)
        seconds = sum(result["rounds"][0]["samples_ms"]) / 1000
        assert result["metrics"]["audio_seconds_per_sec"] == pytest.approx(sum(frames) / rate / seconds)
