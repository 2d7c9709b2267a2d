"""The checks that a server's replies are right and not garbage, both when idle and under load."""

from veribench.benchmarks.serving.answer_checks import looks_like_garbage

import pytest

from helpers import check
from load_helpers import QUICK, is_long, loaded
from openai_mock import running


def test_wrong_answers_fail_and_the_reason_says_if_they_were_right_when_idle():
    with running(wrong_from=2) as mock:
        assert "though it got the same questions right when idle" in loaded(mock, concurrency=8).reason
        mock.wrong_from = 1
        assert "--no-known-answers" in check(loaded(mock).to_dict(), "known_answer")["detail"]
        narrow = loaded(mock, no_known_answers=True)
    assert (narrow.status, narrow.check_level) == ("PASS", "finite")


def test_a_server_that_answers_no_question_fails_the_check():
    with running(wrong_from=1, failed_questions=5, **QUICK) as mock:  # three questions, and two tried again
        result = loaded(mock)
    assert result.status == "FAIL"
    assert "known_answer (none of 3 questions was answered with no load: HTTP error" in result.reason


@pytest.mark.parametrize("field", ["reasoning_content", "content"])
def test_an_answer_is_what_follows_the_reasoning(field, capsys):
    with running(thinks_aloud=field, **QUICK) as mock:
        assert loaded(mock).status == "PASS"
        mock.wrong_from = 1
        assert "0 of 3 right with no load. It missed 'What is the capital of France?'" in loaded(mock).reason
    assert capsys.readouterr().err == "The server said: banana\n"


@pytest.mark.server
def test_wrong_answers_add_up_over_the_rounds(bench):
    with running(wrong_every=10, **QUICK) as mock:  # the last of each round's 6 idle questions and 4 under load
        one, three = (bench("--server", mock.url, "--max_tokens", 8, "--rounds", n).result for n in (1, 3))
    assert (one["status"], three["status"]) == ("PASS", "FAIL")
    assert "right under load, though it got the same questions right when idle: 'What is" in three["reason"]


def test_garbage_text_is_told_from_real_text():
    garbage = ["!!!!!!!!", " the the the the the the", "Once \ufffd\ufffd\ufffd\ufffd\ufffd", "的了在是我有他这 ok"]
    assert [looks_like_garbage(text, "Write.") for text in garbage] == [True] * 4
    assert not looks_like_garbage("There was a town. ------ It lay by the sea.", "Write.")
    assert not looks_like_garbage("从前有一个海边的小镇", "写一个故事")


def test_long_prompts_that_are_garbled_fail_although_short_questions_are_right():
    with running(varies=True, garbles=lambda prompt, busy: is_long(prompt) and busy > 1) as mock:
        failed = {each.name for each in loaded(mock, concurrency=8).checks if not each.passed}
        assert failed == {"known_answer_under_load", "no_garbage_under_load"}
        assert "no_garbage_under_load" in loaded(mock, no_known_answers=True).reason
        mock.garbles = lambda prompt, busy: is_long(prompt)
        assert "known_answer_in_long_prompts (0 of 3 right with no load" in loaded(mock).reason
        mock.garbles = None
        assert check(loaded(mock).to_dict(), "no_garbage_under_load")["passed"]


def test_a_server_that_stays_broken_after_the_load_fails():
    with running(varies=True) as mock:
        mock.garbles = lambda prompt, busy: mock.most_in_flight > 1
        assert "no_garbage_under_load" in loaded(mock, no_known_answers=True).reason


def test_prompts_corrupted_in_the_cache_under_load_fail():
    spoilt = set()
    with running(varies=True) as mock:
        mock.garbles = lambda prompt, busy: (busy > 1 and spoilt.add(prompt)) or prompt in spoilt
        assert "no_garbage_under_load" in loaded(mock, no_known_answers=True).reason


def test_a_model_that_also_repeats_itself_when_idle_passes():
    stories = []

    def every_other_story(prompt, busy):
        stories.extend([prompt] if "story" in prompt and is_long(prompt) and prompt not in stories else [])
        return prompt in stories[3::2]  # the first three go to the idle server

    with running(varies=True, garbles=every_other_story, **QUICK) as mock:
        assert loaded(mock).status == "PASS"
    assert len(stories) > 20


def test_long_questions_are_shortened_to_fit_the_context():
    with running(most_tokens=136, varies=True, **QUICK) as mock:
        assert loaded(mock).status == "PASS"
        mock.garbles = lambda prompt, busy: len(prompt.split()) > 64
        assert "known_answer_in_long_prompts (0 of 3 right" in loaded(mock).reason
        mock.garbles, mock.reasons = None, True
        assert loaded(mock).status == "PASS"
