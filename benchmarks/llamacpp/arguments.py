"""Turns a cell's settings into arguments for llama.cpp's programs, and refuses --server-args that would mislead."""

import re
from collections.abc import Container
from typing import Any

from veribench.core.common.errors import UsageError
from veribench.core.schema import Spec
from veribench.utils.options.script_args import split_words

FLAG = re.compile(r"--?[A-Za-z][\w.-]*")  # A negative number is a value.
CONTEXT_FLAGS = "-c|--ctx-size"
BATCH_FLAGS = "-b|--batch-size"
# The flags that --server-args never takes, each as a regular expression with the reason.
REFUSED_FLAGS = {
    "--host|--port|--reuse-port|--api-.*|--ssl-.*|--path|--media-path|--tools|--.*mcp.*": (
        "Veribench keeps the server on loopback, behind a key of its own"
    ),
    "-m|--model|--models-.*|--(?!spec-).*-(default|spec)": "--model chooses the model",
    "-mu|-mmu|-dr|-hf.*|--.*-url|--docker-repo|--hf-.*|--.*-hf": "the server runs offline, so give the path of a file",
    "-v|-lv|--verbos.*|--(no-)?log-.*": "Veribench reads what really ran from the server's log",
    "-n|--(n-)?predict|-r|--reverse-prompt": "--max_tokens sets the length of a reply",
    "-l|--logit-bias|--grammar.*|-jf?|--json-schema.*": "it dictates the reply, so the answer could not be checked",
    "-lcd|--lookup-cache-dynamic": "it would let a round draft from the replies of earlier rounds",
    "--context-shift": "it lets the server drop a part of the context",
    "--lora-init-without-apply": "scoring would apply an adapter that the server does not",
    "--embeddings?|--rerank(ing)?|-h|--help|--usage|--version|--list-devices": "the server would not generate text",
    "-t|--threads": "give --threads instead",
    "-np|--parallel": "give --batch_size instead, or --slots for a load",
    "-ngl|--(n-)?gpu-layers": "give --gpu_layers instead",
    "-fa|--flash-attn": "give --flash_attention instead",
    "-ub|--ubatch-size": "give --micro_batch instead",
}


def user_arguments(spec: Spec) -> list[list[str]]:
    """Return each flag of --server-args with its values. Raise UsageError if they do not start with a flag."""
    groups: list[list[str]] = []
    for word in split_words(spec.server_args or "", "--server-args"):
        flag, equals, value = word.partition("=")
        if FLAG.fullmatch(flag):  # llama.cpp reads an underscore as a hyphen, and knows no `--flag=value`.
            groups.append([flag.replace("_", "-"), *([value] if equals else [])])
        elif groups:
            groups[-1].append(word)
        else:
            raise UsageError(f"--server-args must start with a flag of llama-server, and {word!r} is none.")
    return groups


def check_user_arguments(spec: Spec) -> None:
    """Raise UsageError if --server-args would move the server, defeat a check or contradict another setting."""
    refused = dict(REFUSED_FLAGS)
    if spec.kv_cache != "f16":
        refused["-ct[kv]|--cache-type-[kv]"] = "--kv_cache sets that too"
    if spec.device != "auto":
        refused["-dev|--device|-sm|--split-mode|-mg|--main-gpu|-ts|--tensor-split|--rpc"] = "--device sets that too"
    if not spec.is_load_test and (spec.batch_size or 1) > 1:
        refused[BATCH_FLAGS] = "all the sequences of a batch must finish their prefill together"
    for flag, *_ in user_arguments(spec):
        for pattern, reason in refused.items():
            if re.fullmatch(pattern, flag):
                raise UsageError(f"--server-args cannot take {flag}: {reason}.")


def model_arguments(spec: Spec, file: str, threads: int) -> list[str]:
    """Return the arguments that load the file with the cell's settings, which the server and the scoring share."""
    flags: dict[str, Any] = {"--model": file, "--threads": threads}
    if spec.device == "cpu":
        flags |= {"--device": "none", "--gpu-layers": 0}
    elif "gpu_layers" in spec.params:
        flags["--gpu-layers"] = spec.params["gpu_layers"]
    if spec.device not in ("cpu", "auto"):
        flags |= {"--split-mode": "none", "--main-gpu": spec.device_index}
    if spec.kv_cache != "f16":
        flags |= dict.fromkeys(["--cache-type-k", "--cache-type-v"], spec.kv_cache)
    if spec.flash_attention:
        flags["--flash-attn"] = spec.flash_attention
    if spec.micro_batch:
        flags["--ubatch-size"] = spec.micro_batch
    return as_arguments(flags)


def server_arguments(spec: Spec, defaults: dict[str, Any]) -> list[str]:
    """Return --server-args, after those of the `defaults` that they do not replace."""
    groups = user_arguments(spec)
    given = [flags for flags in (CONTEXT_FLAGS, BATCH_FLAGS) if any(re.fullmatch(flags, group[0]) for group in groups)]
    kept = {flag: value for flag, value in defaults.items() if not any(re.fullmatch(flags, flag) for flags in given)}
    return [*as_arguments(kept), *(word for group in groups for word in group)]


def scoring_arguments(spec: Spec, known_flags: Container[str]) -> list[str]:
    """Return those of --server-args that llama-perplexity knows, except the sizes that its windows decide."""
    sizes = f"{CONTEXT_FLAGS}|{BATCH_FLAGS}"
    groups = (group for group in user_arguments(spec) if group[0] in known_flags and not re.fullmatch(sizes, group[0]))
    return [word for group in groups for word in group]


def as_arguments(flags: dict[str, Any]) -> list[str]:
    """Return each flag followed by its value."""
    return [str(word) for flag in flags.items() for word in flag]
