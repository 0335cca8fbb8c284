"""A transfer from an HTML form, for people rather than programs."""

from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.mixins import LoginRequiredMixin
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils.decorators import method_decorator
from django.utils.translation import gettext_lazy as _
from django.views.decorators.cache import never_cache
from django.views.generic import DetailView, FormView
from rest_framework.exceptions import ValidationError

from django_idempotency import idempotent, presets

from . import money
from .models import Account, Transfer


class OwnAccountField(forms.ModelChoiceField):
    def label_from_instance(self, account: Any) -> str:
        label = _("%(name)s (no. %(number)s): %(balance)s cents")
        return label % {"name": account.name, "number": account.pk, "balance": account.balance}


class RecipientField(forms.ModelChoiceField):
    def label_from_instance(self, account: Any) -> str:
        label = _("%(owner)s: %(name)s (no. %(number)s)")
        return label % {"owner": account.owner, "name": account.name, "number": account.pk}


class TransferForm(forms.Form):
    source = OwnAccountField(Account.objects.none(), label=_("From"))
    target = RecipientField(Account.objects.select_related("owner").order_by("pk"), label=_("To"))
    amount = forms.IntegerField(min_value=1, max_value=1_000_000_000, label=_("Cents"))

    def clean_target(self) -> Account:
        if self.cleaned_data["target"] == self.cleaned_data.get("source"):
            raise forms.ValidationError(_("Choose another account than the one that pays."))
        return self.cleaned_data["target"]


class ForUsers(LoginRequiredMixin):
    login_url = "/login/"
    request: Any

    def handle_no_permission(self) -> Any:
        if self.request.method == "POST":
            ended = _("Your session had ended, so nothing was sent. Log in and try again.")
            messages.error(self.request, ended)
        return super().handle_no_permission()

    def accounts(self) -> Any:
        return Account.objects.filter(owner=self.request.user).order_by("pk")


@idempotent(presets.FORM)
@method_decorator(never_cache, name="dispatch")
class SendMoney(ForUsers, FormView):
    form_class = TransferForm
    template_name = "ledger/send.html"

    def get_form(self, form_class: Any = None) -> Any:
        form = super().get_form(form_class)
        form.fields["source"].queryset = self.accounts()
        return form

    def form_valid(self, form: TransferForm) -> HttpResponse:
        command_id = self.request.idempotency.command_id
        try:
            transfer = money.transfer(**form.cleaned_data, command_id=command_id)
        except ValidationError:
            form.add_error("amount", _("The account does not hold that much."))
            return self.form_invalid(form)
        return redirect("money-sent", transfer.pk)


@method_decorator(never_cache, name="dispatch")
class MoneySent(ForUsers, DetailView):
    template_name = "ledger/sent.html"

    def get_queryset(self) -> Any:
        return Transfer.objects.filter(source__in=self.accounts())
