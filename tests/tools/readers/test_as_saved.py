"""Properties of every text reader, on seeded examples."""

import gzip
import json
import re

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from stoker.advisor.diagnosis.judge import judge
from stoker.advisor.report.saved import decode_report, encode_report
from stoker.advisor.views.export import report_view
from stoker.tools.errors import StokerError
from stoker.tools.readers.content import as_text
from stoker.tools.readers.intake import merge
from stoker.tools.readers.one_file import read_text
from support.files import SAMPLE_FILES, analyze, analyze_texts, figures, sample

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=15)
NOISE = "2025-03-04 10:00:01 INFO saved 3 files, in 0.5 s\n" * 3
WRAPPINGS = {
    "prompt": lambda text: f"My notes\n(venv) ana@node7:~$ cat output\n{text}",
    "fence": lambda text: f"```text\n{text}\n```\n",
    "log": lambda text: f"{NOISE}{text}\n{NOISE}",
    "colour": lambda text: re.sub(r"(?m)^(.+)$", "\x1b[1;32m\\1\x1b[0m", text),
    "padding": lambda text: text.replace("\n", "  \n"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
}
# Its lines are numbered, and so nothing may come above them.
NOT_WRAPPED = {"script": {"prompt", "fence", "log"}}


def report_of(content):
    return judge(merge(read_text(as_text(content), "file").evidence), "analyze")


@pytest.mark.parametrize("name", SAMPLE_FILES)
@seeded
@given(
    wrappings=st.sets(st.sampled_from(list(WRAPPINGS))),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
)
def test_the_way_it_was_saved_changes_nothing(name, wrappings, encoding):
    text = sample(name)
    for wrapping, wrap in WRAPPINGS.items():
        text = wrap(text) if wrapping in wrappings - NOT_WRAPPED.get(name, set()) else text
    assert figures(report_of(text.encode(encoding))) == figures(report_of(sample(name).encode()))


@pytest.mark.parametrize("name", SAMPLE_FILES)
@settings(seeded, max_examples=30)
@given(data=st.data())
def test_damage_gives_a_message_or_a_sound_report(name, data):
    words = re.split(r"(\d+\.?\d*|\n)", sample(name))
    odd = ["", "0", "0.000", "9" * 40, "1e99", "-1", "nan", "N/A", "\n", "|", '"', "\0", "²", ","]
    places = st.integers(0, len(words) - 1)
    for place, word in data.draw(st.dictionaries(places, st.sampled_from(odd), max_size=8)).items():
        words[place] = word
    text = "".join(words[: len(words) - data.draw(places)])
    try:
        report = report_of(text.encode())
    except StokerError as error:
        assert str(error).startswith("file ")  # noqa: PT017
        return
    assert decode_report(encode_report(report), "report").verdict == report.verdict
    shares = re.findall(r'_share":([-\d.e]+)', msgspec.json.encode(report).decode())
    assert all(0 <= float(share) <= 1.000001 for share in shares)


@seeded
@given(rows=st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=1, max_size=30))
def test_gpu_means_survive_repeated_headers_and_a_cut_last_row(rows):
    text = "".join(f"# gpu sm mem\n# Idx % %\n 0 {a} 1\n 1 {b} 1\n" for a, b in rows) + " 0 10"
    means = [sum(column) / len(rows) / 100 for column in zip(*rows, strict=True)]
    shares = [gpu.utilization_share for gpu in report_of(text.encode()).gpus]
    assert shares == pytest.approx(means, abs=1e-6)


@pytest.mark.parametrize(
    "name",
    ["iostat", "nvidia_smi_csv", "dcgmi_dmon", "step_log", "cprofile", "lightning_simple", "tqdm"],
)
def test_decimal_commas(tmp_path, name):
    text = re.sub(r"(?<=\d)\.(?=\d)", ",", sample(name))
    assert figures(analyze_texts(tmp_path, text)) == figures(analyze(SAMPLE_FILES[name]))


@pytest.mark.parametrize("name", ["fio", "iostat", "step_log"])
def test_gzip(tmp_path, name):
    packed = gzip.compress(sample(name).encode("utf-16"))
    assert figures(analyze_texts(tmp_path, packed)) == figures(analyze(SAMPLE_FILES[name]))


def test_nsys_csv_from_a_spreadsheet(tmp_path):
    text = "Time (%), Total Time (ns), Instances, Range,\n100, 3000000000.0, 1200.0, :forward,\n"
    [cost] = analyze_texts(tmp_path, text).readings.profiles[0].costs
    assert (cost.name, cost.calls, cost.total_s) == (":forward", 1200, 3)


def test_a_script_in_a_fence_keeps_the_lines_of_its_file(tmp_path):
    report = analyze_texts(tmp_path, f"Why is it slow?\n```python\n{sample('script')}```\nThanks")
    assert report.findings[0].location.line == 17


def test_a_files_text_stays_text(tmp_path):
    profile = json.loads(sample("pyspy_speedscope"))
    profile["shared"]["frames"][3]["name"] = "[red]\x1b[2J"
    console = Console(width=200)
    with console.capture() as shown:
        console.print(report_view(analyze_texts(tmp_path, json.dumps(profile))))
    assert "[red]\\x1b[2J" in shown.get()
    assert "\x1b" not in shown.get()
