import pytest
import seeing

# Only the full run takes the rarer ones. Qwen3-VL also has test_qwen3_vl.py, with experts.
RARER = ["deepstack", "qwen4"]
SEERS = [name for name in seeing.FAMILIES if not name.startswith(tuple(RARER))]
SEERS += [pytest.param(name, marks=pytest.mark.sweep()) for name in RARER]


@pytest.fixture(scope="package", params=SEERS)
def seer(request, tmp_path_factory):
    """A family's name and its folder."""
    return request.param, seeing.make_checkpoint(tmp_path_factory.mktemp("seer"), request.param)


@pytest.fixture(scope="package")
def smolvlm(tmp_path_factory):
    return seeing.make_checkpoint(tmp_path_factory.mktemp("smolvlm"), "smolvlm")
