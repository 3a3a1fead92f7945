"""Builds what the machine is given: packages and container images."""

import re
import shutil
import sys
import tarfile

from tests.node.image import CACHE, PAUSE_IMAGE, container_base
from tests.support import needs
from tests.support.programs import run
from tests.support.released import unpack_release

LAST_RELEASE = "0.3.0"
IMAGE = "localhost/lbservice:latest"
_BASE_IMAGE = "localhost/base"
# The machine needs a second for each megabyte of an image, and no pod opens these.
_BALLAST = re.compile(r"/(usr/share/(doc|locale|man)|var/(cache|lib)/\w+|gconv)/|perl|/lib(apt|db-|stdc)")


def copy_checkout(target):
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "dropin.cache", "dist", "state", "venv")
    return shutil.copytree(needs.ROOT, target, ignore=unwanted)


def build_packages(folder, *kinds, source=needs.ROOT):
    """Returns the file of each kind: deb, rpm or tar."""
    run(sys.executable, source / "deploy/package/build.py", folder, *(f"--only={kind}" for kind in kinds))
    return {kind: next(folder.glob("*.tar.gz" if kind == "tar" else f"*.{kind}")) for kind in kinds}


def build_released_package(folder):
    """The .deb of the release that nodes are upgraded from. It never changes, so it is built only once."""
    kept = CACHE / f"lbservice_{LAST_RELEASE}.deb"
    if not kept.exists():
        unpack_release(folder / "source", LAST_RELEASE)
        built = build_packages(folder, "deb", source=folder / "source")["deb"]
        shutil.copy(built, kept.with_suffix(".partial")).rename(kept)
    return kept


def _lighten(source, target):
    with tarfile.open(source) as whole, tarfile.open(target, "w") as light:
        for member in whole:
            if not _BALLAST.search(member.name):
                light.addfile(member, whole.extractfile(member) if member.isreg() else None)
    return target


def build_images(folder, tarball):
    """Archives of the service's image and of a sandbox's. With chroot isolation, no runtime runs."""
    folder.mkdir()

    def buildah(*words):
        store = [f"--root={folder}/store", f"--runroot={folder}/run", "--storage-driver=vfs"]
        return run(needs.program("buildah"), *store, *words).stdout.strip()

    base = buildah("from", "scratch")
    buildah("add", base, _lighten(container_base(), folder / "base.tar"), "/")
    buildah("commit", base, _BASE_IMAGE)
    pause = buildah("from", "scratch")
    buildah("add", pause, needs.program("busybox"), "/busybox")
    buildah("config", "--entrypoint", '["/busybox", "sleep", "infinity"]', pause)
    buildah("commit", pause, PAUSE_IMAGE)
    buildah(
        *("build", "--isolation=chroot", "--pull-never", f"--build-arg=BASE={_BASE_IMAGE}"),
        *("-f", needs.ROOT / "deploy/Containerfile", "-t", IMAGE, tarball.parent),
    )
    archives = {PAUSE_IMAGE: folder / "pause.tar", IMAGE: folder / "lbservice.tar"}
    for name, archive in archives.items():
        buildah("push", name, f"docker-archive:{archive}:{name}")
    shutil.rmtree(folder / "store")
    return list(archives.values())
