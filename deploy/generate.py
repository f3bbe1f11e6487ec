"""Write the files that are made from others: `python -m deploy.generate`. A test fails when one is stale."""

import re
from pathlib import Path
from textwrap import indent

import yaml

from deploy import dashboards

DEPLOY = Path(__file__).resolve().parent
RULES = DEPLOY / "prometheus" / "rules.yml"
ALERTMANAGER = DEPLOY / "alertmanager" / "alertmanager.yml"

_KUBERNETES = """\
# Made by `python -m deploy.generate` from prometheus/rules.yml and alertmanager/alertmanager.yml. Edit those.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: stepfleet
spec:
{rules}---
apiVersion: monitoring.coreos.com/v1alpha1
kind: AlertmanagerConfig
metadata:
  name: stepfleet
spec:
{inhibitions}"""


def generated() -> dict[Path, str]:
    files = {DEPLOY / "grafana" / "dashboards" / f"{name}.json": text for name, text in dashboards.render().items()}
    inhibitions = [
        {
            "sourceMatch": [_matcher(each) for each in rule["source_matchers"]],
            "targetMatch": [_matcher(each) for each in rule["target_matchers"]],
            "equal": rule["equal"],
        }
        for rule in yaml.safe_load(ALERTMANAGER.read_text())["inhibit_rules"]
    ]
    files[DEPLOY / "kubernetes" / "generated.yaml"] = _KUBERNETES.format(
        rules=indent(re.sub(r"(?m)^ *#.*\n", "", RULES.read_text()), "  "),
        inhibitions=indent(yaml.safe_dump({"inhibitRules": inhibitions}, sort_keys=False), "  "),
    )
    return files


def _matcher(text: str) -> dict[str, str]:
    found = re.fullmatch(r'(\w+)(=~|!~|!=|=)"(.*)"', text)
    if not found:
        raise ValueError(f'{ALERTMANAGER.name}: write the matcher {text} as name="value"')
    # kustomize prints "=" unquoted, which YAML 1.1 parsers refuse. On a plain word, "=~" means the same.
    operator = "=~" if found[2] == "=" and found[3].isalnum() else found[2]
    return {"name": found[1], "matchType": operator, "value": found[3]}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
