"""The vector solver's quick way, against the interior-point method alone."""

import math

import pytest
import torch

from drcme_torch._solvers import vector

TARGETS = {
    "normal": lambda *shape: torch.randn(shape),
    "skewed": lambda *shape: (3 * torch.randn(shape)).exp(),
    "offset": lambda *shape: 1e6 + torch.randn(shape).double(),
    "whole": lambda *shape: torch.randint(3, shape),
    "one-hot": lambda *shape: torch.eye(shape[2])[(3 * torch.rand(shape[:2]) ** 4).long() % 2],
}
# The lower weights, from the upper ones.
MANDATORY = {
    "nearly all": lambda hi: 0.9 * hi,
    "some rows": lambda hi: hi * (torch.rand_like(hi) < 0.6),
    "nearly none": lambda hi: 1e-8 * hi,
    "none": lambda hi: 0 * hi,
}


@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("mandatory", MANDATORY)
@pytest.mark.parametrize(("outputs", "norm"), [(2, 2), (9, 2), (3, math.inf)])
def test_it_ends_where_the_interior_point_method_does(targets, mandatory, outputs, norm):
    near, hi = TARGETS[targets](200, 12, outputs).double(), torch.rand(200, 12).double() ** 4
    size = near.std(1).norm(dim=1, keepdim=True) + 0.1
    radii = size * torch.rand(200, 12) * torch.rand(200, 1) ** 2
    problem, grad = [near, radii, MANDATORY[mandatory](hi), hi], torch.randn(200, outputs).double()
    quick, slow = (vector.solved(problem, norm, tries) for tries in (0, 1))
    assert ((quick.estimate - slow.estimate).abs() <= 1e-7 * size).all()
    block = vector.block_of(norm, outputs)
    found, expected = (vector.gradients([*problem, *s], block, grad, True) for s in (quick, slow))
    assert all(gradient.isfinite().all() for gradient in found)
    found, expected = ((by_targets, by_rest[0]) for by_targets, by_rest in (found, expected))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    is_quick = (quick.summary[:, 3] == 0) & (slow.summary[:, 3] > 0)
    if (targets, mandatory, norm) == ("normal", "nearly all", 2):
        assert is_quick.double().mean() > 0.7
