import os

from django.db import models


class Payment(models.Model):
    invoice_id = models.IntegerField()
    amount = models.IntegerField(default=0)
    process = models.IntegerField(default=os.getpid)

    def __str__(self):
        return f"payment of invoice {self.invoice_id}"
