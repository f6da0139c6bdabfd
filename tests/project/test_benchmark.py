"""The benchmark's peers solve the problem that they are timed on. Nothing is timed here."""

import pytest
import torch

from drcme_torch import drcme
from experiments.benchmark import peers


@pytest.mark.parametrize("shape", [(), (3,)])
def test_the_cone_head_gives_the_layers_answers(shape):
    queries, keys, targets = torch.randn(5, 4), torch.randn(100, 4), torch.randn(100, *shape)
    answers = peers.cone_head(keys, targets, k=6, rho_ratio=0.1, rows=32)(queries)
    expected = drcme(queries, keys, targets, k=6, rho_ratio=0.1)
    torch.testing.assert_close(answers.float().view_as(expected), expected, atol=2e-3, rtol=0)


def test_the_searching_peers_find_the_nearest_rows():
    keys, labels = 100 * torch.randn(27, 4), torch.arange(27)
    assert torch.equal(peers.softmax_head(keys, labels, 27)(keys).argmax(1), labels)
    keys = torch.randn(300, 16)
    for name in ("Flat", peers.PANORAMA):
        found = peers.faiss_search(keys, name)(keys.numpy())[1]
        assert found.tolist() == torch.cdist(keys, keys).topk(7, largest=False).indices.tolist()
