"""Checkpoints describe themselves, and those of every released format open.

The files in `stored/` were written by the release that their name gives. Never replace one.
"""

import json
import math
from pathlib import Path

import pytest
import safetensors.torch
import torch
from cases import Case
from torch import nn

from drcme_torch import DRCMELayer
from drcme_torch._bank.packed import pack, unpack

STORED = Path(__file__).with_name("stored")
VERSION_1 = torch.load(STORED / "answers_v1.pt", weights_only=True)
VERSION_2 = torch.load(STORED / "answers_v2.pt", weights_only=True)
OPTIONS = [
    {"distance": "cosine"},
    {"k": 5},
    {"k": torch.tensor([5.0]), "theta": math.inf},
    {"gamma": 2.0, "rho_ratio": 0.2, "on_empty": "nearest"},
    {"decay": 4, "target_radius": 2.0},
    {"quantile": 0.3},
    {"quantile": torch.tensor([0.2, 0.9]), "bounds": (-9, math.inf)},
    {"num_classes": 4, "balanced": True},
    {"rho": nn.Parameter(torch.tensor(0.3))},
    {"learn": ["rho"]},
    {"gamma": 3.0, "rho": 0.1, "theta": 2.0, "learn": ["rho", "gamma", "theta"]},
]


def filled(**options):
    case = Case("classes" if "num_classes" in options else "scalar")
    head = case.layer(**options)
    for parameter in head.parameters():
        parameter.data += 0.25
    return head, case.queries


def same_state(first, second):
    torch.testing.assert_close(dict(first), dict(second), atol=0, rtol=0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("tuned", [False, True])
def test_a_default_layer_and_from_state_dict_answer_as_the_saved_one(options, tuned, tmp_path):
    head, queries = filled(**options)
    if tuned:
        head.tune(progress=False)
    safetensors.torch.save_file(nn.ModuleDict({"head": head}).state_dict(), tmp_path / "model")
    torch.save(head.state_dict(), tmp_path / "head")
    default = DRCMELayer(5).eval()
    default.load_state_dict(torch.load(tmp_path / "head", weights_only=True))
    built = DRCMELayer.from_state_dict(safetensors.torch.load_file(tmp_path / "model"), "head.")
    again = DRCMELayer.from_state_dict(default.state_dict())
    for twin in (default, built, again):
        torch.testing.assert_close(twin(queries), head(queries))
    assert sum(name.startswith("log_") for name in built.state_dict()) == len(
        options.get("learn", ())
    )


def test_from_state_dict_rebuilds_vectors_prototypes_and_the_capacity(case):
    head = case.layer(learn=["prototypes"], capacity=30, dtype=torch.float64)
    functions = {"loss_fn": case.options["loss_fn"]} if case.name == "convex" else {}
    random_state = torch.get_rng_state()
    twin = DRCMELayer.from_state_dict(head.state_dict(), **functions)
    assert torch.equal(torch.get_rng_state(), random_state) and twin.bank.capacity == 30
    case.close(twin(case.queries), head(case.queries))
    case.close(twin.train()(case.queries), head.train()(case.queries))


@pytest.mark.parametrize(
    ("saved", "named", "outcome"),
    [
        ({"distance": "cosine", "k": 5}, {"distance": "euclidean"}, {"k": 5}),
        ({"gamma": 3.0, "rho": 0.2}, {"k": 4}, {"k": 4, "rho": 0.2}),
        ({"rho": 0.2, "quantile": 0.3}, {"rho_ratio": 0.1}, {"rho_ratio": 0.1, "quantile": 0.3}),
        ({"num_classes": 4}, {"num_classes": 6}, {"num_classes": 6}),
    ],
)
def test_what_the_constructor_named_wins(saved, named, outcome):
    head, queries = filled(**saved)
    loading, expected = DRCMELayer(5, **named).eval(), DRCMELayer(5, **outcome).eval()
    loading.load_state_dict(head.state_dict())
    expected.bank.add(head.bank.keys, head.bank.targets)
    assert torch.equal(loading(queries), expected(queries))


def test_a_tuned_value_gives_way_only_to_a_newly_named_one():
    head = filled(k=5)[0]
    head.tune(k=[3], progress=False)
    for named, k in (({}, 3), ({"k": 5}, 3), ({"k": 7}, 7)):
        assert DRCMELayer.from_state_dict(head.state_dict(), **named).options.k == k


def test_a_second_checkpoint_replaces_the_options_of_the_first():
    layer, (plain, queries) = DRCMELayer(5).eval(), filled()
    for source in (filled(num_classes=4, distance="cosine")[0], plain):
        layer.load_state_dict(source.state_dict())
    assert torch.equal(layer(queries), plain(queries))


@pytest.mark.parametrize("name", ["distance", "loss_fn"])
def test_a_function_is_asked_for_by_name(name):
    given = {name: torch.cdist if name == "distance" else lambda y, beta: (y - beta) ** 2}
    head, queries = filled(**given)
    for load in (DRCMELayer.from_state_dict, DRCMELayer(5).load_state_dict):
        with pytest.raises(ValueError, match=f"pass {name}= again"):
            load(head.state_dict())
    assert torch.equal(
        DRCMELayer.from_state_dict(head.state_dict(), **given)(queries), head(queries)
    )


@pytest.mark.parametrize(
    ("saved", "arguments", "message"),
    [
        ("scalar", {"in_features": 6}, "in_features=5"),
        ("scalar", {"out_features": 3}, "out_features=None"),
        ("ball", {}, "out_features=3"),
        ("scalar", {"num_classes": 4}, "real targets"),
        ("classes", {"quantile": 0.5}, "class targets"),
        ("classes", {"learn": ["prototypes"]}, "class targets"),
        ("classes", {"num_classes": 3}, "num_classes=3"),
        ("scalar", {"bounds": (0, 1)}, "bounds"),
        ("scalar", {"capacity": 9}, "capacity=9"),
    ],
)
def test_a_clash_is_refused_by_name_and_changes_nothing(saved, arguments, message):
    layer = DRCMELayer(**{"in_features": 5, "learn": ["rho"]} | arguments)
    before, options = layer.state_dict(), repr(layer)
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(Case(saved).layer(distance="cosine").state_dict(), strict=False)
    same_state(layer.state_dict(), before)
    assert repr(layer) == options


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": torch.zeros(40).long()}, "ids must be unique"),
        ({"colours": torch.zeros(40)}, "bank.colours"),
        ({"targets": None}, "lacks its targets"),
        ({"targets": torch.zeros(0)}, "targets must have one entry for each row"),
        ({"keys": torch.zeros(0, 3)}, "targets must have one entry for each row"),
        ({"targets": torch.zeros(40, 2)}, "targets must have shape"),
        ({"keys": torch.zeros(40, 6)}, "width 3"),
        ({"keys": torch.full((40, 3), math.nan)}, "keys must be finite"),
    ],
    ids=str,
)
def test_a_damaged_bank_is_refused_by_name_and_changes_nothing(version, change, message):
    state, layer = dict(VERSION_1["learnt"]["state"]), DRCMELayer(3, learn=["rho"])
    if version == 1:
        state |= {f"bank.{name}": column for name, column in change.items()}
        state = {name: value for name, value in state.items() if value is not None}
    else:
        state = DRCMELayer.from_state_dict(state).state_dict()
        fields, rows = unpack(state["bank._extra_state"], "bank")
        rows = {name: column for name, column in (rows | change).items() if column is not None}
        state["bank._extra_state"] = pack(fields, rows)
    before = {name: value.clone() for name, value in layer.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(state)
    same_state(layer.state_dict(), before)


def test_other_damage_and_later_formats_are_named():
    state, entry = filled()[0].state_dict(), "bank._extra_state"
    for change, message in (
        ({entry: state[entry].half()}, "must not be cast"),
        ({entry: state[entry][:-8]}, "damaged"),
        ({entry: pack({"format_version": 3}, {})}, "format version 3"),
        ({"bank.keys": torch.zeros(1, 5)}, "bank.keys"),
    ):
        with pytest.raises(ValueError, match=message):
            DRCMELayer(5).load_state_dict(state | change)
    with pytest.raises(ValueError, match="format version 99"):
        DRCMELayer(3).load_state_dict(
            VERSION_1["given"]["state"] | {"bank.format_version": torch.tensor(99)}
        )
    with pytest.raises(ValueError, match="prefix"):
        DRCMELayer.from_state_dict(state, "head.")


def test_the_packed_entries_are_safetensors_files():
    head = filled(k=5)[0]
    own, bank = (entry.numpy().tobytes() for entry in head.state_dict().values())
    same_state(safetensors.torch.load(bank), head.bank.lookup(head.bank.ids))
    assert json.loads(json.loads(own[8:])["__metadata__"]["given"]) == {"k": 5}


def test_a_parameter_given_as_an_option_follows_an_assigning_load():
    saved, head = (filled(rho=nn.Parameter(torch.tensor(rho)))[0] for rho in (0.5, 0.0))
    head.load_state_dict(saved.state_dict(), assign=True)
    assert head.rho == 0.75 and head.options.rho is head.given_rho


def test_a_small_checkpoint_of_format_version_1_opens():
    head = DRCMELayer(1, num_classes=3, rho=1.0, learn=["rho"]).eval()
    head.load_state_dict(torch.load(STORED / "checkpoint_v1.pt", weights_only=True))
    rows = {name: column.tolist() for name, column in head.bank.lookup([10, 11, 12, 13]).items()}
    assert rows == {
        "keys": [[0], [1], [2], [3]],
        "targets": [0, 0, 1, 2],
        "ids": [10, 11, 12, 13],
        "groups": [0, 0, 1, 1],
        "weights": [1, 1, 3, 1],
    }
    assert head.rho == pytest.approx(0.125) and head.options.k == 3
    expected = pytest.approx([5 / 17, 12 / 17, 0], abs=1e-6)
    assert head(torch.tensor([1.25])).exp().tolist() == expected


@pytest.mark.parametrize("name", VERSION_1)
def test_format_version_1_answers_as_it_did_also_once_saved_again(name):
    arguments, state, queries, answers = VERSION_1[name].values()
    head = DRCMELayer(3, **arguments).eval()
    head.load_state_dict(state)
    options = {n: value for n, value in arguments.items() if n not in ("learn", "out_features")}
    built = DRCMELayer.from_state_dict(state, **options)
    for layer in (head, built, DRCMELayer.from_state_dict(head.state_dict())):
        torch.testing.assert_close(layer(queries), answers)


def test_format_version_1_is_not_guessed_to_hold_classes():
    with pytest.raises(ValueError, match="pass num_classes="):
        DRCMELayer.from_state_dict(VERSION_1["tuned classes"]["state"])


@pytest.mark.parametrize("name", ["given", "tuned classes", "learnt"])
def test_a_program_exported_with_format_version_1_answers_as_it_did(name):
    program = torch.export.load(STORED / f"exported_v1_{name.split()[0]}.pt2").module()
    torch.testing.assert_close(program(VERSION_1[name]["queries"]), VERSION_1[name]["answers"])


@pytest.mark.parametrize("name", VERSION_2)
def test_format_version_2_answers_as_it_did(name):
    arguments, state, queries, answers, from_prototypes = VERSION_2[name].values()
    head = DRCMELayer(3, **arguments).eval()
    head.load_state_dict(state)
    for layer in (head, DRCMELayer.from_state_dict(state)):
        torch.testing.assert_close(layer(queries), answers)
        if from_prototypes is not None:
            torch.testing.assert_close(layer.train()(queries), from_prototypes)


@pytest.mark.parametrize("name", ["default", "calibrated classes"])
def test_a_program_exported_with_format_version_2_answers_as_it_did(name):
    program = torch.export.load(STORED / f"exported_v2_{name.split()[0]}.pt2").module()
    torch.testing.assert_close(program(VERSION_2[name]["queries"]), VERSION_2[name]["answers"])


@pytest.mark.parametrize("offset", [0, 3])
def test_a_loaded_bank_shares_no_memory_with_its_checkpoint(offset):
    _, state, queries, answers, _ = VERSION_2["calibrated classes"].values()
    shifted = {n: torch.cat([entry[:offset], entry])[offset:] for n, entry in state.items()}
    head = DRCMELayer.from_state_dict(shifted)
    sets = head.predict_set(queries)
    for entry in shifted.values():
        entry.zero_()
    torch.testing.assert_close(head(queries), answers)
    assert torch.equal(head.predict_set(queries), sets)
