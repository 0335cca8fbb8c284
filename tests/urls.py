from example_project import urls

# The `mount` fixture adds each test's own views.
urlpatterns = list(urls.urlpatterns)
