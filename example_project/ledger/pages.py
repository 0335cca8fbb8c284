"""A transfer from an HTML form, for people rather than programs."""

from typing import Any

from django import forms
from django.contrib.auth.mixins import LoginRequiredMixin
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils.decorators import method_decorator
from django.views.decorators.cache import never_cache
from django.views.generic import DetailView, FormView
from rest_framework.exceptions import ValidationError

from django_idempotency import idempotent, presets

from . import money
from .models import Account, Transfer


class TransferForm(forms.Form):
    source = forms.ModelChoiceField(Account.objects.none(), label="From")
    target = forms.ModelChoiceField(Account.objects.all(), label="To")
    amount = forms.IntegerField(min_value=1, max_value=1_000_000_000, label="Cents")


class ForUsers(LoginRequiredMixin):
    login_url = "/login/"
    request: Any


@idempotent(presets.FORM)
@method_decorator(never_cache, name="dispatch")
class SendMoney(ForUsers, FormView):
    form_class = TransferForm
    template_name = "ledger/send.html"

    def get_form(self, form_class: Any = None) -> Any:
        form = super().get_form(form_class)
        form.fields["source"].queryset = Account.objects.filter(owner=self.request.user)
        return form

    def form_valid(self, form: TransferForm) -> HttpResponse:
        command_id = self.request.idempotency.command_id
        try:
            transfer = money.transfer(**form.cleaned_data, command_id=command_id)
        except ValidationError:
            form.add_error("amount", "The account does not hold that much.")
            return self.form_invalid(form)
        return redirect("money-sent", transfer.pk)


class MoneySent(ForUsers, DetailView):
    template_name = "ledger/sent.html"

    def get_queryset(self) -> Any:
        return Transfer.objects.filter(source__owner=self.request.user)
