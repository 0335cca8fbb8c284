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


class PayoutBatch(models.Model):
    """Its total leaves the account when it is created."""

    account = models.ForeignKey(Account, models.PROTECT)

    def __str__(self) -> str:
        return f"payout batch {self.pk}"


class BatchPayout(models.Model):
    class Status(models.TextChoices):
        PENDING = "pending"
        PAID = "paid"
        REFUSED = "refused"

    batch = models.ForeignKey(PayoutBatch, models.PROTECT, related_name="payouts")
    amount = models.PositiveIntegerField()
    destination = models.CharField(max_length=100)
    status = models.CharField(max_length=7, choices=Status, default=Status.PENDING.value)
    provider_reference = models.CharField(max_length=100, blank=True)

    def __str__(self) -> str:
        return f"{self.amount} to {self.destination}"


class Product(models.Model):
    name = models.CharField(max_length=100)
    price = models.PositiveIntegerField()
    stock = models.PositiveIntegerField()
    # The seller's account at the provider.
    seller = models.CharField(max_length=100)

    def __str__(self) -> str:
        return self.name


class Order(Movement):
    """Paid by card, so it touches no account. While it is pending, its stock is held."""

    class Status(models.TextChoices):
        PENDING = "pending"
        PAID = "paid"
        DECLINED = "declined"
        CANCELLED = "cancelled"
        REFUNDED = "refunded"

    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT)
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveIntegerField()
    email = models.EmailField()
    # The provider's token for the card, never its number.
    card = models.CharField(max_length=100)
    status = models.CharField(max_length=9, choices=Status, default=Status.PENDING.value)
    confirm_at = models.CharField(max_length=200, blank=True)
    charge = models.CharField(max_length=100, blank=True)


class CreditBatch(models.Model):
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT)
    contracts = models.JSONField()

    def __str__(self) -> str:
        return f"credit batch {self.pk}"
