"""How each ATen op becomes IR. Importing this fills the table from every module below it."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, prefix=f"{__name__}."):
    importlib.import_module(_module.name)
