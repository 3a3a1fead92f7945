"""Builds the packages for this machine's architecture. Needs micromamba, binutils, dpkg-deb and rpmbuild."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import tree
from contents import add_contents
from tree import GLIBC_MINOR, HOME, PYTHON, SOURCE, output, write

HERE = Path(__file__).resolve().parent
MACHINE = platform.machine()
SUMMARY = "failover load balancer for Kubernetes API servers and etcd"
DESCRIPTION = "It runs on each node, between the kubelet and the control plane."


def make_tree(root, version):
    home = root / HOME.relative_to("/")
    site, python = home / f"lib/python{PYTHON}/site-packages", [home / "bin/python3", "-BI"]
    conda = root.parent / "conda"
    tree.add_python(home, conda)
    tree.add_libraries(site, root.parent / "own")
    conda_records = tree.add_shared_objects(home, conda)
    tree.check_glibc(home)
    tree.check_standard_names(python, site)
    tree.add_system_files(root, python)
    tree.add_caches(root, python, site)
    # Not in /usr/share/doc, which small systems leave out.
    add_contents(home / "share", version, conda_records, conda, site)
    output("chmod", "-R", "u=rwX,go=rX", root)


def script(name):
    """A maintainer's script, after the functions that both kinds of package use."""
    return (HERE / "steps.sh").read_text() + "\n" + (HERE / name).read_text()


def make_tar(root, version, folder):
    target = folder / f"lbservice-{version}-linux-{MACHINE}.tar.gz"
    output("tar", "-C", root, "--owner=0", "--group=0", "--sort=name", "-czf", target, "etc", "opt", "usr")
    return target


def make_deb(root, version, folder):
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[MACHINE]
    fields = {
        "Package": "lbservice",
        "Version": version,
        "Architecture": architecture,
        "Maintainer": f"{os.getenv('DEBFULLNAME', 'lbservice')} <{os.getenv('DEBEMAIL', 'root@localhost')}>",
        "Section": "net",
        "Priority": "optional",
        "Installed-Size": output("du", "-sk", root).split()[0],
        "Depends": f"libc6 (>= 2.{GLIBC_MINOR})",
        "Description": f"{SUMMARY}\n {DESCRIPTION}",
    }
    write(root / "DEBIAN/control", "".join(f"{key}: {value}\n" for key, value in fields.items()))
    for name in ("preinst", "postinst", "prerm", "postrm"):
        write(root / "DEBIAN" / name, "#!/bin/sh\nset -e\n" + script(f"debian/{name}"), 0o755)
    target = folder / f"lbservice_{version}_{architecture}.deb"
    output("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", root, target)
    shutil.rmtree(root / "DEBIAN")
    return target


def make_rpm(root, version, folder):
    macros = {
        "tree": root,
        "steps": HERE / "steps.sh",
        "lbservice_version": version,
        "glibc": f"2.{GLIBC_MINOR}",
    }
    macros |= {"lbservice_summary": SUMMARY, "lbservice_description": DESCRIPTION}
    target = folder / f"lbservice-{version}-1.{MACHINE}.rpm"
    macros |= {"_topdir": root.parent / "rpm", "_rpmdir": folder, "_rpmfilename": target.name}
    defines = [f"--define={name} {value}" for name, value in macros.items()]
    output("rpmbuild", "-bb", "--quiet", *defines, f"--dbpath={root.parent}/rpm/db", HERE / "lbservice.spec")
    return target


def main():
    makers = {"deb": make_deb, "rpm": make_rpm, "tar": make_tar}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", action="append", choices=makers, help="one kind of package; repeatable")
    arguments = parser.parse_args()
    kinds, folder = arguments.only or list(makers), arguments.folder.resolve()
    needed = [
        "micromamba",
        "strip",
        "readelf",
        *({"deb": "dpkg-deb", "rpm": "rpmbuild"}.get(k, k) for k in kinds),
    ]
    if lacking := [program for program in needed if not shutil.which(program)]:
        sys.exit(f"building needs {', '.join(lacking)} on PATH")
    version = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]["version"]
    os.umask(0o022)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "root")
        make_tree(root, version)
        sbom = folder / f"lbservice-{version}-linux-{MACHINE}.cdx.json"
        shutil.copy(root / HOME.relative_to("/") / "share/sbom.cdx.json", sbom)
        for path in [*(makers[kind](root, version, folder) for kind in kinds), sbom]:
            print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.stdout}{error.cmd[0]} failed with {error.returncode}")
