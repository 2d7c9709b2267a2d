"""The report of a comparison, as text, HTML, JSON, JUnit and a pull request comment."""

from xml.etree import ElementTree

from veribench.core.schema import Cpu, Profile, System
from veribench.core.schema.profile import Layer

from drawn_pages import Page

from helpers import strict_json
from made_up_runs import NOISY, QUIET, scaled, skewed_result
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


def test_the_html_comparison_has_verdicts_intervals_charts_and_layers_in_one_file(cli):
    def profiled(factor, head_ms):
        layers = [Layer(name="body", ms=20), Layer(name="<head>", ms=head_ms)]
        return run(result("c", scaled(QUIET, factor), model="café", profile=Profile(layers=layers)), run_id=str(factor))

    code, out, _ = cli("previous last --format html", profiled(1, 10), profiled(2, 40))
    page = Page(out)
    ((tone, answer),) = page.decisions
    assert (code, tone, answer.startswith("The gate fails: 1 slower."), "café" in answer) == (1, "bad", True, True)
    (row,) = page.table_with("Verdict")
    assert (row["Verdict"], row["Change"], row["Interval"].count("%")) == ("slower", "-50.0%", 2)
    assert page.table_with("Part")[0] == {
        "Part": "<head>",
        "Before ms": "10.0",
        "After ms": "40.0",
        "Difference": "+30.0",
    }
    assert (out.count('class="bar"'), out.isascii(), "script" in page.tags) == (3, True, False)
    assert page.links == ["#verdicts", "#charts", "#layers-that-changed", "#terms"]


def test_an_inconclusive_comparison_is_not_green_and_says_how_to_settle_it(cli):
    runs = [run(result("c", scaled(NOISY, factor)), run_id=str(factor)) for factor in (1, 1.1)]
    code, out, _ = cli("previous last --format html", *runs)
    page = Page(out)
    assert (code, page.decisions[0][0], "To settle what is inconclusive" in page.text) == (0, "warning", True)
    assert cli("previous last")[1].startswith("The gate passes, but a regression is not ruled out: 1 inconclusive.")
    assert "The gate gave no verdict" in Page(cli("previous absent --format html")[1]).text
