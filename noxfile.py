"""Checks and measurements. `nox` alone runs lint, tests and e2e; `nox -l` lists the rest."""

import os

import nox

nox.options.sessions = ["lint", "tests", "e2e"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def install(session, *packages):
    """Install the project and further packages, in their tested versions."""
    session.install("-c", "constraints.txt", "-e", ".[cpu,test]", *packages)


@nox.session
def lint(session):
    """Run ruff on all code and mypy on the package."""
    install(session, "ruff", "mypy")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


@nox.session
def tests(session):
    """Run the unit tests."""
    install(session)
    session.run("pytest", "-q", "-n", "auto", "tests", *session.posargs)


@nox.session
def e2e(session):
    """Export, run on ONNX Runtime, and compare with eager."""
    install(session)
    session.run("pytest", "-q", "-n", "auto", "e2e", *session.posargs)


@nox.session
def models(session):
    """Compare pretrained models with eager. Downloads them from Hugging Face."""
    install(session, "transformers")
    hub = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    session.run("pytest", "-q", "-s", "-m", "models", "e2e", *session.posargs, env=hub)
