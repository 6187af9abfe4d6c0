import pytest


@pytest.fixture
def notices(caplog):
    """Return a function that gives the warnings logged since it was last called."""

    def take():
        messages = [record.getMessage() for record in caplog.records if record.name.startswith("h3q")]
        caplog.clear()
        return messages

    return take
