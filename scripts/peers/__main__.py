"""Runs one job, and prints its result as JSON.

python -m peers MODULE.FUNCTION JSON_LIST_OF_ARGUMENTS
"""

import importlib
import json
import sys

module, function = sys.argv[1].split(".")
try:
    result = getattr(importlib.import_module(f"peers.{module}"), function)(*json.loads(sys.argv[2]))
except ModuleNotFoundError as error:
    result = {"missing": error.name}
print(json.dumps(result))
