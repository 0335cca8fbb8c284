"""The same view behind other packages, each set up as its own documentation says."""

import asyncio
import os

from django.db import transaction
from drf_idempotency.middleware import IdempotencyMiddleware
from idemkit import HttpConfig
from idemkit.backends.postgres import PostgresBackend, init_pg
from idemkit.contrib.drf import idempotent_view
from justonce.core import Idempotent
from justonce.stores.django_store import DjangoStore
from rest_framework.response import Response

from .views import Plain


def views():
    url = os.environ["DATABASE_URL"]
    asyncio.run(init_pg(url))
    config = HttpConfig(scope=lambda request: str(request.user.pk))
    idemkit = idempotent_view(backend=PostgresBackend.from_url(url), config=config)
    justonce = Idempotent(DjangoStore(create_table=True))
    plain = Plain.as_view()

    class Idemkit(idemkit, Plain):
        pass

    class JustOnce(Plain):
        @transaction.atomic
        def post(self, request):
            key = f"{request.user.pk}:{request.headers['Idempotency-Key']}"
            result = justonce.run(key, lambda: self.create(request).data, payload=request.data)
            return Response(result.value, status=201)

    return {
        "drf-idempotency": IdempotencyMiddleware(lambda request: plain(request).render()),
        "justonce": JustOnce.as_view(),
        "idemkit": Idemkit.as_view(),
    }
