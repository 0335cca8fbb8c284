from typing import Any

from django.core.management import BaseCommand
from django.utils import timezone

from ...models import Subscription
from ...renewals import renew


class Command(BaseCommand):
    help = "Queues this month's renewals. Cron may run it any number of times."

    def handle(self, *args: Any, **options: Any) -> None:
        month = timezone.localdate().replace(day=1)
        for subscription_id in Subscription.objects.values_list("pk", flat=True):
            renew.later(subscription_id, month)
