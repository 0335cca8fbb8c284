"""Calls the WSGI application in process, and times things fairly."""

import random
import time
from collections import defaultdict
from io import BytesIO
from statistics import median

from django.contrib.auth.models import User
from django.core.handlers.wsgi import WSGIHandler
from rest_framework.authtoken.models import Token

BODY = b'{"amount": 10}'


class InProcessClient:
    def __init__(self):
        user, _ = User.objects.get_or_create(username="alice", is_superuser=True, is_staff=True)
        self.token = Token.objects.get_or_create(user=user)[0]
        self.application = WSGIHandler()

    def post(self, view, key):
        environ = {
            "REQUEST_METHOD": "POST",
            "PATH_INFO": f"/{view}/",
            "HTTP_HOST": "localhost",
            "HTTP_AUTHORIZATION": f"Token {self.token.key}",
            "CONTENT_TYPE": "application/json",
            "CONTENT_LENGTH": str(len(BODY)),
            "wsgi.input": BytesIO(BODY),
            "wsgi.url_scheme": "http",
        }
        if key:
            environ["HTTP_IDEMPOTENCY_KEY"] = key
        response = self.application(environ, lambda *args: None)
        response.close()
        assert response.status_code == 201, (view, response.status_code, response.content)


def interleaved_medians(cases, rounds, batch):
    """Seconds for each case. A case is called untimed, and gives the function to time.

    Cases take turns in short batches and in random order, so that the machine's moods are
    shared. The first tenth of the rounds is a warm-up.
    """
    samples, order, shuffler = defaultdict(list), list(cases), random.Random(0)
    for round_number in range(-(rounds // 10) - 1, rounds):
        shuffler.shuffle(order)
        for name in order:
            for timed in [cases[name]() for _ in range(batch)]:
                start = time.perf_counter()
                timed()
                if round_number >= 0:
                    samples[name].append(time.perf_counter() - start)
    return {name: median(times) for name, times in samples.items()}


def print_table(title, heading, rows):
    print(f"\n{title}\n")
    for cells in (heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
