import pytest
import torch

from drcme_torch._inputs.layout import laid_out
from drcme_torch._inputs.options import Options
from drcme_torch._inputs.request import Support


@pytest.mark.parametrize(("queries", "rows"), [(400, 100), (40, 1024), (3, 70_001)])
def test_each_query_counts_the_rows_of_a_large_mask(queries, rows):
    shares = torch.linspace(0.5, 1, queries)[:, None]
    for mask in (torch.rand(queries, rows) < shares, (torch.rand(rows, queries) < shares.T).T):
        support = Support(torch.zeros(rows, 1), torch.zeros(rows), mask=mask)
        usable = laid_out(torch.zeros(queries, 1), support, Options()).usable
        assert usable[:, 0].tolist() == [sum(row) for row in mask.tolist()]
