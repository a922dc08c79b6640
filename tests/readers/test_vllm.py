"""Run it with `make test-vllm`."""

import pytest

from tests.readers import cases
from tests.readers.cases import CASES, SAMPLE, TOKENS

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def vllm():
    from tests.readers import vllm_on_cpu

    return vllm_on_cpu


@pytest.mark.quick_cases(SAMPLE)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_gets_our_numbers_or_refuses(case, vllm, tmp_path):
    saved = cases.save(case, folder := tmp_path / "out")
    cases.assert_warned(case, saved, "vLLM")
    if "vLLM" in case.refused_by:
        with pytest.raises(ValueError, match=r"needs fp8_fx\.from_pretrained"):
            vllm.load(folder)
        cases.assert_bar_is_needed(saved, folder, lambda _: vllm.run(*vllm.load(folder), TOKENS[0]))
        return
    config, model = vllm.load(folder)
    output = vllm.run(config, model, TOKENS[0])
    cases.assert_reads_rightly(case, saved, output[None], vllm.input_scales(model))
