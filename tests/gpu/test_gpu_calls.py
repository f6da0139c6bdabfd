"""Every public call gives on a GPU what it gives on the CPU."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from cases import LAYOUTS, Case
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from drcme_torch import DRCMELayer, drcme, solve
from drcme_torch.sklearn import DRCMEClassifier, DRCMERegressor

KINDS = ["scalar", "classes", "ball"]
RULES = [
    {},
    {"distance": "cosine"},
    {"k": 7.5, "rho_ratio": 0.05},
    {"k": 9, "rho": 0.05, "theta": 0.5},
    {"rho_spacing": 0.25},
    {"gamma": 3.0, "rho": 0.1, "on_empty": "nearest"},
    {"decay": 1.5, "k": 30, "target_radius": 2.0},
    {"distance": torch.cdist},
]


def assert_alike(gpu, call, *inputs, tolerance=1e-5):
    """`call` gives the same tensors on both devices, and leaves them on its own."""
    results = []
    for device in (torch.device("cpu"), gpu):
        moved = [copy.deepcopy(item).to(device) for item in inputs]
        results.append([t for t in tree_leaves(call(*moved)) if t is not None])
        assert {tensor.device for tensor in results[-1]} == {device}
    expected, found = tree_map_only(torch.Tensor, torch.Tensor.cpu, results)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def with_gradients(output, *leaves):
    weights = torch.arange(output.numel(), device=output.device).view_as(output).cos()
    return output, torch.autograd.grad((weights * output).sum(), leaves, materialize_grads=True)


def usual_case(name, rows=700, width=16, queries=70):
    return Case(name, rows, width, queries, torch.float32)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("distance", ["euclidean", "cosine", "manhattan"])
def test_solutions_and_their_gradients(gpu, case, distance, smoothing):
    def call(queries, keys, targets):
        leaves = queries.requires_grad_(), keys.requires_grad_()
        found = solve(*leaves, targets, distance=distance, smoothing=smoothing, **case.options)
        return with_gradients(found.estimate, *leaves), found.risk, found.lower, found.upper

    assert_alike(gpu, call, *case.data, tolerance=max(case.tolerance, 1e-5))


@pytest.mark.parametrize("name", [*KINDS, "quantile"])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: " ".join(rule))
@pytest.mark.parametrize("training", [False, True])
def test_the_layer_in_float32(gpu, name, rule, training):
    case = usual_case(name)

    def call(head, queries):
        return with_gradients(head.train(training)(queries.requires_grad_()), queries)

    assert_alike(gpu, call, case.layer(**rule), case.queries, tolerance=2e-3)


@pytest.mark.parametrize("name", KINDS[:2])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [1, 3, 2000])
def test_hard_layouts_and_tiny_banks(gpu, name, layout, rows):
    case = usual_case(name, rows, 6)
    case.keys, queries = LAYOUTS[layout](torch.cat([case.keys, case.queries])).split([rows, 70])
    assert_alike(gpu, lambda head, queries: head(queries), case.layer(), queries, tolerance=1e-4)


@pytest.mark.parametrize("name", KINDS)
def test_masks_weights_tags_and_episodes(gpu, name):
    case = usual_case(name)

    def call(head, queries, keys, targets, mask, weights):
        episodes = queries.view(7, 10, -1).requires_grad_(), keys.view(7, 1, 100, -1)
        leaves = episodes[0], episodes[1].detach().requires_grad_()
        own = targets.view(7, 1, 100, *case.target_shape)
        return (
            drcme(queries, keys, targets, mask=mask, weights=weights, **case.options),
            head(keys[:70], ids=range(70), mask=mask[0]),
            with_gradients(drcme(*leaves, own, **case.options), *leaves),
            drcme(
                torch.cdist(queries, keys), None, targets, distance="precomputed", **case.options
            ),
            drcme(
                queries, keys, targets, k=3 + weights[:70], rho=torch.tensor(0.1), **case.options
            ),
            head(queries[:0]),
            head(queries[0]),
        )

    inputs = *case.data, torch.rand(70, 700) < 0.7, torch.rand(700)
    assert_alike(gpu, call, case.layer(), *inputs, tolerance=1e-3)


@pytest.mark.parametrize("name", KINDS)
def test_tuning_calibration_and_what_rests_on_it(gpu, name):
    case = Case(name, 400)

    def call(head, queries, targets):
        scores = head.tune(progress=False).scores.to(queries.device)
        head.calibrate()
        promises = [head.predict_set, head.certified_radius] if name == "classes" else []
        calls = head, head.novelty, *(promises or [head.predict_interval])
        return scores, head.audit(), head.risk(queries, targets), [c(queries) for c in calls]

    assert_alike(gpu, call, case.layer(), case.queries, case.targets[:6], tolerance=1e-3)


@pytest.mark.parametrize("name", KINDS[:2])
@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize(
    "grid", [{"k": [3, 6], "rho_spacing": [0.5, 2]}, {"gamma": [2, 3], "rho": [0, 0.1]}], ids=str
)
def test_a_given_grid_on_weighted_rows_in_groups(gpu, name, held_out, grid):
    case = Case(name, 200)

    def call(head, queries, keys, targets, weights):
        columns = {} if held_out else {"groups": [i // 2 for i in range(200)], "weights": weights}
        head.bank.add(keys, targets, **columns)
        rows = {"queries": queries, "targets": targets[:6]} if held_out else {}
        scores = head.tune(**rows, **grid, progress=False).scores.to(queries.device)
        head.calibrate(**rows)
        return scores, head(queries), head.novelty(queries)

    head = case.layer(False, on_empty="nearest", balanced=name == "classes")
    assert_alike(gpu, call, head, *case.data, torch.rand(200), tolerance=1e-3)


def test_the_gpu_as_the_default_device(gpu, case):
    def call(head, queries, keys, targets):
        with gpu:
            head.tune(k=[3, 5], max_rows=20, progress=False)
            head.calibrate()
            head.load_state_dict(head.state_dict())
            answers = head(queries, ids=range(6)), head.solve(queries).risk, head.novelty(queries)
            return answers, with_gradients(head.train().loss(keys.requires_grad_(), targets), keys)

    assert_alike(gpu, call, case.layer(learn=["rho"]), *case.data, tolerance=1e-2)


def test_scikit_learn_stays_on_the_cpu(gpu):
    rows = torch.randn(60, 3).numpy()
    for model, targets in ((DRCMEClassifier(), rows[:, 0] > 0), (DRCMERegressor(), rows[:, 0])):
        expected = model.fit(rows, targets).predict(rows / 2)
        with gpu:
            assert model.fit(rows, targets).predict(rows / 2) == pytest.approx(expected)
            model.calibrate(rows + 0.1, targets)
            assert len(model.kneighbors()[0]) == len(model.audit()) == len(model.novelty(rows))


def test_the_options_of_the_loss(gpu):
    classes, numbers = Case("classes", 100), Case("levels", 100)

    def call(head, regressor, keys, labels, values, weight):
        given = {"weight": weight, "label_smoothing": 0.1, "ignore_index": 1, "reduction": "none"}
        losses = [
            head.train(mode).loss(keys, labels, range(100), **given) for mode in (True, False)
        ]
        for half in (slice(50), slice(50, 100)):
            losses.append(regressor.train().loss(keys[half], values[half], memory=True))
            regressor.prototypes.keys.data += 0.1
        head.add_classes(1)
        return losses, head.train()(keys), regressor.eval()(keys)

    heads = (case.layer(learn=["prototypes"]) for case in (classes, numbers))
    assert_alike(
        gpu, call, *heads, *classes.data[1:], numbers.targets, torch.rand(4), tolerance=1e-3
    )


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("learn", [[], ["prototypes"], ["prototypes", "rho"]], ids=str)
def test_the_loss_and_the_swap(gpu, name, learn):
    case = Case(name, 100)

    def call(head, keys, targets):
        leaves = keys.requires_grad_(), *head.train().parameters()
        return [with_gradients(t, *leaves) for t in (head.loss(keys, targets), head(keys + 0.01))]

    assert_alike(gpu, call, case.layer(learn=learn), case.keys, case.targets, tolerance=1e-3)


@pytest.mark.parametrize("name", KINDS[:2])
def test_edits_and_checkpoints(gpu, name):
    case = usual_case(name)

    def call(head, queries, targets):
        head.bank.add(queries[:9], targets[:9], ids=range(1000, 1009))
        head.bank.update(range(5, 10), queries[10:15])
        head.bank.remove(range(20, 60))
        answers, file = [head(queries), head.solve(queries).ids[:, 0]], io.BytesIO()
        head.calibrate()
        torch.save(head.state_dict(), file)
        stored = torch.load(io.BytesIO(file.getvalue()))
        for device in ("cpu", queries.device):
            state = {name: entry.to(device) for name, entry in stored.items()}
            loaded = DRCMELayer.from_state_dict(state, device=queries.device)
            answers += [loaded(queries), loaded.novelty(queries)]
        return answers, head.bank.lookup([7, 1004])

    assert_alike(gpu, call, case.layer(capacity=705), case.queries, case.targets, tolerance=5e-3)


@pytest.mark.parametrize("name", KINDS)
def test_bad_input_is_named(gpu, name):
    case = usual_case(name)
    head, queries = case.layer().to(gpu), case.queries.to(gpu, copy=True)
    with pytest.raises(ValueError, match="device"):
        head(case.queries)
    for bad in (torch.nan, torch.inf):
        queries[5, 2] = bad
        with pytest.raises(ValueError, match="queries must be finite.*row 5"):
            head.eval()(queries)
        assert head.train()(queries).isnan().view(70, -1).any(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_changes_only_the_queries(cuda, name, dtype):
    case = usual_case(name)
    head, queries = case.layer().to(cuda), case.queries.to(cuda, dtype).requires_grad_()
    with torch.autocast(cuda.type, dtype):
        found, (grad,) = with_gradients(head(queries), queries)
    assert grad.dtype == dtype and torch.equal(found, head(queries.float()))


@pytest.mark.parametrize("name", KINDS)
def test_a_side_stream_and_deterministic_mode(cuda, name, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    case = usual_case(name, 5000)
    head, queries = case.layer(learn=["rho"]).to(cuda), case.queries.to(cuda).requires_grad_()
    plain, targets = case.layer().to(cuda), case.targets[:70].to(cuda)

    def step():
        outputs = plain(queries), head.eval()(queries), head.train().loss(queries, targets)
        return [with_gradients(output, queries) for output in outputs]

    torch.use_deterministic_algorithms(True)
    try:
        expected = step()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.testing.assert_close(step(), expected, atol=0, rtol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", KINDS[:2])
def test_compiled_and_exported_models(cuda, name):
    case = usual_case(name)
    model, queries = nn.Sequential(nn.Linear(16, 16), case.layer()).to(cuda), case.queries.to(cuda)
    torch.compiler.reset()
    compiled = torch.compile(model.eval(), fullgraph=True, mode="reduce-overhead")
    exported = torch.export.export(model, (queries,)).module()
    with torch.no_grad():
        for call in (compiled, compiled, compiled, exported):
            queries = queries.roll(1, 1)
            torch.testing.assert_close(call(queries), model(queries), atol=1e-3, rtol=1e-3)


def test_an_encoder_learns_under_mixed_precision(cuda):
    inputs = torch.randn(1200, 10, device=cuda)
    labels = (inputs[:, 0] * inputs[:, 1] > 0).long()
    encoder = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 16))
    model = nn.Sequential(encoder, DRCMELayer(16, num_classes=2, learn=["prototypes"])).to(cuda)
    optimiser, scaler = torch.optim.Adam(model.parameters(), 0.01), torch.amp.GradScaler(cuda.type)
    for rows in torch.randint(1000, (200, 128)):
        optimiser.zero_grad()
        with torch.autocast(cuda.type):
            loss = F.cross_entropy(model(inputs[rows]), labels[rows])
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    model[1].bank.fill(encoder, [(inputs[:1000].cpu(), labels[:1000].cpu())])
    assert (model.eval()(inputs[1000:]).argmax(1) == labels[1000:]).float().mean() > 0.85
