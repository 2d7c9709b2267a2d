"""--tune's repair of a model with one layer that int8 ruins, against NNCF's quantize_with_accuracy_control.

    python tests/speed/int8_repair.py [--folder DIR] [convolutional] [distilbert] [minilm]

Two inputs of the layer are huge, and cancel in fp32. NNCF gets the same ONNX graph, calibration samples and search
samples, and its model is then judged on the samples that judged the winner. Only the repairs are timed: from the first
quantization to the recipe that is chosen.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from veribench import api
from veribench.benchmarks.samples.loading import load_samples
from veribench.core.analysis.tuning.outcome import tuned_winner
from veribench.core.process.environment import runtime_settings

import numpy as np
from tuning import DISTILBERT, make_inputs

from helpers import MINILM, ROOT, hub_model
from labelled_data import CLOTHES

HUGE = 3000
NNCF_LIMIT_S = 240
# Each model's source and data, the layer that makes the huge values, and the layer that reads them.
MODELS = {
    "convolutional": (
        "fashion-resnet",
        "fashion",
        "resnet.encoder.stages.1.layers.0.layer.0.normalization",
        "resnet.encoder.stages.1.layers.0.layer.1.convolution",
    ),
    "distilbert": (
        DISTILBERT,
        "reviews.csv",
        "distilbert.transformer.layer.3.ffn.lin1",
        "distilbert.transformer.layer.3.ffn.lin2",
    ),
    "minilm": (MINILM, "texts.csv", "encoder.layer.3.intermediate.dense", "encoder.layer.3.output.dense"),
}


def ruined_copy(name):
    from safetensors.torch import load_file, save_file

    source, _, writer, reader = MODELS[name]
    shutil.copytree(
        source if Path(source).exists() else hub_model(source), folder := f"ruined-{name}", dirs_exist_ok=True
    )
    weights = load_file(file := f"{folder}/model.safetensors")
    weights[f"{writer}.weight"][:2], weights[f"{writer}.bias"][:2] = 0, HUGE
    weights[f"{reader}.weight"][:, 1] = -weights[f"{reader}.weight"][:, 0]
    save_file(weights, file)
    return folder


def tune(folder, data, framework):
    """Return the run of a search over one int8 cell, and the seconds from quantizing it to choosing its recipe."""
    flags = f"--model {folder} --data {data} --framework {framework} --precision int8 --variant eager --batch_size 1"
    command = [sys.executable, ROOT / "benchmark.py", *flags.split(), "--threads", str(os.cpu_count())]
    command += ["--device", "cpu"]
    log = subprocess.run([*command, "--tune", "1200", "--output-dir", "repairs"], capture_output=True, text=True)
    Path(f"{folder}-{framework}.log").write_text(log.stderr + log.stdout)
    steps = re.findall(r"(\d+) of 1200 s: (\w+) (\w+)", log.stderr)
    started = next(int(seconds) for seconds, _, runtime in steps if runtime == framework)
    ended = [int(seconds) for seconds, step, _ in steps if step == "judging"] or [int(steps[-1][0])]
    return api.load(output_dir="repairs"), ended[-1] - started


def encoded(folder, data):
    """Return each drawn sample as its library encodes it, with its class if it has one."""
    import transformers
    from PIL import Image

    rows = load_samples(data).rows
    if data.kind == "images":
        processor, classes = (
            transformers.AutoImageProcessor.from_pretrained(folder),
            [c.replace("/", "_") for c in CLOTHES],
        )
        images = (np.array(Image.open(row.file))[None] for row in rows)
        inputs = [dict(processor(image, input_data_format="channels_first", return_tensors="np")) for image in images]
    else:
        tokenizer, classes = transformers.AutoTokenizer.from_pretrained(folder), ["negative", "positive"]
        inputs = [dict(tokenizer(row.text, truncation=True, max_length=256, return_tensors="np")) for row in rows]
    return [(each, row.answer and classes.index(row.answer)) for each, row in zip(inputs, rows, strict=True)]


def with_nncf(folder, run, onnx_file):
    """Return the seconds that NNCF takes, its loss on the held-out samples, and its share of multiply-adds in int8."""
    from veribench.benchmarks.openvino.compiled import compile_model_for_cell
    from veribench.benchmarks.openvino.inspection import observe_compiled_model

    import nncf
    import openvino

    spec, model = tuned_winner(run).spec, openvino.Core().read_model(onnx_file)
    names, exact = [port.any_name for port in model.inputs], {"INFERENCE_PRECISION_HINT": "f32"}
    original = openvino.compile_model(model, "CPU", exact)

    def with_answers(data):
        samples = [
            ({name: inputs.get(name, inputs.get("pixel_values")) for name in names}, label)
            for inputs, label in encoded(folder, data)
        ]
        return [(inputs, original(inputs)[0][0].copy() if label is None else label) for inputs, label in samples]

    def score(compiled, samples):
        """Return the accuracy, or the mean cosine with the original's vectors."""
        if time.monotonic() > deadline:
            raise TimeoutError
        outputs = ((compiled(inputs)[0][0], answer) for inputs, answer in samples)
        return np.mean([a @ b / np.linalg.norm(a) if np.ndim(b) else a.argmax() == b for a, b in outputs], dtype=float)

    calibration, search, held_out = map(with_answers, (spec.calibration, run.tuning.search_data[-1], spec.data))
    started = time.monotonic()
    deadline = started + NNCF_LIMIT_S
    quantized = nncf.quantize_with_accuracy_control(
        model,
        nncf.Dataset(calibration, lambda sample: sample[0]),
        nncf.Dataset(search, lambda sample: sample[0]),
        score,
        max_drop=0.01,
        subset_size=len(calibration),
        model_type=None if spec.data.kind == "images" else nncf.ModelType.TRANSFORMER,
    )
    seconds, deadline = time.monotonic() - started, float("inf")
    loss = 100 * (score(original, held_out) - score(openvino.compile_model(quantized, "CPU", exact), held_out))
    openvino.save_model(quantized, file := Path("nncf.xml"), compress_to_fp16=False)
    shares = observe_compiled_model(compile_model_for_cell(file, spec, held_out[0][0]), spec).precision_shares
    return seconds, loss, shares.get("int8", 0)


def compare(name):
    folder, data = ruined_copy(name), MODELS[name][1]
    # The export to ONNX is common to all three repairs, so it is made first.
    plain = api.run(
        model=folder, data=data, max_samples=8, framework="onnx", batch_size=1, rounds=1, output_dir="repairs"
    )
    for framework in ("onnx", "openvino"):
        run, seconds = tune(folder, data, framework)
        if not (winner := tuned_winner(run)):
            print(f"{name}, {framework}: no winner after {seconds} s", flush=True)
            continue
        quality, share = winner.quality, winner.ran.precision_shares["int8"]
        print(
            f"{name}, {framework}: {quality.verdict} after {seconds} s, losing {quality.loss:.2f} points, "
            f"with {share:.0%} in int8 (target: kept, with over 50%), without {winner.recipe.exclude_operators}",
            flush=True,
        )
    try:
        nncf_s, loss, share = with_nncf(folder, run, plain.results[0].model_file)
    except TimeoutError:
        print(f"{name}, NNCF: not finished after {NNCF_LIMIT_S} s", flush=True)
        return
    duration = f"{nncf_s:.0f} s, or {nncf_s / seconds:.1f} times as long as --tune on OpenVINO"
    print(f"{name}, NNCF: {duration}, losing {loss:.2f} points, with {share:.0%} in int8", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--folder")
    args = parser.parse_args()
    os.environ.update(runtime_settings())
    os.environ.setdefault("VERIBENCH_DOWNLOADS", "hub")
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
        os.chdir(args.folder or scratch)
        os.environ["VERIBENCH_CACHE"] = cache
        make_inputs()
        for name in args.names:
            compare(name)
