"""A session's draws depend on its seed and its step, and on nothing else."""

import pytest
import torch

from graph.onnx_support import make
from graph.train import support
from pumice import graph

DRAWS = {
    "dropout": "r = Dropout(h)",
    "seeded dropout": "r = Dropout<seed = 3>(h)",
    "seeded noise": "n = RandomNormalLike<seed = 3.0>(h) r = Add(h, n)",
    "noise": "n = RandomUniform<shape = [2, 4, 6]>() r = Mul(h, n)",
    "attention": "k = Transpose<perm = [0, 2, 1]>(h) s = MatMul(h, k) p = Softmax(s) "
    "d = Dropout(p) r = MatMul(d, h)",
}
BATCH = {"x": support.signed(2, 4, 6, seed=0), "labels": support.signed(2, 4, 6, seed=1)}


def model(draw):
    body = f"h = MatMul(x, a) {DRAWS[draw]} y = MatMul(r, b)"
    weights = {"a": support.signed(6, 6, seed=2) / 3, "b": support.signed(6, 6, seed=3)}
    return make(f"(float[2, 4, 6] x) => (float[2, 4, 6] y) {{ {body} }}", **weights)


class Meddler(torch.overrides.TorchFunctionMode):
    """Draws between any two operations, as another thread may."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        torch.rand(1)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("draw", DRAWS)
def test_resumes_bit_for_bit_in_other_stages_while_others_draw(draw, tmp_path):
    first = support.session(graph.SGD(0.0), model(draw))
    assert len({float(first.step(BATCH).loss) for _ in range(3)}) == 3
    first.set(lr=0.1)
    first.save(tmp_path / "saved")
    second = support.session(graph.SGD(), model(draw), stages=["h"])
    second.load(tmp_path / "saved")
    for _ in range(2):
        first.step(BATCH)
        with Meddler():
            second.step(BATCH)
    support.assert_identical(support.snapshot(second), support.snapshot(first))


@pytest.mark.parametrize("draw", ["seeded dropout", "seeded noise"])
def test_a_module_s_state_dict_resumes_its_seeded_nodes(draw):
    first, second = (graph.load(model(draw)).train() for _ in range(2))
    x = torch.tensor(BATCH["x"])
    earlier = first(x)
    second.load_state_dict(first.state_dict())
    assert torch.equal(later := first(x), second(x))
    assert not torch.equal(later, earlier)


def test_attention_drops_as_its_nodes_do():
    fused, apart = (support.session(model=model("attention"), anchors=a) for a in ([], ["d"]))
    assert "Attention" in fused.dump()
    assert "Attention" not in apart.dump()
    torch.testing.assert_close(fused.step(BATCH).loss, apart.step(BATCH).loss)
