"""Write the generated parts of docs/runtimes.md, and its picture, from the shipped targets."""

from e2e import pages
from onnxscript_nanfix.guards._declaration import PRESUMED, SYMPTOMS, WITNESSES
from onnxscript_nanfix.targets import SHIPPED, get_target
from onnxscript_nanfix.targets.target import DTYPES

FLOAT = DTYPES["float32"]
TARGETS = {name: get_target(name) for name in SHIPPED}
OPERATORS = sorted(
    {
        op_type
        for each in TARGETS.values()
        for op_type, _ in each.faults
        if each.symptoms(op_type, FLOAT) - {*PRESUMED}
    }
)


def measured():
    def row(name, target):
        faulty = {op_type for op_type, _ in target.faults}
        left = {}
        for dtype_name, dtype in DTYPES.items():
            for (op_type, each), fault in sorted(target.faults.items()):
                if each == dtype and fault.uncured:
                    left.setdefault(
                        f"{dtype_name} ({', '.join(sorted(fault.uncured))})", []
                    ).append(op_type)
        exceptions = "; ".join(f"{', '.join(ops)} in {how}" for how, ops in left.items())
        untested = sorted(op_type for op_type, dtype in target.untested if dtype == FLOAT)
        return (
            f"`{name}`",
            f"{target.runtime} {target.version}",
            f"{len(faulty)} of {len(WITNESSES)}",
            exceptions or "none",
            ", ".join(untested) or "none",
        )

    header = ["Target", "Measured on", "Operators with a fault", "Uncured", "Untested in float32"]
    names = (name for each in TARGETS.values() for name in each.processor.split("; "))
    processors = "; ".join(dict.fromkeys(names))
    rows = [row(*each) for each in TARGETS.items()]
    return f"{pages.table(header, rows)}\n\nThe processors were: {processors}."


def symptoms():
    rows = [
        [op_type, *(each.cell((op_type, FLOAT)) for each in TARGETS.values())]
        for op_type in OPERATORS
    ]
    legend = pages.table(["Symptom", "Meaning"], ([f"`{k}`", v] for k, v in SYMPTOMS.items()))
    return pages.table(["Operator", *(f"`{name}`" for name in SHIPPED)], rows) + f"\n\n{legend}"


SECTIONS = {"measured": measured, "symptoms": symptoms}


def draw():
    import matplotlib.pyplot as plt
    from matplotlib import colors, patches

    shades = {"right": "#e6e6e6", "wrong": "#d55e00", "not tested": "#ffffff"}

    def state(target, op_type, after):
        wrong = target.uncured(op_type, FLOAT) if after else target.symptoms(op_type, FLOAT)
        if wrong and target.symptoms(op_type, FLOAT) & wrong:
            return 1
        is_unknown = (op_type, FLOAT) in target.untested.keys() - target.faults.keys()
        return 2 * is_unknown

    figure, axes = plt.subplots(2, 1, figsize=(12, 5.8), sharex=True, layout="constrained")
    for after, panel in enumerate(axes):
        cells = [[state(each, op, after) for op in OPERATORS] for each in TARGETS.values()]
        shading = colors.ListedColormap(list(shades.values()))
        panel.pcolormesh(cells, cmap=shading, vmin=0, vmax=2, edgecolors="white", linewidth=1.5)
        panel.set_yticks([n + 0.5 for n in range(len(SHIPPED))], SHIPPED)
        panel.set_xticks([n + 0.5 for n in range(len(OPERATORS))], OPERATORS, rotation=90)
        panel.set_title(("The bare node", "After its guard")[after], loc="left")
        panel.invert_yaxis()
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    keys = [patches.Patch(fc=shade, ec="#999999", label=name) for name, shade in shades.items()]
    figure.legend(handles=keys, loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(pages.DOCS / "runtimes.png", dpi=100)


if __name__ == "__main__":
    for section, text in SECTIONS.items():
        pages.write_section("runtimes.md", section, text())
    draw()
