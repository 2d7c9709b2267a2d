"""The report of a comparison, as text, JSON, JUnit and a pull request comment."""

from xml.etree import ElementTree

from veribench.core.schema import Cpu, System

from helpers import strict_json
from made_up_runs import QUIET, scaled, skewed_result
from simulate import result, run


def test_every_output_format_gives_the_same_verdicts(cli):
    name = "a|<b>\x1b[0m"
    runs = [run(result(name, scaled(QUIET, factor)), result("c", QUIET), tag=f"v{factor}") for factor in (1, 2)]
    runs[1].system.libraries["torch"] = "3.0"
    shown = {}
    for format_name in ("text", "markdown", "json", "junit"):
        code, shown[format_name], _ = cli(f"v1 last --format {format_name}", *runs)
        assert code == 1
    assert "-50.0%" in shown["text"]
    assert "torch none -> 3.0" in shown["text"]
    assert r"| slower | a\|&lt;b&gt;" in shown["markdown"]
    assert [(cell["id"], cell["verdict"]) for cell in strict_json(shown["json"])["cells"]] == [
        (name, "slower"),
        ("c", "same"),
    ]
    assert [case.find("failure") is not None for case in ElementTree.fromstring(shown["junit"]).iter("testcase")] == [
        True,
        False,
    ]
    assert "\x1b" not in "".join(shown.values())


def test_the_comment_uses_readable_names_for_runs_cells_and_units(cli):
    old, new = (
        run(skewed_result(20), run_id="1", tag="v1"),
        run(skewed_result(30, memory_gb=0.3), run_id="2", commit="abcdef1234"),
    )
    code, out, _ = cli("previous last --format markdown", old, new)
    assert code == 1 and "v1 -&gt; abcdef1, threshold" in out and "onnx/custom" not in out
    assert "| slower | onnx m fp32 (unverified) cpu (unverified) b1 | frames/s | 50.0 | 33.3 |" in out
    assert "host memory is larger, from 100 MB to 300 MB. That is not gated" in out
    out = cli("v1 abcdef1 --format markdown --metric peak_host_memory_gb")[1]
    assert "| Host MB | 100 | 300 |" in out and "The gate fails: 1 larger" in out
    assert "slower" not in out and "not gated" not in out


def test_a_rise_from_zero_has_no_percentage(cli):
    old, new = (run(skewed_result(20, metrics={"misses": n}), run_id=f"1{n}") for n in (0, 3))
    code, out, _ = cli("previous last --format markdown --metric misses:lower", old, new)
    assert (code, "| from 0 |" in out, "999" in out) == (1, True, False)


def test_the_comment_says_why_the_gate_refuses(cli):
    systems = [
        System(machine=name, machine_name="EPYC", given_name=name, cpu=Cpu(cores=n)) for n, name in enumerate("ab", 1)
    ]
    code, out, _ = cli("previous last --format markdown", *(run(skewed_result(20), system=each) for each in systems))
    assert code == 2 and "cores 1 -&gt; 2" in out and "ran on a (EPYC)" in out and "ran on b (EPYC)" in out
