"""Serializable records for the shim, for which msgspec, dataclasses and collections are too slow to import."""

import marshal

_CLASSES_BY_NAME: dict[str, type[SlotsRecord]] = {}


class SlotsRecord:
    """A base class that derives equality, hashing and serialization from `__slots__`."""

    __slots__: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        _CLASSES_BY_NAME[cls.__name__] = cls

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._get_field_values() == other._get_field_values()

    def __hash__(self) -> int:
        return hash(tuple(self._get_field_values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}{tuple(self._get_field_values())}"

    def _get_field_values(self) -> list[object]:
        return [getattr(self, name) for name in self.__slots__]


def serialize_record(value: object) -> bytes:
    """Serialize `value`, which may contain records and lists of records."""
    return marshal.dumps(_pack_value(value))  # type: ignore[arg-type]


def deserialize_record(data: bytes) -> object:
    """Deserialize `data`. Raise ValueError if a record's class is unknown or its field count differs.

    `marshal` does not validate its input, so pass only data whose checksum has been verified.
    """
    return _unpack_value(marshal.loads(data))


def _pack_value(value: object) -> object:
    """Convert a record to `[class_name, *fields]` and a list to `["", *elements]`, recursively."""
    if isinstance(value, SlotsRecord):
        return [type(value).__name__, *map(_pack_value, value._get_field_values())]
    return ["", *map(_pack_value, value)] if type(value) is list else value


def _unpack_value(value: object) -> object:
    if type(value) is not list:
        return value
    class_name, *packed_fields = value
    fields = [_unpack_value(field) if type(field) is list else field for field in packed_fields]
    if not class_name:
        return fields
    if class_name not in _CLASSES_BY_NAME:
        raise ValueError(f"unknown record class {class_name!r}")
    record = object.__new__(_CLASSES_BY_NAME[class_name])
    for slot, field in zip(record.__slots__, fields, strict=True):
        setattr(record, slot, field)
    return record
