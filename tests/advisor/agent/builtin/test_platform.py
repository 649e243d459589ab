import shutil
from pathlib import Path

import pytest

from stoker.advisor.agent.builtin import platform
from stoker.advisor.agent.events import ToolFinished
from stoker.advisor.report.schema import Report, Request, Steps

RECORDINGS = Path(__file__).parents[3] / "fixtures" / "format1" / "recordings"
CACHE = (
    "Will an NVMe cache pay for 100 GPUs? 1 MB per sample, batch size 10, 100 ms per step, a 36 TB "
    "dataset, 50 epochs. Our storage gives 5 GB/s, $2.00 per GPU-hour, and NVMe costs $70/TB.",
    "Um cache NVMe se paga com 100 GPUs? Amostras de 1 MB, lote de 10, passo de 100 ms, 36 TB de "
    "dados, 50 épocas. O armazenamento entrega 5 GB/s, R$ 2,00 por hora de GPU, e o NVMe custa "
    "R$ 70 por TB.",
)


@pytest.mark.parametrize(
    ("question", "command", "words"),
    [
        ("Which jobs waste the most GPU hours in ./jobs?", "fleet", "rank-hours"),
        ("Quais treinos desperdiçam mais horas de GPU em ./jobs?", "fleet", "horas de rank"),
        ("What is it doing now? See ./jobs", "live", "has ended"),
        ("O que o treino está fazendo agora? Veja ./jobs", "live", "terminou"),
        (CACHE[0], "size", "payback in epoch 14"),
        (CACHE[1], "size", "se paga na época 14"),
        ("Fail the build when input wait regresses past 5%", None, "--max-input-wait 5 "),
        ("Como faço o build falhar quando a espera pelos dados piora?", None, "Ele sai com"),
        ("Can I log the input wait to W&B?", None, "--track wandb"),
        ("How many cores and how much memory for each GPU?", None, "Slurm and Kubernetes"),
        ("Quantos núcleos e quanta memória para cada GPU?", None, "Uma medição dá"),
        ("S3 or Lustre for 256 GPUs?", None, "I assume no price"),
    ],
    ids=range(12),
)
async def test_each_question_gets_its_command(user, question, command, words):
    shutil.copytree(RECORDINGS, "jobs")
    assert words in await user.say(question)
    assert [each.report.command for each in user.saw(ToolFinished)] == [command] * bool(command)


def test_each_price_and_rate_goes_to_its_own_storage():
    given = platform.size_call(
        "S3 or Lustre for 256 GPUs? S3 costs $23 per TB-month and gives 20 GB/s, Lustre is "
        "$1,450/TB/month and gives 90 GB/s, with a 2 TB checkpoint every 30 minutes",
        "last",
    ).arguments
    assert (given.object_price, given.filesystem_price) == (23, 1450)
    assert (given.object_supply, given.filesystem_supply, given.supply) == ("20 GB", "90 GB", None)
    assert (given.checkpoint_bytes, given.checkpoint_every) == ("2 TB", 1800)
    assert given.dataset_bytes is None


@pytest.mark.parametrize(
    "rate", ["2,500 samples/s per GPU", "each GPU reads 2500 images a second, at batch 64"]
)
def test_a_gpus_rate_stands_for_its_batch_and_step(rate):
    given = platform.size_call(f"S3 or Lustre for 256 GPUs? 110 KB samples, {rate}", None).arguments
    assert given.batch * 1000 / given.step_ms == 2500
    assert not platform.size_call("S3 or Lustre for 8 GPUs? 110 KB samples, 2500 samples/s", None)


def test_the_request_comes_from_the_measurement():
    request = Request(
        cores_per_gpu=11,
        loader_cores_per_gpu=8,
        workers=10,
        memory_bytes_per_gpu=6 * 2**30,
        memory_is_upper_bound=False,
        gpus_per_node=1,
        slurm="#SBATCH --cpus-per-gpu=11",
        kubernetes="cpu: 11",
    )
    steps = Steps(count=9, mean_ms=9, input_wait_share=0.8)
    report = Report(command="run", steps=steps, request=request)
    answer = platform.how_to("Quantos núcleos devo pedir?", report, "pt")
    assert all(words in answer for words in ("11 núcleos", "6 GiB", request.slurm))


def test_readers_and_a_format_are_taken_from_the_message():
    options = platform.dataset_options("convert ./corpus to Parquet for 4 GPUs with 8 workers")
    assert options == {"ranks": "4", "workers": "8", "convert_to": "parquet"}
