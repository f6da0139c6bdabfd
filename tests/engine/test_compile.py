import io

import numpy as np
import pytest
import torch
from cases import Case
from torch import nn

from drcme_torch import DRCMELayer, drcme


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def model_of(case, **options):
    return nn.Sequential(nn.Linear(5, 5).double(), case.layer(**options)).eval()


def test_inference_compiles_whole_with_the_same_answers_and_gradients(case):
    model = model_of(case, learn=["rho"])
    compiled = torch.compile(model, fullgraph=case.name != "convex", backend="aot_eager")
    results = []
    for call in (model, compiled):
        output = call(case.queries)
        total = output.square().sum() + sum(0 * parameter.sum() for parameter in model.parameters())
        results.append([output, *torch.autograd.grad(total, list(model.parameters()))])
    case.close(*results)


def test_the_default_compiler_follows_a_bank_that_changes():
    case = Case("scalar")
    model = model_of(case)
    compiled = torch.compile(model, fullgraph=True)
    for step in range(1, 12):
        model[1].bank.add(torch.randn(3, 5), torch.randn(3), ids=torch.arange(3) + 100 * step)
        with torch.no_grad():
            case.close(compiled(case.queries[: 2 + step % 4]), model(case.queries[: 2 + step % 4]))


def test_the_function_compiles_whole():
    case = Case("classes")
    compiled = torch.compile(
        lambda *data: drcme(*data, num_classes=4, k=3), fullgraph=True, backend="aot_eager"
    )
    case.close(compiled(*case.data), drcme(*case.data, num_classes=4, k=3))


@pytest.mark.parametrize("name", ["scalar", "classes"])
def test_training_runs_inside_compile(name):
    case = Case(name)
    encoder, head = model_of(case).train()

    def step(inputs):
        return head.loss(encoder(inputs), case.targets) + head(encoder(inputs)).mean()

    steps = step, torch.compile(step, backend="aot_eager")
    case.close(*(torch.autograd.grad(call(case.keys), encoder.weight) for call in steps))


@pytest.mark.parametrize("name", ["scalar", "classes", "ball"])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_is_saved_with_its_bank_and_takes_any_batch(name, strict):
    case = Case(name)
    model, file = model_of(case, learn=["rho"]), io.BytesIO()
    shapes = [{0: torch.export.Dim("batch")}]
    torch.export.save(
        torch.export.export(model, (case.queries,), dynamic_shapes=shapes, strict=strict), file
    )
    file.seek(0)
    case.close(torch.export.load(file).module()(case.keys), model(case.keys))


def test_the_compiler_leaves_the_inside_of_solve_alone(case):
    head, graphs = case.layer().eval(), []
    compiled = torch.compile(head.solve, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(compiled(case.queries), head.solve(case.queries))
    assert len(graphs) <= 1


def test_a_new_calibration_is_not_compiled_again():
    head, queries = DRCMELayer(4, num_classes=3).eval(), torch.randn(5, 4)
    compiled = torch.compile(head, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn in range(6):
        head.bank.add(keys := torch.randn(60, 4), (keys[:, 0] + torch.randn(60) > 0).long())
        head.calibrate()
        with torch.compiler.set_stance("fail_on_recompile" if turn > 2 else "default"):
            torch.testing.assert_close(compiled(queries), head(queries))


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": (torch.tensor(-9.0), torch.tensor(9.0))},
        {"quantile": np.linspace(0.1, 0.9, 3)},
        {"quantile": torch.tensor([0.25, 0.75])},
    ],
    ids=str,
)
def test_options_that_are_arrays_compile_and_export(options):
    head, queries = DRCMELayer(4, **options), torch.randn(5, 4)
    head.bank.add(torch.randn(60, 4), torch.randn(60))
    with pytest.raises(RuntimeError, match=r"only in eval\(\)"):
        torch.export.export(head, (queries,))
    compiled = torch.compile(head.eval(), fullgraph=True, backend="aot_eager")
    for call in compiled, torch.export.export(head, (queries,)).module():
        assert torch.equal(call(queries), head(queries))
