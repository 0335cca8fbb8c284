"""Nine things that go wrong between a client and a ledger, each shown and checked."""

import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from io import StringIO
from threading import Barrier
from typing import Any
from uuid import uuid4

from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from rest_framework.authtoken.models import Token

from django_idempotency.models import Reconciliation, Reservation
from django_idempotency.testing import advance
from example_project.billing import payouts, providers
from example_project.billing.models import Merchant, MerchantPayout
from example_project.ledger import provider, tasks
from example_project.ledger.models import Account, Company, Membership, Order, Product

from . import faults
from .client import Answer, Client
from .server import ROOT, Server

_DUPLICATES = 20


class Story:
    def __init__(self, server: Server, write: Callable[[str], None]) -> None:
        self.server = server
        self.write = write
        # A new user each time, so that the demo can be run again and deletes nothing.
        user = self.user = User.objects.create(username=f"alice-{uuid4().hex[:6]}")
        Membership.objects.create(user=user, company=Company.objects.create(name="Demo Ltd"))
        self.checking = Account.objects.create(owner=user, name="checking", balance=1000)
        self.savings = Account.objects.create(owner=user, name="savings")
        self.book = Product.objects.create(name="Book", price=30, stock=10, seller="bank-0007")
        self.client = Client(server.port, Token.objects.create(user=user).key)

    def tell(self) -> None:
        self.write(f"A ledger is serving at {self.server.url}")
        self._balances(1000, 0)
        key = self._lost_response()
        self._simultaneous_duplicates()
        self._reused_key(key)
        self._killed_server()
        self._indeterminate_payout()
        self._forsaken_checkout()
        self._killed_worker()
        self._redelivered_task()
        self._lost_pix_answer()
        self.write("\nEvery operation happened exactly once.")

    def payout_body(self, amount: int) -> dict[str, object]:
        return {"account": self.checking.pk, "amount": amount, "destination": "bank-0042"}

    def payout(self, key: str, amount: int, fault: str = "") -> Answer | None:
        return self.client.send("POST", "/payouts/", self.payout_body(amount), key=key, fault=fault)

    def _transfer(self, key: str, amount: int, fault: str = "") -> Answer | None:
        body = {"source": self.checking.pk, "target": self.savings.pk, "amount": amount}
        return self.client.send("POST", "/transfers/", body, key=key, fault=fault)

    def _lost_response(self) -> str:
        self.write("\n1. The response to a transfer is lost")
        key = str(uuid4())
        self._show("transfer 100", self._transfer(key, 100, "lose-response"), "no answer")
        self._show("retry, same key", self._transfer(key, 100), "201 replayed")
        self._balances(900, 100)
        return key

    def _simultaneous_duplicates(self) -> None:
        self.write(f"\n2. {_DUPLICATES} copies of one transfer arrive at once")
        key, start = str(uuid4()), Barrier(_DUPLICATES)

        def send(_: int) -> str:
            start.wait()
            return str(self._transfer(key, 50))

        with ThreadPoolExecutor(_DUPLICATES) as pool:
            answers = Counter(pool.map(send, range(_DUPLICATES)))
        held_back = answers["201 replayed"] + answers["503 idempotency_in_progress"]
        self._show("transfers of 50 that ran", answers["201"], "1")
        self._show("replayed or told to retry", held_back, str(_DUPLICATES - 1))
        self._balances(850, 150)

    def _reused_key(self, key: str) -> None:
        self.write("\n3. The first key is reused for another amount")
        self._show("transfer 500", self._transfer(key, 500), "409 idempotency_conflict")
        self._balances(850, 150)

    def _killed_server(self) -> None:
        self.write("\n4. The server is killed between the debit and the credit")
        key = str(uuid4())
        self._show("transfer 200", self._transfer(key, 200, "die-mid-transfer"), "no answer")
        self.server.restart()
        self._balances(850, 150, "balances after a restart")
        self._show("retry, same key", self._transfer(key, 200), "201")
        self._balances(650, 350)

    def _indeterminate_payout(self) -> None:
        self.write("\n5. The payout provider pays, but its answer never comes")
        key = str(uuid4())
        self._show("pay out 25", self.payout(key, 25, "provider-pays-then-times-out"), "500")
        self._show("retry, same key", self.payout(key, 25), "503 idempotency_indeterminate")
        call_command("reconcile_reservations", stdout=StringIO())
        self._show("reconcile, then retry", self.payout(key, 25), "201 replayed")
        payments = provider.references(Reservation.objects.get(key=key).downstream_key("payout"))
        self._show("payments at the provider", len(payments), "1")
        self._balances(625, 350)

    def _forsaken_checkout(self) -> None:
        self.write("\n6. The server is killed just after an order commits, and nobody retries")
        key = str(uuid4())
        self._show("order a book", self._order(key, "die-after-commit"), "no answer")
        self.server.restart()
        self._show("after a restart", _effects(key), "1 order (pending), 0 charge, 0 mail")
        call_command("idempotency_worker", once=True)
        self._show("after the worker has run", _effects(key), "1 order (paid), 1 charge, 1 mail")

    def _killed_worker(self) -> None:
        self.write("\n7. The worker is killed halfway through a checkout, as the card is charged")
        key = str(uuid4())
        self._show("order a book", self._order(key), "201")
        subprocess.run([sys.executable, "-m", faults.__name__], cwd=ROOT, check=False)
        self._show("after the kill", _effects(key), "1 order (pending), 1 charge, 0 mail")
        self.write("   the clock is put forward, past the dead worker's five minutes")
        advance(timedelta(minutes=6))
        call_command("idempotency_worker", once=True)
        self._show("after another has run", _effects(key), "1 order (paid), 1 charge, 1 mail")
        self._show("retry, same key", self._order(key), "201 replayed")

    def _order(self, key: str, fault: str = "") -> Answer | None:
        body = {"product": self.book.pk, "quantity": 1, "card": key, "email": f"{key}@example.com"}
        return self.client.send("POST", "/orders/", body, key=key, fault=fault)

    def _redelivered_task(self) -> None:
        self.write("\n8. A task that pays interest is delivered twice")
        month = date.today().replace(day=1)
        for delivery in ("first", "second"):
            self._show(
                f"{delivery} delivery gives", tasks.pay_interest(self.savings.pk, month), "3"
            )
        self._balances(625, 353)

    def _lost_pix_answer(self) -> None:
        self.write("\n9. A bank that takes no key loses its answer to a PIX, and commits it late")
        merchant = Merchant.objects.create(name="Demo Ltd", pix_key=str(uuid4()))
        payout = MerchantPayout.objects.create(merchant=merchant, amount=500)
        providers.trouble_next_pix("late commit")
        payouts.pay_out.later(payout.pk)
        call_command("idempotency_worker", once=True)
        advance(timedelta(seconds=6))
        call_command("idempotency_worker", once=True)
        self._show("the bank says no, too soon", _pix_effects(payout), "0 payment, payout open")
        providers.commit_late_pix()
        self.write("   the clock is put forward, past the ten minutes that the bank may take")
        advance(payouts.SETTLES_WITHIN)
        call_command("idempotency_worker", once=True)
        self._show("the worker asks again", _pix_effects(payout), "1 payment, payout closed")
        decisions = Reconciliation.objects.filter(key=f"{payout.pk}/pix")
        self._show("settled by", decisions.get().operator, "lookup")

    def _balances(self, checking: int, savings: int, label: str = "balances") -> None:
        answer = self.client.send("GET", "/accounts/")
        accounts = answer.data if answer and answer.status == 200 else []
        found = ", ".join(f"{account['name']} {account['balance']}" for account in accounts)
        self._show(label, found, f"checking {checking}, savings {savings}")

    def _show(self, label: str, found: Any, expected: str) -> None:
        text = "no answer" if found is None else str(found)
        self.write(f"   {label:<28}{text}")
        if text != expected:
            raise CommandError(f"That is wrong: expected {expected}.")


def _pix_effects(payout: MerchantPayout) -> str:
    payout.refresh_from_db()
    payments = providers.pix_payments(payout.merchant.pix_key)
    return f"{len(payments)} payment, payout {'closed' if payout.end_to_end_id else 'open'}"


def _effects(card: str) -> str:
    orders = Order.objects.filter(card=card).values_list("status", flat=True)
    charges, mails = len(provider.charges(card)), len(provider.mails(f"{card}@example.com"))
    return f"{len(orders)} order ({', '.join(orders)}), {charges} charge, {mails} mail"
