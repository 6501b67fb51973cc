import pytest

from cosyvoice.text import TextFrontend
from tests.text.support import count_words


@pytest.fixture(scope="session")
def frontend():
    return TextFrontend(count_words)
