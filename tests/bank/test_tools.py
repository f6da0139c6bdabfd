"""The layer among torch's tools, each the real library."""

import copy
import io
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from cases import Case
from timm.utils import ModelEmaV3
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim.swa_utils import AveragedModel

from drcme_torch import DRCMELayer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
LEARN = ["prototypes", "rho"]


class Bert(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = transformers.BertModel(config)
        self.head = DRCMELayer(8, num_classes=3, learn=LEARN)
        self.post_init()

    def forward(self, tokens):
        return self.head(self.bert(tokens).pooler_output)


def tiny_config():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 20}
    return transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_pretrained_brings_back_the_rows_settings_and_calibration(tmp_path, dtype):
    model, tokens = Bert(tiny_config()).to(dtype).eval(), torch.randint(20, (60, 4))
    rows = [(tokens, tokens[:, 0] % 3, torch.arange(60))]
    model.head.bank.fill(lambda x: model.bert(x).pooler_output, rows)
    model.head.tune(progress=False)
    model.head.log_rho_spacing.data += 1
    model.head.calibrate()
    model.save_pretrained(tmp_path)
    loaded = Bert.from_pretrained(tmp_path, dtype=dtype)
    torch.testing.assert_close(loaded.head.state_dict(), model.head.state_dict(), atol=0, rtol=0)
    assert torch.equal(loaded(tokens), model(tokens))
    assert loaded.head.novelty(torch.full((8,), 9.0)) > 0.9


def test_a_pretrained_backbone_loads_beside_a_new_head(tmp_path):
    transformers.BertModel(tiny_config()).save_pretrained(tmp_path)
    model, tokens = Bert.from_pretrained(tmp_path), torch.randint(20, (9, 4))
    fresh = DRCMELayer(8, num_classes=3, learn=LEARN)
    assert model.head.rho == fresh.rho
    for own, usual in zip(
        model.head.prototypes.parameters(), fresh.prototypes.parameters(), strict=True
    ):
        assert own.std().nan_to_num().item() == pytest.approx(
            usual.std().nan_to_num().item(), rel=0.6
        )
    model.head.bank.fill(lambda x: model.bert(x).pooler_output, [(tokens, tokens[:, 0] % 3)])
    assert model(tokens).isfinite().all()


@pytest.mark.parametrize("route", ["module", "state_dict", "helpers", "async"])
def test_a_distributed_checkpoint_loads_into_a_new_layer(tmp_path, route):
    case = Case("classes")
    saved = nn.Sequential(case.layer(learn=["rho"], distance="cosine"))
    fresh = nn.Sequential(DRCMELayer(5, num_classes=4, learn=["rho"])).eval()
    state_of = {"module": lambda model: model, "helpers": get_model_state_dict}.get(
        route, nn.Module.state_dict
    )
    if route == "async":
        dcp.async_save({"model": state_of(saved)}, checkpoint_id=tmp_path).result()
    else:
        dcp.save({"model": state_of(saved)}, checkpoint_id=tmp_path)
    state = {"model": state_of(fresh)}
    dcp.load(state, checkpoint_id=tmp_path)
    if route != "module":
        set_model_state_dict(fresh, state["model"])
    assert torch.equal(fresh(case.queries), saved(case.queries))


@pytest.mark.parametrize("route", ["assign", "to_empty"])
@pytest.mark.parametrize("by_argument", [False, True])
def test_a_layer_built_on_the_meta_device_loads(route, by_argument):
    case = Case("scalar")
    saved = case.layer(learn=LEARN)
    with torch.device("cpu" if by_argument else "meta"):
        head = DRCMELayer(5, learn=LEARN, device="meta" if by_argument else None).eval()
        assert all(parameter.is_meta for parameter in head.parameters())
        assert head.state_dict().keys() == saved.state_dict().keys()
    if route == "to_empty":
        head.to_empty(device="cpu")
    head.load_state_dict(saved.state_dict(), assign=route == "assign")
    assert torch.equal(head(case.queries), saved(case.queries))
    head.bank.add(case.queries, case.targets[:6], ids=range(50, 56))
    assert len(head.bank) == 46 and head.bank.keys.is_cpu


def test_dtype_sets_the_parameters_and_the_least_precision_of_the_keys():
    for dtype, kept in ((torch.float64, torch.float64), (torch.bfloat16, torch.float32)):
        head = DRCMELayer(2, learn=LEARN, dtype=dtype)
        head.bank.add(torch.randn(9, 2), torch.randn(9))
        assert {p.dtype for p in head.parameters()} == {dtype} and head.bank.keys.dtype == kept


@pytest.mark.parametrize("averager", [ModelEmaV3, AveragedModel])
@pytest.mark.parametrize("rows_at_first", [0, 10, 40])
def test_an_average_of_the_weights_never_averages_rows(averager, rows_at_first):
    case = Case("classes", dtype=torch.float32)
    model = nn.Sequential(nn.Linear(5, 5), case.layer(filled=False, learn=LEARN))
    model[1].bank.add(case.keys[:rows_at_first], case.targets[:rows_at_first])
    average, loader = averager(model), [case.data[1:]]
    for _ in range(2):
        model[0].weight.data += 1
        model[1].bank.fill(model[0], loader)
        (average.update if averager is ModelEmaV3 else average.update_parameters)(model)
    encoder, head = average.module
    assert torch.equal(head.bank.keys, case.keys[:rows_at_first])
    assert not torch.equal(encoder.weight, model[0].weight)
    head.bank.fill(encoder, loader)
    assert torch.equal(head.bank.keys, encoder(case.keys))


def check_answers(_, head, queries, expected):
    assert torch.equal(head(queries), expected)
    head.bank.add(queries, expected, ids=range(100, 106))


def test_a_filled_layer_reaches_a_spawned_process():
    case = Case("scalar")
    head = case.layer()
    head.bank.add(case.keys[:1], case.targets[:1], ids=[99])  # Its storage now has spare room.
    torch.multiprocessing.spawn(check_answers, (head, case.queries, head(case.queries)))
    head.bank.add(case.keys[:1], case.targets[:1], ids=[100])
    assert len(head.bank) == 42


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def numbered(ids):
    ids = torch.as_tensor(ids)
    return ids[:, None].double(), ids.double(), ids


def test_threads_that_add_lose_nothing(restless_threads):
    bank = DRCMELayer(1).bank
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda id_: bank.add(*numbered([id_])), range(4000)))
    assert sorted(bank.ids.tolist()) == list(range(4000))
    assert bank.keys[:, 0].tolist() == bank.targets.tolist() == bank.ids.tolist()


def test_a_call_sees_one_state_while_another_thread_writes(restless_threads):
    head = DRCMELayer(1, k=3, rho=0).eval()
    head.bank.add(*numbered(range(600)))

    def write():
        for id_ in range(300):
            head.bank.remove([id_])
            head.bank.add(*numbered([id_ + 600]))

    queries = torch.tensor([[400.25], [500.25]]).double()
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            solution = head.solve(queries)
            assert solution.ids.tolist() == [[400, 401, 399], [500, 501, 499]]
            assert torch.equal(solution.distances, (solution.worst_targets - queries).abs())
            twin = copy.deepcopy(head).bank
            assert twin.targets.tolist() == twin.ids.tolist()
        writing.result()


def test_the_solution_has_the_ids_and_distances_of_its_atoms(case):
    head = case.layer(filled=False)
    head.bank.add(case.keys, case.targets, ids=3 * torch.arange(40) + 7)
    solution = head.solve(case.queries)
    assert torch.equal(solution.ids, 3 * solution.indices + 7)
    expected = torch.cdist(case.queries, case.keys).gather(1, solution.indices.flatten(1))
    case.close(solution.distances.flatten(1), expected)
    assert head.solve(*case.data).ids is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("training", [False, True])
def test_tracing_is_refused_and_points_to_export(training):
    case = Case("classes")
    head = case.layer().train(training)
    with pytest.raises(RuntimeError, match="torch.export"):
        torch.onnx.export(head, (case.queries,), io.BytesIO(), dynamo=False)


def test_fill_takes_tokens_and_skips_ignored_labels():
    tokens, labels = torch.randn(4, 3, 2), torch.randint(3, (4, 3))
    labels[:, 2] = labels[3] = -100
    head, batch = DRCMELayer(2, num_classes=3), {"x": {"tokens": tokens}, "y": labels}
    head.bank.fill(lambda x: x["tokens"], [batch], unpack=lambda b: (b["x"], b["y"], [5, 6, 7, 8]))
    assert torch.equal(head.bank.keys, tokens[:3, :2].flatten(0, 1))
    assert head.bank.groups.tolist() == [5, 5, 6, 6, 7, 7] and head.bank.ids is None
    with pytest.raises(ValueError, match="unpack="):
        head.bank.fill(nn.Identity(), [batch])
