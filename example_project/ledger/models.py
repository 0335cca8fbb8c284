"""Every amount is a whole number of cents."""

from django.conf import settings
from django.db import models


class Company(models.Model):
    name = models.CharField(max_length=100)

    def __str__(self) -> str:
        return self.name


class Membership(models.Model):
    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE)
    company = models.ForeignKey(Company, models.CASCADE)

    def __str__(self) -> str:
        return f"{self.user} at {self.company}"


class Customer(models.Model):
    company = models.ForeignKey(Company, models.CASCADE)
    name = models.CharField(max_length=100)
    email = models.EmailField()

    def __str__(self) -> str:
        return self.name


class Account(models.Model):
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT)
    name = models.CharField(max_length=100)
    balance = models.PositiveBigIntegerField(default=0)

    def __str__(self) -> str:
        return self.name


class Movement(models.Model):
    amount = models.PositiveIntegerField()
    reference = models.CharField(max_length=100, blank=True)
    # Joins the row to its idempotency record, and to the id that the client was given.
    command_id = models.UUIDField(unique=True)

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{self._meta.verbose_name} {self.pk}"


class Transfer(Movement):
    source = models.ForeignKey(Account, models.PROTECT, related_name="+")
    target = models.ForeignKey(Account, models.PROTECT, related_name="+")
    refund_of = models.OneToOneField("self", models.PROTECT, null=True, related_name="+")


class Payout(Movement):
    """Its amount leaves the account when it is created, before the provider is asked."""

    account = models.ForeignKey(Account, models.PROTECT)
    destination = models.CharField(max_length=100)
    provider_key = models.UUIDField(unique=True)
    provider_reference = models.CharField(max_length=100, blank=True)


class Deposit(Movement):
    account = models.ForeignKey(Account, models.PROTECT)


class Order(Movement):
    """Paid by card, so it touches no account."""

    class Status(models.TextChoices):
        PLACED = "placed"
        PAID = "paid"
        DECLINED = "declined"

    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT)
    email = models.EmailField()
    # The provider's token for the card, never its number.
    card = models.CharField(max_length=100)
    status = models.CharField(max_length=8, choices=Status, default=Status.PLACED.value)
    charge = models.CharField(max_length=100, blank=True)


class CreditBatch(models.Model):
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT)
    contracts = models.JSONField()

    def __str__(self) -> str:
        return f"credit batch {self.pk}"
