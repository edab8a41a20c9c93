import inspect
import re

import pumice.optim
from docs.samples import ROOT


def test_the_cpp_rules_have_the_python_classes_defaults():
    header = (ROOT / "include/pumice/update_rules.h").read_text()
    rules = dict(re.findall(r"struct (\w+) \{(.*?)\};", header, re.DOTALL))
    assert len(rules) == 9
    for name, body in rules.items():
        arguments = inspect.signature(getattr(pumice.optim, name)).parameters
        defaults = {key: each.default or 0 for key, each in arguments.items()}
        defaults |= {f"beta{i}": beta for i, beta in enumerate(defaults.get("betas", ()), 1)}
        fields = re.findall(r"(\w+) = (.+?);", body)
        assert len(fields) >= 4
        for field, text in fields:
            assert float({"true": 1, "false": 0}.get(text, text)) == defaults[field], (name, field)
