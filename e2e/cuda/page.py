"""Write the list in docs/runtimes.md of the operators whose float32 graphs hold float64."""

from e2e import harness, pages
from e2e.cuda import graphs, tensorrt
from onnxscript_nanfix import _upstream, fixes


def with_float64():
    """By fix, the operators that make a float64."""
    default = (fix for fix in fixes() if not (fix.target or fix.exact))
    owners = {name.replace("::", "."): fix.name for fix in default for name in fix.overloads}
    found = {}
    for calls in graphs.FAMILIES.values():
        narrow = [call for call in calls if "64" not in call and "double" not in call]
        for _, model, _ in graphs.of_calls(narrow, "float32"):
            for node in tensorrt.narrowed(model):
                name = (_upstream.recorded_fx_node(node) or ("", ""))[1].removesuffix(".default")
                if name in owners:
                    found.setdefault(owners[name], set()).add(name.split(".")[1])
    return found


if __name__ == "__main__":
    harness.speed_up_exports()
    rows = [
        [f"`{fix}`", ", ".join(f"`{name}`" for name in sorted(names))]
        for fix, names in sorted(with_float64().items())
    ]
    pages.write_section("runtimes.md", "float64", pages.table(["Fix", "Operators"], rows))
