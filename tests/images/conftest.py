import pytest
import seeing


@pytest.fixture(scope="package", params=seeing.FAMILIES)
def seer(request, tmp_path_factory):
    """A family's name and its folder."""
    return request.param, seeing.make_checkpoint(tmp_path_factory.mktemp("seer"), request.param)


@pytest.fixture(scope="package")
def smolvlm(tmp_path_factory):
    return seeing.make_checkpoint(tmp_path_factory.mktemp("smolvlm"), "smolvlm")
