import pytest


@pytest.fixture(autouse=True)
def meeting_place(tmp_path, monkeypatch):
    monkeypatch.setenv("MEETING_PLACE", str(tmp_path))


@pytest.fixture(params=["receipt", "reservation", "resumable"])
def mode(request):
    return request.param
