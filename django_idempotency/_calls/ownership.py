"""Whether the record under a queued call's key is that call's own."""

import json

from .._encryption import Seal
from .._engine.fingerprints import Fingerprint
from ..models import QueuedCall, Record


def is_record_of(call: QueuedCall, record: Record) -> bool:
    """Not if it has another tenant, or other arguments. Raises `CannotDecrypt`."""
    if record.schema_name and call.schema_name and record.schema_name != call.schema_name:
        return False
    fingerprint, _arguments = json.loads(Seal(call.digest, call.pk).open_arguments(call.arguments))
    stored = Seal.of(record).open_fingerprint(record.fingerprint)
    return Fingerprint(*fingerprint).matches(str(record.digest), stored, record.keyed_fingerprint)
