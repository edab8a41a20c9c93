"""Damaged, unsupported and oversized models."""

import runpy
import sys

import onnx
import pytest
import torch
from onnx import TensorProto

from graph.onnx_support import dense, make
from pumice import graph
from pumice.graph import ModelError


def test_a_path_bytes_and_a_proto_load_alike(tmp_path):
    proto, x, path = dense(), torch.randn(3, 6), tmp_path / "model.onnx"
    data = proto.SerializeToString()
    path.write_bytes(data)
    first, *others = (graph.load(source)(x) for source in (proto, data, path, str(path)))
    assert all(torch.equal(first, each) for each in others)
    assert proto.SerializeToString() == data


def test_every_truncation_is_refused():
    data = dense().SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ModelError, match="truncated"):
            graph.load(data[:length])


def test_a_damaged_byte_loads_or_gets_a_model_error():
    data = dense().SerializeToString()
    refused = 0
    for index in range(len(data)):
        damaged = bytearray(data)
        damaged[index] ^= 1 << index % 8
        try:
            graph.load(damaged)
        except ModelError:
            refused += 1
    assert 0 < refused < len(data)


def test_a_name_that_is_not_text():
    with pytest.raises(ModelError, match="not UTF-8"):
        graph.load(dense().SerializeToString().replace(b"graph", b"gr\xffph"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, b) b = Neg(a) y = Neg(b)", "cycle through '[ab]', '[ab]'$"),
        ("y = Add(x, y)", "cycle through 'y'"),
        ("y = Add(x, lost)", "'lost' is used, but nothing"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("y = Neg<size = 1>(x)", "not valid: .*size"),
        ("y = Add(x, i)", "types or shapes do not fit"),
        ("y = MatMul(x, w)", "types or shapes do not fit"),
        ("z = Div(i, i) y = Cast<to = 1>(z)", "constant cannot be computed: Div node 'z'"),
    ],
)
def test_invalid_graphs(body, message):
    proto = make(f"(float[2] x) => (float[2] y) {{ {body} }}", i=[0, 0], w=torch.ones(3, 2))
    with pytest.raises(ModelError, match=message):
        graph.load(proto)


def test_a_function_that_calls_itself():
    text = """(float[2] x) => (float[2] y) { y = own.Again(x) }
        <domain: "own", opset_import: ["own": 1]> Again (a) => (b) { b = own.Again(a) }"""
    with pytest.raises(ModelError, match="'Again' is in a cycle"):
        graph.load(make(text, imports=', "own": 1'))


def test_unsorted_nodes_and_stale_shapes_are_overlooked():
    model = graph.load(make("(float[2] x) => (float[5] y) { y = Neg(a) a = Abs(x) }"))
    assert model(torch.tensor([1.0, -2])).tolist() == [-1, -2]
    onnx.checker.check_model(model.to_proto())


def test_all_that_is_unsupported_is_named_at_once():
    text = """(float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) {
        a = other.Mystery(x) b = other.Mystery(a) u = Unique(x) v = Unheard(x)
        f = Cast<to = 17>(x)
        p = Pad<mode = "mirror">(x, pads) y = pumice.Linear(x, x, x) }"""
    with pytest.raises(ModelError) as caught:
        graph.load(make(text, 19, ', "other": 1, "pumice": 1', pads=[0] * 8))
    assert {
        "  Cast with type float8e4m3fn: 'f'",
        "  Pad with mode='mirror': 'p'",
        "  operator Unheard: 'v'",
        "  operator Unique: 'u'",
        "  operator other.Mystery: 'a' and 1 more",
        "  operator pumice.Linear: 'y'",
    } <= set(str(caught.value).splitlines())


@pytest.mark.parametrize(("opset", "message"), [(5, "Relu with .* opset 1"), (999, "opset 999")])
def test_opsets_out_of_range(opset, message):
    with pytest.raises(ModelError, match=message):
        graph.load(make("(float[2] x) => (float[2] y) { y = Relu(x) }", opset))


@pytest.mark.parametrize("size", ["stored", "computed"])
def test_large_constants_are_limited_in_total(size):
    def with_gibibytes(count):
        nodes = " ".join(f"c{index} = ConstantOfShape({size})" for index in range(count))
        body = f"computed = Abs(stored) {nodes} y = Sum({', '.join(f'c{i}' for i in range(count))})"
        return make(f"() => (float[A] y) {{ {body} }}", stored=[2**28])

    graph.load(with_gibibytes(16))
    graph.load(with_gibibytes(17), max_tensor_bytes=2**35)
    with pytest.raises(ModelError, match=r"'c16'.* 17,179,869,184 bytes for all of them"):
        graph.load(with_gibibytes(1000))


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "y = ConstantOfShape(size)",
        "y = Expand(one, size)",
        "y = Tile(one, size)",
        "n = ReduceProd<keepdims = 0>(size) f = Cast<to = 1>(n) y = Range(step, f, step)",
        "n = ReduceMax(size) a = Expand(one, n) b = Transpose(a) y = Add(a, b)",
    ],
)
def test_absurd_constants_are_refused(body, computed):
    """ONNX's inference sees a stored size; a computed one shows only in folding."""
    body = f"size = Abs(stored) {body}" if computed else body.replace("size", "stored")
    proto = make(f"() => (float[A, B] y) {{ {body} }}", stored=[10**6] * 2, one=[[1.0]], step=1.0)
    with pytest.raises(ModelError, match=r"limit of 17,179,869,184 bytes .*max_tensor_bytes"):
        graph.load(proto)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([2**40, 2**40], "over the limit"),
        ([2**15, 2**15], "holds 96 bytes"),
        ([-6, -4], "negative size"),
    ],
)
def test_an_initializer_that_lies_about_its_size(dims, message):
    proto = dense()
    proto.graph.initializer[0].dims[:] = dims
    with pytest.raises(ModelError, match=message):
        graph.load(proto)


def test_the_limit_can_be_set():
    graph.load(dense(), max_tensor_bytes=96)
    with pytest.raises(ModelError, match=r"'w1' has shape .* limit of 95 bytes"):
        graph.load(dense(), max_tensor_bytes=95)


@pytest.fixture
def external(tmp_path):
    """Writes a model whose first weight lies at the given location; `data.bin` holds it."""
    proto, folder = dense(), tmp_path / "model"
    weight = proto.graph.initializer[0]
    folder.mkdir()
    for each in (folder / "data.bin", tmp_path / "outside.bin"):
        each.write_bytes(bytes(8) + weight.raw_data)
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    (folder / "inner.bin").symlink_to(folder / "data.bin")
    (folder / "up").symlink_to(tmp_path)
    expected = graph.load(proto).w1
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL

    def write(location, **entries):
        for key, value in {"location": location, "offset": 8, **entries}.items():
            weight.external_data.add(key=key, value=str(value))
        (folder / "model.onnx").write_bytes(proto.SerializeToString())
        return folder / "model.onnx", expected

    return write


@pytest.mark.parametrize("location", ["data.bin", "inner.bin"])
def test_external_data(external, location):
    path, expected = external(location)
    assert torch.equal(graph.load(path).w1, expected)
    with pytest.raises(ModelError, match="load the model by its path"):
        graph.load(path.read_bytes())


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("lost.bin", {}, "lost.bin of tensor 'w1' is missing"),
        ("data.bin", {"offset": 9}, "too short"),
        ("data.bin", {"offset": -1}, "offset -1"),
        ("data.bin", {"length": 92}, "needs 96 bytes"),
        ("data.bin", {"length": "all"}, "not a number"),
        ("../outside.bin", {}, "outside the model's folder"),
        ("{}/outside.bin", {}, "outside the model's folder"),
        ("link.bin", {}, "outside the model's folder"),
        ("up/outside.bin", {}, "outside the model's folder"),
    ],
)
def test_bad_external_data(external, tmp_path, location, entries, message):
    path, _ = external(location.format(tmp_path), **entries)
    with pytest.raises(ModelError, match=message):
        graph.load(path)


@pytest.mark.parametrize("leads_to", ["blob", "shared blob", "elsewhere"])
def test_external_data_in_hugging_face_s_cache(external, tmp_path, leads_to):
    path, expected = external("data.bin")
    blobs, snapshot = tmp_path / "repo/blobs", tmp_path / "repo/snapshots/5f3a"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    path.rename(blobs / "one")
    if leads_to == "shared blob":
        (blobs / "two").symlink_to("../../outside.bin")
    else:
        path.with_name("data.bin").rename(blobs / "two")
    (snapshot / "model.onnx").symlink_to("../../blobs/one")
    data = "../../../outside.bin" if leads_to == "elsewhere" else "../../blobs/two"
    (snapshot / "data.bin").symlink_to(data)
    if leads_to == "elsewhere":
        with pytest.raises(ModelError, match="outside the model's folder"):
            graph.load(snapshot / "model.onnx")
    else:
        assert torch.equal(graph.load(snapshot / "model.onnx").w1, expected)


def test_a_missing_onnx_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'pumice\[onnx\]'"):
        runpy.run_path(graph.__file__)
