"""Loopback servers that stand in for ComfyUI, which no package holds, and for servers that misbehave.

Run as main.py, it is a ComfyUI checkout.
"""

import argparse
import contextlib
import hashlib
import io
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from PIL import Image


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(None)

    def do_POST(self):
        self._answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _answer(self, body):
        self.server.fake.requests.append((urlsplit(self.path).path, body))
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
    fake.requests = []
    with ThreadingHTTPServer(("127.0.0.1", port), _Handler) as server:
        server.fake, fake.url = fake, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield fake
        finally:
            server.shutdown()


class FakeOllama:
    """One token for each word of the prompt, 2 ms of prefill for each, and 10 ms for each decoding step."""

    def __init__(self, fault=None, loaded=False, pulled=True):
        self.fault, self.loaded, self.pulled = fault, loaded, pulled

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
            "/api/version": {"version": "0.0"},
            "/api/show": {"tensors": [dict(zip(("name", "type", "shape"), t, strict=True)) for t in tensors]},
        }[path]

    def _generate(self, body):
        self.loaded = body.get("keep_alive") != 0
        prompt, count = len(body.get("prompt", "").split()), body.get("options", {}).get("num_predict", 0)
        if not body.get("stream", True) or not prompt:
            return {"done": True, "response": "Paris Thursday five", "prompt_eval_count": prompt}
        count = {"short": 5, "one_token": 1}.get(self.fault, count)
        last = {
            "done": True,
            "prompt_eval_count": prompt,
            "prompt_eval_duration": prompt * 2 * 10**6,
            "eval_count": count,
        }
        lines = [{"response": " 7", "done": False}] * count + [last | {"eval_duration": (count - 1) * 10**7}]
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

    Each node that runs costs COSTS on the server's clock.
    """

    OUTPUTS = {
        "UNETLoader": ["MODEL"],
        "DualCLIPLoader": ["CLIP"],
        "VAELoader": ["VAE"],
        "PrimitiveInt": ["INT"],
        **{name: ["CONDITIONING"] for name in ("CLIPTextEncode", "FluxGuidance", "ConditioningZeroOut")},
        **{name: ["LATENT"] for name in ("EmptySD3LatentImage", "KSampler", "VAEEncode")},
        "VAEDecode": ["IMAGE"],
        "EmptyImage": ["IMAGE"],
        "SaveImage": [],
        "PreviewImage": [],
    }
    COSTS = {"UNETLoader": 9000, "CLIPTextEncode": 200, "KSampler": 2500, "VAEDecode": 300}

    def __init__(self, fault=None):
        self.fault = fault
        self._cache, self._history, self._running = set(), {}, []

    def answer(self, path, body):
        route, _, name = urlsplit(path).path[1:].partition("/")
        match route:
            case "system_stats":
                device = {"name": "cpu", "type": "cpu", "index": None, "torch_vram_total": 10**10}
                return {"system": {"comfyui_version": "0.3.64"}, "devices": [device]}
            case "object_info":
                return (
                    {name: {"output": self.OUTPUTS[name], "output_node": not self.OUTPUTS[name]}}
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

        cached = [name for name in workflow if signature(name) in self._cache]
        self._cache = set() if self.fault == "cache_none" else set(map(signature, workflow))
        took = sum(self.COSTS.get(node["class_type"], 0) for name, node in workflow.items() if name not in cached)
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
    parser.add_argument("--port", type=int)
    args, flags = parser.parse_known_args()
    Path("started.json").write_text(json.dumps({"pid": os.getpid(), "flags": flags}))
    with serving(FakeComfyUi(), args.port):
        time.sleep(600)
