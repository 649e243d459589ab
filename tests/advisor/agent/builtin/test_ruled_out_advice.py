"""The built-in advisor gives no advice that the user has tried, cannot take, or would regret."""

import pytest

from stoker.advisor.agent import phrases
from stoker.advisor.agent.builtin import ruled_out_advice
from stoker.advisor.agent.builtin.answers import ReplyOptions, guides_by_id, what_to_do
from stoker.advisor.agent.builtin.guide_answers import from_guides
from stoker.advisor.agent.constraints import constraints_of
from stoker.advisor.agent.events import UserSaid
from stoker.advisor.report.schema import PlanItem, Report


def answer(question, *guide_ids):
    language = phrases.language_of([question])
    reader = ReplyOptions(
        language, constraints_of([UserSaid(question)]), ruled_out_advice.attempts(question)
    )
    return from_guides(question, [guides_by_id()[name] for name in guide_ids], reader)


@pytest.mark.parametrize(
    ("question", "guide", "gone", "kept"),
    [
        ("It freezes. I tried spawn.", "deadlocks", '="spawn"', "Create handles"),
        ("It freezes. I set cv2.setNumThreads(0), but no luck", "deadlocks", "`cv2.", "spawn"),
        ("Trava. Já usei spawn e não resolveu", "deadlocks", '="spawn"', "Crie handles"),
        ("Epochs pause; persistent_workers is already on", "persistent-workers", "Set `", "once"),
        ("Raising the timeout didn't help NCCL", "nccl-timeouts", "longer `timeout`", "same"),
        ("Bus error and I can't change the pod spec", "shared-memory", "emptyDir", "lower the"),
        ("Bus error. Não tenho permissão para mudar o shm", "shared-memory", "shm-size", "reduza"),
        ("NFS is slow. I don't have root", "nfs-and-fuse", "nconnect", "local disk"),
        ("Não temos disco local e o S3 está lento", "object-storage", "em disco local", "região"),
        ("S3 answers 503 SlowDown", "object-storage", "requests in flight", "backoff"),
        ("The group keeps rebalancing", "kafka", "add partitions", "max.poll.interval.ms"),
        ("Os dados estão num HD", "storage-latency", "mais leituras em paralelo", "SSD local"),
        ("The image sizes vary", "compute-bound", "benchmark = True", "Mixed precision"),
        ("Tiny files, but the disk is idle", "small-files", "Pack the files", "file list"),
        ("I use pin_memory=True, and copies are slow", "pin-memory", "Pin in the", "fewer bytes"),
        ("RAM jumps during validation", "validation", "loader persistent workers", "gradients off"),
        ("Tiny files, and the data is on local NVMe", "small-files", "onto local disk", "Pack"),
    ],
)
def test_a_dead_end_is_left_out_and_the_other_fixes_stay(question, guide, gone, kept):
    whole, given = guides_by_id()[guide], answer(question, guide)
    assert gone in " ".join(f"{whole.text} {whole.companion_text}".split())
    assert gone not in given
    assert kept in given


@pytest.mark.parametrize(
    ("question", "guide"),
    [
        ("RAM keeps growing and loading is slow", "num-workers"),
        ("All 8 cores are at 100%", "num-workers"),
        ("Já aumentei o num_workers, e a época demora", "num-workers"),
        ("Utilization is low: the GPU sits at 30%", "compute-bound"),
        ("Data loading takes 70% of each step", "compute-bound"),
        ("Data time is 1 ms. Should I prefetch?", "prefetch"),
        ("A GPU está em 98%. Vale aumentar os workers?", "gpu-starvation"),
        ("Memory grows in every epoch", "kafka-memory"),
        ("Host RAM creeps up in each epoch", "persistent-workers"),
        ("Evaluation dies with too many open files", "num-workers"),
        ("More workers make each epoch slower", "num-workers"),
        ("The workers all share one core", "num-workers"),
        ("Every core is busy in the transform", "num-workers"),
        ("The GPU is mostly idle on JPEGs", "compute-bound"),
        ("Most of the time goes to loading JPEGs", "launch-overhead"),
        ("With synthetic data it is much faster", "launch-overhead"),
        ("With synthetic data it is just as slow", "storage-latency"),
        ("The GPU stays at 97%. Is an SSD worth it?", "local-cache"),
        ("Loading is a small part of the step. Should I resize offline?", "image-size"),
        ("The CPUs stay above 90% with my small model", "launch-overhead"),
    ],
)
def test_a_guide_that_the_message_contradicts_is_not_offered(question, guide):
    assert f"`{guide}`)" not in answer(question, "collate", guide)
    assert f"`{guide}`)" in answer("Kafka's queue pauses each epoch", "collate", guide)


@pytest.mark.parametrize(
    "message",
    [
        "I haven't tried spawn",
        "I tried num_workers=0",
        "I tried a local SSD and it is fast, but NFS crawls",
        "/dev/shm is already full",
        "There is no out of memory error",
        "Should I set pin_memory=True?",
        "The GPU is at 100%, then drops to 0",
        "GPU memory is at 30%",
        "GPU memory grows in each epoch",
        "The GPU is not idle",
        "The first epoch crawls, then the GPU is at 100%",
        "On the SSD the GPU is at 98%, and NFS crawls",
        "I moved from an HDD to S3",
        "It runs without pin_memory=True",
        "Should I keep it all in RAM?",
    ],
)
def test_nothing_is_ruled_out_by(message):
    assert ruled_out_advice.attempts(message) + ruled_out_advice.hazards(message) == []


def test_search_ignores_a_remedy_unless_it_backfired():
    assert "pin_memory" not in ruled_out_advice.symptoms_of(
        "Epochs pause. pin_memory=True didn't help"
    )
    assert "pin_memory" in ruled_out_advice.symptoms_of("I tried pin_memory=True and it crashes")


@pytest.mark.parametrize("question", ["my gpu is slow", "pin_memory didn't help"])
def test_a_question_that_fits_any_problem_gets_no_cause_of_chance(question):
    given = answer(question, "stragglers")
    assert given.startswith(phrases.TOO_VAGUE.en)
    assert "guide `stragglers`" not in given


@pytest.mark.parametrize(
    ("question", "first"),
    [
        ("The GPU stays at 97%. Is an SSD worth it?", "compute-bound"),
        ("With dummy data it is just as slow, and the GPU sits at 20%", "launch-overhead"),
    ],
)
def test_where_the_input_keeps_up_the_answer_starts_with_what_is_left(question, first):
    assert f"(guide `{first}`)" in answer(question, "local-cache", "collate").split("**2.")[0]


@pytest.mark.parametrize(
    ("without", "with_signs", "guide"),
    [
        ("Kafka is slow", "Kafka takes too much memory", "kafka-memory"),
        ("Epochs are slow on the GPU", "Epochs are slow on 4 GPUs", "communication"),
        ("A época é lenta na placa", "A época é lenta com duas placas", "communication"),
        ("Chest X-rays load slowly", "Ray loads slowly", "ray-data"),
    ],
)
def test_a_runner_up_needs_a_sign_in_the_question(without, with_signs, guide):
    assert f"`{guide}`)" not in answer(without, "collate", guide)
    assert f"`{guide}`)" in answer(with_signs, "collate", guide)


@pytest.mark.parametrize(
    ("question", "known"),
    [
        ("My loss is NaN after epoch 3", False),
        ("A acurácia de validação não passa de 60%", False),
        ("Qual taxa de aprendizado devo usar?", False),
        ("Checking for NaN makes each step slower", True),
        ("Accuracy fell when I moved to shards", True),
        ("My job hangs right after it computes the accuracy", True),
        ("The process is killed while computing accuracy", True),
        ("O treino trava depois de calcular a acurácia", True),
        ("It freezes once accuracy is logged", True),
        ("Training crashes with a NaN loss", False),
        ("nanoGPT builds its batches in the loop", True),
    ],
)
def test_a_question_on_what_the_model_learns_gets_no_cause(question, known):
    given = answer(question, "sync-points")
    assert (given not in (phrases.DONT_KNOW.en, phrases.DONT_KNOW.pt)) == known


@pytest.mark.parametrize(
    ("question", "guide", "doubted"),
    [
        ("How do I export my PyTorch model to ONNX?", "wrong-device", True),
        ("torch.cuda.is_available() is False since I updated the driver", "wrong-device", False),
        ("Should I increase prefetch_factor?", "prefetch", False),
    ],
)
def test_a_distant_guide_is_offered_with_doubt(question, guide, doubted):
    assert answer(question, guide).startswith(phrases.NO_CLOSE_GUIDE.en) == doubted


def test_an_attempt_does_not_overrule_a_measurement():
    report = Report(command="run", plan=[PlanItem(action="Set num_workers=16", basis="measured")])
    reader = ReplyOptions(attempts=ruled_out_advice.attempts("I tried more workers"))
    assert "num_workers=16" in what_to_do(report, reader)


async def test_a_bare_attempt_goes_back_to_the_last_symptom(user):
    assert '="spawn"' in await user.say("my dataloader deadlocks after a fork")
    given = await user.say("I already tried spawn")
    assert "guide `deadlocks`" in given
    assert '="spawn"`, so that' not in given
