"""One table of keys, seen also as reservations and receipts; queued calls; the audit trail."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar
from uuid import UUID

from django.db import models, router
from django.db.models import Case, Q, Value, When
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from . import _ids, _settings
from ._clock import UtcDateTimeField, UtcNow
from ._encryption import Seal
from ._phases import (
    CALL_PHASE,
    IN_DOUBT,
    OWN_PHASE,
    UNFINISHED_PHASES,
    CallPhase,
    Kind,
    Mode,
    Phase,
    State,
    Wait,
    has_phase,
    in_call_phase,
    in_phase,
)

__all__ = ["CommandReceipt", "QueuedCall", "Reconciliation", "Record", "Reservation"]

_Model = TypeVar("_Model", bound=models.Model)

# What the blanks in a record or an audit entry mean.
IS_ERASED = Q(key="")
IS_OF_FORMAT_1 = Q(schema_name=None)
CALLER_IS_UNKNOWN = Q(caller_id=None)
IS_STEP = Q(operation_id__isnull=False)
HAS_LOOKUP = Q(settles_within__isnull=False)


class SparseIndex(models.Index):
    """Leaves out the rows whose column is NULL, on the databases that can."""

    def create_sql(self, model: Any, schema_editor: Any, *args: Any, **kwargs: Any) -> Any:
        index = models.Index(fields=self.fields, name=self.name)
        if schema_editor.connection.features.supports_partial_indexes:
            is_set = Q((f"{self.fields[0]}__isnull", False))
            index = models.Index(fields=self.fields, name=self.name, condition=is_set)
        return index.create_sql(model, schema_editor, *args, **kwargs)


class SparseUniqueIndex(models.Index):
    """Likewise. No two rows have the same value, unless that is NULL."""

    def create_sql(self, model: Any, schema_editor: Any, *args: Any, **kwargs: Any) -> Any:
        is_set = None
        if schema_editor.connection.features.supports_partial_indexes:
            is_set = Q((f"{self.fields[0]}__isnull", False))
        unique = models.UniqueConstraint(fields=self.fields, name=self.name, condition=is_set)
        return unique.create_sql(model, schema_editor)


class RecordQuerySet(models.QuerySet[_Model]):
    def running(self) -> Self:
        """Those whose attempts still have time to report back."""
        return self.filter(in_phase(Phase.RUNNING))

    def failed(self) -> Self:
        """Those whose attempts failed, or that were not resumed in time."""
        return self.filter(in_phase(Phase.INDETERMINATE))

    def abandoned(self) -> Self:
        """The reservations that have been running for too long. Their workers may be alive."""
        return self.filter(in_phase(Phase.ABANDONED))

    def indeterminate(self) -> Self:
        """Those that wait to be reconciled: the failed and the abandoned."""
        return self.filter(in_phase(*IN_DOUBT))

    def interrupted(self) -> Self:
        """The operations that a retry would resume. An indeterminate step blocks its own."""
        operations = self.filter(in_phase(Phase.INTERRUPTED)).exclude(IS_STEP)
        return operations.exclude(self._has_blocking_step())

    def expired(self) -> Self:
        """Those past their retention, which the purge deletes."""
        return self.filter(in_phase(Phase.EXPIRED))

    def in_the_way(self) -> Self:
        """The steps that must end, or be settled, before anyone decides about their operation."""
        # A step that may still be resumed shares its operation's fate, so it needs no decision.
        return self.filter(has_phase(*UNFINISHED_PHASES)).exclude(resume_until__gt=UtcNow())

    def with_phase(self) -> Self:
        """Each record with its `phase`, as the text of a `Phase`."""
        is_blocked = in_phase(Phase.INTERRUPTED) & self._has_blocking_step()
        blocked = When(is_blocked, then=Value(Phase.BLOCKED.value))
        return self.annotate(phase=Case(blocked, default=OWN_PHASE))

    def _has_blocking_step(self) -> Q:
        steps = Record.objects.using(self.db).indeterminate().filter(IS_STEP)
        return Q(command_id__in=steps.values("operation_id"))


class WriteDatabaseManager(models.Manager[_Model]):
    """Reads from the write database: a replica may not know yet that a key is taken."""

    def get_queryset(self) -> models.QuerySet[_Model]:
        return super().get_queryset().using(self._db or router.db_for_write(self.model))


class _NarrowingManager(WriteDatabaseManager[_Model]):
    def get_queryset(self) -> models.QuerySet[_Model]:
        model: Any = self.model
        return super().get_queryset().filter(model.condition)


RecordManager = _NarrowingManager.from_queryset(RecordQuerySet)


class _Columns(models.Model):
    """Who asked for what, and the answer."""

    key = models.CharField(_("key"), max_length=_ids.MAX_KEY_LENGTH)
    command_id = models.UUIDField(_("command id"))
    request_id = models.CharField(_("request id"), max_length=128)
    actor = models.TextField(_("caller"))
    # Finds a user's rows after a change of name. Empty without a user, and NULL if unknown.
    caller_id = models.TextField(null=True)  # noqa: DJ001
    # The tenant's schema, or empty without django-tenants. NULL in a row of format 1.
    schema_name = models.TextField(null=True)  # noqa: DJ001
    view_name = models.TextField(_("view"))
    method = models.TextField(_("method"))
    path = models.TextField(_("path"))
    failure = models.TextField(_("failure"), blank=True)
    notes = models.JSONField(_("notes"), default=dict, blank=True)
    response_status = models.SmallIntegerField(_("status"), null=True)
    # JSON, but kept as text: a header may hold what a JSON column refuses.
    response_headers = models.TextField(_("headers"), blank=True)
    response_body = models.BinaryField(_("body"), null=True)

    class Meta:
        abstract = True

    def refresh_from_db(self, using: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().refresh_from_db(using or self._state.db, *args, **kwargs)

    @property
    def is_erased(self) -> bool:
        """Whether `erase_user` has blanked it. Nothing else has an empty key."""
        return not self.key


class Record(_Columns):
    """Every operation, of any mode, and every step. Change one only through `reconciliation`."""

    if TYPE_CHECKING:
        phase: str  # Only from a queryset's `with_phase()`.

    # Which records a proxy shows.
    condition: ClassVar[Q] = Q()

    # A process that was left running through an upgrade fails on the names in `db_column`.
    digest = models.UUIDField(primary_key=True, db_column="key_digest")
    expires_at = UtcDateTimeField(_("expires"), null=True, db_column="expiry")

    kind = models.CharField(max_length=8, choices=Kind, db_default="request")
    fingerprint = models.TextField()
    # It compares what the fingerprint leaves out, such as a PIN.
    keyed_fingerprint = models.TextField(null=True)  # noqa: DJ001
    # The digest of a released record whose downstream keys it has inherited.
    former_digest = models.UUIDField(null=True)
    mode = models.CharField(max_length=11, choices=Mode)
    state = models.CharField(max_length=13, choices=State)
    # The operation itself put its object out of the caller's reach.
    object_hidden = models.BooleanField(default=False)
    # These two are kept here, so that a reservation can be completed without its view.
    retention = models.DurationField(null=True)
    store_response = models.BooleanField(null=True)
    created_at = UtcDateTimeField(_("start time"), default=timezone.now)
    abandon_at = UtcDateTimeField(null=True)
    completed_at = UtcDateTimeField(_("completed"), null=True)
    # When its last attempt is known to have ended without a result. NULL if it may be alive.
    failed_at = UtcDateTimeField(null=True)

    # Of a resumable record. Its attempts share a command id, so each has a token as its fence.
    lease = models.UUIDField(null=True)
    abandon_after = models.DurationField(null=True)
    resume_within = models.DurationField(null=True)
    # A step's is for its own doubt, and an operation's for that of the code outside its steps.
    resume_until = UtcDateTimeField(null=True, db_column="resume_deadline")
    # Whether that holds even once a step has begun. NULL before version 3.0, when it always did.
    keeps_deadline = models.BooleanField(null=True)
    # It was told to wait, so until then it is not stuck.
    waits_until = UtcDateTimeField(null=True)
    # How many leases have run out since a step last finished. NULL until it is taken over.
    stalls = models.SmallIntegerField(null=True)
    # The steps begun, in order, even if released since. A long list keeps its start and its end.
    step_names = models.JSONField(null=True)
    # Those of them that an operator said no attempt needs to reach.
    waived_steps = models.JSONField(null=True)

    # Of a function: the command id of the operation that called or queued it.
    parent_id = models.UUIDField(null=True)

    # Of a step.
    operation_id = models.UUIDField(null=True)
    step_name = models.TextField(null=True)  # noqa: DJ001 (MySQL cannot add a default at once)
    # NULL unless it has a lookup.
    settles_within = models.DurationField(null=True)

    objects = RecordManager()

    class Meta:
        default_permissions = ()
        # None has a column that completing a permanent receipt changes. On PostgreSQL that update
        # therefore touches no index and leaves nothing for vacuum, unless the row's page is full.
        indexes = (
            models.Index(fields=["key"], name="idempotency_key"),
            models.Index(fields=["command_id"], name="idempotency_command_id"),
            models.Index(fields=["request_id"], name="idempotency_request_id"),
            models.Index(fields=["mode", "kind", "created_at"], name="idempotency_lists"),
            models.Index(fields=["state", "expires_at"], name="idempotency_state_expires"),
            SparseIndex(fields=["operation_id"], name="idempotency_operation"),
            SparseIndex(fields=["parent_id"], name="idempotency_parent"),
        )

    def __str__(self) -> str:
        return self.key

    @property
    def is_step(self) -> bool:
        """Whether it is a step of a resumable operation."""
        return self.operation_id is not None

    def downstream_key(self, name: str | None = None) -> str:
        """The key that `current().downstream_key(name)` gave the handler, to ask a provider with.

        Args:
            name: The name that the handler used. For a step's record it is the step's by default.

        Raises:
            LookupError: The record's caller was erased, or the step's operation is gone.
        """
        if name is None:
            name = self.step_name
        if name is None:
            raise TypeError("This record is not a step's, so downstream_key() needs a name.")
        owner = self.operation if self.is_step else self
        if owner is None:
            raise LookupError(f"The operation of the step {self.step_name!r} is gone.")
        fingerprint = Seal.of(owner).open_fingerprint(owner.fingerprint)
        if not fingerprint:
            raise LookupError(f"{owner.command_id} was erased, and its downstream keys with it.")
        keys = _ids.DownstreamKeys.of(
            owner.digest, fingerprint, owner.schema_name, inherited_from=owner.former_digest
        )
        return keys.named(name)

    @property
    def parent(self) -> Record | None:
        """The operation whose code called or queued this function, while its record lasts."""
        return _with_command_id(self.parent_id, self._state.db)

    @property
    def children(self) -> RecordQuerySet[Record]:
        """The records, in this one's database, of the functions that its code called or queued."""
        children = Record.objects.using(self._state.db).filter(parent_id=self.command_id)
        return children.order_by("created_at", "command_id")

    @property
    def operation(self) -> Reservation | None:
        """The record of the operation that this is a step of."""
        if self.operation_id is None:
            return None
        records = Reservation.objects.using(self._state.db)
        return records.filter(command_id=self.operation_id).first()

    @property
    def steps(self) -> RecordQuerySet[Reservation]:
        """The records of this operation's steps, in the order in which they began."""
        records = Reservation.objects.using(self._state.db)
        stored = records.filter(command_id=self.command_id)
        names = stored.values_list("step_names", flat=True).first() or ()
        digests = _ids.step_digests(self.command_id, names)
        steps = records.filter(operation_id=self.command_id)
        if not digests:
            return steps.order_by("created_at", "command_id")
        # A step that was released and began again keeps its place. A long list of names lacks its
        # middle, and the steps from there come just before the last one.
        places = [When(digest=digest, then=place) for place, digest in enumerate(digests)]
        place = Case(*places, default=Value(len(digests) - 2))
        return steps.order_by(place, "created_at", "command_id")


def _with_command_id(command_id: UUID | None, likely_alias: str | None) -> Record | None:
    if command_id is None:
        return None
    for alias in dict.fromkeys([likely_alias, *_settings.databases()]):
        record = Record.objects.using(alias).filter(command_id=command_id).first()
        if record:
            return record
    return None


class Reservation(Record):
    """Every record but the receipts of requests. `objects.indeterminate()` wait for a decision."""

    condition = ~Q(mode=Mode.RECEIPT, kind=Kind.REQUEST)

    class Meta:
        proxy = True
        verbose_name = _("reservation")
        verbose_name_plural = _("reservations")
        default_permissions = ("view",)
        permissions = (
            ("reconcile", "Can release or complete an indeterminate reservation"),
            ("view_response", "Can view stored responses"),
            ("erase_response", "Can erase stored responses"),
        )


class CommandReceipt(Record):
    """The records in receipt mode, of requests, functions and steps."""

    condition = Q(mode=Mode.RECEIPT)

    class Meta:
        proxy = True
        verbose_name = _("receipt")
        verbose_name_plural = _("receipts")
        default_permissions = ("view",)


class QueuedCallQuerySet(models.QuerySet["QueuedCall"]):
    def due(self) -> Self:
        """Those that a worker may take now, whether or not they have failed before."""
        return self.filter(due_at__lte=UtcNow())

    def failing(self) -> Self:
        """Those that have failed, and will be tried again."""
        return self.filter(in_call_phase(CallPhase.FAILING))

    def given_up(self) -> Self:
        """Those that wait for a person to retry or discard them."""
        return self.filter(in_call_phase(CallPhase.GIVEN_UP))

    def with_phase(self) -> Self:
        """Each call with its `phase`, as the text of a `CallPhase`."""
        return self.annotate(phase=CALL_PHASE)


_QueuedCallManager = WriteDatabaseManager.from_queryset(QueuedCallQuerySet)


class QueuedCall(models.Model):
    """A call of a `once` function that is yet to succeed. It is deleted once it has."""

    if TYPE_CHECKING:
        phase: str  # Only from a queryset's `with_phase()`.

    id = models.UUIDField(primary_key=True)
    name = models.CharField(_("function"), max_length=200)
    # Empty for a function that names none.
    queue = models.CharField(max_length=200, db_default="")
    key = models.CharField(_("key"), max_length=_ids.MAX_KEY_LENGTH)
    # Of the record that it will have.
    digest = models.UUIDField()
    parent_id = models.UUIDField(null=True)
    # Where the function was when the call was queued.
    module = models.TextField()
    schema_name = models.TextField(blank=True)
    arguments = models.TextField()
    created_at = UtcDateTimeField(_("queued"), default=timezone.now)

    # NULL once it is given up. During an attempt, this is when that attempt counts as lost.
    # A worker of version 2.0 fails on the column's name.
    due_at = UtcDateTimeField(_("due"), null=True, db_column="next_try_at")
    attempts = models.IntegerField(_("attempts"), default=0)
    tried_at = UtcDateTimeField(null=True)
    # When its attempt has run for too long. NULL unless an attempt has yet to report its end.
    report_by = UtcDateTimeField(null=True)
    # An attempt has never reported its end, so it may still be alive.
    has_lost_attempt = models.BooleanField(db_default=False)

    failure = models.TextField(_("failure"), blank=True)
    failed_at = UtcDateTimeField(null=True)
    # The exception's message and traceback, as JSON. They are encrypted like the arguments.
    failure_details = models.TextField(null=True)  # noqa: DJ001
    # NULL while it waits for a person or a provider, and once it is given up.
    failing_since = UtcDateTimeField(null=True)
    # What the function's `give_up_after` is measured from, and when that runs out.
    retrying_since = UtcDateTimeField(null=True)
    give_up_at = UtcDateTimeField(null=True)

    waiting_for = models.CharField(max_length=11, choices=Wait, db_default="")
    # The digest of the operation whose reconciliation makes it due at once.
    waits_for = models.UUIDField(null=True)
    # What the function's retention is measured from: the queueing, or a person's last word.
    waiting_since = UtcDateTimeField(default=timezone.now)

    # Under `serial_by`: the digest of its function and value, and the same once it has the turn.
    line = models.UUIDField(null=True)
    turn = models.UUIDField(null=True)

    # When IDEMPOTENCY_QUEUE is next to get it, and how often it has since the last attempt.
    hand_over_at = UtcDateTimeField(null=True)
    handovers = models.IntegerField(default=0)

    objects = _QueuedCallManager()

    class Meta:
        verbose_name = _("queued call")
        verbose_name_plural = _("queued calls")
        default_permissions = ("view",)
        indexes = (
            # With an index on `due_at` alone, a planner may walk past other functions' calls.
            # The queue comes first, so that a poll cannot take the index of phases for this one.
            models.Index(fields=["queue", "name", "due_at"], name="idempotency_call_lane"),
            models.Index(fields=["hand_over_at"], name="idempotency_call_hand_over"),
            models.Index(fields=["key"], name="idempotency_call_key"),
            SparseIndex(fields=["parent_id"], name="idempotency_call_parent"),
            models.Index(fields=["name", "failing_since", "due_at"], name="idempotency_call_phase"),
            SparseIndex(fields=["waits_for"], name="idempotency_call_waits_for"),
            SparseIndex(fields=["report_by"], name="idempotency_call_running"),
            SparseIndex(fields=["line", "created_at", "id"], name="idempotency_call_line"),
            SparseIndex(fields=["line", "due_at"], name="idempotency_call_line_due"),
            SparseUniqueIndex(fields=["turn"], name="idempotency_call_turn"),
        )

    def __str__(self) -> str:
        return f"{self.name}: {self.key}"

    def refresh_from_db(self, using: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().refresh_from_db(using or self._state.db, *args, **kwargs)

    @property
    def parent(self) -> Record | None:
        """The operation whose code queued it, while its record lasts."""
        return _with_command_id(self.parent_id, self._state.db)


class PastCall(models.Model):
    """A call that is gone, and of which no record tells: a duplicate, or one that was discarded.

    It keeps the call's place in what its operation has caused.
    """

    id = models.UUIDField(primary_key=True)
    name = models.CharField(max_length=200)
    digest = models.UUIDField()
    parent_id = models.UUIDField()
    schema_name = models.TextField(blank=True)
    was_discarded = models.BooleanField()
    created_at = UtcDateTimeField(default=timezone.now)
    # A duplicate is purged when its record is.
    expires_at = UtcDateTimeField(null=True)

    objects = WriteDatabaseManager()

    class Meta:
        default_permissions = ()
        indexes = (
            models.Index(fields=["parent_id"], name="idempotency_past_parent"),
            models.Index(fields=["digest"], name="idempotency_past_digest"),
            SparseIndex(fields=["expires_at"], name="idempotency_past_expires"),
        )

    def __str__(self) -> str:
        return self.name


class Reconciliation(_Columns):
    """An entry of the audit trail. It has no foreign keys, so it outlives record and operator."""

    class Action(models.TextChoices):
        RELEASED = "released", _("Released")
        COMPLETED = "completed", _("Completed")
        ERASED = "erased", _("Response erased")
        LATE_RESULT = "late_result", _("Late result")
        USER_ERASED = "user_erased", _("User erased")
        RETRIED = "retried", _("Call retried")
        DISCARDED = "discarded", _("Call discarded")
        NOTED = "noted", _("Late result noted")

    id = models.UUIDField(primary_key=True)
    digest = models.UUIDField()
    mode = models.CharField(max_length=11, choices=Mode)
    action = models.CharField(_("action"), max_length=11, choices=Action)
    operator = models.TextField(_("operator"), blank=True)
    note = models.TextField(_("note"), blank=True)
    created_at = UtcDateTimeField(_("time"), default=timezone.now)
    # True for a success that came after a release, until someone has noted it. Otherwise NULL.
    needs_attention = models.BooleanField(null=True)

    objects = WriteDatabaseManager()

    class Meta:
        verbose_name = _("audit entry")
        verbose_name_plural = _("audit trail")
        default_permissions = ("view",)
        indexes = (
            models.Index(fields=["digest"], name="idempotency_audit_digest"),
            models.Index(fields=["key"], name="idempotency_audit_key"),
            models.Index(fields=["command_id"], name="idempotency_audit_command_id"),
            models.Index(fields=["request_id"], name="idempotency_audit_request_id"),
            models.Index(fields=["created_at"], name="idempotency_audit_created"),
            SparseIndex(fields=["needs_attention"], name="idempotency_audit_attention"),
        )

    def __str__(self) -> str:
        return f"{self.get_action_display()}: {self.key}"
