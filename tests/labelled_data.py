"""Public data that people have labelled, laid out as users keep theirs. .ci/run installs it.

Fashion-MNIST is by Zalando Research. The review sentences were rated for Hutto and Gilbert's VADER paper (2014).
The clips are LibriVox recordings, from CMU PocketSphinx's test data.
"""

import csv
import gzip
import json
import re
import shutil
import tarfile
from pathlib import Path

from veribench.utils.datasets.sampling import RowIndex, open_source

import numpy as np
from PIL import Image

from helpers import ROOT, lacking

FASHION = Path("/usr/share/datasets/fashion-mnist")
LIBRIVOX = Path("/usr/share/pocketsphinx/test/data/librivox")
CLOTHES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def _there(path):
    if not path.exists():
        lacking(f"{path} is missing (docs/development.md says how to install the labelled data)")
    return path


def fashion(part="t10k"):
    images, labels = (
        gzip.decompress(_there(FASHION / f"{part}-{name}-ubyte.gz").read_bytes())
        for name in ("images-idx3", "labels-idx1")
    )
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def fashion_folder(folder, count):
    for number, (image, label) in enumerate(zip(*(each[:count] for each in fashion()), strict=True)):
        (subfolder := Path(folder) / CLOTHES[label].replace("/", "_")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(subfolder / f"{number}.png")
    return folder


def fashion_classifier(folder, steps=300):
    """A small ResNet of one channel, trained here and saved as transformers saves it."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"num_channels": 1, "embedding_size": 32, "hidden_sizes": [32, 64], "depths": [1, 1], "layer_type": "basic"}
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(id2label=dict(enumerate(CLOTHES)), **sizes)
    )
    images, labels = map(torch.tensor, fashion("train"))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for rows in torch.randint(len(images), (steps, 64)):
        model(images[rows, None] / 127.5 - 1, labels=labels[rows].long()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.eval().save_pretrained(folder)
    settings = {"size": {"height": 28, "width": 28}, "image_mean": [0.5], "image_std": [0.5]}
    transformers.ViTImageProcessor(**settings).save_pretrained(folder)
    return model


def reviews():
    """Each sentence that its raters found clearly good or bad, with that word."""
    with tarfile.open(_there(ROOT / ".venv" / "data" / "vaderSentiment-3.3.2.tar.gz")) as source:
        inner = source.extractfile("vaderSentiment-3.3.2/additional_resources/hutto_ICWSM_2014.tar.gz")
        with tarfile.open(fileobj=inner) as ratings:
            text = ratings.extractfile("hutto_ICWSM_2014/amazonReviewSnippets_GroundTruth.txt").read().decode()
    rows = (line.split("\t") for line in text.splitlines())
    return [
        (sentence.strip(), "positive" if float(rating) > 0 else "negative")
        for _, rating, sentence in rows
        if abs(float(rating)) >= 0.5
    ]


def save_table(path, rows, header=("text", "label"), encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def clips(folder):
    """Copies them, and returns each one's file name and transcript."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    found = re.findall(r"<s> (.*) </s> \((.*)\)", _there(LIBRIVOX / "transcription").read_text())
    return [(Path(shutil.copy(LIBRIVOX / f"{name}.wav", folder)).name, said.strip()) for said, name in found]


def drawn(path, samples=2000, held_out=False, columns=None):
    """Return the description of a draw from the data, and its rows."""
    source = open_source(str(path), columns)
    return RowIndex(source, source.answers).draw(samples, held_out)


def save_text(path, text, encoding="utf-8"):
    Path(path).write_bytes(text.encode(encoding))
    return path


def coco_map(labels, predictions):
    """Return pycocotools' mAP 50-95 and mAP 50 in percent, run as its own demo does on a file and a list of results."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(str(labels))
    evaluation = COCOeval(truth, truth.loadRes(predictions), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return tuple(100 * evaluation.stats[:2])


def save_coco(path, images, boxes, names):
    """Save COCO JSON. An image is (name, width, height), and a box is (image's index, class, bbox, iscrowd)."""
    annotations = [
        {"id": n, "image_id": image, "category_id": label, "bbox": bbox, "area": bbox[2] * bbox[3], "iscrowd": crowd}
        for n, (image, label, bbox, crowd) in enumerate(boxes, start=1)
    ]
    contents = {
        "info": {},
        "images": [{"id": n, "file_name": name, "width": w, "height": h} for n, (name, w, h) in enumerate(images)],
        "annotations": annotations,
        "categories": [{"id": label, "name": name} for label, name in names.items()],
    }
    Path(path).parent.mkdir(exist_ok=True)
    return save_text(path, json.dumps(contents))
