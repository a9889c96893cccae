"""Checks and measurements. `nox` alone runs lint, tests and e2e; `nox -l` lists the rest."""

import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests", "e2e"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

# nox hands the whole environment on, and with it the HF_HUB_* settings.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

PINNED = ("-c", "constraints.txt")
DEFAULT_MARKS = "not (cuda or models or slow or runtimes or vision or zoo)"
PEERS = (
    *("onnxconverter-common", "nvidia-modelopt", "onnx-graphsurgeon", "polygraphy", "onnxslim"),
    *("nvidia-ml-py", "lief"),
)
VISION = (
    *("torch==2.14.1", "torchvision==0.29.1", "timm", "diffusers", "torch-geometric"),
    "transformers",
)
WEB = "onnxruntime-web@1.31.1"
SOFTWARE_ADAPTER = {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
OLDER_ONNX_RUNTIMES = ("1.20.0", "1.23.2")
ARM_SAMPLE = (
    *(f"e2e/ops/test_{name}.py" for name in ("witnesses", "attention", "extrema", "elementwise")),
    *("e2e/ops/test_known_failures.py", "e2e/passes/test_shortening.py", "e2e/arm"),
    "e2e/guards/test_guards.py::test_right_after_repair_in_each_dtype",
    "e2e/cuda/test_sorting.py::test_sorting",
)
COMPAT = {
    "oldest": (
        *("torch==2.11.0", "onnxscript==0.7.2", "onnxruntime==1.20.0", "onnx==1.24.0"),
        *("onnx-ir==1.2.0", "mpmath==1.3.0", "numpy==1.26.0", "rich==13.0.0", "safetensors==0.4.0"),
        "z3-solver==4.13.0.0",
    ),
    "newest": ("--upgrade", "torch", "onnxscript", "onnxruntime"),
}


def python(session):
    # With --no-venv, the environment is nox's own.
    return sys.executable if session.venv_backend == "none" else "python"


def module(session, *arguments, **options):
    session.run(python(session), "-m", *arguments, **options)


def pip_install(session, *arguments):
    session.run_install(python(session), "-m", "pip", "install", *arguments, silent=True)


_installed = set()


def install(session, *packages, runtime="cpu", pins=PINNED):
    wanted = {*pins, runtime, *packages}
    if session.venv_backend == "none":
        # The sessions share one environment.
        if pins and wanted <= _installed:
            return
        _installed.difference_update(("cpu", "gpu"))
        _installed.update(wanted)
    # The two packages share their files, so one can't be installed over the other.
    other = "onnxruntime" if runtime == "gpu" else "onnxruntime-gpu"
    session.run_install(python(session), "-m", "pip", "uninstall", "-y", other, silent=True)
    # Most of torch is never imported, and need not be compiled.
    pip_install(session, "--no-compile", *pins, "-e", f".[{runtime},test]", *packages)


def pytest(session, *arguments, **options):
    # pytest's log capture would switch on torch's structured tracing, which is slow.
    module(
        session,
        "pytest",
        "-q",
        "-n",
        "auto",
        "--dist=worksteal",
        "-p",
        "no:logging",
        *arguments,
        *session.posargs,
        **options,
    )


@nox.session
def lint(session):
    """Run ruff on all code and mypy on the package."""
    install(session, "ruff", "mypy")
    module(session, "ruff", "check", ".")
    module(session, "ruff", "format", "--check", ".")
    module(session, "mypy")


@nox.session
def tests(session):
    """Run the unit tests and the docs' examples."""
    install(session)
    pytest(session, "-m", f"{DEFAULT_MARKS} and not thorough", "tests")


@nox.session
def e2e(session):
    """Export, run on ONNX Runtime's CPU provider, and compare with eager."""
    install(session, "transformers")
    pytest(session, "-m", f"({DEFAULT_MARKS} and not thorough) or caches", "e2e")


@nox.session
def harm(session):
    """Audit the overridden operators. `-- --kernels avx2` or `none` holds eager's kernels back."""
    install(session)
    chosen = ("--overridden", "--dtypes", "float32", "--doors", "export")
    module(session, "e2e.audit", *chosen, *session.posargs)


@nox.session
def samples(session):
    """Run a fixed sample of each long session that needs no download."""
    install(session, "transformers")
    pytest(session, "--one-in", "8", "-m", "slow or thorough", "tests", "e2e")
    pytest(session, "--one-in", "8", "-m", "zoo", "e2e")
    imitated = ("--provider", "CUDAExecutionProvider", "--imitated", "--target", "cuda")
    pytest(session, "--one-in", "8", *imitated, "e2e")
    module(session, "e2e.programs", "--count", "100", "--seed", "0")


@nox.session
def audit(session):
    """Audit every OpInfo operator, stock beside fixed, and write docs/conformance.md."""
    install(session)
    module(session, "e2e.audit", *session.posargs)


@nox.session
def accuracy(session):
    """Measure the elementwise fixes against mpmath, and write docs/accuracy.md."""
    install(session, "matplotlib")
    module(session, "e2e.accuracy")


@nox.session
def slow(session):
    """Run the tests that are too long for the default run."""
    install(session)
    pytest(session, "-m", "slow or thorough", "tests", "e2e")
    # A few once more, without the harness's shortcuts through torch's exporter.
    witness = "e2e/ops/test_witnesses.py::test_right_with_the_fix_alone"
    fixes = ("attention", "complex", "epsilon", "shapes", "sizes", "sum_dtype")
    pytest(session, "--unpatched", *(f"{witness}[{name}]" for name in fixes))


@nox.session
def models(session):
    """Export, check and repair pretrained models. Downloads them from Hugging Face."""
    install(session, "transformers")
    pytest(session, "-rP", "-m", "models", "e2e")


@nox.session
def published(session):
    """Run the commands on files that others have published, and write docs/files.md."""
    install(session, "transformers", "pillow")
    pip_install(session, *PINNED, "--no-deps", "openvino")
    downloads = session.cache_dir / "published"
    module(session, "e2e.published", "--downloads", downloads, *session.posargs)


@nox.session
def programs(session):
    """Judge 1,000 fresh random programs, and write their totals into docs/conformance.md."""
    install(session)
    module(session, "e2e.programs", *session.posargs)


@nox.session
def zoo(session):
    """Export shrunk architectures with dynamic shapes, and run them at three shapes."""
    install(session, "transformers")
    pytest(session, "-m", "zoo", "e2e")


def install_vision(session):
    """torchvision needs another torch than the pinned one, so these can't share an environment."""
    pinned = Path("constraints.txt").read_text().split("\n")
    others = Path(session.create_tmp()) / "constraints.txt"
    others.write_text("\n".join(each for each in pinned if not each.startswith("torch==")))
    install(session, *VISION, pins=("-c", str(others)))


@nox.session
def vision(session):
    """Export torchvision's detectors and operators, and models of timm, for images of any size."""
    install_vision(session)
    pytest(session, "--durations=30", "-m", "vision", "e2e/vision")


@nox.session(name="bench-vision")
def bench_vision(session):
    """Time exports with a dynamic height and width, for docs/performance.md."""
    install_vision(session)
    module(session, "benchmarks.exporting")


def install_runtimes(session):
    """All that the shipped targets are measured on. Node and a Vulkan driver must be there."""
    install(session, "apache-tvm", "apache-tvm-ffi", "tract", "matplotlib")
    # Without their dependencies: OpenVINO's telemetry, and another ONNX Runtime.
    pip_install(session, *PINNED, "--no-deps", "openvino", "onnxruntime-ep-webgpu", "onnxslim")
    web = session.cache_dir.resolve() / "web"
    session.run_install("npm", "install", "--prefix", web, WEB, external=True, silent=True)
    session.env.update(SOFTWARE_ADAPTER, NODE_PATH=str(web / "node_modules"))


def install_arm(session):
    """Python and ONNX Runtime for aarch64. micromamba and qemu-aarch64-static must be there."""
    folder = session.cache_dir.resolve() / "arm"
    session.env["NANFIX_ARM"] = str(folder)
    if not (folder / "env/bin/python").exists():
        create = ("create", "-y", "-p", folder / "env", "--platform", "linux-aarch64")
        packages = ("-c", "conda-forge", "python=3.12", "sysroot_linux-aarch64=2.28", "libstdcxx")
        session.run_install("micromamba", *create, *packages, external=True, silent=True)
    wheels = ("--platform", "manylinux_2_28_aarch64", "--python-version", "3.12")
    where = ("--upgrade", "--only-binary", ":all:", "--no-deps", "--target", folder / "site")
    pip_install(session, *PINNED, *wheels, *where, "onnxruntime", "numpy")


@nox.session
def targets(session):
    """Measure the shipped targets anew, and write docs/runtimes.md. Name some, or measure all."""
    install_runtimes(session)
    install_arm(session)
    older = session.cache_dir / "onnxruntime"
    for version in OLDER_ONNX_RUNTIMES:
        pip_install(session, "--no-deps", "--target", older / version, f"onnxruntime=={version}")
    module(session, "e2e.runtimes", "--older", older, *session.posargs)
    module(session, "e2e.kernel_table", older)
    module(session, "e2e.runtimes.page")
    module(session, "e2e.cuda.page")


@nox.session
def runtimes(session):
    """Prove each shipped target on its runtime."""
    install_runtimes(session)
    pytest(session, "-m", "runtimes", "e2e")


@nox.session(name="e2e-webgpu")
def e2e_webgpu(session):
    """Run the e2e suite on the WebGPU provider. Needs a Vulkan driver, which may be software."""
    install(session)
    pip_install(session, *PINNED, "--no-deps", "onnxruntime-ep-webgpu")
    pytest(session, "--provider", "WebGpuExecutionProvider", "e2e", env=SOFTWARE_ADAPTER)


@nox.session(name="e2e-arm")
@nox.parametrize("processor", ["neon", "sve"], ids=["neon", "sve"])
def e2e_arm(session, processor):
    """Run a sample of the e2e suite, with every fix and guard, on an emulated Arm processor."""
    install(session)
    install_arm(session)
    pytest(session, "--arm", processor, "-m", f"{DEFAULT_MARKS} and not upstream", *ARM_SAMPLE)


@nox.session(name="cuda-placement")
def cuda_placement(session):
    """Load our graphs and stock's on the real CUDA provider, with no GPU. Needs Linux and gcc."""
    install(session, "transformers")
    site, libraries = (session.cache_dir.resolve() / "cuda" / each for each in ("site", "lib"))
    pip_install(session, *PINNED, "--upgrade", "--no-deps", "--target", site, "onnxruntime-gpu")
    provider = site / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    module(session, "e2e.cuda.stand_ins", provider, libraries)
    environment = {"PYTHONPATH": str(site), "LD_LIBRARY_PATH": str(libraries)}
    pytest(session, "-m", "cuda", "e2e/cuda", env=environment)


@nox.session(name="e2e-cuda")
def e2e_cuda(session):
    """Measure ONNX Runtime's CUDA provider, and run the e2e suite on it. Needs a GPU."""
    install(session, "pytest-timeout", runtime="gpu")
    session.run("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv", external=True)
    provider = "CUDAExecutionProvider"
    module(session, "onnxscript_nanfix", "measure", "--runtime", provider)
    # A kernel that hangs ignores signals, so the limit ends the test's whole worker.
    limit = ("--timeout=300", "--timeout-method=thread")
    pytest(session, "--provider", provider, *limit, "--tb=line", "e2e")


@nox.session(name="e2e-imitation")
@nox.parametrize("target", ["onnxruntime", "cuda"], ids=["default", "cuda"])
def e2e_imitation(session, target):
    """Run the e2e suite on the imitation of the CUDA provider. `-- -m zoo` runs the zoo on it."""
    install(session, "transformers")
    pytest(session, "--provider", "CUDAExecutionProvider", "--imitated", "--target", target, "e2e")


@nox.session
def bench(session):
    """Measure speed and memory, and write docs/performance.md. Name some parts, or run all."""
    install(session, "transformers", "matplotlib")
    parts = session.posargs or (
        "operators",
        "models",
        "sizes",
        "checking",
        "repairing",
        "float16",
        "int8",
        "decoding",
        "runtimes",
    )
    if "runtimes" in parts:
        install_runtimes(session)
    if "float16" in parts:
        # Without their dependencies, which would replace the pinned runtime and torch.
        pip_install(session, "--no-deps", *PEERS)
    for part in parts:
        module(session, f"benchmarks.{part}")


@nox.session
@nox.parametrize("versions", list(COMPAT), ids=list(COMPAT))
def compat(session, versions):
    """Run the tests on the oldest and the newest supported versions. Downloads gigabytes."""
    install(session, *COMPAT[versions], pins=())
    session.run("python", "-c", "from e2e.audit.runner import versions; print(versions())")
    pytest(session, "-m", f"{DEFAULT_MARKS} and not upstream", "tests", "e2e")
    session.log("A failure below is no fault: it names a fix that upstream has made needless.")
    pytest(session, "--tb=no", "-m", "upstream", "e2e", success_codes=[0, 1])


@nox.session(reuse_venv=False)
@nox.parametrize("source", ["wheel", "git"], ids=["wheel", "git"])
def package(session, source):
    """Install the wheel, or from a git URL, into a clean environment and use it from outside."""
    checkout, folder = Path.cwd(), Path(session.create_tmp()).resolve()
    # Older versions of pip want a host in the URL.
    url = checkout.as_uri().replace("file://", "git+file://localhost", 1)
    requirement = f"onnxscript-nanfix[cpu] @ {url}"
    if source == "wheel":
        session.install("build")
        # The wheel is built from the sdist, which proves both.
        module(session, "build", "--outdir", folder, silent=True)
        requirement = f"{next(folder.glob('*.whl'))}[cpu]"
    session.install(*PINNED, requirement)

    with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
        for example in (checkout / "examples").glob("*.py"):
            shutil.copy(example, outside)
        session.run("python", "side_by_side.py")
        command = functools.partial(session.run, "onnxscript-nanfix", silent=True)
        command("list")
        command("export", "embedder.py:make", "-o", "fixed.onnx")
        command("check", "embedder.py:make", "--onnx", "fixed.onnx")
        command("check", "embedder.py:make", "--stock", success_codes=[1])
        command("repair", "fixed.onnx", "-o", "portable.onnx", "--target", "portable")
