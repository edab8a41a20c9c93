import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ranks
from pumice import _C
from pumice.distributed import fp8_compress_hook

ON = [False, pytest.param(True, marks=pytest.mark.cuda)]


class Given(nn.Module):
    """Its parameters' gradients are its inputs. None leaves one unused."""

    def __init__(self, sizes, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size, dtype=dtype) for size in sizes)

    def forward(self, gradients):
        pairs = zip(self.weights, gradients, strict=True)
        return sum((w * g.to(w)).sum() for w, g in pairs if g is not None)


def hooked(model, group=None, **options):
    ddp = DistributedDataParallel(model.to(ranks.device()), process_group=group, **options)
    ddp.register_comm_hook(group, fp8_compress_hook)
    return ddp


def averaged(gradients_by_rank, dtype=torch.float32, backend=None, **options):
    if backend:
        _C.set_cpu_backend(backend)
    model = hooked(Given([g.shape for g in gradients_by_rank[0]], dtype), **options)
    # DDP makes its real buckets after the first pass.
    for _ in range(2):
        model.zero_grad()
        model(gradients_by_rank[dist.get_rank()]).backward()
    return [weight.grad.cpu() for weight in model.parameters()]


def assert_means(results, given, tolerance=0.05):
    for index, result in enumerate(results[0]):
        expected = torch.stack([each[index] for each in given]).double().mean(0)
        assert (result - expected).norm() <= tolerance * expected.norm()
        assert all(torch.equal(other[index], result) for other in results)


@pytest.mark.parametrize("cuda", ON)
@pytest.mark.parametrize(
    ("world_size", "dtype", "options"),
    [
        (1, torch.float32, {}),
        (2, torch.float32, {"bucket_cap_mb": 0.002}),
        (3, torch.bfloat16, {"gradient_as_bucket_view": True}),
    ],
)
def test_neighbours_of_any_magnitude_survive(world_size, dtype, options, cuda):
    sizes = {(37, 41): 1e20, (5,): 1e-20, (129,): 1.0, (127,): 1e-9, (0,): 1, (40, 128): 1e4}
    given = [[torch.randn(size) * by for size, by in sizes.items()] for _ in range(world_size)]
    assert_means(ranks.run(averaged, world_size, given, dtype, cuda=cuda, **options), given)


def test_every_back_end_gives_the_same_bits():
    given = [[torch.randn(700), torch.randn(3)] for _ in range(2)]
    first, *others = [ranks.run(averaged, 2, given, backend=b)[0] for b in _C.cpu_backends()]
    assert_means([first, *others], given)


def test_the_sum_is_taken_in_float32():
    # In E4M3, 448 + 448 saturates, and 448 + 1 is 448.
    given = [[torch.tensor(each)] for each in ([448.0, 448], [448.0, 1], [448.0, -448])]
    (result,) = ranks.run(averaged, 3, given)[0]
    assert result.tolist() == [448, 0.34375]


def some_unused():
    model = hooked(Given([300] * 3), find_unused_parameters=True)
    ones = torch.ones(300)
    model([ones, ones if dist.get_rank() else None, None]).backward()
    return [None if each.grad is None else each.grad.unique().item() for each in model.parameters()]


def test_layers_unused_on_one_rank_or_all():
    assert ranks.run(some_unused, 2) == [[1.0, 0.5, None]] * 2


def bad_on_one_rank(value):
    model = hooked(Given([1000, 10]))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1.0), torch.amp.GradScaler("cpu", 4.0)
    seen = []
    for step in range(2):
        gradient = torch.ones(1000)
        gradient[3] = value if (step, dist.get_rank()) == (0, 1) else 1
        optimizer.zero_grad()
        scaler.scale(model([gradient, torch.ones(10)])).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append((torch.cat(list(model.parameters())).unique().item(), scaler.get_scale()))
    return seen


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_one_bad_gradient_makes_every_rank_skip(value):
    assert ranks.run(bad_on_one_rank, 2, value) == [[(0.0, 2.0), (-1.0, 2.0)]] * 2


def share_of_float32_bytes():
    """Counts what the collectives are given, as a ring sends it."""
    model = nn.TransformerEncoderLayer(96, 4, 250)
    world_size, sent = dist.get_world_size(), []
    ddp = hooked(model)
    with torch.profiler.profile(record_shapes=True) as profile:
        ddp(torch.randn(4, 2, 96)).sum().backward()
    passes = {"gloo:all_to_all": (world_size - 1) / world_size, "gloo:all_gather": world_size - 1}
    for event in profile.profiler.kineto_results.events():
        if event.name().startswith("gloo:"):
            assert event.dtypes()[0] == "unsigned char"
            sent.append(torch.Size(event.shapes()[0]).numel() * passes[event.name()])
    weights = sum(each.numel() for each in model.parameters())
    return sum(sent) / (4 * weights * 2 * (world_size - 1) / world_size)


@pytest.mark.parametrize("world_size", [2, 3])
def test_sends_at_most_30_percent_of_the_bytes(world_size):
    shares = ranks.run(share_of_float32_bytes, world_size)
    print(shares)
    assert all(0.25 < share <= 0.30 for share in shares)


def in_a_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return None
    model = hooked(Given([9]), group)
    model([torch.full((9,), float(dist.get_rank()))]).backward()
    return model.module.weights[0].grad.unique().item()


def test_averages_within_its_group():
    assert ranks.run(in_a_subgroup, 3) == [None, 1.5, 1.5]


def in_float64():
    model = hooked(Given([3], torch.float64))
    with pytest.raises(ValueError, match=r"fp8_compress_hook.*float64"):
        model([torch.ones(3)]).backward()


def test_float64_is_refused():
    ranks.run(in_float64, 1)
