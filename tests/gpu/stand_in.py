"""A second device in the CPU's memory, which refuses to mix devices wherever CUDA does.

It stays registered for the life of the process, so only the option `--stand-in` loads it.
"""

from functools import partial

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from drcme_torch._runtime import kernels

_setup_privateuseone_for_python_backend("elsewhere")
DEVICE, aten = torch.device("elsewhere", 0), torch.ops.aten
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_


class Elsewhere(torch.Tensor):
    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        result = run(function, *arguments, **keywords or {})
        return return_and_correct_aliasing(function, arguments, keywords or {}, result)

    def tolist(self):
        return self.on_cpu.tolist()


def run(function, *arguments, **keywords):
    if function.overloadpacket is aten._copy_from:
        function, arguments = aten.copy_.default, arguments[1::-1]
    check_devices(function, arguments, keywords)
    stays = (keywords.get("device") or DEVICE).type == DEVICE.type
    keywords |= {"device": "cpu"} if "device" in keywords else {}
    plain, named = tree_map_only(Elsewhere, lambda t: t.on_cpu, (arguments, keywords))
    result = function(*plain, **named)
    if function is aten.copy_.default:
        return arguments[0]
    return tree_map_only(torch.Tensor, Elsewhere, result) if stays else result


def check_devices(function, arguments, keywords):
    """Indices may lie on the CPU, and so may a single number in an elementwise operation."""
    if keywords.get("generator") is not None:
        raise RuntimeError(f"{function} got a generator on another device")
    if function.overloadpacket is aten.copy_:
        return
    if function.overloadpacket in INDEXING:
        arguments = arguments[0], *(v for v in arguments[2:3] if v.ndim)
    takes_numbers = torch.Tag.pointwise in function.tags or function.overloadpacket is aten.fill_
    for value in tree_leaves((arguments, keywords)):
        if torch.is_tensor(value) and value.is_cpu and (value.ndim or not takes_numbers):
            raise RuntimeError(f"{function} got tensors on two devices")


def launch(kernel, count, arguments, in_teams):
    arrays = [a.on_cpu.numpy(force=True) if torch.is_tensor(a) else a for a in arguments]
    for item in range(count):
        kernel(item, item + 1, *arrays)


# All else reaches `Elsewhere`. These make one, or are called where torch ignores subclasses.
LIBRARY = torch.library.Library("aten", "IMPL")
for function in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default),
    *(aten.arange.default, aten.arange.start, aten.randperm.generator),
):
    LIBRARY.impl(function, partial(run, function), "PrivateUse1")
kernels.launch_on_cuda = launch
