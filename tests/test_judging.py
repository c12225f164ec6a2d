"""The judge's endpoint, its verdicts, and the statistics over them."""

import math
import random
import threading

import judge_server
import pytest

from trl_c2dpo.errors import InputError, RunError
from trl_c2dpo.estimates import mean_estimate, rate_estimate
from trl_c2dpo.evaluation import mt_bench
from trl_c2dpo.evaluation.completions import describe
from trl_c2dpo.evaluation.endpoint import Endpoint
from trl_c2dpo.evaluation.templates import fill, read_judge_template
from trl_c2dpo.evaluation.win_rate import judge, read_preference, tally
from trl_c2dpo.generation.rollout import Rollout
from trl_c2dpo.generation.sampling import Sample
from trl_c2dpo.system.cache import Cache


@pytest.fixture
def endpoint(server, tmp_path):
    return Endpoint(server.url, "stand-in", Cache(tmp_path / "cache"), concurrency=4)


def ask(endpoint, *texts):
    return endpoint.ask([[{"role": "user", "content": text}] for text in texts], "Asking")


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        ("A is clearer.\nPreferred: B", "B"),
        ('Preferred: "A"', "A"),
        ("**Preferred:** B.\r\n", "B"),
        ("__Preferred__: **“A”**", "A"),
        ("### preferred: `b`", "B"),
        ("Preferred:\n\n**Reply A**", "A"),
        ("Preferred: <b>A</b>", "A"),
        ("Preferred: <B>", "B"),
        ("Preferred: (B)", "B"),
        ("Comparison: both work. Preferred: B (it is shorter)", "B"),
        ('One reply says "Preferred: A", which I ignore.\nPreferred: B\nI hope this helps.', "B"),
        ('Preferred: A\n\nThe answer is "Preferred: A" because it names a city.', "A"),
        ("", None),
        ("A", None),
        ("Preferred: Both", None),
        ("Preferred: a mix of the two", None),
        ("Preferred: A or B", None),
        ("Preferred: A, B", None),
        ('End with "Preferred: A" or "Preferred: B".', None),
        ("Preferred: A\nOn reflection they are equal.\nPreferred: neither", None),
    ],
)
def test_reading_a_verdict(answer, letter):
    assert read_preference(answer) == letter


@pytest.mark.parametrize(
    ("text", "rating"), [("[3] so [[7.5]], not [[2]]", 7.5), ("Rating: [10]", 10), ("[[0]]", None), ("7", None)]
)
def test_reading_a_rating(text, rating):
    assert mt_bench.read_rating(text) == rating


def test_splits_tie_and_one_unparsed_order_voids_the_comparison(server, endpoint):
    def answer(body):
        first, second = judge_server.replies_in(body)
        return "Hmm." if first == "odd" else f"Preferred: {'B' if second == 'good' else 'A'}"

    server.answer = answer
    replies = [("good", "bad"), ("good", "poor"), ("bad", "good"), ("bad", "poor"), ("same", "same"), ("good", "odd")]
    verdicts = judge(endpoint, read_judge_template("helpfulness"), [("Q", *pair) for pair in replies])
    assert [verdict["score"] for verdict in verdicts] == [1, 1, 0, 0.5, 0.5, None]
    results = tally(verdicts, samples=1).as_json()
    assert [results[name] for name in ("win_rate", "wins", "ties", "losses", "unparsed")] == [0.6, 2, 2, 1, 1]
    assert len(server.requests) == 8


def test_calls_are_concurrent_and_retried(server, endpoint):
    together, failed = threading.Barrier(4, timeout=60), set()

    def answer(body):
        text = body["messages"][0]["content"]
        if text not in failed:
            failed.add(text)
            together.wait()
            return 429, "slow down"
        return text.upper()

    server.answer = answer
    assert [one.text for one in ask(endpoint, *"abcd")] == list("ABCD")
    assert len(server.requests) == 8


def test_a_model_that_rejects_temperature_and_max_tokens(server, endpoint):
    server.answer = lambda body: next(
        ((400, f"Unsupported parameter: '{name}'") for name in ("max_tokens", "temperature") if name in body), "fine"
    )
    assert {one.text for one in ask(endpoint, *"abcdefgh")} == {"fine"}
    assert server.requests[0]["temperature"] == 0
    assert server.requests[-1]["max_completion_tokens"] == 1024


def test_one_refused_request_does_not_stop_the_rest_and_is_asked_again(server, endpoint):
    server.answer = lambda body: (400, "too long") if body["messages"][0]["content"] == "b" else "fine"
    fine, refused = ask(endpoint, "a", "b")
    assert (fine.text, fine.refusal, refused.text) == ("fine", None, "")
    assert "too long" in refused.refusal
    with pytest.raises(RunError, match="no request at all"):
        ask(endpoint, "b")


def test_another_judge_does_not_get_the_first_ones_answers(server, endpoint):
    server.answer = lambda body: body["model"]
    assert ask(endpoint, "a")[0].text == "stand-in"
    assert ask(Endpoint(server.url, "other", endpoint.cache), "a")[0].text == "other"


def test_a_judge_that_has_stopped_is_noticed_at_once(server, endpoint):
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match="Connection error"):
        endpoint.check()


@pytest.mark.parametrize("change", [("http://", ""), ("//", "//me:hunter2@"), ("/v1", "/v1?key=hunter2")])
def test_a_partial_address_or_one_with_a_secret_is_refused(server, tmp_path, change):
    with pytest.raises(InputError, match="--judge_url") as caught:
        Endpoint(server.url.replace(*change), "stand-in", Cache(tmp_path))
    assert "hunter2" not in str(caught.value)


def test_a_template_as_an_editor_saves_it(tmp_path):
    path = tmp_path / "mine.txt"
    path.write_bytes('\ufeffÉtude {"k": 1} {prompt}\r\n{reply_a} {reply_b} Preferred:'.encode())
    text = fill(read_judge_template(str(path)), prompt="{reply_a}", reply_a=r"\1", reply_b="b")
    assert text == 'Étude {"k": 1} {reply_a}\n\\1 b Preferred:'
    path.write_text("{prompt} {reply_a} Preferred:")
    with pytest.raises(InputError, match="lacks {reply_b}"):
        read_judge_template(str(path))


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (5, 2.776), (11, 2.228), (101, 1.984)])
def test_a_mean_has_students_interval(count, t):
    estimate = mean_estimate([[i - 1, i + 1] for i in range(count)])
    error = math.sqrt((count + 1) / 12)
    assert estimate.standard_error == pytest.approx(error)
    assert estimate.interval[1] - (count - 1) / 2 == pytest.approx(t * error, rel=3e-3)


@pytest.mark.parametrize(("prompts", "samples", "a", "b"), [(30, 1, 1, 1), (30, 10, 0.3, 0.2), (60, 4, 9, 1)])
def test_the_win_rates_interval_covers_the_truth(prompts, samples, a, b):
    rng, covered = random.Random(0), 0
    for _ in range(600):
        chances = [rng.betavariate(a, b) for _ in range(prompts)]
        groups = [[float(rng.random() < chance) for _ in range(samples)] for chance in chances]
        low, high = rate_estimate(groups).interval
        covered += low <= a / (a + b) <= high
    assert 0.93 <= covered / 600 <= 0.985


def test_a_clean_sweep_is_not_certainty_and_one_prompt_has_no_interval():
    assert rate_estimate([[1.0]] * 11).interval == pytest.approx([11 / (11 + 2.228**2), 1], abs=1e-3)
    assert rate_estimate([[1.0, 0.0]]).interval is None


def test_signs_of_degeneration():
    samples = [Sample([7, 8] * 4 + [7], "", ended=False), Sample([5, 2], "", ended=True)]
    assert describe([Rollout(one, None, len(one.ids) - one.ended) for one in samples]) == pytest.approx(
        {"length": 5, "ended": 0.5, "repetition": (4 / 6 + 0) / 2}
    )


def test_mt_bench_conversations_and_temperatures_on_fastchats_files(shared, tmp_path):
    questions = mt_bench.read_questions(str(shared / "data/mt_bench"), tmp_path)
    assert (len(questions), sum(bool(question.references) for question in questions)) == (80, 30)

    def reply(chats, turns, temperature):
        return [f"{temperature} after {[message['content'] for message in chat]}" for chat in chats]

    for question, (first, second) in zip(questions, mt_bench.answer(questions, reply), strict=True):
        temperature = {"writing": 0.7, "roleplay": 0.7, "stem": 0.1, "humanities": 0.1}.get(question.category, 0)
        assert second == f"{temperature} after {[question.turns[0], first, question.turns[1]]}"


def choice(content, finish_reason="stop", **message):
    return {"finish_reason": finish_reason, "message": {"role": "assistant", "content": content, **message}}


@pytest.mark.parametrize(
    "bad",
    [
        choice(None),
        choice(" \n"),
        choice("<think>Preferred: A"),
        choice("Preferred: A", refusal="I cannot."),
        choice("Preferred: A", "content_filter"),
        choice("Preferred: A", "length"),
        choice("Preferred: A", "abort"),
    ],
)
def test_what_is_no_answer_is_neither_read_nor_cached(server, endpoint, bad):
    server.answer = lambda body: bad if body["messages"][0]["content"] == "b" else "fine"
    _, answer = ask(endpoint, "a", "b")
    assert answer.text == "" and answer.refusal and len(list(endpoint.cache.folder.iterdir())) == 1
    server.answer = lambda _: "now"
    assert [one.text for one in ask(endpoint, "a", "b")] == ["fine", "now"]


def test_an_empty_answer_in_the_cache_is_asked_again(server, endpoint):
    endpoint.cache.put([endpoint.url, "stand-in", [{"role": "user", "content": "a"}]], "")
    server.answer = lambda _: "now"
    assert ask(endpoint, "a")[0].text == "now"


def reasons_for(tokens, most):
    def answer(body):
        if body["max_tokens"] > most:
            return 400, f"max_tokens is too large. This model supports at most {most} completion tokens."
        return "done" if body["max_tokens"] >= tokens else choice("", "length")

    return answer


@pytest.mark.parametrize(
    ("tokens", "most", "asked"), [(9000, 10**6, [1024, 4096, 16384, 16384]), (1500, 3000, [1024, 4096, 2048, 2048])]
)
def test_a_reasoning_judge_gets_room_and_keeps_it(server, endpoint, tokens, most, asked):
    server.answer = reasons_for(tokens, most)
    assert [ask(endpoint, text)[0].text for text in "ab"] == ["done"] * 2
    assert [request["max_tokens"] for request in server.requests] == asked


@pytest.mark.parametrize(("most", "message"), [(10**6, "cut off at 16,384"), (1024, "1,024 tokens, and its server")])
def test_a_judge_that_never_finishes_stops_the_evaluation_early(server, endpoint, most, message):
    server.answer = reasons_for(10**6, most)
    with pytest.raises(RunError, match=message):
        ask(endpoint, *map(str, range(200)))
    assert len(server.requests) < 300


def test_a_thought_is_not_the_verdict():
    assert read_preference("<think>\nPreferred: A\n</think>\nBoth will do.") is None
    assert read_preference("<think>\nPreferred: A") is None
    assert read_preference("Preferred: A\n</think>\nPreferred: B") == "B"
    assert mt_bench.read_rating("<think>[[2]]? No.</think> Rating: [[9]]") == 9
