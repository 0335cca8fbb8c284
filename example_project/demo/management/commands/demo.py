import json
import logging
import secrets
from contextlib import suppress
from typing import Any
from uuid import uuid4

from django.contrib.auth.models import Permission, User
from django.core.management import BaseCommand, CommandParser, call_command

from ...server import Server
from ...story import Story


class Command(BaseCommand):
    help = "Shows, over real HTTP, that retried transfers, payouts and checkouts happen once."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--serve", action="store_true", help="Then stay up, with a payout to reconcile."
        )

    def handle(self, *args: Any, **options: Any) -> None:
        call_command("migrate", verbosity=0)
        logging.disable()  # The demo tells of its failures itself.
        with Server() as server:
            story = Story(server, self.stdout.write)
            story.tell()
            if options["serve"]:
                self._invite(story)
                with suppress(KeyboardInterrupt):
                    server.process.wait()

    def _invite(self, story: Story) -> None:
        key = str(uuid4())
        story.payout(key, 40, "provider-times-out")
        operator, _ = User.objects.get_or_create(username="demo-operator", is_staff=True)
        permissions = Permission.objects.filter(content_type__app_label="django_idempotency")
        operator.user_permissions.set(permissions)
        url = story.server.url
        self.stdout.write(
            "\nA payout of 40 timed out before the provider paid, and waits for you.\n"
            f"   admin   {url}/admin/django_idempotency/reservation/\n"
            f"   login   {_new_login(operator)}\n"
            "Retry it before and after you release it:\n"
            f"   curl -i {url}/payouts/ -H 'Authorization: Token {story.client.token}' "
            f"-H 'Idempotency-Key: {key}' -H 'Content-Type: application/json' "
            f"-d '{json.dumps(story.payout_body(40))}'\n"
            "Or send money from a form, and click its button twice:\n"
            f"   form    {url}/send/\n"
            f"   login   {_new_login(story.user)}\n"
            "Ctrl-C stops the server."
        )
        self.stdout.flush()


def _new_login(user: User) -> str:
    password = secrets.token_urlsafe(9)
    user.set_password(password)
    user.save()
    return f"{user.username} / {password}"
