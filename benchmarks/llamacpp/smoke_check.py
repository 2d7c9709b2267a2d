"""Checks for --doctor that llama-server computes, by generating one token with a tiny random model."""

import contextlib
import tempfile
from pathlib import Path

from veribench.benchmarks.llamacpp.inspection import weight_placement
from veribench.benchmarks.llamacpp.server import start_server
from veribench.core.common.errors import Failure

import gguf
import numpy as np

WIDTH = 64
TIMEOUT_S = 60


def generate_one_token(program: str) -> str:
    """Generate one token on the llama-server at `program`, and return the devices that held the model."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        _write_model(model := Path(folder) / "tiny.gguf")
        server, client = start_server([program, "--model", str(model), "--verbosity", "4"], TIMEOUT_S)
        stack.callback(server.stop)
        reply = client.json("/completion", {"prompt": [1, 3], "n_predict": 1, "grammar": 'root ::= "a"'})
        if reply.get("tokens_predicted") != 1:
            raise Failure(f"it wrote no token: {str(reply)[:100]}")
        return ", ".join(weight_placement(server.log.read_text(errors="replace"))[0] or ["unknown"])


def _write_model(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256])
    products = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(tokens), WIDTH)}
    shapes |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (WIDTH,))
    shapes |= {f"blk.0.{name}": (WIDTH, WIDTH) for name in products}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.random.default_rng(0).standard_normal(shape, np.float32) / 10)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
