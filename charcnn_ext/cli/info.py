"""`charcnn info`."""

from dataclasses import dataclass

from charcnn_ext.cli.common import Flag, print_table, to_json


@dataclass
class Info:
    """Print which kernels were built, and which are in use."""

    json: Flag = False
    """Print one JSON object."""

    def run(self) -> None:
        from charcnn_ext.ops import native

        facts = native.describe()
        if self.json:
            print(to_json(facts))
        else:
            print_table([(name, _text(value)) for name, value in facts.items()], "<<")


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return (", ".join(map(str, value)) if isinstance(value, list) else str(value or "")) or "none"
