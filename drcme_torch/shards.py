"""Answer from a bank that is sharded over the ranks.

The ranks agree on how wide the search must be, and pool only the rows that it finds. Those rows
then serve as an ordinary support.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import ranks
from .answers import certificate_width
from .neighbourhood import Neighbourhood, first_width
from .options import Options
from .request import Request, Support, check_enough_rows, laid_out
from .search import FAR, Neighbours, nearest
from .traversal import GROWTH


def pooled(
    queries: Tensor,
    shard: Support,
    options: Options,
    default_width: Callable[[Any], Tensor] | None,
    certifying: bool,
) -> tuple[Request, Tensor]:
    """The request of this rank's queries, and each of its rows' index in the whole bank."""
    assert shard.keys is not None
    with torch.no_grad():
        points = ranks.gather(queries.reshape(-1, queries.shape[-1]).double())
        tags = shard.query_tags
        tags = None if tags is None else torch.cat(ranks.gather(tags.flatten()))
        sizes = torch.cat(ranks.gather(torch.tensor([len(shard.keys)], device=queries.device)))
        if not sizes.all():
            raise ValueError(f"every shard of the bank needs a row, got {sizes.tolist()}: add rows")
        local = laid_out(torch.cat(points), replace(shard, query_tags=tags), options)
        usable = torch.as_tensor(local.usable, device=queries.device).expand(len(local), 1).clone()
        dist.all_reduce(usable)
        local = replace(local, usable=usable, default_width=default_width)
        check_enough_rows(local)
        rows = _needed_rows(local, int(sizes.sum()), certifying)

        def pool(column: Tensor | None) -> Any:
            return None if column is None else torch.cat(ranks.gather(column[rows]))

        columns = {
            name: pool(getattr(shard, name)) for name in ("keys", "targets", "weights", "key_tags")
        }
        indices = torch.cat(ranks.gather(rows + sizes[: ranks.rank()].sum()))
    own = usable.split([len(part) for part in points])[ranks.rank()]
    request = laid_out(queries, replace(shard, **columns), options)
    return replace(request, usable=own, default_width=default_width), indices


def _needed_rows(request: Request, total: int, certifying: bool) -> Tensor:
    """The rows of this shard that any query's widening search would meet."""
    needed = [request.position.new_zeros(1)]
    if certifying and len(request):
        # A certificate also looks for the nearest row of another class, however far it is.
        closest = nearest(replace(request, key_tags=None, query_tags=None), 1).indices[:, 0]
        labels = request.targets.long()
        rivals = replace(request, key_tags=labels, query_tags=labels[0, closest])
        needed += [closest, nearest(rivals, 1).indices[:, 0]]
    width = (certificate_width if certifying else first_width)(request) if len(request) else 0
    while len(request):
        found = nearest(request, width + 1)
        merged = torch.cat([part.T for part in ranks.gather(found.distances.T)], 1).sort(1).values
        needed.append(found.indices[found.distances <= merged[:, : width + 1][:, -1:]])
        beyond = merged[:, :width][:, -1:] if width < total else torch.full_like(merged[:, :1], FAR)
        whole = Neighbours(merged[:, :width], found.indices[:, :1], beyond)
        unsettled = Neighbourhood(replace(request, weights=None), whole).unsettled()
        request, width = request.select(unsettled.nonzero()[:, 0]), GROWTH * width
    return torch.cat(needed).unique()
