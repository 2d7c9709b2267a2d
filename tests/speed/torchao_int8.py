"""Veribench's int8 on PyTorch, from torch.ao.quantization, beside torchao's: speed in turns, and error against fp32.

python tests/speed/torchao_int8.py

Dynamic int8 is tried on DistilBERT with review sentences, and static int8 on ResNet-18 with Fashion-MNIST images.
"""

import copy
import sys
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent))

from veribench.benchmarks.pytorch.conversions import CONVERSIONS, Quantization, default_recipe

import timm
import torch
import torchao.quantization
import transformers
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer

from labelled_data import fashion, reviews

TURNS, BATCHES, BATCH_SIZE = 15, 16, 8
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def ours(precision, model, calibration=()):
    quantization = Quantization(default_recipe(), ([batch] for batch in calibration), None)
    return CONVERSIONS[precision](copy.deepcopy(model), quantization)


def dynamic_models():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT, return_dict=False).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    tokens = torch.tensor(tokenizer(" ".join(text for text, _ in reviews()[:800]), verbose=False)["input_ids"])
    batches = tokens[: BATCHES * BATCH_SIZE * 64].view(BATCHES, BATCH_SIZE, 64)
    batches[..., 0], batches[..., -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    theirs = copy.deepcopy(model)
    torchao.quantization.quantize_(theirs, torchao.quantization.Int8DynamicActivationInt8WeightConfig())
    return model, ours("int8_dynamic", model), theirs, list(batches)


def static_models():
    # torchao cannot annotate torchvision's ResNet, whose blocks call one ReLU module twice.
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    images = torch.tensor(fashion()[0][: 2 * BATCHES * BATCH_SIZE]).float()[:, None].expand(-1, 3, -1, -1)
    batches = torch.nn.functional.interpolate((images / 255 - 0.45) / 0.225, 224, mode="bilinear").split(BATCH_SIZE)
    calibration, batches = batches[:BATCHES], batches[BATCHES:]
    quantizer = x86_inductor_quantizer.X86InductorQuantizer()
    quantizer.set_global(x86_inductor_quantizer.get_default_x86_inductor_quantization_config())
    observed = quantize_pt2e.prepare_pt2e(torch.export.export(copy.deepcopy(model), batches[:1]).module(), quantizer)
    for batch in calibration:
        observed(batch)
    return model, ours("int8", model, calibration), quantize_pt2e.convert_pt2e(observed), batches


def outputs(model, batches):
    return torch.cat([output[0] if isinstance(output, tuple) else output for output in map(model, batches)])


def compare(title, original, current, theirs, batches):
    models = {"fp32": original, "torch.ao": current, "torchao": theirs}
    models |= {f"{name}, compiled": torch.compile(models[name]) for name in ("torch.ao", "torchao")}
    answers = {name: outputs(model, batches) for name, model in models.items()}
    seconds = {name: [] for name in models}
    for _ in range(TURNS):
        for name, model in models.items():
            started = time.perf_counter()
            model(batches[0])
            seconds[name].append(time.perf_counter() - started)
    for name, answer in answers.items():
        speed = median(first / second for first, second in zip(seconds["fp32"], seconds[name], strict=True))
        error = (answer - answers["fp32"]).norm() / answers["fp32"].norm()
        print(f"{title}, {name}: {speed:.2f} times fp32's speed, relative error {error:.3f}", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        compare("dynamic", *dynamic_models())
        torch._inductor.config.freezing = True  # Without it, torchao's static int8 is only simulated in fp32.
        compare("static", *static_models())
