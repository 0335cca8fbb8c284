"""The memory of a response that is too large to store."""

from functools import partial

from django.test import override_settings
from rest_framework.response import Response
from rest_framework.views import APIView

from django_idempotency import idempotent, presets

from . import views
from .harness import InProcessClient, new_key, peak_bytes, print_table


def measure(rows):
    class Export(APIView):
        def post(self, request):
            return Response({"rows": [{"id": n, "name": f"row {n}"} for n in range(rows)]}, 201)

    classes = {
        "Unprotected": Export,
        "`RECEIPT`": idempotent(presets.RECEIPT)(type("Receipt", (Export,), {})),
        "`RESERVATION`": idempotent(presets.RESERVATION)(type("Reservation", (Export,), {})),
    }
    client, peaks = InProcessClient(), []
    client.post("receipt", new_key())  # A warm-up.
    with override_settings(IDEMPOTENCY_MAX_RESPONSE_BYTES=rows * 10):
        for label, cls in classes.items():
            views.VIEWS["export"] = cls.as_view()
            peak = peak_bytes(partial(client.post, "export", new_key()))
            peaks.append([label, f"{peak / 1e6:.1f}"])
    print_table(f"A response too large to store: {rows:,} rows.", ["", "Peak memory, MB"], peaks)
