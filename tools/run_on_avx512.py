"""Runs an x86-64 program on an emulated Ice Lake, and exits with its status.

qemu cannot emulate AVX-512, and Bochs emulates only whole machines. So this boots Debian's kernel
from a CD image that holds the program and its libraries, and relays the serial console.
The program sees the PUMICE_* variables and none of the host's other files.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PACKAGES = "bochs bochs-term bochsbios vgabios isolinux syslinux-common genisoimage cpio"
BOOT_FILES = ["/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32"]
KERNEL = Path(__file__).resolve().parent.parent / "build/bochs/vmlinuz"
EXIT_MARK = "[exit status]"

# Bochs 2.7 misreports the compacted XSAVE area, on which Linux would switch AVX off altogether.
# Linux also hangs there if it uses fast short string moves.
BOOT_MENU = """\
default linux
label linux
kernel vmlinuz
append initrd=initrd console=ttyS0,115200 loglevel=1 clearcpuid=xsaves,xsavec,pku,fsrm \
mitigations=off nokaslr cryptomgr.notests init_on_alloc=0
"""

# `read` keeps init alive while the console drains.
INIT = """\
#!/bin/sh
/bin/mount -t proc proc /proc
TERM=dumb PUMICE_TEST_UNDER_BOCHS=1 {command}
echo '{mark}' $?
read line
"""

MACHINE = """\
cpu: model=corei7_icelake_u, ips=200000000, reset_on_triple_fault=0
memory: guest=1024, host=1024
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/bochs/VGABIOS-lgpl-latest
ata0-master: type=cdrom, path=cd.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
speaker: enabled=0
sound: driver=dummy
clock: sync=none
log: log
info: action=ignore
panic: action=fatal
"""


def output_of(*command: str | Path, folder: Path | None = None) -> str:
    return subprocess.check_output(command, cwd=folder, text=True)


def fetch_kernel(scratch: Path) -> None:
    """Unpacks the image alone: installing the package would change how the host boots."""
    depends = output_of("apt-cache", "depends", "linux-image-cloud-amd64")
    output_of(
        "apt-get", "download", re.findall(r"Depends: (linux-\S+)", depends)[0], folder=scratch
    )
    output_of("dpkg-deb", "--extract", next(scratch.glob("*.deb")), scratch / "package")
    KERNEL.parent.mkdir(parents=True, exist_ok=True)
    partial = shutil.copy(next(scratch.glob("package/boot/vmlinuz*")), f"{KERNEL}.partial")
    os.replace(partial, KERNEL)


def write_root(root: Path, program: Path, arguments: list[str]) -> None:
    programs = [str(program), "/bin/sh", "/bin/mount"]
    libraries = re.findall(r"(/\S+) \(0x", output_of("ldd", *programs))
    for file in {*programs, *libraries}:
        copy = root / file.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    for folder in ("proc", "tmp"):
        (root / folder).mkdir(exist_ok=True)
    variables = [
        f"{name}={shlex.quote(value)}"
        for name, value in os.environ.items()
        if name.startswith("PUMICE_")
    ]
    command = " ".join([*variables, shlex.join([str(program), *arguments])])
    (root / "init").write_text(INIT.format(command=command, mark=EXIT_MARK))
    (root / "init").chmod(0o755)


def write_cd(scratch: Path, root: Path) -> None:
    cd = scratch / "cd"
    cd.mkdir()
    for file in (str(KERNEL), *BOOT_FILES):
        shutil.copy(file, cd)
    (cd / "isolinux.cfg").write_text(BOOT_MENU)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    archive = ["cpio", "--create", "--quiet", "--format=newc", f"--file={cd}/initrd"]
    subprocess.run(archive, input=names, text=True, cwd=root, check=True)
    bootable = ["-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table"]
    output_of("genisoimage", "-quiet", *bootable, "-o", scratch / "cd.iso", cd)


def relay_console(bochs: subprocess.Popen[bytes], console: Path, seconds: float) -> int | None:
    """Prints what the program prints. Returns its status, or None if it never ended."""
    deadline = time.monotonic() + seconds
    shown = 0
    while bochs.poll() is None and time.monotonic() < deadline:
        time.sleep(0.5)
        *lines, _unfinished = console.read_text(errors="replace").split("\n")
        for line in lines[shown:]:
            if EXIT_MARK in line:
                return int(line.split()[-1])
            print(line, flush=True)
            if "Kernel panic" in line:
                return None
        shown = len(lines)
    return None


def boot(scratch: Path, seconds: float) -> int:
    (scratch / "bochsrc").write_text(MACHINE)
    # Debian's Bochs starts in its debugger.
    (scratch / "debugger").write_text("continue\nquit\n")
    (scratch / "console").touch()
    with (scratch / "messages").open("w") as messages:
        bochs = subprocess.Popen(
            ["bochs-bin", "-q", "-f", "bochsrc", "-rc", "debugger"],
            cwd=scratch,
            env={**os.environ, "TERM": "vt100"},
            stdin=subprocess.DEVNULL,
            stdout=messages,
            stderr=messages,
        )
    try:
        status = relay_console(bochs, scratch / "console", seconds)
    finally:
        bochs.kill()
        bochs.wait()
    if status is None:
        said = (scratch / "messages").read_text(errors="replace")[-2000:]
        sys.exit(f"{said}\nThe emulated machine stopped, or ran for over {seconds:g} s.")
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=float, default=1200, help="in seconds")
    parser.add_argument("program", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not all(map(shutil.which, ["bochs-bin", "genisoimage", "cpio"])) or not all(
        map(os.path.exists, BOOT_FILES)
    ):
        sys.exit(f"Emulating AVX-512 needs Debian's packages: apt-get install {PACKAGES}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if not KERNEL.exists():
            fetch_kernel(scratch)
        write_root(scratch / "root", options.program.resolve(), options.arguments)
        write_cd(scratch, scratch / "root")
        return boot(scratch, options.timeout)


if __name__ == "__main__":
    sys.exit(main())
