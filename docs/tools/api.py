"""Write docs/api.md from the docstrings of the public names: `python docs/tools/api.py`."""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

import dispersive_heads as dh

PAGE = Path(__file__).parents[1] / "api.md"
LINE_WIDTH = 88
INTRODUCTION = """\
# Functions and classes

Every public name, with its docstring. `dh` is `dispersive_heads`. [Result variables](reference.md) lists what each
result holds. This page is generated: edit the docstring, and run `python docs/tools/api.py`."""

# A name is listed under the first heading whose prefix its module has.
SECTIONS = {
    "Running a model": ("lens", "format"),
    "Fits and scores": ("density",),
    "Heads": ("heads",),
    "Files and errors": ("io", "errors"),
}
NAMESPACES = {"Targets": "targets", "Estimators": "estimators", "Figures": "plot"}
HELPERS = {"targets.binned"}


def page() -> str:
    parts = [INTRODUCTION]
    for heading, members in public_names().items():
        parts += [f"## {heading}", ", ".join(f"[`{name}`](#{anchor(name)})" for name in members)]
        parts += [entry(name, member) for name, member in members.items()]
    return "\n\n".join(parts) + "\n"


def public_names() -> dict[str, dict[str, Callable]]:
    sections = {heading: {} for heading in (*SECTIONS, *NAMESPACES)}
    for name in sorted(set(dh.__all__) - set(NAMESPACES.values()), key=str.lower):
        part = getattr(dh, name).__module__.split(".")[1]
        heading = next(heading for heading, parts in SECTIONS.items() if part in parts)
        sections[heading][name] = getattr(dh, name)
    for heading, namespace in NAMESPACES.items():
        module = getattr(dh, namespace)
        for name, member in inspect.getmembers(module, inspect.isfunction):
            is_own = member.__module__.startswith(module.__name__) and not name.startswith("_")
            if is_own and f"{namespace}.{name}" not in HELPERS:
                sections[heading][f"{namespace}.{name}"] = member
    sections["Targets"]["Target.sample"] = dh.targets.Target.sample
    return sections


def anchor(name: str) -> str:
    return name.lower().replace(".", "")


def entry(name: str, member: Callable) -> str:
    is_exception = inspect.isclass(member) and issubclass(member, BaseException)
    usage = [] if is_exception else [f"```text\n{signature(name, member)}\n```"]
    return "\n\n".join([f"### {name}", *usage, *as_markdown(inspect.getdoc(member) or "")])


def signature(name: str, member: Callable) -> str:
    """Without the annotations, whose aliases and shapes mean little outside the source."""
    parameters = [each for each in inspect.signature(member).parameters.values() if each.name != "self"]
    text = str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
    text = re.sub(r"<function (\w+) at \w+>", r"\1", text)  # a default's address differs from run to run
    called = "target.sample" if name == "Target.sample" else f"dh.{name}"
    return textwrap.fill(called + text, LINE_WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def as_markdown(docstring: str) -> list[str]:
    """The paragraphs of a Google-style docstring."""
    opening, *sections = re.split(r"^(Args|Returns|Raises):\n", docstring, flags=re.MULTILINE)
    paragraphs = [opening.strip()] if opening.strip() else []
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(body).strip()
        if title == "Args":
            paragraphs += ["**Arguments**", "\n".join(argument(each) for each in re.split(r"\n(?=\S)", body))]
        elif title == "Returns":
            paragraphs += ["**Returns**", body]
        else:
            paragraphs.append("**Raises** " + re.sub(r"^(\w+):", r"`\1`:", " ".join(body.split())))
    return paragraphs


def argument(text: str) -> str:
    names, _, meaning = text.partition(": ")
    return f"- {', '.join(f'`{name}`' for name in names.split(', '))}: {' '.join(meaning.split())}"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
