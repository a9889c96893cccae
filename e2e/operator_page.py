"""Write the table of fixes in docs/operators.md from their declarations."""

import onnxscript_nanfix as nanfix
from e2e import pages


def text():
    def row(fix):
        needs = (
            " (`exact=True`)" if fix.exact else f' (`target="{fix.target}"`)' if fix.target else ""
        )
        operators = dict.fromkeys(each.split("::")[1].split(".")[0] for each in fix.overloads)
        return (
            f"`{fix.name}`{needs}",
            fix.summary,
            fix.budget_ulp,
            ", ".join(f"`{o}`" for o in operators),
        )

    header = ["Fix", "Without it", "Budget, ULP", "Operators"]
    return pages.table(header, map(row, nanfix.fixes()))


if __name__ == "__main__":
    pages.write_section("operators.md", "fixes", text())
