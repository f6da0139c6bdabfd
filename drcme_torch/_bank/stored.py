"""A bank's entry in a checkpoint, of either format version."""

from typing import Any, NamedTuple

from torch import Tensor

from .._inputs import checks
from .packed import EXTRA_STATE, check_version, pack, unpack
from .rows import COLUMNS, Rows, Schema, check_unique
from .table import Calibration

_VERSION_1 = ("format_version", *COLUMNS)
_CALIBRATION = "calibration."


class StoredBank(NamedTuple):
    """Rows and what a checkpoint says about them; format version 1 says nothing."""

    rows: Rows
    classes: bool | None = None
    capacity: int | None = None
    calibration: Calibration | None = None
    checked: bool = False

    def packed(self) -> Tensor:
        fields: dict[str, Any] = {"classes": self.classes, "capacity": self.capacity}
        tensors = dict(self.rows)
        for name, value in ({} if self.calibration is None else self.calibration._asdict()).items():
            (tensors if isinstance(value, Tensor) else fields)[_CALIBRATION + name] = value
        return pack(fields, tensors)

    def fitted_to(self, schema: Schema, capacity: int | None) -> StoredBank:
        """The same with its rows checked; a `ValueError` if they do not suit a layer."""
        if self.checked:
            return self
        rows = self.rows
        if missing := [name for name in COLUMNS[:2] if name not in rows]:
            raise ValueError(f"the checkpoint's bank lacks its {' and '.join(missing)}")
        checks.check_width("the checkpoint's keys", rows["keys"], schema.width)
        check_kind(self.classes, schema.num_classes)
        if capacity is not None and len(rows["keys"]) > capacity:
            raise ValueError(
                f"the checkpoint's bank has {len(rows['keys'])} rows, more than capacity={capacity}"
            )
        if any(map(len, rows.values())):
            try:
                rows = rows | {"targets": schema.snapped(rows["targets"])}
                rows = schema.checked(rows, rows["keys"].device)
                check_unique(rows)
            except ValueError as error:
                raise ValueError(f"in the checkpoint's bank, {error}") from None
        return self._replace(rows=rows, checked=True)


def check_kind(stored_classes: bool | None, num_classes: int | None) -> None:
    """Class labels and real targets are never read as each other."""
    if stored_classes is not None and stored_classes != (num_classes is not None):
        raise ValueError(
            f"the checkpoint has {'class' if stored_classes else 'real'} targets, but the layer "
            f"has num_classes={num_classes}: build it with DRCMELayer.from_state_dict"
        )


def as_stored(entry: Any, name: str) -> StoredBank:
    """From the packed entry, unless it has been read already."""
    if isinstance(entry, StoredBank):
        return entry
    fields, rows = unpack(entry, name)
    parts: dict[str, Any] = {
        name.removeprefix(_CALIBRATION): entries.pop(name)
        for entries in (fields, rows)
        for name in list(entries)
        if name.startswith(_CALIBRATION)
    }
    parts = {name: v.clone() if isinstance(v, Tensor) else v for name, v in parts.items()}
    _refuse_strays(rows.keys() - set(COLUMNS))
    calibration = Calibration(**parts) if parts else None
    return StoredBank(rows, fields["classes"], fields["capacity"], calibration)


def take_bank(state: dict[str, Any], prefix: str) -> StoredBank | None:
    """Remove a bank's entries from `state` and read them; None if it has none."""
    names = [name for name in state if name.startswith(prefix)]
    entries = {name.removeprefix(prefix): state.pop(name) for name in names}
    if not entries:
        return None
    if "format_version" in entries and int(entries["format_version"]) > 2:
        check_version(int(entries["format_version"]), 1)
    _refuse_strays(entries.keys() - ({EXTRA_STATE} if EXTRA_STATE in entries else set(_VERSION_1)))
    if EXTRA_STATE in entries:
        return as_stored(entries[EXTRA_STATE], prefix + EXTRA_STATE)
    if missing := [name for name in _VERSION_1 if name not in entries]:
        raise ValueError(f"the checkpoint's bank lacks its {' and '.join(missing)}")
    used = [name for name in COLUMNS if name in COLUMNS[:2] or len(entries[name])]
    return StoredBank({name: entries[name] for name in used})


def _refuse_strays(names: set[str]) -> None:
    if names:
        strays = ", ".join(f"bank.{name}" for name in sorted(names))
        raise ValueError(f"the checkpoint has {strays}, which its format has no place for")
