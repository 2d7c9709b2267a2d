"""Loopback servers that stand in for ComfyUI, which no package holds, and for servers that misbehave.

Run as main.py, it is a ComfyUI checkout.
"""

import argparse
import contextlib
import hashlib
import io
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from PIL import Image


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        # A slow answer can outlive its client and its test, and would print a traceback into a later test's output.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self._answer(None)

    def do_POST(self):
        self._answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _answer(self, body):
        self.server.fake.requests.append((urlsplit(self.path).path, body))
        self.server.fake.logins.add(self.headers["Authorization"])
        answer = self.server.fake.answer(self.path, body)
        if answer is None:
            return  # hangs up without a word
        status, content = answer if isinstance(answer, tuple) else (200, answer)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(fake, port=0):
    fake.requests, fake.logins = [], set()
    with ThreadingHTTPServer(("127.0.0.1", port), _Handler) as server:
        server.fake, fake.url = fake, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield fake
        finally:
            server.shutdown()


def _shared_length(a, b):
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class FakeOllama:
    """One token for each word of the prompt, 2 ms of prefill for each, and 10 ms for each decoding step.

    As from 0.30, it keeps every prompt, counts reused tokens as evaluated, and drafts unless it is told not to.
    """

    def __init__(self, fault=None, loaded=False, pulled=True, version="0.33.0", has_a_draft=False):
        self.fault, self.loaded, self.pulled = fault, loaded, pulled
        self.version, self.has_a_draft, self.prompts, self.loads = version, has_a_draft, [], 0

    def answer(self, path, body):
        model = {"name": "tiny:1b", "digest": "d" * 64, "size": 4 * 10**9, "size_vram": 3 * 10**9}
        if path == "/api/generate":
            return self._generate(body)
        self.pulled |= path == "/api/pull"
        tensors = [("token_embd.weight", "F16", [8, 1000]), ("output.weight", "Q6_K", [8, 10]), ("up", "Q4_K", [8, 30])]
        return {
            "/api/tags": {"models": [model] * self.pulled},
            "/api/ps": {"models": [model] * self.loaded},
            "/api/pull": {"status": "success"},
            "/api/version": {"version": self.version},
            "/api/show": {
                "tensors": [dict(zip(("name", "type", "shape"), t, strict=True)) for t in tensors],
                "model_info": {"general.architecture": "llama", "llama.context_length": 2048},
                "modelfile": "FROM blob\nDRAFT blob" if self.has_a_draft else "FROM blob",
            },
        }[path]

    def _generate(self, body):
        self.loads += not self.loaded
        self.loaded = body.get("keep_alive") != 0
        prompt, count = len(body.get("prompt", "").split()), body.get("options", {}).get("num_predict", 0)
        if not body.get("stream", True) or not prompt:
            return {"done": True, "response": "Paris Thursday five", "prompt_eval_count": prompt}
        count = {"short": 5, "one_token": 1}.get(self.fault, count)
        words = body["prompt"].split()
        reused = max((_shared_length(words, earlier) for earlier in self.prompts), default=0)
        if self.fault == "reuses_all" and self.loads > 1:
            reused = prompt
        self.prompts.append(words)
        step_ns = 10**7 // (4 if self.has_a_draft and body["options"].get("draft_num_predict", 4) else 1)
        last = {
            "done": True,
            "prompt_eval_count": prompt,
            "prompt_eval_duration": max(1, prompt - reused) * 2 * 10**6,
            "eval_count": count,
        }
        lines = [{"response": " 7", "done": False}] * count + [last | {"eval_duration": (count - 1) * step_ns}]
        if self.fault == "stall":
            time.sleep(10)
        broken = {
            "die": None,
            "rubbish": b"<html>",
            "cut": json.dumps(lines[0]).encode(),
            "error": (500, b"runner crashed"),
        }
        return broken.get(self.fault, "\n".join(map(json.dumps, lines)).encode())


class FakeComfyUi:
    """As in ComfyUI's classic cache, a node is reused if it and all its ancestors are as in the last job.

    Only what an output needs is run, and each node that runs costs COSTS on the server's clock. On a GPU, the first job
    puts 12 GB of weights outside torch's allocator, as newer releases do.
    """

    OUTPUTS = {
        "UNETLoader": ["MODEL"],
        "DualCLIPLoader": ["CLIP"],
        "VAELoader": ["VAE"],
        "PrimitiveInt": ["INT"],
        "PrimitiveString": ["STRING"],
        "StringConcatenate": ["STRING"],
        "JsonExtractString": ["STRING"],
        "ComfySwitchNode": ["COMFY_MATCHTYPE_V3"],
        **{name: ["CONDITIONING"] for name in ("CLIPTextEncode", "FluxGuidance", "ConditioningZeroOut")},
        **{name: ["LATENT"] for name in ("EmptySD3LatentImage", "KSampler", "VAEEncode")},
        "VAEDecode": ["IMAGE"],
        "EmptyImage": ["IMAGE"],
        "SaveImage": [],
        "PreviewImage": [],
    }
    COSTS = {"UNETLoader": 9000, "CLIPTextEncode": 200, "KSampler": 2500, "VAEDecode": 300}

    LAZY = {"required": {name: ["COMFY_MATCHTYPE_V3", {"lazy": True}] for name in ("on_false", "on_true")}}

    def __init__(self, fault=None, on_a_gpu=False, argv=()):
        self.fault, self.on_a_gpu, self.argv = fault, on_a_gpu, list(argv)
        self._cache, self._history, self._running = set(), {}, []

    def answer(self, path, body):
        route, _, name = urlsplit(path).path[1:].partition("/")
        match route:
            case "system_stats":
                device = {"name": "cpu", "type": "cpu", "index": None, "torch_vram_total": 10**10}
                if self.on_a_gpu:
                    in_use = 5 * 10**8 + (12 * 10**9 if self._history else 0)
                    device = {"name": "card", "type": "cuda", "index": 0, "vram_total": 24 * 10**9}
                    device |= {"vram_free": 24 * 10**9 - in_use, "torch_vram_total": 10**8, "torch_vram_free": 0}
                return {"system": {"comfyui_version": "0.3.64", "argv": self.argv}, "devices": [device]}
            case "object_info":
                return (
                    {name: {"output": self.OUTPUTS[name], "output_node": not self.OUTPUTS[name], "input": self.LAZY}}
                    if name in self.OUTPUTS
                    else {}
                )
            case "prompt":
                return self._submit(body["prompt"])
            case "history":
                return {name: self._history[name]} if name in self._history else {}
            case "view":
                return self._picture() if "filename" in parse_qs(urlsplit(path).query) else (404, b"")
            case "queue" if body is None:
                return {"queue_running": [[0, job] for job in self._running], "queue_pending": []}
        return b""

    def _picture(self):
        file = io.BytesIO()
        picture = Image.new("RGB", (16, 16)) if self.fault == "blank" else Image.linear_gradient("L")
        picture.save(file, "PNG")
        return b"no picture" if self.fault == "rubbish" else file.getvalue()

    def _submit(self, workflow):
        job = f"job{len(self.requests)}"
        errors = {
            name: {
                "errors": [{"type": "value_not_in_list", "extra_info": {"received_value": node["inputs"]["unet_name"]}}]
            }
            for name, node in workflow.items()
            if self.fault in ("no_file", "partly_valid") and node["class_type"] == "UNETLoader"
        }
        if self.fault == "no_file":
            return 400, {"error": {"type": "prompt_outputs_failed_validation"}, "node_errors": errors}
        if self.fault in ("stall", "queued"):
            self._running = [job if self.fault == "stall" else "somebody else's"]
        else:
            self._history[job] = self._execute(workflow)
        return {"prompt_id": job, "number": 0, "node_errors": errors}

    def _execute(self, workflow):
        def signature(name):
            node = workflow[name]
            inputs = {k: signature(v[0]) if isinstance(v, list) else v for k, v in node["inputs"].items()}
            return hashlib.sha256(json.dumps([node["class_type"], inputs]).encode()).hexdigest()

        def with_its_sources(name):
            inputs = workflow[name]["inputs"]
            unused = {True: "on_false", False: "on_true"}.get(inputs.get("switch"))
            sources = (value[0] for key, value in inputs.items() if isinstance(value, list) and key != unused)
            return {name}.union(*map(with_its_sources, sources))

        needed = with_its_sources("output")
        cached = [name for name in workflow if signature(name) in self._cache]
        self._cache = set() if self.fault == "cache_none" else set(map(signature, needed))
        took = sum(self.COSTS.get(workflow[name]["class_type"], 0) for name in needed if name not in cached)
        end = ["execution_success", {"timestamp": 10**12 + took}]
        if self.fault == "oom":
            end = [
                "execution_error",
                {
                    "node_type": "KSampler",
                    "exception_type": "torch.OutOfMemoryError",
                    "exception_message": "Allocation on device",
                },
            ]
        count = max(node["inputs"].get("batch_size", 1) for node in workflow.values())
        images = [{"filename": f"{n}.png", "subfolder": "", "type": "temp"} for n in range(count)]
        messages = [["execution_start", {"timestamp": 10**12}], ["execution_cached", {"nodes": cached}], end]
        return {"outputs": {"output": {"images": images}}, "status": {"messages": messages}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in ("--port", "--listen", "--cuda-device", "--temp-directory", "--database-url"):
        parser.add_argument(flag)
    is_the_newest = Path("newest").exists()
    for flag in ["--cpu", "--cache-classic", "--disable-api-nodes", "--disable-all-custom-nodes"]:
        parser.add_argument(flag, action="store_true")
    for flag in ["--offline", "--disable-assets"] if is_the_newest else []:
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()
    if is_the_newest and not (args.disable_assets or args.database_url):
        sys.exit("ASSETS_STARTUP_FAILED: in_use")  # by the user's own server
    card = args.cuda_device or os.environ.get("CUDA_VISIBLE_DEVICES")
    Path("started.json").write_text(json.dumps({"pid": os.getpid(), "flags": sys.argv, "card": card}))
    with serving(FakeComfyUi(on_a_gpu=not args.cpu), int(args.port)):
        time.sleep(600)
