"""Every amount is a whole number of cents."""

from django.db import models


class Merchant(models.Model):
    name = models.CharField(max_length=100)
    pix_key = models.CharField(max_length=77)
    webhook_url = models.CharField(max_length=200, blank=True)
    webhook_secret = models.CharField(max_length=100, blank=True)

    def __str__(self) -> str:
        return self.name


class Subscription(models.Model):
    merchant = models.ForeignKey(Merchant, models.PROTECT)
    email = models.EmailField()
    card = models.CharField(max_length=100)
    amount = models.PositiveIntegerField()

    def __str__(self) -> str:
        return f"subscription {self.pk}"


class Invoice(models.Model):
    subscription = models.ForeignKey(Subscription, models.PROTECT)
    month = models.DateField()
    amount = models.PositiveIntegerField()
    # Empty until it is paid.
    charge = models.CharField(max_length=100, blank=True)

    def __str__(self) -> str:
        return f"invoice {self.pk}"


class MerchantPayout(models.Model):
    merchant = models.ForeignKey(Merchant, models.PROTECT)
    amount = models.PositiveIntegerField()
    # The bank's id of the payment. Empty until it is paid.
    end_to_end_id = models.CharField(max_length=32, blank=True)

    def __str__(self) -> str:
        return f"payout {self.pk}"
