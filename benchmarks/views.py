"""One view, unprotected and behind each of our modes."""

from django.contrib import admin
from django.urls import path
from rest_framework.generics import CreateAPIView

from django_idempotency import idempotent, presets
from tests.support.api import EntrySerializer


class Plain(CreateAPIView):
    serializer_class = EntrySerializer


@idempotent(presets.RECEIPT)
class Receipt(Plain):
    pass


@idempotent(presets.RESERVATION)
class Reservation(Plain):
    pass


VIEWS = {
    "plain": Plain.as_view(),
    "receipt": Receipt.as_view(),
    "reservation": Reservation.as_view(),
}


def by_name(request, name):
    return VIEWS[name](request)


# One pattern for all, so that no view pays for its place in the list.
urlpatterns = [path("<name>/", by_name), path("console/admin/", admin.site.urls)]
