"""List a wheel's ops, targets, what was checked, registers, spills and the oldest driver."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aot.commands.common import counted, print_table
from aot.driver.checked import rows_on_check
from aot.driver.progress import size_text
from aot.link.built import open_built


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheel", metavar="WHEEL", type=Path, help="a wheel, or a package folder")
    parser.add_argument("--json", action="store_true", help="print the whole record")
    parser.add_argument("--kernels", action="store_true", help="a row for every GPU kernel")


def run(arguments: argparse.Namespace) -> int:
    with open_built(arguments.wheel) as (_, record):
        if arguments.json:
            print(json.dumps(record, indent=2))
            return 0
    library = f"lib{record['name']}.so of {size_text(record['library_bytes'])}"
    print(f"{record['module']}: {counted(len(record['ops']), 'op')}, {library}")
    print(f"CPU ({record['machine']}): {', '.join(record['cpu'])}")
    if record["left_out"]:
        print(f"Left out: {', '.join(record['left_out'])}")
    if "check" not in record:
        print("Its build did not record what was checked.")
    for title, text in rows_on_check(record, record["check"]) if "check" in record else ():
        print(f"{title.capitalize()} by its build: {text}")
    print()
    for name, op in record["ops"].items():
        print(_op_line(name, op))
    if record["cuda"]:
        print()
        targets = [
            (t, size_text(c["image_bytes"]), c["oldest_driver"]) for t, c in record["cuda"].items()
        ]
        print_table([("GPU", "size", "oldest driver"), *targets])
        print()
        _print_resources(record, arguments.kernels)
    return 0


def _op_line(name: str, op: Mapping[str, Any]) -> str:
    args = ", ".join(f"{arg}: {declared}" for arg, declared in op["args"].items())
    facts = [
        counted(len(op["variants"]), "variant"),
        op["backward"] and f"gradients of {', '.join(op['backward'])}",
        op["captured_bytes"] and f"embeds {size_text(op['captured_bytes'])}",
        op.get("loaded_bytes") and f"`load` gives it {size_text(op['loaded_bytes'])}",
        not op["gpu"] and "CPU only",
    ]
    return f"{name}({args})  {'; '.join(str(fact) for fact in facts if fact)}"


def _print_resources(record: Mapping[str, Any], each_kernel: bool) -> None:
    targets = [target for target in record["cuda"] if target != "ptx"]
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for op in record["ops"].values():
        for variant in op["variants"]:
            for kernel in variant["gpu_kernels"]:
                name = f"{kernel['name']} " if kernel.get("authored") else ""
                title = variant["label"] + f": {name}{kernel['schedule']}" * each_kernel
                groups.setdefault(title, []).append(kernel["resources"])

    def most(group: list[Mapping[str, Any]], target: str) -> str:
        used = [resources[target] for resources in group if target in resources]
        keys = ("registers", "spill_bytes") if used else ()
        return " / ".join(str(max(each[key] for each in used)) for key in keys)

    rows = [
        (title, len(g), *(most(g, target) for target in targets)) for title, g in groups.items()
    ]
    print_table([("most registers / bytes spilled", "kernels", *targets), *rows])
