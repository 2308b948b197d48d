import pytest
import seeing

# Qwen3-VL has test_qwen3_vl.py, so only the full run takes it here too, and without experts.
SEERS = [name for name in seeing.FAMILIES if not name.startswith("deepstack")]
SEERS.append(pytest.param("deepstack", marks=pytest.mark.sweep()))


@pytest.fixture(scope="package", params=SEERS)
def seer(request, tmp_path_factory):
    """A family's name and its folder."""
    return request.param, seeing.make_checkpoint(tmp_path_factory.mktemp("seer"), request.param)


@pytest.fixture(scope="package")
def smolvlm(tmp_path_factory):
    return seeing.make_checkpoint(tmp_path_factory.mktemp("smolvlm"), "smolvlm")
