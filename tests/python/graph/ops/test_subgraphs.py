"""Weights, statistics and external data inside branches, loops and functions."""

import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper

from graph.onnx_support import make, require_same_as_onnxruntime
from pumice import graph
from pumice._cli._bench._case import require_close

OWN = ', "own": 1'
FUNCTION = '<domain: "own", opset_import: ["": 18, "own": 1]>'


def branching(then, otherwise="b = Neg(x)", **initializers):
    text = f"""(float[N, 2] x, bool c) => (float[N, 2] y) {{
        y = If<then_branch = yes () => (float[N, 2] a) {{ {then} }},
               else_branch = no () => (float[N, 2] b) {{ {otherwise} }}>(c) }}"""
    return make(text, **initializers)


def feeds(condition):
    return {"x": torch.randn(5, 2) + 3, "c": torch.tensor(condition)}


def test_a_captured_tensor_is_judged_by_its_use_inside():
    body = "r = Resize(x, , scales) p = MatMul(r, w) a = BatchNormalization(p, g, s, mean, var)"
    vectors = {name: torch.rand(2) + 1 for name in ("g", "s", "mean", "var")}
    model = graph.load(branching(body, scales=[1.0, 1.0], w=torch.randn(2, 2), **vectors))
    assert list(model.trainable) == ["w", "g", "s"]
    model.train()(**feeds(True))
    assert not torch.equal(model.weights["mean"], vectors["mean"])
    require_same_as_onnxruntime(model.eval(), model.to_proto(), feeds(True))


@pytest.mark.parametrize("as_nodes", [False, True])
def test_weights_stored_in_branches_train_though_they_share_a_name(as_nodes):
    constant = "w = Constant<value = float[2, 2] {1, 2, 3, 4}>()" * as_nodes
    proto = branching(f"{constant} a = MatMul(x, w)", f"{constant} b = Gemm(x, w)")
    for branch in () if as_nodes else proto.graph.node[0].attribute:
        branch.g.initializer.append(numpy_helper.from_array(torch.randn(2, 2).numpy(), "w"))
    model = graph.load(proto)
    assert len(model.trainable) == 2
    for condition in (False, True):
        require_same_as_onnxruntime(model, proto, feeds(condition))
    before = [model(torch.eye(2), torch.tensor(each)) for each in (False, True)]
    before[1].sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    saved = model.to_proto()
    onnx.checker.check_model(saved, full_check=True)
    for condition, old in enumerate(before):
        require_close(model(torch.eye(2), torch.tensor(bool(condition))), old - condition, 1e-6)
        require_same_as_onnxruntime(model, saved, feeds(bool(condition)))


def test_a_weight_stored_in_a_loop_trains():
    text = """(float[N, 2] x, int64 n) => (float[N, 2] y) {
        y = Loop<body = step (int64 i, bool c, float[N, 2] h) => (bool d, float[N, 2] p) {
            w = Constant<value = float[2, 2] {1, 2, 3, 4}>() d = Identity(c) p = MatMul(h, w)
        }>(n, , x) }"""
    model, inputs = graph.load(make(text)), {"x": torch.randn(3, 2), "n": torch.tensor(2)}
    ours, plain = model(**inputs), inputs["x"] @ model.w @ model.w
    require_close(*(torch.autograd.grad(y.sum(), model.w)[0] for y in (ours, plain)), 1e-6)
    require_same_as_onnxruntime(model, model.to_proto(), inputs)


def with_external_tensor(where, location):
    constant = "k = Constant<value = float {0}>()"
    if where == "branch":
        proto = branching(f"{constant} a = Mul(x, k)")
        node = proto.graph.node[0].attribute[0].g.node[0]
    else:
        text = f"""(float[N, 2] x, bool c) => (float[N, 2] y) {{ y = own.F(x) }}
            {FUNCTION} F (a) => (b) {{ {constant} b = Mul(a, k) }}"""
        proto = make(text, imports=OWN)
        node = proto.functions[0].node[0]
    tensor = node.attribute[0].t
    tensor.ClearField("float_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return proto


@pytest.mark.parametrize("where", ["branch", "function"])
def test_nested_external_data_is_confined_protected_and_saved(where, tmp_path):
    path = tmp_path / "model" / "in.onnx"
    path.parent.mkdir()
    for folder in (tmp_path, path.parent):
        (folder / "k.bin").write_bytes(torch.tensor(3.0).numpy().tobytes())
    path.write_bytes(with_external_tensor(where, "../k.bin").SerializeToString())
    with pytest.raises(graph.ModelError, match="outside the model's folder"):
        graph.load(path)
    path.write_bytes(with_external_tensor(where, "k.bin").SerializeToString())
    model, inputs = graph.load(path), feeds(True)
    with pytest.raises(graph.ModelError, match="part of the model"):
        model.save(path.parent / "k.bin")
    assert torch.equal(graph.load(model.to_proto())(**inputs), 3 * inputs["x"])


def test_a_sparse_initializer_of_a_branch_is_named():
    proto = branching("a = Mul(x, k)")
    proto.graph.node[0].attribute[0].g.sparse_initializer.add().values.name = "k"
    with pytest.raises(graph.ModelError, match="sparse initializers"):
        graph.load(proto)


def test_an_opset_that_only_a_function_imports():
    text = f"""(float[2, 3, 4] x) => (float[2, 3, 4] y) {{ y = own.F(x) }}
        {FUNCTION} F (a) => (b) {{ b = Softmax(a) }}"""
    proto, x = make(text, imports=OWN), torch.randn(2, 3, 4)
    del proto.opset_import[0]
    require_close(graph.load(proto)(x), x.softmax(-1), 1e-6)


def test_splitting_leaves_the_arguments_of_a_function_alone():
    text = f"""(float[N, 2] x) => (float[N, 2] y) {{ p = Add(x, b) y = own.F(b, p) }}
        {FUNCTION} F (bias, a) => (c) {{ c = Add(a, bias) }}"""
    model = graph.load(make(text, imports=OWN, b=torch.ones(2)), split_aliases=True)
    require_same_as_onnxruntime(model, model.to_proto(), {"x": torch.randn(3, 2)})


@pytest.mark.parametrize(("levels", "elements"), [(21, 1), (14, 2**16)])
def test_functions_that_multiply_nodes_or_bytes_are_refused(levels, elements):
    text = "(float x) => (float y) { y = own.F0(x) }"
    for level in range(levels):
        call = f"own.F{level + 1}"
        text += f"{FUNCTION} F{level} (a) => (c) {{ b = {call}(a) c = {call}(b) }}"
    text += f"{FUNCTION} F{levels} (a) => (c) {{ c = Constant<value = float {{0}}>() }}"
    proto = make(text, imports=OWN)
    value = numpy_helper.from_array(torch.zeros(elements).numpy())
    proto.functions[-1].node[0].attribute[0].t.CopyFrom(value)
    with pytest.raises(graph.ModelError, match="functions expand to over"):
        graph.load(proto)
