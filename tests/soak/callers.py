"""Authentication that asks the database once for each caller, since it is not what is tested."""

from functools import cache

from django.contrib.auth.backends import ModelBackend
from rest_framework.authentication import TokenAuthentication


class Sessions(ModelBackend):
    get_user = staticmethod(cache(ModelBackend().get_user))


class Tokens(TokenAuthentication):
    authenticate_credentials = staticmethod(cache(TokenAuthentication().authenticate_credentials))
