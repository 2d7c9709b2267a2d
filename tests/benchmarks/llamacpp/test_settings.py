"""llama.cpp's settings as axes: how they are planned, passed on and read back."""

import sys

from veribench.benchmarks.llamacpp import drafting
from veribench.benchmarks.llamacpp.arguments import scoring_arguments, server_arguments
from veribench.benchmarks.llamacpp.inspection import settings_in_log, without_draft_model
from veribench.benchmarks.llamacpp.quantization import exported_name
from veribench.benchmarks.llamacpp.text_generation import LlamaCppGeneration, _with_file_names
from veribench.core.common.errors import Failure, Skip, UsageError
from veribench.core.schema import Ran, Result, Spec
from veribench.utils.models.user_files import files_in_server_args
from veribench.utils.options.script_args import join_words
from veribench.utils.reports.reproduce import reproduce_flags
from veribench.utils.reports.serving import load_curves

import pytest

from helpers import plan


@pytest.fixture
def cells(tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF" + bytes(100))
    return lambda *words: plan(["--model", "m.gguf", "--llama-server", sys.executable, *words]).cells


def endings(cells):
    return [cell.id.partition("/eager/")[2] for cell in cells]


def test_the_plain_cell_keeps_its_id_and_each_setting_adds_to_it(cells):
    assert endings(cells()) == endings(cells("--kv_cache", "f16", "--server-args", "")) == ["native/auto/b1"]
    assert endings(cells("--precision", "fp16", "bf16", "Q4_K_M", "--kv_cache", "q8_0", "--micro_batch", 64)) == [
        "native/auto/b1/kv_cache=q8_0/micro_batch=64",
        "q4_k_m/auto/b1/kv_cache=q8_0/micro_batch=64",
    ]
    assert endings(cells("--server-args", "--cpu_moe  -md '/home/some one/small.gguf'")) == [
        "native/auto/b1/server_args=--cpu-moe -md small.gguf"
    ]
    assert cells("--server-args", "--lora-scaled /a/x.gguf:0.5,/b/y.gguf:1")[0].id.endswith(" x.gguf:0.5,y.gguf:1")


def test_an_exported_command_names_every_file_without_its_folder(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("x.gguf", "y.gguf", "chat.jinja"):
        (tmp_path / "in" / name).touch()
    words = ["--lora-scaled", f"in/x.gguf:0.5,{tmp_path}/in/y.gguf:1", "--chat-template-file", "in/chat.jinja"]
    assert list(map(_with_file_names, words))[1::2] == ["x.gguf:0.5,y.gguf:1", "chat.jinja"]
    assert [file.name for file in files_in_server_args(Spec(server_args=join_words(words)))] == [
        "x.gguf",
        "y.gguf",
        "chat.jinja",
    ]


def test_a_config_gives_the_same_cells_as_flags(cells, tmp_path):
    (tmp_path / "c.yaml").write_text("flash_attention: [on, off]\nkv_cache: f16, q8_0\nserver_args: -ts 3,1\n")
    flags = ["--flash_attention", "on", "off", "--kv_cache", "f16", "q8_0", "--server-args", "-ts 3,1"]
    assert endings(cells("--config", "c.yaml")) == endings(cells(*flags))
    assert len(cells(*flags)) == 4


def test_the_command_that_measures_a_cell_again_gives_that_cell(cells):
    (cell,) = cells("--precision", "q4_0", "--kv_cache", "q4_0", "--flash_attention", "on", "--server-args", "-cmoe")
    result = Result(id=cell.id, status="PASS", spec=cell.spec, **cell.spec.axes())
    assert [again.spec for again in plan(reproduce_flags(result)).cells] == [cell.spec]


def test_the_reference_is_the_original_file_with_default_settings(cells, tmp_path):
    (tmp_path / "t.txt").write_text("Some text.")
    words = ["--precision", "q4_0", "--kv_cache", "q4_0", "--server-args", "-cmoe", "--prompt_tokens", 512]
    (cell,) = cells(*words, "--data", "t.txt")
    assert endings([cell.reference]) == ["native/auto/b1/prompt_tokens=512/reference"]


def test_each_setting_has_a_load_curve_of_its_own(cells):
    planned = cells("--precision", "q8_0", "q4_0", "--kv_cache", "f16", "q8_0", "--concurrency", 1, 2)
    results = [Result(id=cell.id, status="PASS", spec=cell.spec, **cell.spec.axes()) for cell in planned]
    assert [[point.load for point in curve] for curve in load_curves(results)] == [["1 user", "2 users"]] * 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--server-args", "--host 0.0.0.0"], "cannot take --host: .*loopback"),
        (["--server-args", "-cmoe --api_key=x"], "cannot take --api-key"),
        (["--server-args", "-m other.gguf"], "--model chooses"),
        (["--server-args", "--gpt-oss-20b-default"], "--model chooses"),
        (["--server-args", "-hfd some/draft"], "offline"),
        (["--server-args", "--log-disable"], "log"),
        (["--server-args", "--grammar x"], "could not be checked"),
        (["--server-args", "-fa on"], "give --flash_attention"),
        (["--server-args", "-ctk q8_0", "--kv_cache", "q4_0"], "--kv_cache sets that too"),
        (["--server-args", "-sm row", "--device", "cpu"], "--device sets that too"),
        (["--server-args", "-b 64", "--batch_size", 2], "prefill together"),
        (["--server-args", "draft.gguf"], "must start with a flag"),
        (["--server-args", "-md 'a"], "no closing quotation"),
        (["--kv_cache", "q3"], "f16"),
        (["--precision", "fp16"], "--precision applies to no cell"),
    ],
)
def test_misleading_settings_are_refused(cells, words, message):
    with pytest.raises(UsageError, match=message):
        cells(*words)


def test_the_users_sizes_replace_ours_on_the_server_and_do_not_reach_the_scoring():
    spec = Spec(server_args="-c 4096 --seed -1 --spec-default --lora a.gguf")
    ours = {"--parallel": 1, "--ctx-size": 512}
    assert " ".join(server_arguments(spec, ours)) == "--parallel 1 -c 4096 --seed -1 --spec-default --lora a.gguf"
    assert scoring_arguments(spec, {"-c", "--seed", "--lora"}) == ["--seed", "-1", "--lora", "a.gguf"]


def test_settings_are_read_from_the_main_models_last_context():
    def context(micro_batch, keys, flash):
        return (
            f"n_ubatch      = {micro_batch}\nflash_attn    = auto\nK ({keys}):  2.99 MiB, V (f16):  5.62 MiB\n"
            f"Flash Attention was auto, set to {flash}\n"
        )

    log = context(512, "f16", "enabled") + context(256, "q8_0", "disabled")
    log += "loading draft model 'd.gguf'\n" + context(64, "f16", "enabled")
    wanted = {"kv_cache": "q8_0/f16", "flash_attention": "off", "micro_batch": 256}
    assert settings_in_log(without_draft_model(log)) == wanted
    assert settings_in_log("") == dict.fromkeys(wanted)


def test_a_setting_that_the_server_overrules_is_a_skip():
    harness = LlamaCppGeneration(Spec(flash_attention="on"), None)
    with pytest.raises(Skip, match="--flash_attention on, and used off"):
        harness._check_settings(Ran(flash_attention="off"))


def test_a_reply_is_a_repeat_if_most_of_it_came_before():
    story, other = (" ".join(f"{letter}{number}" for number in range(40)) for letter in "ab")
    history = drafting.ReplyHistory()
    replies = [story, story[:30] + other, f"Well, {story}", "Too short.", "Too short."]
    assert list(map(history.add, replies)) == [False, False, True, False, False]


def test_a_drafting_server_that_always_writes_the_same_is_not_timed():
    class Parrot:
        def json(self, route, request):
            return {"tokens": [len(word) for word in request["content"].split()]}

        def stream(self, route, request):
            yield from ({"content": f" word{number}"} for number in range(12))
            yield {"stop": True, "timings": {"prompt_n": 128, "prompt_ms": 1, "predicted_n": 12, "predicted_ms": 1}}

    harness = LlamaCppGeneration(Spec(use_case="text_generation"), None)
    harness._client, harness.is_drafting = Parrot(), True
    harness.sample(Parrot(), [[]])
    with pytest.raises(Failure, match="replies that repeat earlier ones"):
        harness.sample(Parrot(), [[]])


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("Qwen3-1.7B-BF16.gguf", "Qwen3-1.7B-Q4_0.gguf"),
        ("big.f16-00001-of-00003.gguf", "big-Q4_0.gguf"),
        ("mine.gguf", "mine-Q4_0.gguf"),
    ],
)
def test_the_exported_file_is_named_for_its_type(source, name, tmp_path):
    assert exported_name(tmp_path / source, "q4_0") == name
