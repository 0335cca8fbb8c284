from uuid import uuid4

from django.db import models


class Entry(models.Model):
    """A business write."""

    amount = models.IntegerField(default=0)
    owner = models.CharField(max_length=150, blank=True)
    unique_number = models.IntegerField(null=True, unique=True)
    parent = models.ForeignKey("self", models.CASCADE, null=True)
    archived = models.BooleanField(default=False)

    def __str__(self):
        return f"entry {self.pk}"


class PartnerKey(models.Model):
    """A project's own credential, with the columns of an OAuth token."""

    id = models.UUIDField(primary_key=True, default=uuid4)
    application_id = models.IntegerField(null=True)
    expires = models.DateTimeField(null=True)

    is_authenticated = True

    def __str__(self):
        return f"partner key {self.pk}"
