"""A backend with settings is a string too, which a configuration can save."""

import copy
import json
import pickle

import pytest
import torch
from transformers import CompileConfig, GenerationConfig

import fusewright
from tests.passes.common import swiglu
from tests.support import ALWAYS, CHECKOUT, executed_ops, python, randn

HOOK = "post_grad_custom_pre_pass"


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({}, "fusewright"),
        ({"skip": ["glu", "rope"], "policy": "profitable"}, "fusewright?skip=rope,glu"),
        ({"only": "glu", "policy": "always"}, "fusewright?only=glu&policy=always"),
        ({"only": ()}, "fusewright?only="),
        ({"provider": "reference", "equal_splits": True}, "fusewright?provider=reference&equal_splits=True"),
    ],
)
def test_a_name_means_its_settings(settings, name):
    backend = fusewright.backend(**settings)
    assert json.loads(json.dumps(backend)) == name
    for given in (name, backend, copy.deepcopy(backend), pickle.loads(pickle.dumps(backend))):
        assert torch.compile(swiglu, backend=given).get_compiler_config()[HOOK] == fusewright.FusionPass(**settings)


@pytest.mark.parametrize(("name", "cause"), [("fusewright?skip=gelu", "gelu"), ("fusewright?fast", "unknown setting")])
def test_a_bad_name_says_what_is_wrong(name, cause):
    with pytest.raises(ValueError, match=cause):
        torch.compile(swiglu, backend=name)


@pytest.mark.parametrize("way", ["optimize", "called"])
def test_it_is_still_a_backend_for_dynamo_itself(way):
    backend, inputs = fusewright.backend(**ALWAYS), (randn(4, 8), randn(4, 8))
    compiled = torch._dynamo.optimize(backend if way == "optimize" else lambda *given: backend(*given))(swiglu)
    compiled(*inputs)
    with executed_ops() as ops:
        compiled(*inputs)
    assert ops == {"glu": 1}


LOAD = """
import json, sys, torch, fusewright
loaded = torch.compile(torch.sin, **json.load(open(sys.argv[1]))["compile_config"]).get_compiler_config()
is_ours = loaded["post_grad_custom_pre_pass"] == fusewright.FusionPass(skip="glu")
print(json.dumps([is_ours, loaded["triton.cudagraphs"]]))
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_generation_config_saves_and_another_process_loads_it(tmp_path):
    config = GenerationConfig(max_new_tokens=3, compile_config=CompileConfig(backend=fusewright.backend(skip="glu")))
    config.save_pretrained(tmp_path)
    config.to_json_file(tmp_path / "whole.json")

    assert GenerationConfig.from_pretrained(tmp_path).max_new_tokens == 3
    assert "fusewright?skip=glu" in repr(config)
    assert python(LOAD, tmp_path / "whole.json", cwd=CHECKOUT) == [True, True]
