"""Check custom resources, given as JSON on stdin, against the models that `deploy.tools.crd_models` installs."""

import json
import sys
from importlib import import_module

MODULES = {"keda.sh": "keda", "monitoring.coreos.com": "prometheus_operator"}

for document in json.load(sys.stdin):
    group, version = document["apiVersion"].split("/")
    model = getattr(import_module(f"cloudcoil.models.{MODULES[group]}.{version}"), document["kind"])
    # The models drop unknown fields, as the API server does, so a misspelt one shows as a difference.
    kept = model.model_validate(document).model_dump(mode="json", by_alias=True, exclude_unset=True)
    print(document["kind"], "ok" if kept == document else "has unknown fields")
