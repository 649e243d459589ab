"""Which code of a loop without a loader makes its batches."""

import pytest

from stoker.advisor.diagnosis import parts
from stoker.advisor.diagnosis.parts import draws_next_batch
from stoker.tools.evidence.processes import CpuLimits, Ledger, TrainerRecord
from stoker.tools.evidence.stacks import Frame, Sample


def users(line, source, function="<module>"):
    return Frame("train.py", line, function, True, source)


MODULE = Frame("/env/torch/nn/modules/module.py", 1, "_call_impl")
NO_GRAD = Frame("/env/torch/utils/_contextlib.py", 1, "decorate_context")
BATCH_CODE = users(2, "x = data[picks]", "get_batch")
FORWARD = (users(22, "logits, loss = model(x, y)"), MODULE)
NEXT_BATCH = (users(23, "x, y = get_batch('train')"), BATCH_CODE)
BACKWARD = (users(24, "loss.backward()"),)


def split(seconds):
    """From each stack's seconds ahead of a backward pass that takes 10."""
    frames = list(dict.fromkeys(frame for stack in [*seconds, BACKWARD] for frame in stack))

    def numbered(stack):
        return tuple(map(frames.index, stack))

    ledger = Ledger(
        loader=None,
        seconds={"forward": sum(seconds.values()), "backward": 10, "update": 0},
        samples=[Sample("forward", numbered(stack), s, 0) for stack, s in seconds.items()],
        backward_at=numbered(BACKWARD),
    )
    trainer = TrainerRecord(host="a", pid=1, cpu_limits=CpuLimits(), frames=frames)
    found = parts.split_phases(trainer, ledger, trains=True)["forward"]
    return {kind: round(tally.seconds, 3) for kind, tally in found.items()}


def evaluation(call, model_s, batch_s):
    return {
        (*call, users(11, "x, y = get_batch('val')", "estimate"), BATCH_CODE): batch_s,
        (*call, users(12, "_, loss = model(x, y)", "estimate"), MODULE): model_s,
        (*call, users(13, "losses[k] = loss.item()", "estimate")): 0.5,
    }


EVALUATE = [
    (users(21, "losses = estimate()"),),
    (users(21, "losses = estimate(model, val)"), NO_GRAD),
    (users(26, "losses = estimate(model, val)"),),
]


@pytest.mark.parametrize("call", EVALUATE, ids=["no arguments", "no_grad", "after the update"])
def test_evaluation_is_not_where_batches_are_made(call):
    found = split({FORWARD: 5, NEXT_BATCH: 0.1} | evaluation(call, model_s=4, batch_s=0.5))

    assert found == {parts.FORWARD: 5, parts.BATCH_CODE: 0.1, parts.OTHER_COMPUTE: 5}


@pytest.mark.parametrize("call", EVALUATE[:2], ids=["no arguments", "no_grad"])
def test_slow_batch_code_is_input_although_evaluation_runs_the_model_more(call):
    found = split({FORWARD: 5, NEXT_BATCH: 20} | evaluation(call, model_s=8, batch_s=30))

    assert found == {parts.FORWARD: 13, parts.BATCH_CODE: 50.5}


def test_a_frozen_encoder_does_not_hide_the_batch_code_beside_it():
    call = users(21, "x, y = get_batch()")
    encoding = (call, users(3, "x = encoder(x)", "get_batch"), MODULE)

    assert split({FORWARD: 25, encoding: 20, (call, BATCH_CODE): 5})[parts.BATCH_CODE] == 5


def test_code_between_two_stages_of_a_model_is_no_batch_code():
    first = (users(20, "hidden = embed(tokens)"), users(5, "return body(tokens)", "embed"), MODULE)

    assert parts.BATCH_CODE not in split({first: 9, (users(21, "x = hidden * 2"),): 1, FORWARD: 1})


@pytest.mark.parametrize(
    ("model", "later", "draws"),
    [
        ("logits, loss = model(x, y)", "x, y = get_batch('train')", True),
        ("loss = self.model(self.batch)", "self.batch = self.draw()", True),
        ("criterion(model(x), target=y)", "(x, y) = next(batches)", True),
        ("out, state = model(x, state)", "state = detach(state)", False),
        ("out = model(x)", "x = sample_from(out)", False),
        ("out = model(x)", "model = shrink(best)", False),
        ("out = model(x)", "log(x=step)", False),
        ("out = model(x)", "score = measure(labels)", False),
    ],
)
def test_a_later_call_draws_the_batch_if_it_sets_the_models_arguments(model, later, draws):
    assert draws_next_batch((users(23, later), BATCH_CODE), (users(22, model),)) is draws
