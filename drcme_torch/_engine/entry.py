"""The one way into the engine."""

from typing import Any

import torch
from torch import Tensor

from .._inputs.layout import check_enough_rows, laid_out
from .._inputs.options import Options
from .._inputs.request import Support
from .fused import found
from .readouts import Estimate, Readout
from .shards import pooled
from .widening import widen


def run(queries: Tensor, support: Support, options: Options, read: Readout) -> Any:
    """Check a call, search, and give what `read` reads in the caller's shape and dtype."""
    if torch.compiler.is_dynamo_compiling():  # It would cut the call into dozens of tiny graphs.
        return torch.compiler.disable(run)(queries, support, options, read)
    if torch.jit.is_tracing():
        raise RuntimeError(
            "tracing, and ONNX export through it, would record the neighbours of the "
            "example and reuse them for every input: use torch.export.export"
        )
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "torch.func transforms, such as grad and vmap, cannot see into the search: pass the "
            "whole batch, and differentiate with backward() or torch.autograd.grad"
        )
    if not support.sharded:
        usual = read.usual(queries, support, options, lambda q, s: _general(q, s, options, read))
        if usual is not None:
            return usual
    return _general(queries, support, options, read)


def _general(queries: Tensor, support: Support, options: Options, read: Readout) -> Any:
    if support.sharded:
        support, request = pooled(queries, support, options, read)
    else:
        request = laid_out(queries, support, options)
        check_enough_rows(request)
    request = read.prepared(request)
    if len(request):
        shortcut = found.shortcut_for(request, options) if type(read) is Estimate else None
        columns = widen(request, read, read.rows_wanted(request), read.search, shortcut=shortcut)
    else:  # Made from the queries, so that a backward pass can run.
        columns = [request.points.view(0, *shape) for shape in read.shapes(request)]
    dtype = read.dtype(request)
    columns = [column.to(dtype) if column.is_floating_point() else column for column in columns]
    if len(request.shape) != 1:
        columns = [column.reshape(request.shape + column.shape[1:]) for column in columns]
    return read.result(columns, support, request)
