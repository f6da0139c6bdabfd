"""Named tensors and JSON fields as one tensor of bytes, laid out as a safetensors file.

Torch's tools expect each entry of a `state_dict` to keep its name, dtype and shape, which a bank's
columns do not. Extra state is the one entry that they all leave to the module.
"""

import json
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

FORMAT_VERSION = 2
EXTRA_STATE = "_extra_state"

_DTYPES = {"F64": torch.float64, "I64": torch.int64, "F32": torch.float32}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Packed(Tensor):
    """Bytes whose number changes with the state of their module. It saves as a plain tensor."""

    def copy_(self, other: Any, non_blocking: bool = False) -> Self:
        # Weight averagers copy the integer entries of one `state_dict` onto another's.
        self.resize_(other.shape)
        return super().copy_(other, non_blocking)  # type: ignore[return-value]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        """Have `torch.distributed.checkpoint` save it as an object, which it loads at any size."""
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

        return [WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)]


def pack(fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Packed:
    """A copy of them all, on the CPU."""
    fields = {"format_version": FORMAT_VERSION, **fields}
    header: dict[str, Any] = {"__metadata__": {k: json.dumps(v) for k, v in fields.items()}}
    parts, end = [], 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):
        tensor = tensors[name].detach()
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": _NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
        parts.append((start, end, tensor))
    text = json.dumps(header, sort_keys=True).encode()
    text += b" " * (-len(text) % 8)
    head = torch.frombuffer(bytearray(len(text).to_bytes(8, "little") + text), dtype=torch.uint8)
    data = head.new_empty(len(head) + end)
    data[: len(head)], body = head, data[len(head) :]
    for start, end, tensor in parts:
        body[start:end].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return data.as_subclass(Packed)


def unpack(packed: Any, name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The fields, and the tensors, which may be views of the bytes."""
    try:
        data = packed.as_subclass(Tensor).contiguous()
        if data.dtype != torch.uint8:
            raise TypeError(f"it was cast to {data.dtype}")
        size = int.from_bytes(data[:8].cpu().numpy().tobytes(), "little")
        header = json.loads(data[8 : 8 + size].cpu().numpy().tobytes())
        fields = {key: json.loads(value) for key, value in header.pop("__metadata__").items()}
        version, body = fields.pop("format_version"), data[8 + size :]
        body = body.clone() if body.data_ptr() % 8 or body.storage_offset() % 8 else body
        tensors = {
            key: body[slice(*entry["data_offsets"])]
            .view(_DTYPES[entry["dtype"]])
            .view(entry["shape"])
            for key, entry in (header.items() if version == FORMAT_VERSION else ())
        }
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"the checkpoint's {name} is damaged ({error}). It holds bytes, which must not be cast "
            "or averaged; and a file of format version 1 needs load_state_dict"
        ) from error
    check_version(version, FORMAT_VERSION)
    return fields, tensors


def check_version(found: int, wanted: int) -> None:
    if found != wanted:
        raise ValueError(
            f"the checkpoint has format version {found}, but this release reads versions 1 to "
            f"{FORMAT_VERSION}: upgrade drcme-torch"
        )
