"""Unpacks programs of Debian unstable into a folder of their own. Nothing is installed."""

import os
import subprocess
from pathlib import Path

HOME = Path(os.environ.get("TEXELC_COMPILERS_DIR") or Path.home() / ".cache" / "texelc-compilers").absolute()
CLANG = 21
_MESA = ["mesa-opencl-icd", "mesa-drm-shim"]
_PACKAGES = {
    "amd64": [
        *_MESA,
        "qemu-user",
        "intel-ocloc",
        "libigc2",
        "libigdfcl2",
        f"rocm-device-libs-{CLANG}",
        f"clang-{CLANG}",
    ],
    "arm64": [*_MESA, "python3"],  # Debian builds Mesa's Mali compiler for Arm hosts only
    "amd64-llama": ["llama.cpp-tools", "libggml0"],
}
"""The name of each set starts with its architecture."""


def root(name: str) -> Path:
    """Returns the folder that holds the `usr` of a set of packages. The first call downloads and unpacks it."""
    folder = HOME / name
    if not (finished := folder / "lib").exists():
        for package in _download(name):
            subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
        finished.symlink_to("usr/lib")
    return folder


def _download(name: str) -> list[Path]:
    """Runs apt with a state of its own, against the mirror that this machine uses."""
    state, architecture = HOME / f"{name}.apt", name.partition("-")[0]
    for folder in "lists/partial", "archives/partial", "empty":
        (state / folder).mkdir(parents=True, exist_ok=True)
    listing = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirrors = [uri for uri in subprocess.check_output(listing, text=True).split() if uri.endswith("/debian/")]
    keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (state / "sources.list").write_text(f"deb [signed-by={keys}] {mirrors[0]} sid main\n")
    (state / "status").touch()
    settings = {
        "APT::Architecture": architecture,
        "APT::Architectures::": architecture,
        "Dir::Cache": state,
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": state / "empty",
        "Dir::State::Lists": state / "lists",
        "Dir::State::Status": state / "status",
    }
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    install = ["install", "--download-only", "--no-install-recommends", *_PACKAGES[name]]
    subprocess.run([*apt, *install], check=True)
    return sorted(state.glob("archives/*.deb"))


def native(*command: str | Path) -> list[str | Path]:
    """Wraps a command so that it sees unstable's `/usr` over this machine's, in a mount namespace of its own."""
    script = 'mount -t overlay overlay -o "lowerdir=$0:/usr" /usr && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, root("amd64") / "usr", *command]


def emulated(environment: dict[str, str], program: str, *arguments: str | Path) -> list[str | Path]:
    """Wraps one of unstable's arm64 programs in QEMU. Only the program sees `environment`."""
    system, qemu = root("arm64"), root("amd64") / "usr/bin/qemu-aarch64"
    variables = [word for name, value in environment.items() for word in ("-E", f"{name}={value}")]
    return [qemu, "-cpu", "cortex-a76", "-L", system, *variables, system / "usr/bin" / program, *arguments]
