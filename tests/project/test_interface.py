"""What an editor shows: signatures, docstrings and their examples."""

import dataclasses
import doctest
import importlib.metadata
import inspect
import pkgutil

import numpy as np
import pytest
import torch

import drcme_torch
from drcme_torch import DRCMELayer, drcme, solve, worst_case_risk
from drcme_torch._inputs.options import NAMES, OptionArguments, Options
from drcme_torch.sklearn import DRCMEClassifier, DRCMERegressor

PUBLIC = {name: getattr(drcme_torch, name) for name in drcme_torch.__all__}
PUBLIC |= {kind.__name__: kind for kind in (DRCMEClassifier, DRCMERegressor)}
HOOKS = {"extra_repr", "get_extra_state", "set_extra_state"}
METHODS = {
    f"{name}.{attribute}": member
    for name, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for attribute, member in inspect.getmembers(kind, inspect.isroutine)
    if not attribute.startswith("_")
    and attribute not in HOOKS
    and str(getattr(member, "__module__", "")).startswith("drcme_torch")
}


@pytest.mark.parametrize("name", PUBLIC | METHODS)
def test_each_public_name_has_a_docstring_whose_example_runs(name):
    text = inspect.getdoc((PUBLIC | METHODS)[name])
    assert "docs/" not in text
    test = doctest.DocTestParser().get_doctest(
        text, {"torch": torch, "np": np, **PUBLIC}, name, "", 0
    )
    # The example of a scikit-learn estimator's usual methods is that of its class.
    assert test.examples or name.startswith(("DRCMEClassifier.", "DRCMERegressor."))
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("name", METHODS | {"DRCMELayer": DRCMELayer})
def test_each_argument_is_named_and_typed(name):
    parameters = inspect.signature((PUBLIC | METHODS)[name]).parameters
    hints = [str(p.annotation) for name, p in parameters.items() if name != "self"]
    assert not {"typing.Any", str(inspect.Parameter.empty)} & set(hints)


def test_the_layer_and_the_functions_show_the_same_options():
    layer = inspect.signature(DRCMELayer).parameters
    assert {name: layer[name].annotation for name in NAMES} == OptionArguments.__annotations__
    assert [field.name for field in dataclasses.fields(Options)] == [*NAMES, "training"]
    for text in (DRCMELayer.__doc__, drcme.__doc__):
        assert [name for name in NAMES if f" {name}: " not in text] == []


def test_a_misspelt_argument_names_the_public_call():
    data, head = (torch.zeros(1, 2), torch.zeros(3, 2), torch.zeros(3)), DRCMELayer(2)
    for name, call in {
        "drcme": lambda **typo: drcme(*data, **typo),
        "solve": lambda **typo: solve(*data, **typo),
        "worst_case_risk": lambda **typo: worst_case_risk(*data, torch.zeros(1), **typo),
        "DRCMELayer.__init__": lambda **typo: DRCMELayer(2, **typo),
        "DRCMELayer.forward": lambda **typo: head(*data, **typo),
        "DRCMELayer.tune": head.tune,
        "DRCMELayer.from_state_dict": lambda **t: DRCMELayer.from_state_dict(
            head.state_dict(), **t
        ),
    }.items():
        with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected .* 'quantil'"):
            call(quantil=0.5)


def test_only_the_public_modules_look_public():
    names = {module.name for module in pkgutil.iter_modules(drcme_torch.__path__)}
    assert {n for n in names if n[0] != "_"} == {"functional", "layer", "lightning", "sklearn"}
    assert drcme_torch.__version__ == importlib.metadata.version("drcme-torch")
