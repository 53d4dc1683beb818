"""The stages: each file here defines one step that a kernel can take. A new file is found without being listed."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
