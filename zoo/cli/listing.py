"""`zoo list`, apart from the other commands so that it need not import torch."""

import json
from argparse import Namespace
from dataclasses import asdict

from .. import catalog


def list_models(args: Namespace) -> int:
    for entry in catalog.entries():
        fields = asdict(entry)
        if args.format == "jsonl":
            print(json.dumps(fields))
            continue
        print(fields.pop("name"))
        for name, value in fields.items():
            print(f"  {name:<10} {', '.join(value) if isinstance(value, list) else value}")
    return 0
