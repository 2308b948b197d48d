import encoders
import pytest


@pytest.fixture(scope="package")
def bert(tmp_path_factory):
    return encoders.with_modules(encoders.make_encoder(tmp_path_factory.mktemp("e")), "mean_tokens")


@pytest.fixture(scope="package")
def reranker(tmp_path_factory):
    return encoders.make_encoder(tmp_path_factory.mktemp("reranker"), scores=True)
