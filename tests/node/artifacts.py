"""Builds what the machine is given: packages and container images."""

import re
import shutil
import sys

from tests.node.image import PAUSE_IMAGE, container_base
from tests.support import needs
from tests.support.programs import run
from tests.support.service import BIN


def copy_checkout(target):
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "dropin.cache", "dist", "state", "venv")
    return shutil.copytree(needs.ROOT, target, ignore=unwanted)


def build_package(folder, suffix=""):
    """``suffix`` is added to the version, which makes a package to upgrade to."""
    project = copy_checkout(folder / "source") / "pyproject.toml"
    project.write_text(re.sub(r'(?m)^(version = ".*)"', rf'\1{suffix}"', project.read_text()))
    run(folder / "source/deploy/debian/build", BIN / "pip", folder)
    (package,) = folder.glob("*.deb")
    return package


def build_images(folder):
    """Archives of the service's image and of a sandbox image. With chroot isolation, no runtime is run."""
    source, wheels = copy_checkout(folder / "source"), folder / "wheels"
    # Fetched here, so that the build needs no network, and none of this host's pip settings.
    download = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", "--dest", wheels]
    run(*download, "--python-version=3.11", "--requirement", source / "deploy/requirements.lock")
    run(*download, "--python-version=3.11", "hatchling")
    (folder / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")

    def buildah(*words):
        store = [f"--root={folder}/store", f"--runroot={folder}/run", "--storage-driver=vfs"]
        return run(needs.program("buildah"), *store, *words, cwd=source).stdout.strip()

    base = buildah("from", "scratch")
    buildah("add", base, container_base(), "/")
    buildah("commit", base, "localhost/base")
    buildah("config", "--entrypoint", '["/bin/sleep", "infinity"]', base)
    buildah("commit", base, PAUSE_IMAGE)
    buildah(
        *("build", "--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base"),
        *(f"--volume={wheels}:/wheels:ro", f"--volume={folder}/pip.conf:/etc/pip.conf:ro"),
        *("-f", "deploy/Containerfile", "-t", "localhost/lbservice", "."),
    )
    archives = {PAUSE_IMAGE: folder / "pause.tar", "localhost/lbservice:latest": folder / "lbservice.tar"}
    for name, archive in archives.items():
        buildah("push", name, f"docker-archive:{archive}:{name}")
    shutil.rmtree(folder / "store")
    return list(archives.values())
