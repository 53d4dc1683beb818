"""The kernels as Inductor embeds them, compiled for an H100."""

import re

import pytest

from tests.test_installation import CHECKOUT, python

SCRIPT = "import runpy; runpy.run_module('tests.kernels.compile_wrapper', run_name='__main__')"


@pytest.mark.slow
@pytest.mark.parametrize("shapes", ["static", "dynamic"])
def test_the_kernels_compile_with_vector_accesses_and_no_float64(shapes):
    launches = python(SCRIPT, shapes, cwd=CHECKOUT, TRITON_INTERPRET=0, CUDA_VISIBLE_DEVICES="")

    names = [re.search(r"\.entry fusewright_([a-z]+)", ptx)[1] for ptx in launches]
    assert names == ["rope", "rope", "rope", "rope", "norm"]
    for ptx in launches:
        assert set(re.findall(r"st\.global(\S*)", ptx)) == {".v4.b32"}
        assert "ld.global.b16" not in ptx
        assert ".f64" not in ptx
