"""Published packages that reshape DRF's requests and responses. Only the slow suite uses them."""

from django.utils.module_loading import import_string

from tests.app.models import Entry

from .registry import layer, on_drf


@layer(on_drf)
def camel_case(project):
    package = "djangorestframework_camel_case"
    project.renderer = import_string(f"{package}.render.CamelCaseJSONRenderer")
    project.parser = import_string(f"{package}.parser.CamelCaseJSONParser")
    project.middleware.append(f"{package}.middleware.CamelCaseMiddleWare")


@layer(on_drf)
def standardized_errors(project):
    project.exception_handler = import_string("drf_standardized_errors.handler.exception_handler")


@layer(on_drf)
def orjson(project):
    project.renderer = import_string("drf_orjson_renderer.renderers.ORJSONRenderer")
    project.parser = import_string("drf_orjson_renderer.parsers.ORJSONParser")


@layer(on_drf)
def json_api(project):
    package = "rest_framework_json_api"

    class Serializer(import_string(f"{package}.serializers.ModelSerializer")):
        card = import_string(f"{package}.serializers.CharField")(source="owner")

        class Meta:
            model = Entry
            fields = ["id", "amount", "card"]

    project.renderer = import_string(f"{package}.renderers.JSONRenderer")
    project.parser = import_string(f"{package}.parsers.JSONParser")
    project.exception_handler = import_string(f"{package}.exceptions.exception_handler")
    project.make_data = lambda: Serializer(Entry(pk=7, amount=10)).data
    project.members["resource_name"] = "payments"
    project.content_type = "application/vnd.api+json"
    project.body = {"data": {"type": "payments", "attributes": {"amount": 10}}}
