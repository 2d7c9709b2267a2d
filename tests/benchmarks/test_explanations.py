"""The work that each runtime counts, and the layers that its profile names."""

import json

from veribench.benchmarks.base.gguf_work import BITS, GgufSizes
from veribench.benchmarks.onnx.layer_names import layer_in_name
from veribench.core.schema import Ran

import pytest

from helpers import BRIEF, CPU, SCRIPTS
from labelled_data import fashion_classifier, fashion_folder

MODELS = SCRIPTS / "explained_models.py"
RUNTIMES = ["--framework", "pytorch", "onnx", "openvino"]


@pytest.mark.model
def test_resnet_has_its_published_flops_and_its_own_layer_names_on_every_runtime(bench):
    import torchvision

    words = ["--model", "resnet18", "--weights", "random", "--precision", "fp32", "--batch_size", 2, "--profile"]
    outcome = bench(*words, *RUNTIMES, *CPU)
    modules = dict(torchvision.models.resnet18().named_modules())
    convolutions = {name for name, module in modules.items() if type(module).__name__ == "Conv2d"}
    for result in outcome.passed():
        assert result["metrics"]["gflop_per_sample"] == pytest.approx(2 * 1.814, rel=0.001)
        assert result["work"][0]["gb"] > 4 * 11_689_512 / 1e9
        profile = result["profile"]
        layers = {layer["name"]: layer for layer in profile["layers"]}
        assert convolutions <= layers.keys() <= {*modules, "(top level)", "(framework overhead)"}
        assert ("layer1.0.bn1" in layers["layer1.0.conv1"].get("fused", [])) == (result["framework"] != "pytorch")
        for rows in (profile["layers"], profile["operators"]):
            assert sum(row["ms"] for row in rows) == pytest.approx(profile["compute_ms"], rel=0.01)
    assert outcome.out.count("where the time differs") == 2


@pytest.mark.model
def test_attention_is_counted_on_every_runtime(bench):
    """The sequence is as long as a head is wide, where the shapes alone do not show which product is which."""
    words = ["--model", f"{MODELS}:encoder", "--shape", "2,16,32", "--batch-axis", 0]
    wanted = 2 * 16 * (4 * 32 * 32 + 2 * 16 * 32 + 2 * 32 * 64) / 1e9
    assert [each["metrics"]["gflop_per_sample"] for each in bench(*words, *RUNTIMES, *CPU).passed()] == pytest.approx(
        [wanted] * 3
    )


@pytest.mark.model
def test_layers_that_runtimes_pad_transpose_or_rename_are_counted_and_named(bench):
    words = ["--model", f"{MODELS}:Awkward", "--shape", "2,3,12,12", "--batch-axis", 0, "--profile"]
    at_each_step = 20 * 27 + 24 * 20 + 2 * 4 * 8 * (24 + 8 + 16 + 8) + 3 * 8 * (16 + 8) + 24 * 24
    wanted = 2 * (100 * at_each_step + 3 * 144 * 5 * 16) / 1e9
    for result in bench(*words, *RUNTIMES, *CPU).passed():
        assert result["metrics"]["gflop_per_sample"] == pytest.approx(wanted), result["id"]
        assert {"stem", "mix", "norm", "lstm", "gru"} <= {layer["name"] for layer in result["profile"]["layers"]}


@pytest.mark.model
def test_onnx_nodes_without_names_are_profiled_by_their_outputs(bench):
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper, save

    weights = numpy_helper.from_array(np.eye(64, dtype=np.float32))
    nodes = [
        helper.make_node("Constant", [], ["weights"], value=weights),
        helper.make_node("MatMul", ["x", "weights"], ["hidden"]),
        helper.make_node("Softmax", ["hidden"], ["y"]),
    ]
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 64])] for name in "xy")
    graph = helper.make_graph(nodes, "unnamed", x, y)
    save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), "unnamed.onnx")
    (result,) = bench("--model", "unnamed.onnx", "--framework", "onnx", "--profile", *CPU).passed()
    assert [layer["name"] for layer in result["profile"]["layers"]][:2] == ["hidden", "y"]


@pytest.mark.model
def test_onnx_counts_a_past_cache_and_a_broadcast_transpose_and_times_a_branch_once():
    from veribench.benchmarks.onnx.inspection import profiled_runs
    from veribench.core.schema import Spec

    import numpy as np
    import onnx

    def executed(graph, **shapes):
        inputs = ", ".join(f"float{shape} {name}" for name, shape in shapes.items())
        header = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
        onnx.save(onnx.parser.parse_model(f"{header} graph ({inputs}) => {graph}"), "model.onnx")
        rows = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        return profiled_runs("model.onnx", Spec(device="cpu"), rows, {}, range(1))[0]

    attention = """(float[1,1,64] y, float[1,4,512,16] keys, float[1,4,512,16] values)
        { y, keys, values = com.microsoft.MultiHeadAttention<num_heads = 4>(x, x, x, , , , past, past) }"""
    assert executed(attention, x=[1, 1, 64], past=[1, 4, 511, 16])[0][0]["work"] == 2 * 64 * 512
    product = "(float[64,32,16] y) { turned = Transpose<perm = [0, 2, 1]>(a) y = MatMul(turned, b) }"
    assert sum(node["work"] for node in executed(product, a=[1, 64, 32], b=[64, 64, 16])[0]) == 64 * 32 * 16 * 64
    branch = """(float[256,256] y) { top = ReduceMax<keepdims = 0>(x) yes = Cast<to = 9>(top) [choice] y = If(yes)
        <then_branch = a () => (float[256,256] square) { square = MatMul(x, x) },
         else_branch = b () => (float[256,256] same) { same = Identity(x) }> }"""
    nodes, call_ms = executed(branch, x=[256, 256])
    assert [node["outermost"] for node in nodes if node["operator"] in ("MatMul", "If")] == ["choice"] * 2
    assert sum(node["ms"] for node in nodes) <= call_ms


@pytest.mark.model
def test_pytorch_counts_quantized_in_place_and_pooled_layers():
    from veribench.core.worker.torch_counter import WorkCounter

    import torch
    from torch import nn
    from torch.ao.nn import quantized

    def work(layer, *inputs):
        with torch.inference_mode(), WorkCounter() as counter:
            layer(*inputs)
        return counter.work()

    lstm = quantized.dynamic.LSTM(24, 8, 2, bidirectional=True)
    assert work(lstm, torch.ones(5, 2, 24)).gflop == {"int8": 2 * 10 * 2 * 4 * 8 * (24 + 8 + 16 + 8) / 1e9}
    integers = torch.quantize_per_tensor(torch.ones(1, 4, 5, 5), 1, 0, torch.quint8)
    assert work(quantized.ConvTranspose2d(4, 6, 2, 2), integers).gflop == {"int8": 2 * 100 * 6 * 4 / 1e9}
    depthwise, image = nn.Conv2d(8, 8, 3, groups=8), torch.ones(1, 8, 5, 5, requires_grad=True)
    with WorkCounter() as counter:
        depthwise(image).sum().backward()
    assert counter.work().gflop == {"fp32": 3 * 2 * 72 * 9 / 1e9}
    assert work(torch.ones(2, 4).addmm_, torch.ones(2, 3), torch.ones(3, 4)).gflop == {"fp32": 2 * 24 / 1e9}
    assert 4 * 6 * 8 <= 1e9 * work(nn.EmbeddingBag(10_000, 8), torch.ones(2, 3, dtype=torch.long)).gb < 400


@pytest.mark.model
def test_the_preprocessing_of_texts_includes_tokenizing_them(monkeypatch):
    from veribench.benchmarks.samples import encoders

    texts = []

    def tokenizer(text, **_):
        texts.append(text)
        return {"input_ids": [1], "attention_mask": [1]}

    monkeypatch.setattr(encoders, "load_tokenizer", lambda *_: tokenizer)
    settings = {"prompt": "", "lowercase": False, "most_tokens": 8, "padding_side": "right", "pad_token_id": 0}
    encoder = encoders.TextEncoder(".", settings, ["input_ids"])
    encoder.length("read before")
    encoder.encode_afresh(["read before"])
    assert texts == ["read before"] * 2


@pytest.mark.model
def test_the_ceilings_are_really_measured_and_a_tiny_model_is_all_overhead(bench):
    words = ["--model", f"{MODELS}:tiny", "--shape", "1,8", *CPU]
    (result,) = bench(*words, env={"VERIBENCH_CACHE": bench.cwd / "cache"}).passed()
    ceilings = result["ceilings"]
    assert (result["bound"], {"fp32", "int8"} <= ceilings["gflops"].keys()) == ("overhead", True)
    assert (result["work"][0]["gb"], result["metrics"]["cpu_time_ms"] > 0) == (4 * (88 + 16 + 28) / 1e9, True)
    assert len(list(bench.cwd.glob("cache/ceilings/*"))) == (0 if ceilings.get("was_busy") else 1)


@pytest.mark.model
def test_live_pairs_name_the_layer_that_became_costlier(compare):
    side = f"--model {MODELS}:stack --shape 64,128 --batch-axis 0 --iterations 20 --warmup 2"
    words = ["--baseline", side, "--candidate", f"{side} --set kwargs.costly=7 kwargs.factor=200", "--profile"]
    (cell,) = json.loads(compare(*words, "--format", "json").out)["cells"]
    assert (cell["verdict"], cell["layers"][0]["name"]) == ("slower", "blocks.7")
    assert "the parameters went from 655,360 to 7,176,192 (+995.0%)" in cell["notes"]


@pytest.mark.model
def test_a_profile_times_the_decoding_and_preprocessing_of_the_users_images(bench):
    fashion_classifier(model := bench.cwd / "classifier", steps=40)
    (result,) = bench(
        "--model",
        model,
        "--data",
        fashion_folder("val", 40),
        "--profile",
        "--framework",
        "pytorch",
        "--batch_size",
        2,
        *BRIEF,
    ).results
    assert min(result["profile"][stage] for stage in ("decode_ms", "preprocess_ms")) > 0


@pytest.mark.model
def test_pytorch_leaves_out_what_it_cannot_count_and_reads_only_what_it_looks_up():
    from veribench.core.worker.torch_counter import WorkCounter

    import torch

    table, rows, row = torch.ones(1000, 8), torch.tensor([1, 2]), torch.ones(1, 8)
    with WorkCounter() as counter:
        torch.nn.functional.embedding(rows, table) + row.expand(2, 8)
    assert counter.work().gb == (2 * 64 + 64 + 32 + 64) / 1e9
    with counter:
        torch.fft.rfft(table)
    assert counter.work() is None


@pytest.mark.model
def test_decoding_on_pytorch_reads_the_active_experts_and_the_cache():
    from veribench.benchmarks.pytorch.llm_work import count_generation

    import torch
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.MixtralConfig(
        vocab_size=100, num_key_value_heads=2, num_local_experts=8, num_experts_per_tok=2, **sizes
    )
    model = transformers.MixtralForCausalLM(config).eval()

    def count(batch_size):
        prompts = torch.ones(batch_size, 10, dtype=torch.long)
        with torch.inference_mode():
            return count_generation(
                model, lambda: model.generate(prompts, min_new_tokens=2, max_new_tokens=2), "cpu", batch_size, 20
            )

    multiplied = 2 * 32 * 32 + 2 * 32 * 16 + 8 * 32 + 2 * 3 * 32 * 64 + 100 * 32
    _, decode = count(1)
    assert decode.gb == pytest.approx(4 * (multiplied + 3 * 32 + 20 * 2 * 16) / 1e9, rel=0.002)
    assert decode.total_gflop == pytest.approx(2 * (multiplied + 2 * 11 * 32) / 1e9, rel=0.002)
    assert [work.phase for work in count(2)] == ["prefill"]


def gguf_work(batch_size=1, prompt=100, kv_cache="q8_0", **facts):
    tensors = [
        ("token_embd.weight", "F16", [64, 1000]),
        ("output.weight", "F16", [64, 1000]),
        ("blk.0.attn_q.weight", "Q8_0", [64, 64]),
        ("blk.0.ffn_up_exps.weight", "Q4_0", [64, 128, 8]),
        ("v.blk.0.attn_q.weight", "F16", [512, 512]),
    ]
    facts |= {"block_count": 1, "embedding_length": 64, "expert_count": 8, "expert_used_count": 2}
    facts |= {"attention.head_count": 4, "attention.head_count_kv": 2}
    sizes = GgufSizes.of(tensors, {"general.architecture": "a"} | {f"a.{name}": value for name, value in facts.items()})
    ran = Ran(precision="q4_0", device="cpu", kv_cache=kv_cache)
    return {work.phase: work for work in sizes.work(ran, batch_size, prompt, 20)}


def test_a_gguf_counts_its_active_experts_and_its_cache_in_their_own_types():
    prefill, decode = gguf_work().values()
    assert prefill.gflop == pytest.approx(
        {"int8": 2 * (100 * (4096 + 2 * 8192) + 64_000) / 1e9, "fp32": 2 * 128 * 100**2 / 1e9}
    )
    assert decode.gb == pytest.approx((2 * 64_000 + 4096 * 34 / 32 + 2 * 8192 * 18 / 32 + 110 * 64 * 34 / 32) / 1e9)
    assert list(gguf_work(batch_size=2)) == list(gguf_work(kv_cache=None)) == ["prefill"]
    assert list(gguf_work(prompt=1000, **{"attention.sliding_window": 64})) == []


def test_the_sizes_of_ggml_types_are_those_of_the_gguf_package():
    gguf = pytest.importorskip("gguf")
    sizes = {kind.name.lower(): 8 * size / block for kind, (block, size) in gguf.GGML_QUANT_SIZES.items()}
    assert {name: sizes[name] for name in BITS} == BITS


@pytest.mark.parametrize(
    ("node", "layer"),
    [
        ("/layer2/layer2.0/conv1/Conv", "layer2.0.conv1"),
        ("/encoder/layer.3/attention/self/query/MatMul", "encoder.layer.3.attention.self.query"),
        ("__module.layer2.0.conv1/aten::_convolution/Convolution", "layer2.0.conv1"),
        ("/Flatten", "(top level)"),
        ("dense_1", "dense_1"),
    ],
)
def test_a_layer_is_read_from_the_names_that_converters_write(node, layer):
    assert layer_in_name(node) == layer
