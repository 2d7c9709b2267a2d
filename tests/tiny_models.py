"""Small real models, built on the spot, for workloads whose usual weights are large or out of reach.

python tests/tiny_models.py pipeline|detector|language|files FOLDER
"""

import gc
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from veribench.core.common.cache import cached_folder
from veribench.core.process.environment import runtime_settings
from veribench.utils.config import texts
from veribench.utils.models.downloads import reference_photo


def built(kind):
    """Once for all tests, in a process of its own."""
    return cached_folder(
        "tiny", kind, lambda folder: subprocess.run([sys.executable, __file__, kind, folder], check=True)
    )


def save_product(path, weights, **options):
    """An ONNX file of y = x @ weights, with a free batch."""
    import numpy as np
    import onnx
    from onnx import helper

    def rows(name, width):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])

    matrix = onnx.numpy_helper.from_array(np.asarray(weights, np.float32), "w")
    nodes = [helper.make_node("Constant", [], ["w"], value=matrix), helper.make_node("MatMul", ["x", "w"], ["y"])]
    graph = helper.make_graph(nodes, "product", [rows("x", len(weights))], [rows("y", len(weights[0]))])
    path.parent.mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path, **options)
    return path


def pipeline(folder):
    import diffusers
    import torch
    import transformers

    torch.manual_seed(0)
    letters = [chr(code) for code in range(ord("a"), ord("z") + 1)]
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    (folder / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    text = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
    special = {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(
            sample_size=32,
            block_out_channels=(32, 64),
            layers_per_block=1,
            cross_attention_dim=32,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        ),
        vae=diffusers.AutoencoderKL(
            block_out_channels=(32, 32),
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
        ),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text, **special)),
        tokenizer=transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77),
        scheduler=diffusers.DDIMScheduler(clip_sample=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder / "tiny-sd")


def detector(folder):
    """YOLO11n, untrained and then trained on copies of the cat photo."""
    import matplotlib
    from PIL import Image

    settings = Path(os.environ["YOLO_CONFIG_DIR"])
    font = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"
    for place in (settings, settings / "Ultralytics"):
        place.mkdir(parents=True, exist_ok=True)
        shutil.copy(font, place / "Arial.ttf")  # or training would fetch one
    from ultralytics import YOLO

    photo = reference_photo("none")
    left, top, right, bottom = photo.box
    picture = Image.open(photo.path).convert("RGB")
    picture.thumbnail((128, 128))
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for copy in range(32):
        picture.save(folder / "images" / f"{copy}.png")
        box = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        (folder / "labels" / f"{copy}.txt").write_text(" ".join(map(str, [0, *box])))
    data = {"path": str(folder), "train": "images", "val": "images", "names": [photo.animal, "bicycle"]}
    (folder / "data.yaml").write_text(json.dumps(data))
    model = YOLO("yolo11n.yaml")
    schedule = {"epochs": 24, "batch": 4, "nbs": 4, "optimizer": "AdamW", "lr0": 0.002, "warmup_epochs": 0}
    quiet = {"plots": False, "val": False, "amp": False, "workers": 0, "verbose": False, "device": "cpu"}
    quiet["save"] = False  # Only the last epoch is then saved.
    model.train(data=folder / "data.yaml", imgsz=128, mosaic=0, project=folder, name="run", **schedule, **quiet)
    shutil.copy(folder / "run" / "weights" / "last.pt", folder / "trained.pt")
    untrained = YOLO("yolo11n.yaml")
    untrained.model.names = {index: photo.animal if index == 0 else str(index) for index in range(80)}
    untrained.save(folder / "untrained.pt")


def language(folder):
    """A Llama's settings, and a BERT that has learnt the built-in reviews."""
    import tokenizers
    import torch
    import transformers

    reviews = texts()["reviews"]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["?"])
    words.train_from_iterator([*reviews["glowing"], *reviews["damning"], texts()["language"]["passage"]], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=512)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["vocab_size"] = len(tokenizer)
    transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained(folder / "llama")

    torch.manual_seed(0)
    rng, labels = random.Random(0), {0: "POSITIVE", 1: "NEGATIVE"}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, id2label=labels))
    optimiser = torch.optim.AdamW(model.parameters(), 0.002)
    for _ in range(40):
        batch = [" ".join(rng.choices(reviews[mood], k=30)) for mood in ("glowing", "damning") * 4]
        tokens = tokenizer(batch, truncation=True, max_length=128, return_tensors="pt")["input_ids"]
        optimiser.zero_grad()
        model(tokens, labels=torch.arange(8) % 2).loss.backward()
        optimiser.step()
    model.save_pretrained(folder / "sentiment")
    for name in ("llama", "sentiment"):
        tokenizer.save_pretrained(folder / name)


def files(folder):
    """One small convolutional network, saved in every way."""
    import onnx
    import torch
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from torch import nn

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model, example = nn.Sequential(*layers, nn.Linear(32, 10)).eval(), (torch.randn(2, 3, 16, 16),)
    free = torch.export.Dim.DYNAMIC
    torch.save(model, folder / "my model, é.pt")
    torch.save(model.state_dict(), folder / "weights.pt")
    torch.save({"epoch": 3, "model": model.state_dict()}, folder / "checkpoint.pt")
    torch.jit.script(model).save(folder / "script.pt")
    torch.export.save(torch.export.export(model, example, dynamic_shapes=[{0: free}]), folder / "program.pt2")
    torch.export.save(torch.export.export(model, example), folder / "fixed.pt2")
    named = {"dynamic": {0: "N"}, "fixed": {}, "any_size": {0: "N", 2: "height", 3: "width"}}
    for name, dims in named.items():
        options = {"dynamic_shapes": [dims], "input_names": ["image"], "external_data": name == "dynamic"}
        torch.onnx.export(model, example, folder / f"{name}.onnx", verbose=False, **options)
    graph = onnx.load(folder / "dynamic.onnx")
    del graph.graph.value_info[:]
    quantize_dynamic(graph, folder / "says_fp32.onnx", weight_type=QuantType.QUInt8)
    torch.save(model.bfloat16(), folder / "says_fp32.pt")


if __name__ == "__main__":
    gc.set_threshold(50_000)  # imports and tracing would spend a fifth of their time collecting
    os.environ.update(runtime_settings())
    os.environ.pop("VERIBENCH_DATA", None)
    {"pipeline": pipeline, "detector": detector, "language": language, "files": files}[sys.argv[1]](Path(sys.argv[2]))
