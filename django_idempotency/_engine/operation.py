"""What one key names: where its record belongs, and what that says about it."""

from dataclasses import dataclass, field
from datetime import timedelta

from .._ids import DownstreamKeys
from .._phases import Kind
from .fingerprints import Fingerprint
from .rows import Row
from .rules import DefaultRetention, Rules

# Longer than providers keep keys. If a record expired first, a new order would get an old charge.
_OUTLASTING_PROVIDERS = timedelta(days=45)


@dataclass(frozen=True, kw_only=True)
class Operation:
    kind: Kind = Kind.REQUEST
    rules: Rules = field(default_factory=Rules)

    # Where its record is. A request without a key has no digest, and so no record.
    alias: str = ""
    schema_name: str = ""
    digest: str = ""
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    # `format_1.py` has found an old record of it, or one whose downstream keys it inherits.
    is_of_format_1: bool = False
    former_digest: str | None = None

    # What the console shows.
    key: str | None = None
    view_name: str = ""
    step_name: str | None = None
    actor: str = ""
    caller_id: str = ""
    method: str = ""
    path: str = ""
    # The command id of the operation that called or queued this function.
    parent_id: str | None = None
    # Of a step that has a lookup.
    settles_within: timedelta | None = None

    @property
    def has_key(self) -> bool:
        return bool(self.digest)

    @property
    def is_step(self) -> bool:
        return self.kind == Kind.STEP

    @property
    def is_receipt(self) -> bool:
        return self.rules.mode == "receipt"

    @property
    def downstream_keys(self) -> DownstreamKeys:
        fingerprint = self.fingerprint.redacted
        return DownstreamKeys.of(
            self.digest, fingerprint, self.schema_name, inherited_from=self.former_digest
        )

    def is_retry_of(self, row: Row) -> bool:
        return self.fingerprint.matches(self.digest, row.fingerprint, row.keyed_fingerprint)

    def is_of_other_tenant(self, row: Row) -> bool:
        """A record that names no tenant belongs to them all."""
        return bool(row.schema_name) and row.schema_name != self.schema_name

    def retention(self, *, took_downstream_key: bool) -> timedelta | None:
        if took_downstream_key and isinstance(self.rules.retention, DefaultRetention):
            return _OUTLASTING_PROVIDERS
        return self.rules.retention
