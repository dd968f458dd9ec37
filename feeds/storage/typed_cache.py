"""A MessagePack cache of one typed value. The shim does not use it, because it imports msgspec."""

import msgspec

from ctxlens_tui.feeds.storage import slots_record
from ctxlens_tui.feeds.storage.cache import CacheFile


class TypedCache[Value]:
    def __init__(self, file: CacheFile, value_type: type[Value]) -> None:
        self._file, self._value_type = file, value_type

    def load(self) -> Value | None:
        """Return the cached value, or None if it is missing or does not match the value type."""
        data = self._file.read()
        try:
            return (
                None
                if data is None
                else msgspec.msgpack.decode(data, type=self._value_type, dec_hook=_decode_slots_record)
            )
        except ValueError:
            return None

    def save(self, value: Value) -> bool:
        """Cache `value`. Return False if the file cannot be written."""
        return self._file.write(msgspec.msgpack.encode(value, enc_hook=slots_record.serialize_record))


def _decode_slots_record(_: type, data: bytes) -> object:
    return slots_record.deserialize_record(data)
