"""What only a real GPU can show. The `device` fixture runs the other files' tests on it too."""

import contextlib

import pytest
import torch

from optim.support import (
    ADAMW,
    CLASSES,
    Case,
    assert_identical,
    assert_same_change,
    each,
    gradient,
    parameters_of,
    refused,
    set_gradients,
    snapshot,
    train,
    weights,
)
from pumice.optim import clip_grad_norm_

pytestmark = pytest.mark.cuda


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each(CLASSES)
@pytest.mark.parametrize("clipping", [{}, {"max_grad_norm": 1, "percentile_clipping": 5}], ids=str)
def test_a_step_never_waits_for_the_card(case, clipping):
    parameters = weights(device="cuda")
    optimizer = train(case.build(parameters, lr=torch.tensor(0.01).cuda(), **clipping), 1)
    optimizer.param_groups[0]["fused"] = True
    scaler = torch.amp.GradScaler("cuda", 4.0)
    scaler.scale(parameters[1].sum())
    with no_waiting():
        optimizer.step()
        scaler.step(optimizer)
        clip_grad_norm_(parameters, 1)
    assert [int(state["step"]) for state in optimizer.state.values()] == [3, 3]


def test_a_step_is_queued_behind_the_callers_stream():
    """torch's debug mode sees only torch's own waits; a busy stream shows the library's too."""
    expected = snapshot(train(ADAMW.build(weights(device="cuda"), max_grad_norm=1), 2))
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        parameters = weights(device="cuda")
        optimizer = train(ADAMW.build(parameters, max_grad_norm=1), 1)
        late = [gradient(each.shape, 1, index).cuda() for index, each in enumerate(parameters)]
        torch.cuda._sleep(2_000_000_000)
        for parameter, values in zip(parameters, late, strict=True):
            parameter.grad.copy_(values)
        optimizer.step()
        assert not stream.query()
    stream.synchronize()
    assert_identical(snapshot(optimizer), expected)


@each([ADAMW, Case("LAMB"), Case("SGD", momentum=0.9)])
@pytest.mark.parametrize("clipping", [{}, {"max_grad_norm": 1, "percentile_clipping": 5}], ids=str)
def test_a_captured_step_replays_with_new_gradients_and_lr(case, clipping):
    def begun():
        parameters = weights(device="cuda", dtype=torch.bfloat16)
        return train(case.build(parameters, lr=torch.tensor(0.01).cuda(), **clipping), 1)

    captured, eager = begun(), begun()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    assert_identical(snapshot(captured), snapshot(eager))

    for step in range(1, 5):
        skips = bool(clipping) and step == 3
        for optimizer in (captured, eager):
            optimizer.param_groups[0]["lr"].fill_(0.01 / step)
            for index, parameter in enumerate(parameters_of(optimizer)):
                values = gradient(parameter.shape, step, index)
                parameter.grad.copy_(values / 0 if skips else values)
        graph.replay()
        eager.step()
        assert captured.step_skipped == skips
        assert_identical(snapshot(captured), snapshot(eager))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_the_first_step_is_refused():
    parameters = weights(device="cuda")
    set_gradients(parameters, 0)
    optimizer = ADAMW.build(parameters)
    with (
        pytest.raises(RuntimeError, match="one step before capturing"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()
    assert not optimizer.state


@each([case for case in CLASSES if not case.sums_norms])
def test_many_tensors_and_blocks_give_the_cpus_bits(case):
    shapes = [(1000, 1001), *[(size,) for size in range(0, 6000, 13)]]
    on_card, on_cpu = (train(case.build(weights(shapes, device)), 3) for device in ("cuda", "cpu"))
    assert_identical(snapshot(on_card), snapshot(on_cpu))


@pytest.mark.parametrize("card_first", [True, False])
def test_one_optimizer_serves_the_cpu_and_the_card(card_first):
    def run(devices):
        parameters = [weights([(5000,)], device)[0] for device in devices]
        groups = [{"params": parameters[:2]}, {"params": parameters[2:]}]
        optimizer = train(ADAMW.build(groups, eps=0.01, state_bits=32, max_grad_norm=1), 3)
        norm = optimizer.grad_norm.item()
        parameters[1].grad[0] = torch.nan
        optimizer.step()
        assert optimizer.step_skipped
        return parameters, norm

    mixed, norm = run(["cuda", "cpu", "cuda"] if card_first else ["cpu", "cuda", "cpu"])
    expected, expected_norm = run(["cpu"] * 3)
    assert_same_change(mixed, expected, weights([(5000,)]) * 3)
    assert norm == pytest.approx(expected_norm, rel=1e-5)


def test_a_parameter_that_left_its_state_behind_is_refused():
    (parameter,) = weights([(5000,)])
    optimizer = train(ADAMW.build([parameter]), 1)
    parameter.grad = None
    parameter.data = parameter.data.cuda()
    with refused(optimizer, "on cuda"):
        train(optimizer, 1)


def test_a_step_adds_under_1_percent_to_the_cards_peak_memory():
    parameters = weights([(2048, 2048)] * 2, "cuda")
    optimizer = train(Case("LAMB").build(parameters, max_grad_norm=1), 1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    extra = torch.cuda.max_memory_allocated() - before
    assert extra < 0.01 * sum(each.nbytes for each in parameters)
