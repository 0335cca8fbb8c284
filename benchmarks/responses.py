"""What a large response costs: its time if it is stored, and its memory if it is too large."""

from functools import partial

from django.test import override_settings
from rest_framework.response import Response
from rest_framework.views import APIView

from django_idempotency import idempotent, presets

from . import views
from .harness import InProcessClient, interleaved_medians, new_key, peak_bytes, print_table


def export_views(rows):
    class Export(APIView):
        def post(self, request):
            return Response({"rows": [{"id": n, "name": f"row {n}"} for n in range(rows)]}, 201)

    return {
        "Unprotected": Export.as_view(),
        "`RECEIPT`": idempotent(presets.RECEIPT)(type("Receipt", (Export,), {})).as_view(),
        "`RESERVATION`": idempotent(presets.RESERVATION)(type("Held", (Export,), {})).as_view(),
    }


def measure(rows):
    client = InProcessClient()
    client.post("receipt", new_key())  # A warm-up.

    def request(view):
        views.VIEWS["export"] = view
        return partial(client.post, "export", new_key())

    few = rows // 100
    cases = {label: partial(request, view) for label, view in export_views(few).items()}
    seconds = interleaved_medians(cases, 20, 5)
    with override_settings(IDEMPOTENCY_MAX_RESPONSE_BYTES=rows * 10):
        peaks = {label: peak_bytes(request(view)) for label, view in export_views(rows).items()}
    print_table(
        "Large responses.",
        ["", f"{few:,} rows, ms", f"{rows:,} rows, peak MB"],
        [[label, f"{seconds[label] * 1000:.1f}", f"{peaks[label] / 1e6:.0f}"] for label in cases],
    )
