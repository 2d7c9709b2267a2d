"""Real models on data that people have labelled, against figures that are worked out here without Veribench."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import labelled_data
from export_helpers import assert_portable, card_of, run_the_card, shapes_of
from helpers import BRIEF, ROOT, hub_model

pytestmark = pytest.mark.model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def by_cell(outcome):
    return {f"{result['framework']} {result['precision']}": result for result in outcome.results}


def test_a_classifier_of_clothes_from_the_data_to_the_shipped_file(bench, private_cache):
    import torch
    import transformers

    model = labelled_data.fashion_classifier("my-classifier")
    images, labels = (each[:1000] for each in labelled_data.fashion())
    labelled_data.fashion_folder("val", 1000)
    Path("val/Bag/torn.png").write_bytes(Path("val/Bag/18.png").read_bytes()[:100])
    Path("val/Thumbs.db").touch()
    np.savez("train.npz", images=labelled_data.fashion("train")[0][:100])
    words = ["--model", "my-classifier/", "--data", "val/", "--calibration", "train.npz", "--batch_size", 1, *BRIEF]
    outcome = bench(
        *words,
        "--framework",
        "onnx",
        "openvino",
        "--precision",
        "fp32",
        "int8",
        "--max-quality-loss",
        2,
        "--export",
        "ship",
    )
    # Its own processor, to the last bit: every pixel lies halfway between two int8 steps.
    processor = transformers.ViTImageProcessor.from_pretrained("my-classifier")
    results, pixels = by_cell(outcome), processor(list(images[..., None].copy()), return_tensors="np").pixel_values
    assert {result["quality"]["verdict"] for result in outcome.passed()} == {"kept"}
    with torch.no_grad():
        accuracy = 100 * (model(torch.tensor(pixels)).logits.argmax(1).numpy() == labels).mean()
    assert accuracy > 80
    assert results["onnx fp32"]["metrics"]["accuracy_percent"] == pytest.approx(accuracy)

    import onnxruntime

    int8 = results["onnx int8"]
    own = (
        100
        * (onnxruntime.InferenceSession(int8["model_file"]).run(None, {"pixels": pixels})[0].argmax(1) == labels).mean()
    )
    assert (int8["metrics"]["accuracy_percent"], int8["quality"]["loss"]) == pytest.approx(
        (own, accuracy - own), abs=0.11
    )
    assert int8["recipe"]["calibrated_on"] == "100 samples of train.npz"
    assert "1 stray (Thumbs.db)" in outcome.out
    assert "1 of the samples were not scored (Bag/torn.png)" in outcome.out
    assert Path("ship/labels.txt").read_text().splitlines() == labelled_data.CLOTHES
    assert_portable("ship", private_cache)
    assert run_the_card("ship") == "[(1, 10)]"

    # The shipped folder is a model that can be scored in its turn.
    shipped = next(Path("ship").glob("model.[ox]*"))
    (result,) = bench("--model", shipped, "--data", "val", *BRIEF).passed()
    assert f"accuracy_percent {result['metrics']['accuracy_percent']:.2f}" in card_of("ship")

    result = bench(
        "--model", "my-classifier", "--framework", "onnx", "--precision", "int8", "--batch_size", 1, *BRIEF
    ).result
    assert "calibrated on stand-ins: 16 crops of the built-in photo, not your data" in " ".join(result["warnings"])


def test_reviews_as_a_spreadsheet_saves_them(bench):
    import transformers

    rows = labelled_data.reviews()[::20]
    labelled_data.save_table("reviews.csv", rows, ("Text", "Label"), "utf-8-sig", delimiter=";")
    rated = transformers.pipeline("text-classification", hub_model(SST2))([text for text, _ in rows])
    accuracy = 100 * np.mean([each["label"].lower() == label for each, (_, label) in zip(rated, rows, strict=True)])
    (result,) = bench(
        "--model", SST2, "--data", "reviews.csv", "--framework", "pytorch", "--batch_size", 2, *BRIEF
    ).passed()
    assert result["metrics"]["accuracy_percent"] == pytest.approx(accuracy)
    assert accuracy > 70

    labelled_data.save_table("moods.csv", [("Fine.", "happy"), ("Awful.", "sad")])
    outcome = bench("--model", SST2, "--data", "moods.csv")
    assert (outcome.code, "labels are happy, sad. The model's classes are NEGATIVE, POSITIVE" in outcome.err) == (
        2,
        True,
    )


def test_minilm_keeps_its_cosine_in_dynamic_int8_and_ships_with_an_open_length(bench, private_cache):
    import onnx
    from sentence_transformers import SentenceTransformer

    texts = [text for text, _ in labelled_data.reviews()[::20]]
    Path("lines.txt").write_text("\n".join(texts))
    words = ["--model", MINILM, "--data", "lines.txt", "--precision", "int8_dynamic", "--batch_size", 1, *BRIEF]
    for result in bench(*words, "--framework", "pytorch", "onnx", "--max-quality-loss", 5).passed():
        assert (result["use_case"], result["quality"]["verdict"]) == ("embedding", "kept")
        assert result["metrics"]["embedding_cosine"] >= 0.98
    (result,) = bench(*words, "--framework", "onnx", "--max-quality-loss", 5, "--export", "ship").passed()
    graph = onnx.load("ship/model.onnx").graph
    tokens = [1, "sequence"]  # dynamic int8 keeps the batch size at which it was scored
    assert shapes_of([*graph.input, *graph.output]) == {
        "input_ids": tokens,
        "attention_mask": tokens,
        "embedding": ["batch", 384],
    }
    assert_portable("ship", private_cache, hub_model(MINILM))

    np.save("wanted.npy", SentenceTransformer(str(hub_model(MINILM))).encode(texts))
    then = f"""
import numpy as np
tokenizer = AutoTokenizer.from_pretrained(".")
rows = [tokenizer([text], truncation=True, return_tensors="np") for text in {texts!r}]
got = np.concatenate([run({{name: row[name] for name in inputs}})[0] for row in rows])
print((got * np.load("../wanted.npy")).sum(1).mean())
"""
    assert result["metrics"]["embedding_cosine"] == pytest.approx(float(run_the_card("ship", then)), abs=5e-4)


def test_a_hub_file_is_scored_through_its_repositorys_tokenizer(bench):
    Path("lines.txt").write_text("\n".join(text for text, _ in labelled_data.reviews()[::100]))
    files = [f"Xenova/all-MiniLM-L6-v2/onnx/{name}.onnx" for name in ("model", "model_quantized")]
    results = bench("--model", files[1], "--reference", files[0], "--data", "lines.txt", *BRIEF).results
    assert [result["model"] for result in results] == files
    assert 0.01 < results[1]["metrics"]["row_error_median"] < results[1]["metrics"]["row_error_worst"] < 1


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


def test_whisper_hears_a_long_clip_to_its_end(bench):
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


def test_imagenet_classes_match_by_synset_and_static_int8_on_pytorch_is_scored_and_shipped(bench):
    import timm

    model = timm.create_model(f"local-dir:{hub_model('timm/resnet18.a1_in1k')}", pretrained=True).eval()
    transform, right = timm.data.create_transform(**timm.data.resolve_model_data_config(model)), []
    # The espresso is by Rachel Michetti (CC0).
    cat, espresso = (np.asarray(Image.open(ROOT / name)) for name in ("data/cat.png", "tests/data/coffee.jpg"))
    for synset, index, picture in [("n02124075", 285, cat), ("n07920052", 967, espresso)]:
        Path("val", synset).mkdir(parents=True)
        for cut in range(0, 80, 10):
            Image.fromarray(picture[cut:, cut:]).save(f"val/{synset}/{cut}.png")
            right.append(int(model(transform(Image.open(f"val/{synset}/{cut}.png"))[None]).argmax()) == index)
    words = [
        "--model",
        "resnet18",
        "--data",
        "val",
        "--calibration",
        "val",
        "--framework",
        "pytorch",
        "--precision",
        "int8",
    ]
    (result,) = bench(*words, "--batch_size", 1, *BRIEF, "--rounds", 2).passed()
    assert result["metrics"]["accuracy_percent"] + result["quality"]["loss"] == pytest.approx(100 * np.mean(right))
    assert (np.mean(right) > 0.5, result["ran"]["precision"]) == (True, "int8")
    assert "16 scored samples also calibrated it" in " ".join(result["warnings"])
    assert (result["quality"]["verdict"], "also calibrated it" in result["quality"]["why_undecided"]) == (
        "undecided",
        True,
    )
    words = [word for word in words if word not in ("--calibration", "val", "--data")] + ["--data", "val"]
    bench(*words, "--batch_size", 1, "--max-quality-loss", 80, "--export", "ship", *BRIEF).passed()
    shutil.copy("val/n07920052/0.png", "ship")
    Path("ship/README.md").write_text(card_of("ship").replace('Image.new("RGB", (640, 480))', 'Image.open("0.png")'))
    names = Path("ship/labels.txt").read_text().splitlines()
    assert names[int(run_the_card("ship", "print(outputs[0].argmax())"))] == "espresso"
