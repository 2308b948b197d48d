import openai
import pytest
from chatting import scripted
from loopback import serving


@pytest.fixture(scope="package")
def server(llama):
    pinned = '--speculative-config={"adaptive": false}'  # So small a model gains nothing by drafts.
    with serving(llama, pinned, "--served-model-name", "tiny", "other/name") as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as connected:
        yield connected


@pytest.fixture
def model(roomy, tmp_path, monkeypatch):
    with scripted(roomy, tmp_path, monkeypatch) as running:
        yield running
