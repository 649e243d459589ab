import pytest

from stoker.advisor.agent.model.reply_checks import unsupported_figures

EVIDENCE = [
    '{"count": 45, "mean_ms": 118.4, "input_wait_share": 0.724, "speedup": 2.46, '
    '"peak_memory_bytes": 2147483648}',
    "I have 1,200 files and it takes 2 hours",
]


@pytest.mark.parametrize(
    "reply",
    [
        "It waits 72% of the time, or 72.4 %, a share of 0.72.",
        "A step takes 118 ms, about 120 ms, or 0.12 s, over 45 steps.",
        "Expect 2.5x, ou 2,46 vezes.",
        "It peaks at 2 GiB (2.1 GB).",
        "São 1.200 arquivos, ou 1,2 mil, e cada passo leva 118.400 µs.",
        "Your 1200 files take 120 minutes.",
        "11. Try 4 workers, or `num_workers=16`, on an A100 with torch 2.13.0.",
    ],
)
def test_rounding_and_units_are_allowed_for(reply):
    assert unsupported_figures(reply, EVIDENCE) == []


@pytest.mark.parametrize(
    "figure", ["74%", "45%", "118 s", "100 ms", "3x", "900", "5%", "3k", "40 µs"]
)
def test_other_figures_are_listed_once(figure):
    assert unsupported_figures(f"It is {figure}. Yes, {figure}.", EVIDENCE) == [figure]


def test_code_does_not_hide_a_claim():
    assert unsupported_figures("The GPU is `93%` idle.", EVIDENCE) == ["93%"]


def test_a_guides_line_may_end_between_a_figure_and_its_unit():
    assert unsupported_figures("It takes 20 ms.", ["each call takes 20\nms"]) == []


@pytest.mark.parametrize(
    "reply",
    [
        "It works for 28% of the time, so at best it gets 3.6x as fast.",
        "Of each step, 86 ms is spent waiting, which leaves 33 ms.",
        "At 2.46x a step takes 48 ms, which is 59% less.",
        "That is 1,200 files in 2 hours, or 0.17 a second.",
    ],
)
def test_simple_arithmetic_is_allowed_for(reply):
    assert unsupported_figures(reply, EVIDENCE) == []


def test_fields_carry_their_units():
    report = '{"epoch_s": 4394.5, "read_bytes_per_s": 52e6, "speedup_interval": [1.91, 2.34]}'
    report = report.replace("52e6", "52000000")
    assert unsupported_figures("73 min at 52 MB/s, and 1.9x to 2.3x.", [report]) == []


def test_money_is_a_unit():
    evidence = ["The bucket gives 40 GB/s for 8 hours.", '{"gpu_hour_price": 2.5}']
    reply = "It costs $40 a TB, R$ 8 or 40 dollars. At $2.50, 8 hours cost $20. Run `echo $1`."
    assert unsupported_figures(reply, evidence) == ["$40", "R$ 8", "40 dollars"]
