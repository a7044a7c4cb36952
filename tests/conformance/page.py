"""Writes the table of supported ops into the manual."""

from collections import Counter, defaultdict

from tests.conformance import judge, samples

_MARK = "<!-- The rest of this page is written by `make conformance`. -->\n"


def update(path, verdicts, tier, choice):
    """`choice` has the flags that picked the samples."""
    by_op = defaultdict(list)
    for verdict in verdicts:
        by_op[verdict.sample.split(":")[0]].append(verdict)
    counts = Counter(verdict.status for verdict in verdicts)
    compiled = len(verdicts) - counts[judge.REFUSED]
    where = "the IR's interpreter" if tier == "interpreter" else f"the {tier} tier"
    lines = [
        "",
        "## Ops",
        "",
        f"Of {len(verdicts):,} OpInfo samples, {compiled:,} ({compiled / len(verdicts):.1%}) are "
        f"accepted, and {counts[judge.WRONG]} differ from eager on {where}. "
        f"{counts[judge.FIXED_SIZES]:,} are accepted only with fixed sizes. "
        f"The command was `python -m tests.conformance --tier {tier}{choice}`.",
        "",
        "| Group | Ops |",
        "|---|---|",
    ]
    for heading, names in samples.groups().items():
        accepted = [_name(name) for name in names if _is_accepted(by_op[name])]
        lines.append(f"| {heading} | {', '.join(accepted)} |")
    lines += ["", "## Samples that are refused or need fixed sizes", ""]
    lines += ["| Op | Samples | Why |", "|---|---|---|"]
    for name, results in by_op.items():
        reasons = Counter(
            x.detail or "needs fixed sizes" for x in results if x.status != judge.RIGHT
        )
        lines += [
            f"| {_name(name)} | {n} of {len(results)} | {why} |" for why, n in reasons.items()
        ]
    path.write_text(path.read_text().partition(_MARK)[0] + _MARK + "\n".join(lines) + "\n")


def _is_accepted(verdicts):
    return any(verdict.status in (judge.RIGHT, judge.FIXED_SIZES) for verdict in verdicts)


def _name(name):
    return f"`{name.replace('nn.functional.', 'F.')}`"
