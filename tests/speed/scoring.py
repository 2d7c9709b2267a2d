"""What scoring costs, against a bare script that loops over the same data one sample at a time.

python tests/speed/scoring.py [TURNS]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from veribench import api
from veribench.core.process.environment import runtime_settings
from veribench.core.scheduler.cell_runner import CellRunner, log_dir
from veribench.core.scheduler.launcher import Launcher
from veribench.utils.models import hub
from veribench.utils.options.merge import make_request
from veribench.utils.planning.backend import installed_backends
from veribench.utils.planning.plan import make_plan

sys.path.insert(0, str(Path(__file__).parent.parent))

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PICTURES = """
import pathlib, sys, timm, torch
from PIL import Image
model = timm.create_model("local-dir:" + sys.argv[1], pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
with torch.inference_mode():
    [model(transform(Image.open(file).convert("RGB"))[None]) for file in pathlib.Path("pictures").iterdir()]
"""
TEXTS = """
import sys, onnxruntime, transformers
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[2], options, providers=["CPUExecutionProvider"])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
for line in open("lines.txt"):
    session.run(None, dict(tokenizer([line], return_tensors="np", return_token_type_ids=False)))
"""
CASES = {
    "ResNet-18 on PyTorch, 500 pictures": ("resnet18", "timm/resnet18.a1_in1k", "pytorch", "pictures", PICTURES),
    "MiniLM on ONNX Runtime, 2,000 sentences": (MINILM, MINILM, "onnx", "lines.txt", TEXTS),
}


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def turns(count, model, repo, framework, data, script):
    settings = {"model": model, "framework": framework, "batch_size": 1, "threads": 1}
    file = api.run(**settings, data=data, max_samples=2, rounds=1, iterations=1).results[0].model_file
    (cell,) = make_plan(make_request(settings | {"data": data}, None), installed_backends()).cells
    log_dir(Path(), "run").mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-c", script, hub.fetch(repo, "hub"), file or ""]
    for _ in range(count):
        for kind in ("scores", "data"):
            shutil.rmtree(Path("cache", kind))
        with Launcher(Path()) as launcher:
            bench = CellRunner(launcher, Path(), "run")
            assert not list(bench.prepare([cell]))
        with Launcher(Path()) as bench.launcher:  # a new one, so that scoring pays for its imports too
            ours = seconds(lambda bench=bench: bench.score(cell, None, lambda *_: None))
        yield ours, seconds(lambda: subprocess.run(command, check=True, capture_output=True))


if __name__ == "__main__":
    import labelled_data

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(runtime_settings() | {"VERIBENCH_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1"})
        labelled_data.fashion_folder("clothes", 500)
        Path("pictures").mkdir()
        for picture in list(Path("clothes").glob("*/*")):  # without their labels, which are not ImageNet's
            picture.rename(Path("pictures", picture.name))
        Path("lines.txt").write_text("\n".join(text for text, _ in labelled_data.reviews()[:2000]))
        for name, case in CASES.items():
            pairs = list(turns(int(sys.argv[1]) if sys.argv[1:] else 3, *case))
            ours, bare = map(median, zip(*pairs, strict=True))
            print(f"{name}: {ours:.1f} s against {bare:.1f} s; median ratio {median(a / b for a, b in pairs):.2f}")
