import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from prepare.support import assert_close, batch, gradients, prepared_copy, step, twins
from prepare.test_lora import lora_twins


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def operators(compiler):
    return {str(node.target) for graph in compiler.graphs for node in graph.graph.nodes}


@pytest.mark.parametrize(
    "family",
    ["llama", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt2", "lora"))],
)
def test_a_model_compiles_to_one_graph(family):
    prepared, model = lora_twins() if family == "lora" else twins(family, num_hidden_layers=1)
    if family == "gpt2":  # otherwise transformers logs a warning, which breaks the graph
        prepared.loss_type = "ForCausalLM"
    compiler = CompileCounterWithBackend("aot_eager" if family == "llama" else "eager")
    compiled, inputs = (
        torch.compile(prepared, backend=compiler, fullgraph=True),
        batch(padding="right"),
    )
    assert_close(step(compiled, inputs), step(model, inputs))
    assert_close(compiled(**inputs).logits, model(**inputs).logits)
    assert compiler.frame_count == 1
    expected = {"linear", "attention"} | {
        "llama": {"swiglu", "rope", "norm"},
        "lora": {"lora_linear"},
    }.get(family, {"norm"})
    for name in expected:
        assert f"{name}_forward" in " ".join(operators(compiler))


@pytest.mark.slow
def test_a_graph_break_inside_attention_and_a_compiled_loss_on_the_logits():
    inputs, found = batch(), []
    for model in twins(num_hidden_layers=1):
        layer = model.model.layers[0]
        layer.self_attn.k_proj.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        layer.compile(backend="eager")
        output = model(**inputs)
        extra = torch.compile(lambda z: z.square().mean(), backend="eager")(output.logits)
        (output.loss + extra).backward()
        found.append([extra, gradients(model)])
    assert_close(*found)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        self.last = self.layer(x) @ self.layer.weight
        return self.last + 1


def test_a_module_that_multiplies_and_sets_attributes_compiles_to_one_graph():
    model, x = Counting(), torch.randn(3, 4)
    prepared = prepared_copy(model)
    assert_close(torch.compile(prepared, backend="eager", fullgraph=True)(x), model(x))
    assert_close(prepared.last, model.last)


@pytest.mark.slow
def test_an_exported_model_runs_without_pumice():
    prepared, model = twins(num_hidden_layers=1, use_cache=False)
    inputs = batch()
    program = torch.export.export(prepared, (), inputs)
    assert "pumice" not in program.graph_module.code
    assert_close(program.module()(**inputs).loss, model(**inputs).loss)
