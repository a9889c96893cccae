"""Writing the generated parts of the docs."""

import os
import platform
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(str(c).replace("|", "\\|") for c in line) + " |" for line in lines
    )


def write_section(page, name, text):
    """Replace what stands between the page's two markers of this name."""
    path = DOCS / page
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    updated, count = pattern.subn(lambda m: f"{m[1]}{text}\n{m[2]}", path.read_text("utf-8"))
    assert count == 1, f"{page} has no section {name}"
    path.write_text(updated, "utf-8")
    print(text)


def hardware():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores"
