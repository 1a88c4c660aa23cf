import pytest

from rankline_contract.errors import DataError
from rankline_training.reading import Columns, read_events


@pytest.fixture
def save(tmp_path):
    def write(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(save):
    return lambda content, **options: read_events(save(content), Columns(**options))


@pytest.fixture
def refusal(read):
    def message(content, **options):
        with pytest.raises(DataError) as caught:
            read(content, **options)
        return str(caught.value)

    return message
